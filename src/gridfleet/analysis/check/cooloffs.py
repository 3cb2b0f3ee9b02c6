"""The retries of nodes and of publications. Their cooloffs set only an earliest time.

A job takes what the farm makes it take, and a file waits for others to fill its block.
"""

from functools import cache
from typing import cast

from gridfleet.analysis.check.curves import Curve, Curves
from gridfleet.analysis.check.polls import Polls, Span
from gridfleet.analysis.check.results import NodeBounds, PublicationBounds, seconds
from gridfleet.common.units import NEVER
from gridfleet.daemons.post_job import PostJobSettings
from gridfleet.scenario.schema import Scenario
from gridfleet.settings.faults import Effect, Fault


class _Cooloffs:
    daemons: tuple[str, str]
    """The one that begins a cooloff, and the one that ends it."""

    def __init__(self, scenario: Scenario) -> None:
        self.polls = Polls(scenario, self.daemons)
        self._polled = cache(self._at_least)

    def starts(self, curve: Curve, attempt: int) -> Span:
        """From the start of the first attempt."""
        least = sum(map(self._polled, curve.shortest[: attempt - 1]))
        return Span(least, NEVER if attempt > 1 else 0)

    def follows(self, curve: Curve) -> bool:
        return curve.followed_to_the_end or curve.attempts >= NEVER

    def _at_least(self, wait: int) -> int:
        begins, ends = self.daemons
        return self.polls.span(
            lambda poll, failure: poll(ends, poll(begins, failure).later(wait)),
            self.polls.intervals[begins],
        ).least


class Nodes(_Cooloffs):
    entity = "node"
    daemons = ("post_job", "dagman")

    def __init__(self, scenario: Scenario) -> None:
        super().__init__(scenario)
        post_job = cast(PostJobSettings, scenario.settings_of("post_job"))
        self.curves = Curves(
            self.entity,
            scenario.retry.node,
            lambda error: not error.isdecimal() or post_job.recoverable(int(error)),
        )

    def bounds(self) -> NodeBounds:
        return NodeBounds(self.curves.timelines(self.starts))


class Publications(_Cooloffs):
    entity = "publication"
    daemons = ("dbs_publisher", "dbs_publisher")

    def __init__(self, scenario: Scenario) -> None:
        super().__init__(scenario)
        self.curves = Curves(self.entity, scenario.retry.publication, lambda error: True)

    def bounds(self) -> PublicationBounds:
        survived = self.survives(Fault(target="dbs"))
        return PublicationBounds(self.curves.timelines(self.starts), seconds(survived))

    def survives(self, outage: Fault) -> int:
        """The longest such outage of DBS: it is over when the last attempt starts."""
        curve = self.curves.of(outage.complaint)
        if outage.effect is Effect.HANG or curve.attempts >= NEVER:
            return NEVER
        return self.starts(curve, curve.followed).least
