"""Bare transfers that never wait for a slot, share no bandwidth and never time out.

Such transfers do not affect each other, so each is followed alone through the daemons' turns.
"""

from collections import defaultdict

from gridfleet.analysis.statistics import most_at_once
from gridfleet.analysis.verdict import End
from gridfleet.daemons.fts_monitor import FtsMonitor
from gridfleet.fast.draws import BareTransfer, LinkDraws
from gridfleet.fast.rows import TransferRow
from gridfleet.fast.stage_out import ACQUIRED, DONE, FAILED, NEW, RETRY, RetryDecisions
from gridfleet.fast.state import ARRIVALS, ASYNCH, REPORTER, RETRY_MANAGER, RunState
from gridfleet.services.fts import poison_error
from gridfleet.settings.faults import FaultKind


def follow(run: RunState, arrivals: list[BareTransfer]) -> End | None:
    """Fill in a run. None means that a copy would queue or time out, so the run is of no use."""
    acquire, monitor, report, release = run.intervals[ASYNCH:]
    scenario, until, end_of_run = run.scenario, run.until, End.FINISHED
    retries, timeout = RetryDecisions(scenario), scenario.table_of(FtsMonitor).earliest_timeout
    poisoned = bool(scenario.faults_of(FaultKind.POISON))
    starts: defaultdict[LinkDraws, list[int]] = defaultdict(list)
    ends: defaultdict[LinkDraws, list[int]] = defaultdict(list)
    for time, key, route, size, number in arrivals:
        transfer, link = TransferRow(0, key, route, size, number, None, time, time), route.link
        run.transfers.append(transfer)
        run.now, run.stage = time, ARRIVALS
        run.created((transfer,))
        while (start := time + -time % acquire) <= until:
            run.now, run.stage = start, ASYNCH
            run.move(transfer, ACQUIRED)
            run.submissions[route].append(start)
            doom = poison_error(scenario, transfer.name, key, start) if poisoned else None
            end, error = link.outcome(key, transfer.attempt, size, start, doom)
            if end - start >= timeout:
                return None
            starts[link].append(start)
            ends[link].append(end)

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
        if transfer.state is not DONE and transfer.state is not FAILED:
            end_of_run = End.LIMIT
    run.most_in_flight = {link: most_at_once(starts[link], ends[link]) for link in starts}
    # One slot must stay free, for the copies that end as soon as they start.
    if any(most >= link.slots for link, most in run.most_in_flight.items()):
        return None
    return End.LIMIT if run.draws.more_arrives else end_of_run
