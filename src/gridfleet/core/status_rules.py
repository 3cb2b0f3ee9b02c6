"""How DiracX judges a batch of one job's reports. Nothing here reads a clock or the store."""

import json
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gridfleet.common.errors import BadInput
from gridfleet.common.states import REPORT, Report

_UNMODELLED = {
    "Submitting": (),
    "Checking": (Report.RECEIVED,),
    "Staging": (Report.RECEIVED,),
    "Deleted": (Report.RECEIVED, Report.WAITING, Report.RESCHEDULED, *REPORT.settled),
}
"""DiracX's other statuses, each with those from which it is legal."""

STATUSES = (*(status.label for status in Report), *_UNMODELLED)


class StatusUpdate(NamedTuple):
    """A report as it came from outside. What it leaves out keeps its value."""

    stamp: int
    """The sender's wall clock, in microseconds since 1970."""
    status: str | None
    minor: str | None
    application: str | None
    source: str
    forced: bool = False

    @property
    def content(self) -> str:
        return json.dumps(self[1:])


class StatusDecision(NamedTuple):
    said: StatusUpdate
    status: Report
    """The job's, afterwards."""
    late: bool = False
    illegal: bool = False
    through: tuple[Report, ...] = ()
    """The statuses that a forced report skipped. History has legal moves only."""


def judge(
    status: Report, watermark: float, reports: Sequence[StatusUpdate]
) -> Iterator[StatusDecision]:
    """Raises BadInput for a move that DiracX would make and gridfleet cannot."""
    for said in sorted(reports, key=lambda said: said.stamp):
        if said.stamp < watermark:
            yield StatusDecision(said, status, late=True)
            continue
        if status is Report.STALLED:
            status = Report.RUNNING  # since it speaks
        ruling = _rule(status, said)
        status = ruling.status
        yield ruling


def _rule(status: Report, said: StatusUpdate) -> StatusDecision:
    if said.status in _UNMODELLED:
        if said.forced or status in _UNMODELLED[said.status]:
            raise BadInput(f"gridfleet has no status {said.status}")
        return StatusDecision(said, status, illegal=True)
    target = Report.labelled(said.status) if said.status else status
    if target is status or _is_legal(status, target):
        return StatusDecision(said, target)
    if said.forced:
        return StatusDecision(said, target, through=_between(status, target))
    return StatusDecision(said, status, illegal=True)


def _is_legal(source: Report, target: Report) -> bool:
    """DIRAC's own table lacks one move that the simulated wrapper makes."""
    ours_alone = (source, target) == (Report.COMPLETING, Report.RESCHEDULED)
    return target in REPORT.targets(source) and not ours_alone


def _between(source: Report, target: Report) -> tuple[Report, ...]:
    ways = deque[tuple[Report, ...]]([(source,)])
    while ways:
        way = ways.popleft()
        if target in REPORT.targets(way[-1]):
            return way[1:]
        ways += [(*way, Report(step)) for step in REPORT.targets(way[-1]) if step not in way]
    raise BadInput(f"gridfleet cannot force a job from {source.label} to {target.label}")
