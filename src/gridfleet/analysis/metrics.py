"""Measures the metrics that scenario/expectations.py defines.

Times are in seconds and shares run from 0 to 1. A statistic of no rows is None. Shares and
statistics leave out a request's log collection and cleanup, unless a filter names that task.
"""

import json
import sqlite3
from array import array
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from gridfleet.analysis.files import (
    FileMetrics,
    FtsMetrics,
    matches,
    read_files,
    read_submissions,
)
from gridfleet.analysis.statistics import most_at_once, statistic
from gridfleet.common.states import (
    JOB,
    MACHINES,
    NODE,
    REQUEST,
    STATES,
    Category,
    Job,
    Node,
    State,
    StateMachine,
    among,
)
from gridfleet.common.units import HOUR, SECOND
from gridfleet.core.tasks import TaskKind
from gridfleet.scenario.expectations import (
    Filters,
    Metric,
)
from gridfleet.services.condor import Condor
from gridfleet.services.job_run import Ending
from gridfleet.settings.calendars import Calendar, Outages
from gridfleet.settings.faults import Effect, SiteResource
from gridfleet.settings.grid import DISK
from gridfleet.settings.shared import SharedSettings

_COLUMNS = {
    "task": "task.name",
    "request": "request.name",
    "team": "request.team",
    "user": "task.user",
    "site": "job.site",
    "queue": "job.queue",
    "source": "transfer.source",
    "destination": "transfer.destination",
}
"""The column that each filter compares."""
_TO_TASK = "JOIN task ON task.id = {}.task LEFT JOIN request ON request.id = task.request"
_TO_JOB = "JOIN job ON job.id = x.{} " + _TO_TASK.format("job")
_TO_TRANSFER = "JOIN transfer ON transfer.id = x.id " + _TO_TASK.format("transfer")
_JOINS = {
    "request": "JOIN request ON request.id = x.id",
    "element": "JOIN request ON request.id = x.request",
    "node": _TO_TASK.format("x"),
    "job": _TO_JOB.format("id"),
    "input_file": _TO_JOB.format("job"),
    "output_file": _TO_JOB.format("job"),
    "report": _TO_JOB.format("id"),
    "transfer": _TO_TRANSFER,
    "publication": _TO_TRANSFER,
}
"""By entity: the joins from its row `x` to those columns."""

WITH_AUXILIARIES = {
    "node": "x.task",
    "job": "x.task",
    "report": "(SELECT task FROM job WHERE id = x.id)",
}
"""The entities that log collection and cleanup have, each with the way to a row's task."""

# A whole job run is wasted once it is known that its output will not be used.
WASTING_JOB = (Job.RETRY, Job.HELD, Job.ERROR, Job.KILLED)
WASTING_NODE = (Node.UNSUBMITTED, Node.COOLOFF, Node.FAILED, Node.KILLED)
_RUNS = f"""
    SELECT r.*, min(r.ends, :now) AS ended,
           json_extract(c.ad, '$.payload.cores') AS cores,
           r.attempt < j.attempt OR j.state IN {among(WASTING_JOB)}
               OR coalesce(n.job != j.id OR n.state IN {among(WASTING_NODE)}, 0)
               OR (r.ends <= :now AND (r.cut IS NOT NULL OR r.ending != '{Ending.SUCCESS}'))
               AS wasted
    FROM condor_run r
    JOIN condor_cluster c ON c.id = r.cluster
    JOIN job j ON j.id = r.job
    LEFT JOIN node n ON n.id = j.node
    WHERE r.started IS NOT NULL AND {{runs}}
"""
_CORE_HOURS = f"""
    SELECT total((ended - started) * cores), total(iif(wasted, (ended - started) * cores, 0))
    FROM ({_RUNS})
"""
_MAYBE_STALLED = f"""
    SELECT * FROM ({_RUNS})
    WHERE (silent_from IS NOT NULL OR site IN (SELECT value FROM json_each(:hung))) AND NOT wasted
"""
_SLOT_TIME = """
    SELECT total(min(r.ends, :now) - max(r.started, 0)) FROM condor_run r
    WHERE r.started IS NOT NULL AND {runs}
"""
_SPAN = f"""
    SELECT max(min(x.created), 0), iif(
        max(x.state IN {among(JOB.live)} AND x.due IS NOT NULL), :now,
        max((SELECT max(min(ends, :now)) FROM condor_run WHERE job = x.id AND started IS NOT NULL))
    ) {{rows}}
"""
_RECALLS = """
    SELECT count(*) FROM hpss_recall
    WHERE started IS NOT NULL AND key IN (SELECT x.key {rows} AND x.tape) GROUP BY key
"""
_MAKING_NODES = REQUEST.of(Category.QUEUED, Category.PENDING, Category.ACTIVE)
# Nodes that the scenario created in their final state give their task no duration.
_TASKS = f"""
    SELECT task.name AS task, request.name AS request, task.user,
           coalesce(max(n.state IN {among(NODE.live)}), FALSE)
               OR coalesce(request.state IN {among(_MAKING_NODES)}, FALSE) AS unfinished,
           max(iif(n.actor = (SELECT id FROM actor WHERE name = 'arrivals'), NULL, n.since))
               - min(n.created) AS duration
    FROM task LEFT JOIN node n ON n.task = task.id LEFT JOIN request ON request.id = task.request
    WHERE task.kind IN ('{TaskKind.CRAB}', '{TaskKind.PRODUCTION}') GROUP BY task.id
"""


