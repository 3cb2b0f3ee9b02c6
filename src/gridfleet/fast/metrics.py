"""The metrics of a fast run. analysis/metrics.py defines them, on the store."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, cached_property

from gridfleet.analysis.files import FileMetrics, FileOutcome, FtsMetrics, OwedFile, matches
from gridfleet.analysis.metrics import (
    WASTING_JOB,
    WASTING_NODE,
    Stalls,
    TaskProgress,
    count_or_share,
    of_tasks,
)
from gridfleet.analysis.statistics import most_at_once, statistic
from gridfleet.common.states import MACHINES, NODE, TRANSFER, Job, Node, State, Transfer
from gridfleet.common.units import HOUR, NEVER, SECOND
from gridfleet.fast.draws import TaskDraws
from gridfleet.fast.rows import JobRow, NodeRow, TransferRow
from gridfleet.fast.state import RunState
from gridfleet.scenario.expectations import Filters, Metric
from gridfleet.services.job_run import Ending

Rows = Sequence[NodeRow | JobRow | TransferRow]

_DONE, _ARRIVED, _UNFINISHED = Node.DONE, FileOutcome.ARRIVED, FileOutcome.UNFINISHED
_OUTCOMES: dict[State, FileOutcome] = {
    **dict.fromkeys((Node.DONE, Transfer.DONE), FileOutcome.ARRIVED),
    **dict.fromkeys((Node.FAILED, Transfer.FAILED), FileOutcome.FAILED),
    **dict.fromkeys((Node.KILLED, Transfer.KILLED), FileOutcome.KILLED),
}


class FastMetrics:
    def __init__(self, run: RunState, others: "FastMetrics | None" = None) -> None:
        """`others` has the rest of the run's rows. Each keeps what it has worked out."""
        self._run = run
        self._others = others
        self._states = cache(self._count)
        self._values = cache(self._sorted)
        self._total = cache(self._sum)

    def values(self, names: Iterable[str]) -> dict[str, float | None]:
        return {name: self._value(Metric.parse(name)) for name in names}

    def _value(self, metric: Metric) -> float | None:
        entity, filters, what = metric.entity, metric.filters, metric.what
        if entity == "file":
            return self._files.value(metric)
        if entity == "fts":
            return self._fts.value(metric)
        if entity == "task":
            return of_tasks(metric, self._tasks(filters))
        if what == "backlog":
            return self._peak_backlog(filters)
        if what in ("latency", "attempts", "cooloff", "wait"):
            return statistic(metric.how, self._values(entity, filters, what))
        if what in ("bytes", "core_hours", "wasted_core_hours"):
            return self._total(filters, what) / (1 if what == "bytes" else HOUR)
        states = self._states(entity, filters)
        return count_or_share(MACHINES[entity], states, filters, what, metric.how)

    @property
    def _parts(self) -> "tuple[FastMetrics, ...]":
        return (self, self._others) if self._others else (self,)

    def _tasks(self, filters: Filters) -> list[TaskProgress]:
        nodes, wanted = defaultdict(list), _task_filter(filters)
        for part in self._parts:
            for node in part._run.nodes:
                nodes[node.task].append(node)
        return [
            TaskProgress(
                unfinished=any(node.state in NODE.live for node in own),
                duration=max(node.since for node in own) - min(node.created for node in own),
            )
            for task, own in nodes.items()
            if wanted(task)
        ]

    def _peak_backlog(self, filters: Filters) -> int | None:
        rows = [each for part in self._parts for each in part._transfers(filters)]
        ends = [each.since for each in rows if each.state in TRANSFER.settled]
        peak = most_at_once([each.created for each in rows], ends)
        return peak if rows or not filters else None

    def _count(self, entity: str, filters: Filters) -> Counter[State]:
        states = Counter([row.state for row in self._rows(entity, filters)])
        return states + self._others._states(entity, filters) if self._others else states

    def _sorted(self, entity: str, filters: Filters, what: str) -> list[float]:
        if what == "attempts":
            values: list[float] = [row.attempt for row in self._rows(entity, filters)]
        else:
            values = [time / SECOND for time in sorted(self._times(entity, filters, what))]
        if self._others:
            values += self._others._values(entity, filters, what)
        values.sort()
        return values

    def _times(self, entity: str, filters: Filters, what: str) -> list[int]:
        if what == "cooloff":
            wanted = cache(lambda labels: labels.match(filters))
            return [time for labels, time in self._run.cooloffs[entity] if wanted(labels)]
        if what == "wait":
            starts = ((job, _first_start(job)) for job in self._jobs(filters))
            return [start - job.created for job, start in starts if start < NEVER]
        success, rows = MACHINES[entity].success, self._rows(entity, filters)
        return [row.since - row.created for row in rows if row.state is success]

    def _sum(self, filters: Filters, what: str) -> int:
        if what == "bytes":
            own = sum(each.size for each in self._transfers(filters) if each.state is Transfer.DONE)
        else:
            own = self._core_time(filters, wasted=what == "wasted_core_hours")
        return own + self._others._total(filters, what) if self._others else own

    def _rows(self, entity: str, filters: Filters) -> Rows:
        if entity == "transfer":
            return self._transfers(filters)
        if entity == "job":
            return self._jobs(filters)
        wanted = _task_filter(filters)
        return [node for node in self._run.nodes if not filters or wanted(node.task)]

    def _jobs(self, filters: Filters) -> list[JobRow]:
        wanted = _task_filter(filters)
        return [job for job in self._run.jobs if wanted(job.task) and _at(job.site, filters)]

    def _transfers(self, filters: Filters) -> list[TransferRow]:
        if not filters:
            return self._run.transfers
        wanted = {route for route in self._run.draws.routes if route.labels.match(filters)}
        return [each for each in self._run.transfers if each.route in wanted]

    def _core_time(self, filters: Filters, *, wasted: bool) -> int:
        """Up to the time limit. Every job run that is covered ends, unless it reaches that."""
        until, wanted, total = self._run.until, _task_filter(filters), 0
        stalls = Stalls(self._run.draws.scenario)
        hung = set(stalls.sites)
        for run in (run for job in self._run.jobs for run in job.runs):
            task, timeline = run.task, run.timeline
            if not timeline or (filters and not (wanted(task) and _at(run.slot, filters))):
                continue
            ended = min(run.ends, until)
            if not wasted or _is_wasted(run, until):
                total += task.spec.cores * (ended - run.started)
            elif run.slot in hung or timeline.silent_from is not None:
                times = ("imported", "silent_from", "silent_until")
                row = {"site": run.slot, "key": run.key, "attempt": run.attempt}
                row |= {name: run.at(getattr(timeline, name)) for name in times}
                total += task.spec.cores * stalls.of(row | {"started": run.started, "ended": ended})
        return total

    @cached_property
    def _fts(self) -> FtsMetrics:
        submissions = ((route.labels, times) for route, times in self._run.submissions.items())
        return FtsMetrics(submissions, self._others._fts if self._others else None)

    @cached_property
    def _files(self) -> FileMetrics:
        return FileMetrics(self._each_file(), self._others._files if self._others else None)

    def _each_file(self) -> Iterator[OwedFile]:
        """As the view `files` has them."""
        for each in self._run.transfers if self._run.draws.work.transfers else ():
            if each.job is None:
                outcome = _OUTCOMES.get(each.state, _UNFINISHED)
                time = each.since if outcome is _ARRIVED else None
                yield each.route.labels, outcome, each.created, time
        for node in self._run.nodes:
            if node.state is _DONE and (job := node.job) and not job.earlier:  # the usual case
                for each in job.transfers:
                    yield each.route.labels, _ARRIVED, job.since, each.since
            else:
                yield from (_file(node, n) for n in range(node.task.spec.outputs_per_job))


