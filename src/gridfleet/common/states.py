"""Every entity's states, and its one table of legal transitions.

A state's number is what the database stores. The numbers are unique across entities, and part of
the file format: never change or reuse one.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import Self

from gridfleet.common.units import NEVER


class State(IntEnum):
    @property
    def label(self) -> str:
        """The state as its real system spells it."""
        return self.name

    @classmethod
    def labelled(cls, label: str) -> Self:
        return next(state for state in cls if state.label == label)

    @cached_property
    def machine(self) -> "StateMachine":
        return next(machine for machine in MACHINES.values() if machine.states is type(self))

    @cached_property
    def topic(self) -> str:
        return f"{self.machine.entity}/{self.label}"


class _Capitalised(State):
    @property
    def label(self) -> str:
        return self.name.title().replace("_", "")


class Request(State):
    NEW = 1
    ASSIGNMENT_APPROVED = 2
    ASSIGNED = 3
    STAGING = 4
    STAGED = 5
    ACQUIRED = 6
    RUNNING_OPEN = 7
    RUNNING_CLOSED = 8
    FORCE_COMPLETE = 9
    COMPLETED = 10
    CLOSED_OUT = 11
    ANNOUNCED = 12
    NORMAL_ARCHIVED = 13
    REJECTED = 14
    REJECTED_ARCHIVED = 15
    FAILED = 16
    ABORTED = 17
    ABORTED_COMPLETED = 18
    ABORTED_ARCHIVED = 19

    @property
    def label(self) -> str:
        return self.name.lower().replace("_", "-")


class Element(_Capitalised):
    AVAILABLE = 20
    NEGOTIATING = 21
    ACQUIRED = 22
    RUNNING = 23
    CANCEL_REQUESTED = 24
    DONE = 25
    FAILED = 26
    CANCELED = 27


class Node(State):
    UNSUBMITTED = 30
    RUNNING = 31
    COOLOFF = 32
    DEFERRED = 33
    TRANSFERRING = 34
    DONE = 35
    FAILED = 36
    KILLED = 37


class Job(State):
    CREATED = 40
    QUEUED = 41
    STAGING = 42
    SUBMITTED = 43
    IMPORTING = 44
    RUNNING = 45
    EXPORTING = 46
    RETRY = 47
    HELD = 48
    DONE = 49
    ERROR = 50
    KILLED = 51


class InputFile(State):
    NULL = 60
    REQUESTED = 61
    STAGING = 62
    READY = 63
    MISS = 64
    IMPORTING = 65
    DONE = 66
    ERROR = 67
    UNKNOWN = 68


class OutputFile(State):
    NULL = 70
    FOUND = 71
    EXPORTING = 72
    DONE = 73
    NOT_FOUND = 74
    ERROR = 75


class Report(_Capitalised):
    """The DIRAC statuses that the fleet uses."""

    RECEIVED = 80
    WAITING = 81
    MATCHED = 82
    RUNNING = 83
    STALLED = 84
    COMPLETING = 85
    COMPLETED = 86
    RESCHEDULED = 87
    DONE = 88
    FAILED = 89
    KILLED = 90


class Transfer(State):
    NEW = 100
    ACQUIRED = 101
    RETRY = 102
    DONE = 103
    FAILED = 104
    KILLED = 105


class Publication(State):
    NEW = 110
    ACQUIRED = 111
    RETRY = 112
    PUBLISHED = 113
    FAILED = 114


STATES: Mapping[int, State] = {
    state.value: state
    for states in (
        Request,
        Element,
        Node,
        Job,
        InputFile,
        OutputFile,
        Report,
        Transfer,
        Publication,
    )
    for state in states
}


def among(states: Iterable[State]) -> str:
    """States as the right-hand side of SQL's IN."""
    return f"({', '.join(str(state.value) for state in states)})"