class TaskProgress(NamedTuple):
    unfinished: bool
    duration: int | None
    """From the creation of its first node to the end of its last, whatever their outcome."""


def of_tasks(metric: Metric, tasks: Sequence[TaskProgress]) -> float | None:
    """A metric of the tasks that pass its filters."""
    if metric.what == "duration":
        times = (each.duration for each in tasks if not each.unfinished)
        return statistic(metric.how, sorted(time / SECOND for time in times if time is not None))
    if metric.what in ("count", "measured"):
        return len(tasks)
    if not tasks and (metric.filters or metric.how == "share"):
        return None
    unfinished = sum(each.unfinished for each in tasks)
    return unfinished / len(tasks) if metric.how == "share" else unfinished


def count_or_share(
    machine: StateMachine, states: Counter[State], filters: Filters, what: str, how: str
) -> float | None:
    """A metric of the rows that pass the filters, from how many of them are in each state."""
    total = states.total()
    if what in ("count", "measured"):
        return total
    if filters and not total:
        return None  # otherwise "== 0" would pass when the filter matches nothing
    if what == "unsuccessful":
        count = total - states[machine.success]
    else:
        count = states[machine.states.labelled(what)]
    if how != "share":
        return count
    return count / total if total else None


class Cooloff(NamedTuple):
    waited: float
    attempt: int
    """As the policy counts it: from 1 again once a node is resubmitted."""
    error: str
    exit_code: int | None
    began: int
    """The number of that event in history."""


