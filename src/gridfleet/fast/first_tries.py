"""Work that succeeds at its first try and waits for nothing, which no retry policy can change.

The first run on a seed finds it, and it is kept with the seed's draws. A later run simulates only
the other work, and is then checked: if the two parts together would have filled a link, a site or
submitd's quota, they would have affected each other, and the run is done again whole.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Sequence
from functools import partial

from gridfleet.common.states import Node, Transfer
from gridfleet.common.units import next_multiple
from gridfleet.core.queue_shares import queue_target
from gridfleet.daemons.fts_monitor import FtsMonitor
from gridfleet.daemons.post_job import PostJob
from gridfleet.daemons.submitd import Submitd
from gridfleet.fast.draws import DrawnWork, TaskDraws
from gridfleet.fast.metrics import FastMetrics
from gridfleet.fast.rows import JobRow, NodeRow
from gridfleet.fast.state import ASYNCH, SUBMITD, WRAPPER, RunState
from gridfleet.scenario.schema import Scenario

_TIMEOUTS = {PostJob.name: {"timeout"}, FtsMonitor.name: {"timeout"}}


def can_be_apart(run: RunState) -> bool:
    """Whether each job and copy is unaffected by the others, as long as nothing is full.

    A job that may run at several sites picks one by their free slots.
    """
    scenario = run.scenario
    return not (
        run.shares_bandwidth
        or scenario.table_of(FtsMonitor).timeout_restarts
        or any(task.failure_limit is not None for task in scenario.tasks)
        or any(len(ad.sites) != 1 for ad in run.draws.ads)
    )


class FirstTries:
    def __init__(self, whole: RunState) -> None:
        """From a run of all the work, in which nothing was full."""
        self._conditions = _conditions(whole)
        self._most_in_flight = whole.most_in_flight
        self.rows = rows = RunState(whole.scenario, whole.draws, record=whole.history is not None)
        again: defaultdict[TaskDraws, list[int]] = defaultdict(list)
        self._longest = 0
        """Of the waits for a transfer, by the transfer itself or by its node."""
        for node in whole.nodes:
            if _at_first_try(node):
                self._add_node(node)
            else:
                again[node.task].append(node.number)
        others = []
        bare = (each for each in whole.transfers if each.job is None)
        for arrival, transfer in zip(whole.draws.work.transfers, bare, strict=True):
            if transfer.attempt == 1 and transfer.state is Transfer.DONE:
                rows.transfers.append(transfer)
            else:
                others.append(arrival)
        tasks: list[tuple[int, TaskDraws, Sequence[int]]] = [
            (time, task, again[task]) for time, task, _ in whole.draws.work.tasks if task in again
        ]
        self.others = DrawnWork(tasks, others)

        poll = whole.intervals[ASYNCH]
        for each in rows.transfers:
            rows.submissions[each.route].append(next_multiple(each.created, poll))
        self._longest = max([self._longest, *[t.since - t.created for t in rows.transfers]])
        if whole.history is not None:
            names = {
                (row.entity, row.name) for kind in (rows.nodes, rows.transfers) for row in kind
            }
            rows.history = [each for each in whole.history if (each.entity, each.id) in names]
        self._load = _SiteLoad.by_site(rows)
        self.metrics = FastMetrics(rows)

    def _add_node(self, node: NodeRow) -> None:
        assert node.job
        self.rows.nodes.append(node)
        self.rows.jobs.append(node.job)
        self.rows.transfers += node.job.transfers
        if node.job.transfers:
            self._longest = max(self._longest, node.since - node.job.transfers[0].created)

    def hold_in(self, run: RunState) -> bool:
        """Whether they go as they did, under the settings of a run that has yet to begin."""
        in_time = self._longest < _shortest_timeout(run.scenario)
        return in_time and _conditions(run) == self._conditions

    def leave_room_for(self, run: RunState) -> bool:
        """`run` is of the other work."""
        links = run.most_in_flight.items()
        if any(most + self._most_in_flight.get(link, 0) >= link.slots for link, most in links):
            return False
        return _sites_have_room(run, self._load)


def nothing_was_full(run: RunState) -> bool:
    links = run.most_in_flight.items()
    return all(most < link.slots for link, most in links) and _sites_have_room(run, {})


def _at_first_try(node: NodeRow) -> bool:
    if node.state is not Node.DONE or node.attempt > 1 or node.deferrals or not node.job:
        return False
    return all(transfer.attempt == 1 for transfer in node.job.transfers)


def _conditions(run: RunState) -> object:
    """All that a first try depends on, besides the seed's draws and the two timeouts."""
    return run.scenario.daemons.model_dump_json(exclude=_TIMEOUTS), run.history is None


def _shortest_timeout(scenario: Scenario) -> int:
    return min(scenario.table_of(PostJob).timeout, scenario.table_of(FtsMonitor).earliest_timeout)


class _SiteLoad:
    """When job runs came to Condor, and by when submitd knew that they had started, and left."""

    def __init__(self, runs: Sequence[JobRow], relay: int, reconcile: int) -> None:
        self.queued = sorted([run.queued for run in runs])
        self._started = sorted([min(run.started, run.ends + reconcile) + relay for run in runs])
        self._left = sorted([run.ends + relay + reconcile for run in runs])

    @classmethod
    def by_site(cls, run: RunState) -> "dict[str, _SiteLoad]":
        at_site: defaultdict[str, list[JobRow]] = defaultdict(list)
        for job in run.jobs:
            at_site[job.task.ad.sites[0]] += job.runs
        polls = run.intervals[WRAPPER], run.intervals[SUBMITD]
        return {site: cls(runs, *polls) for site, runs in at_site.items()}

    def at(self, time: int) -> tuple[int, int, int]:
        """At most how many are in Condor, idle there, and running, as submitd counts them."""
        before, now = bisect_left(self.queued, time), bisect_right(self.queued, time)
        left = bisect_left(self._left, time)
        return now - left, now - bisect_left(self._started, time), before - left


def _sites_have_room(run: RunState, besides: dict[str, _SiteLoad]) -> bool:
    if run.held_back:
        return False
    submitd, none = run.scenario.table_of(Submitd), _SiteLoad([], 0, 0)
    for site, own in _SiteLoad.by_site(run).items():
        slots, other = run.scenario.farm[site], besides.get(site, none)
        target = partial(queue_target, slots, q_empty=submitd.q_empty, q_full=submitd.q_full)
        when_empty = target(0)
        for time in {*own.queued, *other.queued}:
            jobs, idle, running = map(sum, zip(own.at(time), other.at(time), strict=True))
            if jobs > slots or idle > when_empty or (running and idle > target(running)):
                return False
    return True
