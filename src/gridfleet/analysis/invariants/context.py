"""What the invariant checker may look at, and the form in which its checks report."""

import sqlite3
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from string import Formatter
from typing import Any, NamedTuple

from gridfleet.common.formatting import counted
from gridfleet.common.phases import Phase
from gridfleet.common.states import STATES, StateMachine
from gridfleet.common.units import NEVER, show_duration
from gridfleet.scenario.schema import Scenario
from gridfleet.settings.calendars import Calendar, first_cycle
from gridfleet.settings.faults import FaultKind

Json = dict[str, Any]

LOCKED = """
    FROM rucio_rule u
    CROSS JOIN rucio_lock l ON l.rule = u.name
    CROSS JOIN rucio_replica r ON r.dataset = u.dataset AND r.block = l.block AND r.lane = l.site
    WHERE u.request = :request
"""
"""The replicas `r` that a request's rules ask for."""

ARRIVED = f"(r.phase >= {Phase.ENDED} AND r.failure IS NULL)"

_PLACED = f"""
    SELECT count(DISTINCT r.key) FROM rucio_replica r
    WHERE {ARRIVED} AND r.ends <= :time AND coalesce(r.deleted, :time) >= :time
      AND (r.dataset, r.block, r.lane) IN (
          SELECT u.dataset, l.block, l.site FROM rucio_rule u JOIN rucio_lock l ON l.rule = u.name
          WHERE u.request = :request AND u.created <= :time)
"""


class Finding(NamedTuple):
    message: str
    rows: tuple[tuple[StateMachine, int], ...] = ()


Findings = Iterator[Finding]


class SettingsPeriod(NamedTuple):
    after: int
    """The id of the last event before it."""
    scenario: Scenario


@dataclass(frozen=True)
class CheckContext:
    db: sqlite3.Connection
    periods: Sequence[SettingsPeriod]
    """The scenario as it began, and as each change of a setting left it."""
    at_rest: bool
    without: frozenset[str]

    @property
    def scenario(self) -> Scenario:
        return self.periods[-1].scenario

    @property
    def now(self) -> int:
        return int(self.tuples("SELECT seen FROM clock").fetchone()[0])

    def tuples(self, query: str, **parameters: Any) -> sqlite3.Cursor:
        """Plain tuples, which are much cheaper than named rows."""
        cursor = self.db.cursor()
        cursor.row_factory = None
        return cursor.execute(query, parameters)

    def find(
        self, message: str, query: str, *machines: StateMachine, **parameters: Any
    ) -> Findings:
        """A finding per row of a query, whose first columns are ids of `machines`, in order.

        The message may name any column. One whose name ends in `state` is shown as a state, and
        in `time` as a time. `{column:noun}` gives a count with its noun.
        """
        for row in self.db.execute(query, parameters):
            shown = {name: _show(name, value) for name, value in dict(row).items()}
            about = zip(machines, row, strict=False)
            yield Finding(
                _Message().vformat(message, (), shown),
                tuple(pair for pair in about if pair[1] is not None),
            )

    def setting(self, daemon: str, key: str) -> Any:
        return getattr(self.scenario.settings_of(daemon), key)


class _Message(Formatter):
    def format_field(self, value: Any, format_spec: str) -> Any:
        if format_spec.isalpha():
            return counted(value, format_spec)
        return super().format_field(value, format_spec)


def label(code: int | None) -> str:
    state = STATES.get(code or 0)
    return state.label if state else f"the unknown state {code}"


def host(endpoint: str) -> str:
    return endpoint.removesuffix("_Disk")


def _show(column: str, value: Any) -> Any:
    if column.endswith("state"):
        return label(value)
    return show_duration(value) if column.endswith("time") else value


class PermanentFaults:
    """What the scenario takes away for good: daemons that never run, faults that never end."""

    def __init__(self, context: CheckContext) -> None:
        scenario = context.scenario
        self._scenario, self._now = scenario, context.now
        # Every daemon adds itself to `actor` when it starts, so any other was left out.
        started = {name for (name,) in context.tuples("SELECT name FROM actor")} - context.without
        downtimes = scenario.calendars_of(FaultKind.DOWN)
        self._gone = {
            name
            for name, settings in scenario.daemons
            if not settings.enabled
            or name not in started
            or self._for_good([c for c in downtimes if c.fault.has_target(name)], settings.interval)
        }

    def gone(self, *names: str) -> bool:
        """Whether one of these daemons or services is not coming back."""
        outages = map(self._scenario.service_calendars, names)
        return not self._gone.isdisjoint(names) or any(map(self._for_good, outages))

    def closed(self, site: str) -> bool:
        """Whether a site will never start another job."""
        outages = [
            each
            for each in self._scenario.calendars_of(FaultKind.OUTAGE)
            if each.fault.target == "condor"
            or (host(each.fault.target) in (site, "*") and "compute" in (each.fault.affects or ()))
        ]
        return self.gone("condor") or self._for_good(outages + drains_of(self._scenario, site))

    def poisoned(self, request: str, key: int) -> bool:
        """Whether an error keeps a request from ever being split."""
        rng = self._scenario.rng(key, 0)
        errors = [
            each
            for each in self._scenario.calendars_of(FaultKind.POISON)
            if each.fault.entity == "request" and each.fault.covers(request) and each.picks(rng)
        ]
        return self._for_good(errors, self._scenario.settings_of("global_workqueue").interval)

    def _for_good(self, calendars: list[Calendar], interval: int = 0) -> bool:
        """Whether a window never ends, or the next ones cover each multiple of `interval`."""
        windows = [window for each in calendars if (window := each.next(self._now))]
        if not windows or any(window.end >= NEVER for window in windows):
            return bool(windows)
        start = max(self._now, min(windows).start)
        return first_cycle(calendars, start, interval, within=False) >= NEVER


def drains_of(scenario: Scenario, site: str) -> list[Calendar]:
    drains = scenario.calendars_of(FaultKind.DRAIN)
    return [each for each in drains if host(each.fault.target) in (site, "*")]


def input_of(plan: Json) -> Json | None:
    """The dataset that has to be placed. A Resubmission places none."""
    dataset: Json | None = plan["dataset"]
    return None if plan["spec"]["resubmits"] else dataset


def fraction_of(context: CheckContext, plan: Json) -> float:
    fractions = {campaign.name: campaign.partial_copy for campaign in context.scenario.campaigns}
    return fractions.get(plan["spec"]["campaign"], 1)


def placed_files(context: CheckContext, request: str, time: int) -> int:
    """How many input files were, at that time, at a site where the request's rule wants them."""
    return int(context.tuples(_PLACED, request=request, time=time).fetchone()[0])