class Population:
    """The rows of one entity that pass some filters."""

    def __init__(
        self,
        db: sqlite3.Connection,
        machine: StateMachine,
        filters: Filters,
        now: int,
        scenario: SharedSettings,
    ) -> None:
        self._db = db
        self._scenario = scenario
        self.machine = machine
        self._filters = filters
        self._from = f"FROM {machine.entity} x {_JOINS[machine.entity] if filters else ''}"
        self._rows = f"{self._from} WHERE {self._matching(_COLUMNS)}"
        self._parameters = {f"f{i}": value for i, (_, value) in enumerate(filters)} | {"now": now}
        self._measured = f"{self._rows} AND {self._not_auxiliary()}"

    def value(self, what: str, how: str) -> float | None:
        if what in ("latency", "attempts", "cooloff", "recalls", "wait"):
            return statistic(how, getattr(self, what))
        if what in ("core_hours", "wasted_core_hours"):
            used, wasted = self._core_hours
            return used if what == "core_hours" else wasted
        if what == "bytes":
            done = f"SELECT total(x.size) {self._rows} AND x.state = {self.machine.success}"
            return float(self._query(done).fetchone()[0])
        if what == "backlog":
            rows = self._query(f"SELECT x.created, x.since, x.state {self._rows}").fetchall()
            ends = (since for _, since, state in rows if state in self.machine.settled)
            peak = most_at_once((created for created, _, _ in rows), ends)
            return peak if rows or not self._filters else None
        states = self._measured_states if how == "share" or what == "measured" else self.states
        return count_or_share(self.machine, states, self._filters, what, how)

    def slot_use(self) -> float | None:
        """The share of slots that these jobs held, from the first's arrival to the last's end."""
        sites = [value for key, value in self._filters if key == "site"]
        farm = self._scenario.farm
        slots = sum(count for site, count in farm.items() if all(site == each for each in sites))
        ((start, end),) = self._query(_SPAN.format(rows=self._jobs_anywhere))
        if not slots or end is None or end <= start:
            return None
        ((held,),) = self._query(_SLOT_TIME.format(runs=self._runs))
        return float(held / slots / (end - start))

    @cached_property
    def states(self) -> Counter[State]:
        return self._count(self._rows)

    @cached_property
    def _measured_states(self) -> Counter[State]:
        has_auxiliaries = self.machine.entity in WITH_AUXILIARIES
        return self._count(self._measured) if has_auxiliaries else self.states

    @cached_property
    def latency(self) -> Sequence[float]:
        """Work that started in its final state has none."""
        query = f"""SELECT x.since - x.created {self._measured}
                    AND x.state = {self.machine.success}
                    AND x.actor != (SELECT id FROM actor WHERE name = 'arrivals')"""
        return _sorted_seconds(time for (time,) in self._query(query))

    @cached_property
    def wait(self) -> Sequence[float]:
        """From a job's creation to its first start in a slot. One that has had none is left out."""
        started = "(SELECT min(started) FROM condor_run WHERE job = x.id)"
        waits = self._query(f"SELECT max(0, {started} - x.created) {self._measured}")
        return _sorted_seconds(time for (time,) in waits if time is not None)

    @cached_property
    def attempts(self) -> list[int]:
        return sorted(attempt for (attempt,) in self._query(f"SELECT x.attempt {self._measured}"))

    @cached_property
    def recalls(self) -> list[int]:
        """For each file that a drive has read, how often. Jobs that share a file count it once."""
        return sorted(count for (count,) in self._query(_RECALLS.format(rows=self._rows)))

    @cached_property
    def cooloff(self) -> list[float]:
        return sorted(each.waited for each in self.cooloffs)

    @cached_property
    def cooloffs(self) -> list[Cooloff]:
        """Each wait that was followed by another attempt."""
        state = self.machine.cooloff
        if state is None or not self.attempts or self.attempts[-1] == 1:
            return []
        resubmitted = f"source = {Node.FAILED}" if state is Node.COOLOFF else "FALSE"
        events = self._query(f"""
            SELECT subject, iif(source IS NULL, (
                       SELECT created FROM {self.machine.entity} WHERE id = subject), time),
                   attempt, target, error, exit_code, id
            FROM event_error WHERE ({state} IN (source, target) OR {resubmitted})
              AND +subject IN (SELECT x.id {self._measured} AND x.attempt > 1) ORDER BY id
        """)
        entered: dict[int, tuple[Any, ...]] = {}
        waits, earlier = [], Counter[int]()
        for subject, time, attempt, target, error, exit_code, event in events:
            if target == state:
                entered[subject] = time, attempt, error or "", exit_code, event
            elif target == Node.UNSUBMITTED:
                earlier[subject] = attempt - 1
            elif attempt > entered[subject][1]:
                since, failed, *failure = entered[subject]
                waits.append(Cooloff((time - since) / SECOND, failed - earlier[subject], *failure))
        return waits

    @cached_property
    def _core_hours(self) -> tuple[float, float]:
        ((used, wasted),) = self._query(_CORE_HOURS.format(runs=self._runs))
        stalls = Stalls(self._scenario)
        maybe_stalled = self._query(
            _MAYBE_STALLED.format(runs=self._runs), hung=json.dumps(stalls.sites)
        )
        wasted += sum(run["cores"] * stalls.of(run) for run in maybe_stalled)
        return used / HOUR, wasted / HOUR

    @property
    def _jobs_anywhere(self) -> str:
        return f"{self._from} WHERE {self._matching(_COLUMNS, but='site')}"

    @property
    def _runs(self) -> str:
        """A job run `r` counts at the site where it ran, which need not be its job's last."""
        at_site = self._matching({"site": "r.site"})
        return f"r.job IN (SELECT x.id {self._jobs_anywhere}) AND {at_site}"

    def _matching(self, columns: dict[str, str], but: str = "") -> str:
        """A filter also matches ids that begin with its value and "/", and a _Disk endpoint."""
        conditions = [
            f"({columns[key]} IN (:f{i}, :f{i} || '{DISK}') "
            f"OR instr({columns[key]}, :f{i} || '/') = 1)"
            for i, (key, _) in enumerate(self._filters)
            if key in columns and key != but
        ]
        return " AND ".join(conditions) or "TRUE"

    def _not_auxiliary(self) -> str:
        """Leaves out log collection and cleanup, unless a filter gives that task's whole name."""
        if not (task := WITH_AUXILIARIES.get(self.machine.entity)):
            return "TRUE"
        named = ", ".join(f":f{i}" for i, (key, _) in enumerate(self._filters) if key == "task")
        return f"""{task} NOT IN (
            SELECT id FROM task WHERE kind = '{TaskKind.AUXILIARY}' AND name NOT IN ({named}))"""

    def _count(self, rows: str) -> Counter[State]:
        counts = self._query(f"SELECT x.state, count(*) {rows} GROUP BY 1 ORDER BY 1")
        return Counter({STATES[state]: count for state, count in counts})

    def _query(self, query: str, **parameters: str) -> sqlite3.Cursor:
        return self._db.execute(query, self._parameters | parameters)


