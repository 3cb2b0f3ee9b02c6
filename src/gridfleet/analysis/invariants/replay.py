"""History alone: each move is legal, and the moves add up to the stored rows.

One pass in the order of writing serves all three invariants. It needs no sort, which makes it
several times faster than SQLite's window functions.
"""

from array import array
from collections.abc import Iterator
from itertools import compress, count

from pydantic_core import from_json

from gridfleet.analysis.invariants.context import CheckContext, Finding, Findings, label
from gridfleet.common.states import (
    MACHINES,
    REPORT,
    STATES,
    InputFile,
    Job,
    Node,
    OutputFile,
    Publication,
    Report,
    Request,
    State,
    StateMachine,
    Transfer,
)

_NEXT_ATTEMPT: set[tuple[State, State]] = {
    (Request.FAILED, Request.ASSIGNED),
    (Node.COOLOFF, Node.RUNNING),
    (Node.FAILED, Node.UNSUBMITTED),
    (Job.RETRY, Job.QUEUED),
    *((state, Job.CREATED) for state in Job),
    (InputFile.UNKNOWN, InputFile.REQUESTED),
    *((state, InputFile.NULL) for state in InputFile),
    *((state, OutputFile.NULL) for state in OutputFile),
    (Transfer.RETRY, Transfer.NEW),
    (Publication.RETRY, Publication.NEW),
}
_STEP = {
    (source.value, target.value): int((source, target) in _NEXT_ATTEMPT)
    for machine in MACHINES.values()
    for source, targets in machine.transitions.items()
    for target in targets
} | {(status.value, status.value): 0 for status in Report}
"""The legal moves, and what each adds to the attempt."""

_NEVER_REPORTED = """
    SELECT id, state, attempt FROM report r WHERE NOT EXISTS (
        SELECT 1 FROM diracx_log WHERE job = r.id AND attempt = r.attempt AND status = r.state)
"""

_VANISHED = "it has a history, but is no longer stored"

Position = tuple[int, int, int]
"""A state, an attempt and a time."""


class _Positions:
    """Where history has left each row of an entity. Arrays use a tenth of a dict's memory."""

    def __init__(self, size: int) -> None:
        self.states = array("H", bytes(2 * size))
        self.attempts = array("q", bytes(8 * size))
        self.times = array("q", bytes(8 * size))

    def of(self, id_: int) -> Position | None:
        known = 0 <= id_ < len(self.states) and self.states[id_]
        return (self.states[id_], self.attempts[id_], self.times[id_]) if known else None


def _ordinary_start(source: int | None, target: int, attempt: int) -> tuple[int, int]:
    """The state and attempt that a row must have before this move. An illegal move gives -1."""
    if source is None:
        return 0, 0
    step = _STEP.get((source, target))
    return (-1, 0) if step is None else (source, attempt - step)


class Replay:
    def __init__(self, context: CheckContext) -> None:
        self._context = context
        self._positions = {
            machine: _Positions(self._rows(machine) + 1) for machine in MACHINES.values()
        }
        self._illegal: list[Finding] = []
        self._broken: list[Finding] = []
        self._stale: list[Finding] = []
        self._play()

    def legal_transitions(self) -> Findings:
        return iter(self._illegal)

    def history_replays(self) -> Findings:
        yield from self._broken
        for machine, positions in self._positions.items():
            for id_, message in self._differences(machine, positions):
                yield Finding(message, ((machine, id_),))

    def current_run(self) -> Findings:
        yield from self._stale
        message = "its status is {state}, which no report of run {attempt} gave"
        yield from self._context.find(message, _NEVER_REPORTED, REPORT)

    def _rows(self, machine: StateMachine) -> int:
        """Ids are dense, so none that has a history is above the count of its moves."""
        query = f"""SELECT max(0, coalesce(min(max(id), (SELECT max(id) FROM move)), 0))
                    FROM {machine.entity}"""
        return int(self._context.tuples(query).fetchone()[0])

    def _play(self) -> None:
        positions_of = {code: self._positions[state.machine] for code, state in STATES.items()}
        vanished = set()
        query = "SELECT time, attempt, source, target, subjects FROM move ORDER BY id"
        for time, attempt, source, target, subjects in self._context.tuples(query):
            if (positions := positions_of.get(target)) is None:
                self._illegal.append(Finding(f"history has a move to {label(target)}"))
                continue
            states, attempts, times = positions.states, positions.attempts, positions.times
            size, position = len(states), (target, attempt, time)
            state, before = _ordinary_start(source, target, attempt)
            for id_ in from_json(subjects):
                if not 0 <= id_ < size:
                    vanished.add((STATES[target].machine, id_))
                elif states[id_] == state and attempts[id_] == before and times[id_] <= time:
                    states[id_], attempts[id_], times[id_] = position
                else:
                    examined = self._examine(id_, positions.of(id_), source, position)
                    states[id_], attempts[id_], times[id_] = examined
        by_name = sorted(vanished, key=lambda row: (row[0].entity, row[1]))
        self._broken += [Finding(_VANISHED, (row,)) for row in by_name]

    def _examine(
        self, subject: int, last: Position | None, source: int | None, position: Position
    ) -> Position:
        """Say what is wrong with an unusual move, if anything is, and where it leaves its row."""
        target, attempt, time = position
        machine = STATES[target].machine
        move = f"{label(source)} -> {label(target)}"

        def note(findings: list[Finding], message: str) -> None:
            findings.append(Finding(message, ((machine, subject),)))

        if last is None:
            if source is not None:
                note(self._broken, f"its history begins with {move}, not with its creation")
            return position
        if source is None:
            note(self._broken, "it was created twice")
            return position
        if source != last[0]:
            note(self._broken, f"it moved {move} while it was {label(last[0])}")
        if time < last[2]:
            note(self._broken, f"its move {move} is dated before the move before it")
        step = _STEP.get((source, target))
        if machine is REPORT and attempt < last[1]:
            if source != target:
                note(self._stale, f"a report of run {attempt} moved run {last[1]} {move}")
            return target, last[1], time
        if machine is REPORT and attempt > last[1]:
            if target != Report.RECEIVED:
                note(self._illegal, f"run {attempt} began as {label(target)}, not as Received")
        elif step is None:
            note(self._illegal, f"{move} is not a legal transition")
        elif attempt != last[1] + step:
            note(self._illegal, f"{move} led to attempt {attempt}, not to {last[1] + step}")
        return position

    def _differences(
        self, machine: StateMachine, positions: _Positions
    ) -> Iterator[tuple[int, str]]:
        unseen = positions.states[:]
        query = f"SELECT id, state, attempt FROM {machine.entity}"
        for id_, state, attempt in self._context.tuples(query):
            if (position := positions.of(id_)) is None:
                yield id_, "it has no history"
                continue
            unseen[id_] = 0
            if position[0] != state or position[1] != attempt:
                stored = f"it is stored as {label(state)} on attempt {attempt}"
                yield id_, f"{stored}, but history leaves it {label(position[0])} on {position[1]}"
        yield from ((id_, _VANISHED) for id_ in compress(count(), unseen))
