"""What `gridfleet chaos` has found, each reduced to the smallest scenario that shows it."""

import pytest
from support import HOUR, soak


@pytest.mark.parametrize("status", ["acquired", "running-open", "running-closed"])
async def test_a_request_that_starts_under_way_with_no_work_completes(status):
    run = await soak({"requests": [{"name": "empty", "events": 0, "state": status}]})
    assert run.path("request", "empty")[-3:] == ["completed", "rejected", "rejected-archived"]
    assert run.summary.exit_status == 0


@pytest.mark.parametrize("lost_from", ["0s", "1s"])
async def test_a_frozen_job_is_found_though_dirac_never_heard_that_it_began(lost_from):
    """The second job waits for the first one's slot, so DIRAC may have it as Waiting."""
    run = await soak(
        {
            "sites": [{"name": "T2_A", "slots": 1}],
            "jobs": [{"name": "job", "count": 2}],
            "grid": {"condor": {"stall_rate": 1}},
            "faults": [{"kind": "drop", "target": "reports", "at": lost_from}],
        }
    )
    assert run.reasons("job", "ERROR") == {"Stalling for more than 11700 sec": 2}
    assert run.summary.exit_status == 0


async def test_a_block_that_dbs_refused_is_not_let_in_by_a_publisher_that_lags():
    """One publisher stands still before its call. Its duplicate meets the outage, and gives up."""
    run = await soak(
        {
            "transfers": [{"name": "file", "state": "DONE"}],
            "retry": {"publication": {"max_attempts": 1}},
            "daemons": {"dbs_publisher": {"max_wait": "0s"}},
            "faults": [
                {"target": "dbs", "duration": "1h"},
                {"kind": "duplicate", "target": "dbs_publisher"},
                {"kind": "pause", "target": "dbs_publisher", "point": "dbs.insert", "delay": "2h"},
            ],
        }
    )
    assert run.path("publication", "file") == ["NEW", "ACQUIRED", "FAILED"]
    assert run.summary.violations == []


async def test_closing_a_forgotten_run_does_not_condemn_the_next_one():
    """The report of the kill is lost, and the job waits for a day after its reset."""
    run = await soak(
        {
            "jobs": [{"name": "job"}],
            "faults": [{"kind": "drop", "target": "reports", "at": "20m", "duration": "1h"}],
            "actions": [
                {"job": "job", "command": command, "at": at}
                for command, at in (("kill", "30m"), ("reset", "40m"), ("submit", "1d"))
            ],
        }
    )
    assert run.path("job", "job")[-1] == "DONE"
    assert run.path("report", "job")[-1] == "Done"


@pytest.mark.parametrize("seed", range(1, 9))
async def test_the_slot_of_a_copy_that_fails_at_once_is_given_out_once(seed):
    """The seed picks the lost file, and the rule is tested when that one is first in the queue."""
    run = await soak(
        {
            "seed": seed,
            "datasets": [{"name": "/Data", "files": 3}],
            "campaigns": [{"name": "most", "partial_copy": 0.6}],
            "requests": [{"name": "reader", "input_dataset": "/Data", "campaign": "most"}],
            "grid": {"rucio": {"slots_per_site": 1, "duration": "1h"}},
            "faults": [{"kind": "lost-file", "target": "/Data"}],
        },
        {"until": "5h"},
    )
    (began,), (ended,) = (run.times("request", "reader", to) for to in ("staging", "staged"))
    assert ended - began == 2 * HOUR


async def test_a_report_that_is_on_its_way_is_not_queued_again_when_it_is_resent():
    """Else each resend is a change, which wakes the sender to resend within the same instant."""
    run = await soak(
        {
            "jobs": [{"name": "job"}],
            "bus": {"enabled": False},
            "daemons": {"job_wrapper": {"interval": "0s"}},
            "faults": [
                {"kind": "delay", "target": "reports", "delay": "1m"},
                {"kind": "lost-reply", "target": "diracx", "rate": 1, "at": "1m", "duration": "5s"},
            ],
        }
    )
    assert run.path("job", "job")[-1] == "DONE"
    assert run.summary.exit_status == 0
