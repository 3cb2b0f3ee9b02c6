"""Every entity's states with their categories, and its one table of legal transitions.

A state's number is what the database stores. The numbers are unique across entities, and part of
the file format: never change or reuse one. They have no other meaning, so select states by name or
by category, and never by a range.
"""

from collections.abc import Iterable, Mapping
from enum import Enum, IntEnum
from functools import cache, cached_property
from typing import Self

from gridfleet.common.errors import BadInput, suggest
from gridfleet.common.units import NEVER


class Category(Enum):
    """What a state means, for code that need not know the state itself."""

    QUEUED = "it has yet to start"
    PENDING = "it has been handed to whatever will run it"
    ACTIVE = "it is under way"
    FINISHING = "its own work is over, and what follows from it is not"
    COOLOFF = "it has failed, and waits for as long as its retry policy says"
    SUCCESS = "it has succeeded"
    FAILURE = "it has failed, for good or until an operator steps in"
    CANCELED = "it was stopped"


_ENDS = (Category.SUCCESS, Category.FAILURE, Category.CANCELED)


class State(IntEnum):
    """Declared as `NAME = number, category`."""

    category: Category

    def __new__(cls, number: int, *category: Category) -> Self:
        state = int.__new__(cls, number)
        state._value_ = number
        (state.category,) = category
        return state

    @property
    def label(self) -> str:
        """The state as its real system spells it."""
        return self.name

    @classmethod
    @cache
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
    NEW = 1, Category.QUEUED
    ASSIGNMENT_APPROVED = 2, Category.QUEUED
    ASSIGNED = 3, Category.QUEUED
    STAGING = 4, Category.QUEUED
    STAGED = 5, Category.QUEUED
    ACQUIRED = 6, Category.PENDING
    RUNNING_OPEN = 7, Category.ACTIVE
    RUNNING_CLOSED = 8, Category.ACTIVE
    FORCE_COMPLETE = 9, Category.FINISHING
    COMPLETED = 10, Category.FINISHING
    CLOSED_OUT = 11, Category.FINISHING
    ANNOUNCED = 12, Category.FINISHING
    NORMAL_ARCHIVED = 13, Category.SUCCESS
    REJECTED = 14, Category.FINISHING
    REJECTED_ARCHIVED = 15, Category.FAILURE
    FAILED = 16, Category.FAILURE
    ABORTED = 17, Category.FINISHING
    ABORTED_COMPLETED = 18, Category.FINISHING
    ABORTED_ARCHIVED = 19, Category.CANCELED

    @property
    def label(self) -> str:
        return self.name.lower().replace("_", "-")


class Element(_Capitalised):
    AVAILABLE = 20, Category.QUEUED
    NEGOTIATING = 21, Category.PENDING
    ACQUIRED = 22, Category.PENDING
    RUNNING = 23, Category.ACTIVE
    CANCEL_REQUESTED = 24, Category.FINISHING
    DONE = 25, Category.SUCCESS
    FAILED = 26, Category.FAILURE
    CANCELED = 27, Category.CANCELED


class Node(State):
    UNSUBMITTED = 30, Category.QUEUED
    RUNNING = 31, Category.ACTIVE
    COOLOFF = 32, Category.COOLOFF
    DEFERRED = 33, Category.FINISHING
    TRANSFERRING = 34, Category.FINISHING
    DONE = 35, Category.SUCCESS
    FAILED = 36, Category.FAILURE
    KILLED = 37, Category.CANCELED


class Job(State):
    CREATED = 40, Category.QUEUED
    QUEUED = 41, Category.QUEUED
    STAGING = 42, Category.QUEUED
    SUBMITTED = 43, Category.PENDING
    IMPORTING = 44, Category.ACTIVE
    RUNNING = 45, Category.ACTIVE
    EXPORTING = 46, Category.ACTIVE
    RETRY = 47, Category.QUEUED
    HELD = 48, Category.FAILURE
    DONE = 49, Category.SUCCESS
    ERROR = 50, Category.FAILURE
    KILLED = 51, Category.CANCELED


class InputFile(State):
    NULL = 60, Category.QUEUED
    REQUESTED = 61, Category.QUEUED
    STAGING = 62, Category.PENDING
    READY = 63, Category.PENDING
    MISS = 64, Category.FAILURE
    IMPORTING = 65, Category.ACTIVE
    DONE = 66, Category.SUCCESS
    ERROR = 67, Category.FAILURE
    UNKNOWN = 68, Category.QUEUED


class OutputFile(State):
    NULL = 70, Category.QUEUED
    FOUND = 71, Category.PENDING
    EXPORTING = 72, Category.ACTIVE
    DONE = 73, Category.SUCCESS
    NOT_FOUND = 74, Category.FAILURE
    ERROR = 75, Category.FAILURE


class Report(_Capitalised):
    """The DIRAC statuses that the fleet uses."""

    RECEIVED = 80, Category.QUEUED
    WAITING = 81, Category.PENDING
    MATCHED = 82, Category.ACTIVE
    RUNNING = 83, Category.ACTIVE
    STALLED = 84, Category.ACTIVE
    COMPLETING = 85, Category.FINISHING
    COMPLETED = 86, Category.FINISHING
    RESCHEDULED = 87, Category.QUEUED
    DONE = 88, Category.SUCCESS
    FAILED = 89, Category.FAILURE
    KILLED = 90, Category.CANCELED