@dataclass(frozen=True, eq=False)
class StateMachine:
    entity: str
    """The entity's name in history and in topics, and the name of its table."""
    states: type[State]
    transitions: Mapping[State, tuple[State, ...]]
    success: State
    settled: tuple[State, ...]
    """No daemon has anything more to do: the state is terminal, or rests for a person."""
    prompt: tuple[State, ...] = ()
    """A daemon acts on these at once. In other live states a row waits for something else."""
    cooloff: State | None = None

    def find(self, label: str) -> State | None:
        def plain(word: str) -> str:
            return "".join(filter(str.isalpha, word.upper()))

        return next((state for state in self.states if plain(state.name) == plain(label)), None)

    def targets(self, source: State) -> tuple[State, ...]:
        return self.transitions.get(source, ())

    def due(self, state: State, now: int) -> int | None:
        """The due time of a row that enters `state`, unless the mover knows better."""
        if state in self.prompt:
            return now
        return None if state in self.settled else NEVER

    @cached_property
    def live(self) -> tuple[State, ...]:
        return tuple(state for state in self.states if state not in self.settled)


def _states(states: type[State], names: str) -> tuple[State, ...]:
    return tuple(states[name] for name in names.split())


def _table(states: type[State], text: str) -> dict[State, tuple[State, ...]]:
    rows = (line.split("->") for line in text.strip().splitlines())
    return {states[source.strip()]: _states(states, targets) for source, targets in rows}


def _machine(
    entity: str,
    states: type[State],
    table: str,
    *,
    settled: str,
    prompt: str = "",
    cooloff: str = "",
) -> StateMachine:
    """The first settled state is the one that counts as success."""
    ends = _states(states, settled)
    waits = states[cooloff] if cooloff else None
    return StateMachine(
        entity, states, _table(states, table), ends[0], ends, _states(states, prompt), waits
    )


REQUEST = _machine(
    "request",
    Request,
    """
    NEW                 -> ASSIGNMENT_APPROVED REJECTED
    ASSIGNMENT_APPROVED -> ASSIGNED REJECTED
    ASSIGNED            -> STAGING ABORTED
    STAGING             -> STAGED ABORTED
    STAGED              -> ACQUIRED ABORTED FAILED
    ACQUIRED            -> RUNNING_OPEN ABORTED FAILED
    RUNNING_OPEN        -> RUNNING_CLOSED FORCE_COMPLETE ABORTED
    RUNNING_CLOSED      -> COMPLETED FORCE_COMPLETE ABORTED
    FORCE_COMPLETE      -> COMPLETED
    FAILED              -> ASSIGNED REJECTED
    COMPLETED           -> CLOSED_OUT REJECTED
    CLOSED_OUT          -> ANNOUNCED REJECTED
    ANNOUNCED           -> NORMAL_ARCHIVED REJECTED
    ABORTED             -> ABORTED_COMPLETED
    ABORTED_COMPLETED   -> ABORTED_ARCHIVED
    REJECTED            -> REJECTED_ARCHIVED
    NORMAL_ARCHIVED     -> REJECTED_ARCHIVED
    """,
    settled="NORMAL_ARCHIVED REJECTED_ARCHIVED ABORTED_ARCHIVED FAILED",
    prompt="""NEW ASSIGNMENT_APPROVED ASSIGNED STAGING STAGED COMPLETED CLOSED_OUT ANNOUNCED
              REJECTED ABORTED_COMPLETED""",
)

ELEMENT = _machine(
    "element",
    Element,
    """
    AVAILABLE        -> NEGOTIATING CANCEL_REQUESTED
    NEGOTIATING      -> ACQUIRED FAILED CANCEL_REQUESTED
    ACQUIRED         -> RUNNING CANCEL_REQUESTED
    RUNNING          -> DONE CANCEL_REQUESTED
    CANCEL_REQUESTED -> CANCELED
    """,
    settled="DONE FAILED CANCELED",
    prompt="NEGOTIATING ACQUIRED",
)

NODE = _machine(
    "node",
    Node,
    """
    UNSUBMITTED  -> RUNNING FAILED KILLED
    RUNNING      -> TRANSFERRING DEFERRED COOLOFF DONE FAILED KILLED
    DEFERRED     -> TRANSFERRING DEFERRED FAILED KILLED
    TRANSFERRING -> DONE COOLOFF FAILED KILLED
    COOLOFF      -> RUNNING KILLED
    """,
    settled="DONE FAILED KILLED",
    prompt="UNSUBMITTED",
    cooloff="COOLOFF",
)