def _sorted_seconds(times: Iterable[int]) -> Sequence[float]:
    """An array, which takes a quarter of a list's memory."""
    return array("d", (time / SECOND for time in sorted(times)))


class Metrics:
    def __init__(self, db: sqlite3.Connection, now: int, scenario: SharedSettings) -> None:
        self._db = db
        self._now = now
        self._scenario = scenario
        self._populations: dict[tuple[str, Filters], Population] = {}

    def of(self, entity: str, filters: Filters = ()) -> Population:
        if (entity, filters) not in self._populations:
            population = Population(self._db, MACHINES[entity], filters, self._now, self._scenario)
            self._populations[entity, filters] = population
        return self._populations[entity, filters]

    @cached_property
    def files(self) -> FileMetrics:
        return FileMetrics(read_files(self._db))

    @cached_property
    def _fts(self) -> FtsMetrics:
        return FtsMetrics(read_submissions(self._db))

    def _tasks(self, filters: Filters) -> list[TaskProgress]:
        return [
            TaskProgress(row["unfinished"], row["duration"])
            for row in self._db.execute(_TASKS)
            if all(matches(row[key], value) for key, value in filters)
        ]

    def value(self, metric: Metric) -> float | None:
        if metric.entity == "file":
            return self.files.value(metric)
        if metric.entity == "fts":
            return self._fts.value(metric)
        if metric.entity == "task":
            return of_tasks(metric, self._tasks(metric.filters))
        if metric.entity == "run":
            return self._now / SECOND
        if metric.entity == "daemon":
            return int(self._db.execute("SELECT total(restarts) FROM component").fetchone()[0])
        population = self.of(metric.entity, metric.filters)
        if metric.what == "slot_use":
            return population.slot_use()
        return population.value(metric.what, metric.how)


def compute_outages(scenario: SharedSettings, site: str, effect: Effect) -> list[Calendar]:
    """The outages of Condor and of the site's compute with this effect."""
    outages = scenario.site_calendars(site, SiteResource.COMPUTE)
    outages += scenario.service_calendars(Condor.name)
    return [each for each in outages if each.fault.effect is effect]


class Stalls:
    """The time for which a job run held its slot and made no progress."""

    def __init__(self, scenario: SharedSettings) -> None:
        self._scenario = scenario
        self._hangs = {
            site: Outages(compute_outages(scenario, site, Effect.HANG)) for site in scenario.farm
        }
        self._storage_hangs = any(each.can_hang for each in scenario.storage_outages.values())

    @property
    def sites(self) -> list[str]:
        """The sites at which an outage can stall a job run."""
        return [
            site for site, hangs in self._hangs.items() if hangs.can_hang or self._storage_hangs
        ]

    def of(self, run: sqlite3.Row | dict[str, Any]) -> int:
        """`run` is a row of `condor_run`, with the time `ended` up to which it is counted."""
        hangs, start, end = self._hangs[run["site"]], run["started"], run["ended"]
        stalled = hangs.hung(start, end)
        if self._storage_hangs:  # any other delay of its import was a wait for storage
            imported = end if run["imported"] is None else min(run["imported"], end)
            rng = self._scenario.rng(run["key"], run["attempt"])
            needed = self._scenario.grid.wrapper.import_time.draw(rng, "import time")
            stalled += max(0, imported - start - needed - hangs.hung(start, imported))
        if (froze := run["silent_from"]) is not None and froze < end:
            frozen = end - froze - hangs.hung(froze, end)  # a hang suspends a freeze
            stalled += min(frozen, run["silent_until"] - froze)
        return stalled