class Transfer(State):
    NEW = 100, Category.QUEUED
    ACQUIRED = 101, Category.ACTIVE
    RETRY = 102, Category.COOLOFF
    DONE = 103, Category.SUCCESS
    FAILED = 104, Category.FAILURE
    KILLED = 105, Category.CANCELED


class Publication(State):
    NEW = 110, Category.QUEUED
    ACQUIRED = 111, Category.ACTIVE
    RETRY = 112, Category.COOLOFF
    PUBLISHED = 113, Category.SUCCESS
    FAILED = 114, Category.FAILURE


def among(states: Iterable[State]) -> str:
    """States as the right-hand side of SQL's IN."""
    return f"({', '.join(str(state.value) for state in states)})"


class StateMachine:
    def __init__(
        self, entity: str, states: type[State], table: str, *, prompt: str = "", part: bool = False
    ) -> None:
        """A `part` of a job follows that job, so none of its own states counts as live."""

        def named(names: str) -> tuple[State, ...]:
            return tuple(states[name] for name in names.split())

        rows = (line.split("->") for line in table.strip().splitlines())
        self.entity = entity
        """The entity's name in history and in topics, and the name of its table."""
        self.states = states
        self.transitions = {states[source.strip()]: named(targets) for source, targets in rows}
        self.prompt = named(prompt)
        """A daemon acts on these at once. In other live states a row waits for something else."""
        self.settled = tuple(states) if part else self.of(*_ENDS)
        """No daemon has anything more to do: the state is final, or needs an operator."""
        self.live = tuple(state for state in states if state not in self.settled)
        (self.success,) = self.of(Category.SUCCESS)
        self.cooloff = next(iter(self.of(Category.COOLOFF)), None)

    def of(self, *categories: Category) -> tuple[State, ...]:
        return tuple(state for state in self.states if state.category in categories)

    def find(self, label: str) -> State | None:
        def plain(word: str) -> str:
            return "".join(filter(str.isalpha, word.upper()))

        return next((state for state in self.states if plain(state.name) == plain(label)), None)

    def targets(self, source: State) -> tuple[State, ...]:
        return self.transitions.get(source, ())

    def due(self, state: State, now: int) -> int | None:
        """The due time of a row that enters `state`, unless the daemon gives another."""
        if state in self.prompt:
            return now
        return None if state in self.settled else NEVER


REQUEST = StateMachine(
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
    prompt="""NEW ASSIGNMENT_APPROVED ASSIGNED STAGING STAGED COMPLETED CLOSED_OUT ANNOUNCED
              REJECTED ABORTED_COMPLETED""",
)

ELEMENT = StateMachine(
    "element",
    Element,
    """
    AVAILABLE        -> NEGOTIATING CANCEL_REQUESTED
    NEGOTIATING      -> ACQUIRED FAILED CANCEL_REQUESTED
    ACQUIRED         -> RUNNING CANCEL_REQUESTED
    RUNNING          -> DONE CANCEL_REQUESTED
    CANCEL_REQUESTED -> CANCELED
    """,
    prompt="NEGOTIATING ACQUIRED",
)

NODE = StateMachine(
    "node",
    Node,
    """
    UNSUBMITTED  -> RUNNING FAILED KILLED
    RUNNING      -> TRANSFERRING DEFERRED COOLOFF DONE FAILED KILLED
    DEFERRED     -> TRANSFERRING DEFERRED FAILED KILLED
    TRANSFERRING -> DONE COOLOFF FAILED KILLED
    COOLOFF      -> RUNNING KILLED
    FAILED       -> UNSUBMITTED
    """,
    prompt="UNSUBMITTED",
)

JOB = StateMachine(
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
    prompt="CREATED QUEUED SUBMITTED RETRY",
)

INPUT_FILE = StateMachine(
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
    part=True,
    prompt="REQUESTED",
)

OUTPUT_FILE = StateMachine(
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
    part=True,
)

# DIRAC's table, plus Completing -> Rescheduled, which its wrapper reports after a failed upload,
# and the moves out of Stalled that DIRAC makes by treating a stalled job as running.
# A report may also repeat the status, and a new run of the job forces Received.
REPORT = StateMachine(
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
)

TRANSFER = StateMachine(
    "transfer",
    Transfer,
    """
    NEW      -> ACQUIRED KILLED
    ACQUIRED -> DONE RETRY FAILED KILLED
    RETRY    -> NEW KILLED
    """,
    prompt="NEW",
)

PUBLICATION = StateMachine(
    "publication",
    Publication,
    """
    NEW      -> ACQUIRED FAILED
    ACQUIRED -> PUBLISHED RETRY FAILED
    RETRY    -> NEW
    """,
    prompt="ACQUIRED",
)

MACHINES: Mapping[str, StateMachine] = {
    machine.entity: machine
    for machine in (
        *(REQUEST, ELEMENT, NODE),
        *(JOB, INPUT_FILE, OUTPUT_FILE, REPORT),
        *(TRANSFER, PUBLICATION),
    )
}
STATES: Mapping[int, State] = {
    state.value: state for machine in MACHINES.values() for state in machine.states
}
PIPELINE = tuple(name for name, each in MACHINES.items() if each.live and each is not REPORT)
"""The entities that are work, from the top down. The others only describe a job."""


def machine_of(entity: str) -> StateMachine:
    key = entity.strip().lower().replace("-", "_")
    if machine := MACHINES.get(key) or MACHINES.get(key.removesuffix("s")):
        return machine
    raise BadInput(f"unknown entity {entity!r}; {suggest(entity, MACHINES)}")
