"""`check` warns of a queue that loses files, and of none that does not."""

import re
from pathlib import Path

import pytest
from support import scenario, soak

from gridfleet.analysis.check import check_timers
from gridfleet.scenario.loader import load_scenario

# The link copies 12 files an hour, so 72 fit into the monitor's six hours.
GRID = """
sites = [{ name = "A", slots = 100 }, { name = "B", slots = 0 }]
retry.node.max_attempts = 1
grid.fts.slots_per_link = 2
"""
FILES = 'transfers = [{{ source = "A", destination = "B", publish = false, {} }}]\n'
TASK = 'tasks = [{{ destination = "B", publish = false, {} }}]\n'
REQUEST = 'requests = [{{ destination = "B", events_per_job = 1, time_per_event = "1h", {} }}]\n'
TWO_BURSTS = """transfers = [
    {{ name = "first", source = "A", destination = "B", count = 60 }},
    {{ name = "second", source = "A", destination = "B", count = 36, at = "{}" }}]"""
MONITOR = "daemons.fts_monitor = {{ {} }}"
RESTARTS = MONITOR.format('timeout = "495m", timeout_restarts = true')
TIMEOUT = 'actions = [{{ at = "{}", set = {{ "daemons.fts_monitor.timeout" = "{}" }} }}]'


def warnings(source, code="queue-outlasts-timeout"):
    loaded = load_scenario(scenario(source))
    found = check_timers(loaded.scenario, loaded.samples).warnings
    return [each.message for each in found if each.code == code]


async def timed_out(source):
    transfers = (await soak(source)).summary.failures
    return sum(
        each["count"]
        for each in transfers
        if each["entity"] == "transfer" and re.search("timeout|queue", each["reason"])
    )


def test_a_burst_of_5000_files_is_320_too_many_for_a_default_link():
    (message,) = warnings("transfers = [{ count = 5000 }]")
    assert "780 files an hour" in message
    assert "About 320 of the files" in message
    assert warnings("transfers = [{ count = 4680 }]") == []


@pytest.mark.parametrize(
    ("work", "late", "key"),
    [
        (FILES.format("count = 72"), 0, None),
        (FILES.format("count = 73"), 1, "fts_monitor"),
        (FILES.format("count = 12") + 'grid.fts.queue_timeout = "1h"', 0, None),
        (FILES.format("count = 15") + 'grid.fts.queue_timeout = "1h"', 3, "queue_timeout"),
        (FILES.format('count = 40, size = "600MB"') + 'grid.fts.throughput = "1MB"', 4, "fts_mon"),
        (TWO_BURSTS.format("2h"), 0, None),
        (TWO_BURSTS.format("1h"), 12, "fts_monitor"),
        (FILES.format("count = 80") + TIMEOUT.format("1h", "9h"), 0, None),
        (FILES.format("count = 60") + TIMEOUT.format("1h", "4h"), 12, "fts_monitor"),
        (FILES.format("count = 60") + TIMEOUT.format("9h", "4h"), 0, None),
        (FILES.format("count = 30") + 'daemons.post_job.timeout = "2h"', 0, None),
        (TASK.format('jobs = 80, state = "TRANSFERRING"'), 8, "fts_monitor"),
        (TASK.format("jobs = 40, outputs_per_job = 2"), 8, "fts_monitor"),
    ],
)
@pytest.mark.mostly_campaign
async def test_the_files_of_a_burst_that_are_said_to_time_out_do(work, late, key):
    assert await timed_out(GRID + work) == late
    if late:
        (message,) = warnings(GRID + work)
        assert f"About {late} of" in message
        assert key in message
    else:
        assert warnings(GRID + work) == []