def _file(node: NodeRow, output: int) -> OwedFile:
    """Its transfer is the first that delivered it, or else the last."""
    made, transfer = None, None
    for job in node.jobs():
        if job.state is Job.DONE:
            made = job.since
        if job.transfers and (not transfer or job.transfers[output].state is Transfer.DONE):
            transfer = job.transfers[output]
    if transfer and transfer.state is Transfer.DONE:
        return transfer.route.labels, _ARRIVED, made, transfer.since
    labels = transfer.route.labels if transfer else node.task.labels
    return labels, _OUTCOMES.get(node.state, _UNFINISHED), made, None


def _first_start(job: JobRow) -> int:
    return min((run.started for run in job.runs), default=NEVER)


def _is_wasted(job: JobRow, until: int) -> bool:
    """Of its run. The copy that stands for an earlier run is in `RETRY`."""
    if job.state in WASTING_JOB or job.node.job is not job or job.node.state in WASTING_NODE:
        return True
    assert job.timeline
    return job.ends <= until and (job.cut is not None or job.timeline.ending is not Ending.SUCCESS)


def _task_filter(filters: Filters) -> Callable[[TaskDraws], bool]:
    @cache
    def wanted(task: TaskDraws) -> bool:
        labels = task.labels._asdict() | {"queue": task.spec.queue}
        return all(matches(labels[key], value) for key, value in filters if key != "site")

    return wanted


def _at(site: str | None, filters: Filters) -> bool:
    return not filters or all(matches(site, value) for key, value in filters if key == "site")
