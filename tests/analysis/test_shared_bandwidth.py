"""The invariant checker, `why` and `check` allow for links that share bandwidth."""

import re

import pytest
from support import in_memory, scenario, soak

from gridfleet.analysis.check import check_timers
from gridfleet.analysis.invariants import verify
from gridfleet.common.units import MINUTE
from gridfleet.run.soak import Soak
from gridfleet.scenario.loader import load_scenario

# A file takes 10 minutes when it is alone, so 36 fit into the monitor's six hours.
GRID = """
sites = [{ name = "A" }, { name = "B" }, { name = "C" }]
links = [{ destination = "B", bandwidth = "1MB" }]
grid.fts.duration = "0s"
"""
FILES = '{{ name = "from{0}", source = "{0}", destination = "B", size = "600MB", {1} }}'


def both(keys, slots=130):
    files = ", ".join(FILES.format(source, keys) for source in "AC")
    return f"{GRID}grid.fts.slots_per_link = {slots}\ntransfers = [{files}]\n"


def checked(source):
    return check_timers(load_scenario(scenario(source)).scenario, ())


def warnings(source, code):
    return [each.message for each in checked(source).warnings if each.code == code]


@pytest.mark.parametrize(
    ("until", "damage", "message"),
    [
        (None, "UPDATE fts_file SET ends = ends - 1000", "more than 1MB a second through *->B"),
        (None, "UPDATE fts_file SET started = started + 1000", "more than 1MB a second"),
        (5 * MINUTE, "UPDATE fts_bottleneck SET copies = 5", "split 5 ways, among 4 copies"),
    ],
)
async def test_the_checker_sees_bandwidth_that_is_exceeded_or_lost(until, damage, message):
    run_db = await in_memory(load_scenario(scenario(both("count = 2"))))
    await Soak(run_db, until=until).run()
    assert verify(run_db, at_rest=False) == []
    run_db.db.execute(damage)
    assert any(message in each.message for each in verify(run_db, at_rest=False))


async def test_why_says_who_shares_the_bandwidth_and_promises_no_time():
    groups = (await soak(both("count = 3", slots=2), {"until": "5m"})).summary.why
    causes = {group["cause"]["code"]: group["cause"] for group in groups}
    assert causes.keys() == {"bandwidth-shared", "link-full"}
    for cause in causes.values():
        assert "4 copies share the 1MB a second of *->B" in cause["reason"]
        assert "gives up" not in cause["reason"]
        assert "bandwidth" in cause["remedy"]
    assert {group["until"] for group in groups} == {None}


@pytest.mark.parametrize(("each", "late"), [(18, 0), (21, 6)])
async def test_check_weighs_all_the_links_of_a_bottleneck_together(each, late):
    source = both(f"count = {each}", slots=3)
    assert (await soak(source)).states["transfer"].get("FAILED", 0) == late
    said = warnings(source, "queue-outlasts-timeout")
    assert len(said) == bool(late)
    assert all(re.match(rf"\*->B is overloaded.* About {late} of .* bandwidth", s) for s in said)


def test_check_warns_of_streams_that_together_need_more_than_the_bandwidth():
    patient = 'daemons.fts_monitor.timeout = "never"'
    assert warnings(both('rate = "2/h", for = "30d"') + patient, "load-exceeds-capacity") == []
    (said,) = warnings(both('rate = "6/h", for = "30d"') + patient, "load-exceeds-capacity")
    assert "2 times as fast as *->B copies them, with its bandwidth of 1MB" in said


@pytest.mark.parametrize(("each", "slots", "sharers"), [(2, 130, 4), (5, 3, 6)])
async def test_the_longest_copy_is_one_among_as_many_as_can_share_the_bandwidth(
    each, slots, sharers
):
    source = both(f"count = {each}", slots)
    (bounds,) = checked(source).periods[0].transfer.links
    first_done = min((await soak(source)).times("transfer", to="DONE"))
    assert bounds.copy == first_done == sharers * 600


def test_the_files_of_a_task_count_once_wherever_its_jobs_may_run():
    task = 'tasks = [{ jobs = 4, output_size = "600MB", destination = "B" }]'
    (bounds,) = checked(GRID + task).periods[0].transfer.links
    assert bounds.copy == 4 * 600