@pytest.mark.parametrize(
    ("work", "fits"),
    [
        (FILES.format('rate = "12/h", for = "12h"'), True),
        (FILES.format('rate = "24/h", for = "5h"'), True),
        (FILES.format('rate = "24/h", for = "7h"'), False),
        (FILES.format("count = 66") + "grid.fts.failure_rate = 0.5", True),
        (FILES.format('rate = "12/h", for = "20h"') + "grid.fts.failure_rate = 0.7", False),
        (FILES.format("count = 100") + RESTARTS, True),  # the last starts in time
        (FILES.format("count = 101") + RESTARTS, False),
        (
            FILES.format("count = 101") + MONITOR.format('timeout = "never", job_timeout = "9h"'),
            True,
        ),
        (TASK.format("jobs = 90"), False),
        (TASK.format("jobs = 90") + 'grid.wrapper.wall_limit = "30m"', True),
        (TASK.format("jobs = 90, failure_rate = 0.5"), True),
        (TASK.format('jobs = 90, release_every = "5m"'), True),
        (TASK.format('jobs = 90, runtime = { uniform = { max = "9h" } }'), True),
        (TASK.format('jobs = 30, rate = "1/h", count = 4'), False),
        (TASK.format('jobs = 30, rate = "6/d", count = 4'), True),
        (TASK.format("jobs = 40") + 'daemons.post_job.timeout = "2h"', False),
        (REQUEST.format("events = 60"), True),
        (REQUEST.format("events = 90"), False),
    ],
)
@pytest.mark.mostly_campaign
async def test_streams_and_stage_out_get_a_warning_just_if_a_soak_loses_files(work, fits):
    assert (await timed_out(GRID + work) == 0) is fits
    assert (warnings(GRID + work) == []) is fits


@pytest.mark.parametrize(
    ("jobs", "fits"),
    [
        ('count = 4, runtime = "3h"', True),
        ('count = 5, runtime = "3h"', False),
        ('count = 12, runtime = "1h"', True),
        ('count = 8, rate = "2/h", runtime = "3h"', True),
        ('count = 8, rate = "6/h", runtime = "3h"', False),
    ],
)
async def test_jobs_get_a_warning_just_if_condor_removes_some_for_being_idle(jobs, fits):
    source = f"""sites = [{{ name = "A", slots = 4 }}]
    jobs = [{{ {jobs} }}]
    grid.condor.idle_timeout = "2h"
    """
    assert ("ERROR" not in (await soak(source)).states["job"]) is fits
    assert (warnings(source) == []) is fits


def test_tasks_that_share_a_farm_make_files_no_faster_than_its_slots_do():
    tasks = "".join(f'[[tasks]]\nname = "t{n}"\njobs = 200\ndestination = "B"\n' for n in range(9))
    assert warnings(GRID.replace("100", "12") + tasks) == []
    assert len(warnings(GRID.replace("100", "14") + tasks)) == 1


def test_a_measured_link_is_weighed_by_its_samples():
    Path("week.csv").write_text("source,destination,duration,error\nA,B,1200,\n")
    (message,) = warnings(GRID + FILES.format("count = 40") + 'grid.fts.samples = "week.csv"')
    assert "About 4 of" in message


@pytest.mark.parametrize(
    ("work", "says"),
    [
        ('jobs = [{ count = 6000, runtime = "24h" }]', None),
        ('jobs = [{ rate = "100/h", for = "30d", runtime = "58m" }]', None),
        ('jobs = [{ rate = "200/h", for = "3h", runtime = "58m" }]', None),
        (
            'jobs = [{ rate = "200/h", for = "3d", runtime = "58m" }]',
            "fill 200 slots at A, and there are 100. By 3d, a new one waits about 3d.",
        ),
        ('until = "5h"\njobs = [{ rate = "200/h", runtime = "58m" }]', "waits about 5h."),
        (
            'jobs = [{ rate = "50/h", for = "3d", inputs = [{ type = "HPSS" }] }]\n'
            'grid.hpss = { drives = 2, mount = "6m", read_rate = "unlimited" }',
            "fill 5 tape drives, and there are 2",
        ),
        (
            FILES.format('rate = "24/h", for = "3d"') + 'daemons.fts_monitor.timeout = "never"',
            "fill 4 slots of A->B, and there are 2",
        ),
    ],
)
def test_where_nothing_times_out_only_a_stream_that_falls_far_behind_is_named(work, says):
    found = warnings(GRID + work, "load-exceeds-capacity")
    assert [says in message for message in found] == ([True] if says else [])
