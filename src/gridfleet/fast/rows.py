"""The fast engine's nodes, jobs and transfers. Their fields are named as the store's columns."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from gridfleet.common.rng import child_key
from gridfleet.common.states import Job, Node, State, Transfer
from gridfleet.common.units import NEVER
from gridfleet.fast.draws import TaskDraws, TaskRoute
from gridfleet.services.job_run import Interruption, RunTimeline

if TYPE_CHECKING:
    from gridfleet.fast.fts import FtsFile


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

    def jobs(self) -> "Iterator[JobRow]":
        """Of all its attempts, the last first."""
        job = self.job
        while job:
            yield job
            job = job.earlier


@dataclass(slots=True, eq=False)
class JobRow:
    id: int
    key: int
    node: NodeRow
    task: TaskDraws
    number: int
    """Its node's attempt."""
    created: int
    since: int
    earlier: "JobRow | None"
    """The job of its node's attempt before."""
    outputs: tuple[int, ...]
    """The key of each transfer that it would have."""
    state: State = Job.CREATED
    """In a slot it stays IMPORTING until the run is over, since nothing depends on its step."""
    attempt: int = 1
    reason: str | None = None
    site: str | None = None
    exit_code: int | None = None
    transfers: "tuple[TransferRow, ...]" = ()
    pending: int = 0
    """How many of its transfers have yet to end."""
    lost_output: bool = False
    """Whether one of them has failed for good."""
    earlier_runs: "tuple[JobRow, ...]" = ()
    """A copy of this row for each run that was rescheduled."""

    # Its latest run in Condor
    queued: int = NEVER
    forced_exit_code: int | None = None
    avoid: str | None = None
    slot: str | None = None
    """The site at which it started. It becomes the job's `site` when the wrapper reports."""
    started: int = NEVER
    ends: int = NEVER
    cut: Interruption | None = None
    timeline: RunTimeline | None = None
    """It may have been drawn for another start. `at` gives its times."""

    @property
    def name(self) -> str:
        return f"{self.node.name}.{self.number}"

    @property
    def runs(self) -> "tuple[JobRow, ...]":
        return (*self.earlier_runs, self) if self.queued < NEVER else self.earlier_runs

    def at(self, time: int | None) -> int | None:
        """When its run reaches a time of its timeline."""
        assert self.timeline
        return None if time is None else time - self.timeline.started + self.started


@dataclass(slots=True, eq=False)
class TransferRow:
    entity: ClassVar[str] = "transfer"

    id: int
    key: int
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
    copy: "FtsFile | None" = None
    """The attempt that FTSMonitor follows."""

    @property
    def file(self) -> int:
        """The key of its destination file, which every attempt of a node writes again."""
        return child_key(self.job.node.key, -self.number) if self.job else self.key

    @property
    def name(self) -> str:
        if self.job:
            return f"{self.job.name}/out{self.number}"
        return self.route.spec.id_of(self.number)