JOB = _machine(
    "job",
    Job,
    """
    CREATED   -> QUEUED KILLED
    QUEUED    -> STAGING SUBMITTED KILLED
    STAGING   -> SUBMITTED ERROR KILLED
    SUBMITTED -> IMPORTING HELD ERROR KILLED
    IMPORTING -> RUNNING RETRY HELD ERROR KILLED
    RUNNING   -> EXPORTING RETRY HELD ERROR KILLED
    EXPORTING -> DONE RETRY HELD ERROR KILLED
    RETRY     -> QUEUED KILLED
    HELD      -> CREATED KILLED
    ERROR     -> CREATED
    KILLED    -> CREATED
    """,
    settled="DONE ERROR KILLED HELD",
    prompt="CREATED QUEUED SUBMITTED RETRY",
)

# A file follows its job, so none of its states keeps a run from finishing.
INPUT_FILE = _machine(
    "input_file",
    InputFile,
    """
    NULL      -> REQUESTED IMPORTING
    REQUESTED -> STAGING UNKNOWN ERROR
    STAGING   -> READY ERROR
    UNKNOWN   -> REQUESTED ERROR
    READY     -> IMPORTING MISS NULL
    IMPORTING -> DONE ERROR
    MISS      -> NULL
    DONE      -> NULL
    ERROR     -> NULL
    """,
    settled="DONE NULL REQUESTED STAGING UNKNOWN READY IMPORTING MISS ERROR",
    prompt="REQUESTED",
)

OUTPUT_FILE = _machine(
    "output_file",
    OutputFile,
    """
    NULL      -> FOUND NOT_FOUND
    FOUND     -> EXPORTING
    EXPORTING -> DONE ERROR
    DONE      -> NULL
    NOT_FOUND -> NULL
    ERROR     -> NULL
    """,
    settled="DONE NULL FOUND EXPORTING NOT_FOUND ERROR",
)

# DIRAC's table, plus Completing -> Rescheduled, which its wrapper reports after a failed upload,
# and the moves out of Stalled that DIRAC makes by treating a stalled job as running.
# A report may also repeat the status, and a new run of the job forces Received.
REPORT = _machine(
    "report",
    Report,
    """
    RECEIVED    -> WAITING FAILED KILLED
    WAITING     -> MATCHED RESCHEDULED KILLED
    MATCHED     -> RUNNING FAILED RESCHEDULED KILLED
    RUNNING     -> STALLED DONE FAILED RESCHEDULED COMPLETING KILLED RECEIVED
    STALLED     -> RUNNING FAILED KILLED COMPLETING RESCHEDULED COMPLETED DONE
    COMPLETING  -> DONE FAILED COMPLETED STALLED KILLED RESCHEDULED
    COMPLETED   -> DONE FAILED
    RESCHEDULED -> WAITING RECEIVED FAILED KILLED
    FAILED      -> RESCHEDULED
    """,
    settled="DONE FAILED KILLED",
)

TRANSFER = _machine(
    "transfer",
    Transfer,
    """
    NEW      -> ACQUIRED KILLED
    ACQUIRED -> DONE RETRY FAILED KILLED
    RETRY    -> NEW KILLED
    """,
    settled="DONE FAILED KILLED",
    prompt="NEW",
    cooloff="RETRY",
)

PUBLICATION = _machine(
    "publication",
    Publication,
    """
    NEW      -> ACQUIRED FAILED
    ACQUIRED -> PUBLISHED RETRY FAILED
    RETRY    -> NEW
    """,
    settled="PUBLISHED FAILED",
    prompt="ACQUIRED",
    cooloff="RETRY",
)

MACHINES: Mapping[str, StateMachine] = {
    machine.entity: machine
    for machine in (
        *(REQUEST, ELEMENT, NODE),
        *(JOB, INPUT_FILE, OUTPUT_FILE, REPORT),
        *(TRANSFER, PUBLICATION),
    )
}
