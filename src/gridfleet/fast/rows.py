"""The fast engine's nodes, jobs and transfers. Their fields are named as the store's columns."""

from dataclasses import dataclass
from typing import ClassVar

from gridfleet.common.phases import Phase
from gridfleet.common.states import Job, Node, State, Transfer
from gridfleet.common.units import NEVER
from gridfleet.fast.draws import TaskDraws, TaskRoute
from gridfleet.services.job_run import Interruption, RunTimeline


@dataclass(slots=True, eq=False)
class NodeRow:
    entity: ClassVar[str] = "node"

    id: int
    key: int
    task: TaskDraws
    number: int
    created: int
    since: int
    due: int = NEVER
    state: State = Node.UNSUBMITTED
    attempt: int = 1
    reason: str | None = None
    job: "JobRow | None" = None
    deadline: int | None = None
    deferrals: int = 0

    @property
    def name(self) -> str:
        return f"{self.task.name}/{self.number}"


@dataclass(slots=True, eq=False)
class JobRow:
    id: int
    key: int
    node: NodeRow
    number: int
    """Its node's attempt."""
    created: int
    since: int
    avoid: str | None
    earlier: "JobRow | None"
    """The job of its node's attempt before."""
    outputs: list[tuple[int, int, int]]
    """The number, key and file of each transfer that it would have."""
    state: State = Job.CREATED
    """In a slot it stays IMPORTING until the run is over, since nothing depends on its step."""
    attempt: int = 1
    reason: str | None = None
    site: str | None = None
    exit_code: int | None = None
    reschedules: int = 0
    runs: "tuple[JobRun, ...]" = ()
    transfers: "tuple[TransferRow, ...]" = ()

    @property
    def name(self) -> str:
        return f"{self.node.name}.{self.number}"


@dataclass(slots=True, eq=False)
class JobRun:
    """One run of a job in Condor."""

    id: int
    job: JobRow
    attempt: int
    queued: int
    forced_exit_code: int | None
    avoid: str | None
    phase: Phase = Phase.QUEUED
    site: str | None = None
    started: int = NEVER
    ends: int = NEVER
    cut: Interruption | None = None
    exit_code: int | None = None
    timeline: RunTimeline | None = None
    """It may have been drawn for another start. `at` gives its times."""

    def at(self, time: int | None) -> int | None:
        """When this run reaches a time of its timeline."""
        assert self.timeline
        return None if time is None else time - self.timeline.started + self.started


@dataclass(slots=True, eq=False)
class TransferRow:
    entity: ClassVar[str] = "transfer"

    id: int
    key: int
    file: int
    route: TaskRoute
    size: int
    number: int
    """Among its job's outputs, or its entry's arrivals."""
    job: JobRow | None
    created: int
    since: int
    state: State = Transfer.NEW
    attempt: int = 1
    reason: str | None = None

    @property
    def name(self) -> str:
        if self.job:
            return f"{self.job.name}/out{self.number}"
        return self.route.spec.id_of(self.number)
