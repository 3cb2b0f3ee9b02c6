"""Bare transfers that never wait for a slot, share no bandwidth and never time out.

Such transfers do not affect each other, so each is followed alone from turn to turn. Most succeed
at their first attempt, which is the same under every retry policy, and is kept with the draws.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from gridfleet.analysis.verdict import End
from gridfleet.daemons.fts_monitor import FtsMonitor
from gridfleet.fast.draws import BareTransfer, Link
from gridfleet.fast.rows import TransferRow
from gridfleet.fast.stage_out import ACQUIRED, DONE, FAILED, NEW, RETRY, Retries
from gridfleet.fast.state import ARRIVALS, ASYNCH, REPORTER, RETRY_MANAGER, RunState
from gridfleet.settings.faults import FaultKind


class _Use(NamedTuple):
    """What some transfers asked of FTS."""

    longest: int
    most_in_flight: dict[Link, int]


class _FirstTries(NamedTuple):
    succeeded: RunState
    """A run of only the transfers whose first attempt succeeds."""
    use: _Use
    others: list[BareTransfer]


def follow(run: RunState) -> End | None:
    """Fill in a run. None means that its transfers can affect each other, and it is of no use."""
    scenario, draws = run.scenario, run.draws
    shared = any(link.bandwidth for link in scenario.links)
    if scenario.tasks or shared or scenario.faults_of(FaultKind.POISON):
        return None
    conditions = run.intervals[ASYNCH:RETRY_MANAGER], run.history is None
    if draws.unqueued[0] != conditions:
        draws.unqueued = conditions, _first_tries(run)
    first: _FirstTries = draws.unqueued[1]
    timeout = scenario.table_of(FtsMonitor).earliest_timeout
    if not _fits(timeout, first.use) or not _fits(timeout, first.use, _follow(run, first.others)):
        return None
    unfinished = any(each.state not in (DONE, FAILED) for each in run.transfers)
    run.transfers += first.succeeded.transfers
    run.submissions += first.succeeded.submissions
    if run.history is not None:
        run.history += first.succeeded.history or []
    return End.LIMIT if unfinished or draws.more_arrives else End.FINISHED


def _first_tries(run: RunState) -> _FirstTries:
    acquire, monitor, report = run.intervals[ASYNCH:RETRY_MANAGER]
    succeeding: list[BareTransfer] = []
    others: list[BareTransfer] = []
    for each in run.draws.transfers:
        start = each.time + -each.time % acquire
        end, error = each.route.link.outcome(each.key, 1, each.size, start, None)
        in_time = end + monitor + report <= run.until
        (succeeding if in_time and not error else others).append(each)
    succeeded = RunState(run.scenario, run.draws, record=run.history is not None)
    return _FirstTries(succeeded, _follow(succeeded, succeeding), others)


def _follow(run: RunState, arrivals: Iterable[BareTransfer]) -> _Use:
    acquire, monitor, report, release = run.intervals[ASYNCH:]
    retries, until = Retries(run.scenario), run.until
    starts: defaultdict[Link, list[int]] = defaultdict(list)
    ends: defaultdict[Link, list[int]] = defaultdict(list)
    longest = 0
    for time, key, route, size, number in arrivals:
        transfer, link = TransferRow(0, key, key, route, size, number, None, time, time), route.link
        run.transfers.append(transfer)
        run.now, run.stage = time, ARRIVALS
        run.created(transfer)
        while (start := time + -time % acquire) <= until:
            run.now, run.stage = start, ASYNCH
            run.move(transfer, ACQUIRED)
            run.submissions.append((route.labels, start))
            end, error = link.outcome(key, transfer.attempt, size, start, None)
            starts[link].append(start)
            ends[link].append(end)
            if end - start > longest:
                longest = end - start

            seen = end + -end % monitor
            if (reported := seen + -seen % report) > until:
                break
            run.now, run.stage = reported, REPORTER
            if error is None or (wait := retries.wait(transfer, error)) is None:
                run.move(transfer, DONE if error is None else FAILED, error)
                break
            run.move(transfer, RETRY, error)

            if (released := reported + wait + -(reported + wait) % release) > until:
                break
            run.now, run.stage = released, RETRY_MANAGER
            run.cooloffs["transfer"].append((route.labels, released - reported))
            transfer.attempt += 1
            run.move(transfer, NEW)
            time = released + 1  # AsynchTransfer has had its turn at this instant
    return _Use(longest, {link: _most_at_once(starts[link], ends[link]) for link in starts})


def _most_at_once(starts: list[int], ends: list[int]) -> int:
    starts.sort()
    ends.sort()
    return max(0, *[begun - bisect_right(ends, time) for begun, time in enumerate(starts, start=1)])


def _fits(timeout: int, *uses: _Use) -> bool:
    """One slot must stay free, for the copies that end as soon as they start."""
    links = {link for use in uses for link in use.most_in_flight}
    return all(use.longest < timeout for use in uses) and all(
        sum(use.most_in_flight.get(link, 0) for use in uses) < link.slots for link in links
    )
