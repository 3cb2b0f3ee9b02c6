"""Copies share the bandwidth of a `[[links]]` entry, as processor sharing says."""

import heapq
import random
from fractions import Fraction
from pathlib import Path
from statistics import fmean

import pytest
from support import HOUR, MINUTE, in_memory, scenario, soak

from gridfleet.common.units import NEVER, SECOND
from gridfleet.run.soak import Soak
from gridfleet.scenario.loader import load_scenario
from gridfleet.services.bandwidth import NANOSECONDS, Bottleneck, CopyProgress
from gridfleet.settings.calendars import Outages

# A file of 60MB takes a minute when it is alone, and no daemon adds a delay.
GRID = {
    "sites": [{"name": name} for name in "ABC"],
    "links": [{"destination": "B", "bandwidth": "1MB"}],
    "grid": {"fts": {"duration": "0s"}},
    "retry": {"transfer": {"max_attempts": 1}},
    "daemons": {
        name: {"interval": "0s"}
        for name in ("asynch_transfer", "fts_monitor", "reporter", "retry_manager")
    },
}


def file(name, minutes=1, source="A", destination="B", **keys):
    ends = {"source": source, "destination": destination}
    return {"name": name, "size": f"{60 * minutes}MB", "publish": False, **ends, **keys}


async def ends(*files, changes=None, **tables):
    """The minute at which each transfer ends, with its state if that is not DONE."""
    run = await soak(GRID | {"transfers": list(files)} | tables, changes)
    assert run.summary.violations == []
    last = {row.id: row for row in run.rows("transfer")}
    return {
        id_: row.time / MINUTE if row.to_state == "DONE" else (row.time / MINUTE, row.to_state)
        for id_, row in last.items()
    }


def share(arrivals):
    """When each of these (start, milliseconds alone), in order of start, is through."""
    bottleneck, moving, through = Bottleneck(), [], {}
    for number, (start, alone) in enumerate([*arrivals, (NEVER - 1, 1)]):
        while moving and (time := bottleneck.reaches(moving[0][0])) <= start:
            _, done, progress = heapq.heappop(moving)
            assert bottleneck.step(progress, time, Outages([])) is None
            through[done] = time
        progress = bottleneck.step(
            CopyProgress(alone * NANOSECONDS, None, start), start, Outages([])
        )
        heapq.heappush(moving, (progress.mark, number, progress))
    return [through[number] for number in range(len(arrivals))]


def test_a_batch_ends_as_the_closed_form_says():
    """Each copy waits for the whole of the smaller ones, and for as much of the larger ones."""
    sizes = random.Random(1).choices(range(1, 10**6), k=200)
    expected = [sum(min(size, other) for other in sizes) for size in sizes]
    assert share([(0, size) for size in sizes]) == expected


def test_arrivals_at_any_time_end_as_exact_fractions_say():
    rng = random.Random(2)
    arrivals = sorted((rng.randrange(10**7), rng.randrange(1, 10**6)) for _ in range(30))
    coming, left, now, exact = list(enumerate(arrivals)), {}, Fraction(0), {}
    while coming or left:
        step = min(left.values(), default=NEVER) * max(len(left), 1)
        step = min(step, coming[0][1][0] - now) if coming else step
        now, left = now + step, {n: work - step / len(left) for n, work in left.items()}
        exact |= {n: now for n, work in left.items() if not work}
        left = {n: work for n, work in left.items() if work}
        if coming and coming[0][1][0] == now:
            number, (_, alone) = coming.pop(0)
            left[number] = Fraction(alone)
    # A copy keeps its share until the next whole millisecond, at a little cost to the others.
    assert share(arrivals) == pytest.approx([float(exact[n]) for n in range(30)], abs=30)


@pytest.mark.parametrize("sizes", [(60_000,), (6_000, 6_000, 168_000)])
def test_under_poisson_arrivals_a_copy_takes_its_time_alone_over_the_idle_share(sizes):
    """The mean of M/G/1 processor sharing is x / (1 - load), whatever the other sizes are."""
    rng, now, arrivals, load = random.Random(3), 0, [], 0.5
    for _ in range(20_000):
        now += round(rng.expovariate(load / fmean(sizes)))
        arrivals.append((now, rng.choice(sizes)))
    taken = [(x, end - start) for (start, x), end in zip(arrivals, share(arrivals), strict=True)]
    for size in set(sizes):
        mean = fmean(time for alone, time in taken if alone == size)
        assert mean == pytest.approx(size / (1 - load), rel=0.05)


async def test_a_copy_takes_its_duration_and_the_time_of_its_bytes_at_its_changing_share():
    # Alone for 2 minutes, at half for the 2 that the small one needs, then alone for the last 7.
    found = await ends(file("big", 10), file("small", at="2m"), changes={"grid.fts.duration": "5m"})
    assert found == {"small": 4 + 5, "big": 11 + 5}


async def test_an_entry_with_only_a_destination_is_shared_by_all_its_sources():
    found = await ends(file("a"), file("c", source="C"), file("out", source="B", destination="A"))
    assert found == {"a": 2, "c": 2, "out": 0}


@pytest.mark.parametrize(("own", "minutes"), [("500kB", 2), ("2MB", 0.5), ("unlimited", 0)])
async def test_the_last_entry_that_matches_and_gives_a_bandwidth_is_the_only_bottleneck(
    own, minutes
):
    links = [*GRID["links"], {"source": "C", "bandwidth": own}, {"slots_per_link": 9}]
    assert await ends(file("a"), file("c", source="C"), links=links) == {"a": 1, "c": minutes}


def test_a_bandwidth_that_a_later_entry_hides_gets_a_notice():
    wide, narrow = {"bandwidth": "9GB"}, GRID["links"][0]
    (notice,) = load_scenario(GRID | {"links": [narrow, wide]}).notices
    assert "have no effect: bandwidth" in notice
    assert load_scenario(GRID | {"links": [wide, narrow]}).notices == []


async def test_a_file_that_queues_for_a_slot_takes_no_share():
    found = await ends(file("a"), file("b", 3), file("c"), changes={"grid.fts.slots_per_link": 2})
    assert found == {"a": 2, "c": 4, "b": 5}


@pytest.mark.parametrize(("throughput", "minutes"), [("250kB", 4), ("9MB", 2)])
async def test_a_copy_is_as_slow_as_the_slower_of_its_share_and_its_throughput(throughput, minutes):
    found = await ends(file("a"), file("b"), changes={"grid.fts.throughput": throughput})
    assert found == {"a": minutes, "b": minutes}


@pytest.mark.parametrize(
    ("fault", "a", "c"),
    [
        ({"effect": "fail"}, 11, (2, "FAILED")),
        ({"effect": "hang", "duration": "30m"}, 11, 32 + 9),
        ({"effect": "hang", "duration": "3m"}, 5 + 2 * 6, 20),
        # It moves for a minute in every two: a gets 1.5 of each 2 from minute 2 on.
        ({"effect": "hang", "duration": "1m", "every": "2m"}, 14, 26),
        ({"kind": "slow-link", "at": "0s", "factor": 3}, 20, 40),
    ],
)
async def test_a_fault_on_one_link_changes_the_share_of_the_others(fault, a, c):
    faults = [{"target": "C->B", "at": "2m"} | fault]
    found = await ends(file("a", 10), file("c", 10, source="C"), faults=faults, until="1d")
    assert found == {"a": a, "c": c}


async def test_a_copy_that_fails_at_random_has_used_its_share():
    links = [*GRID["links"], {"source": "C", "failure_rate": 1}]
    assert await ends(file("a"), file("c", source="C"), links=links) == {"a": 2, "c": (2, "FAILED")}


@pytest.mark.parametrize(("cancels", "minutes"), [(True, 11 + 5), (False, (18, "FAILED"))])
async def test_a_copy_that_timed_out_keeps_its_share_unless_it_is_cancelled(cancels, minutes):
    changes = {"daemons.fts_monitor.timeout": "10m"}
    changes["daemons.fts_monitor.cancel_on_timeout"] = cancels
    found = await ends(file("a", 60), file("b", 7, at="8m"), changes=changes)
    assert found == {"a": (10, "FAILED"), "b": minutes}


async def test_a_sample_is_the_duration_to_which_the_bytes_add():
    Path("s.csv").write_text("source,destination,duration,error\nA,B,300,\n")
    found = await ends(file("a"), file("b"), changes={"grid.fts.samples": "s.csv"})
    assert found == {"a": 7, "b": 7}


@pytest.mark.parametrize("age", [2, 15, 35, 50])
async def test_copies_that_start_under_way_have_shared_the_bandwidth_for_their_age(age):
    three = file("old", 10, count=3, state="ACQUIRED", age=f"{age}m")
    found = await ends(three, changes={"grid.fts.duration": "5m"})
    assert list(found.values()) == [max(0, 5 + 3 * 10 - age)] * 3


STORM = """
    sites = [{ name = "A" }, { name = "B" }]
    transfers = [{ rate = "4/h", for = "1d", size = "600MB", source = "A", destination = "B" }]
    faults = [{ target = "B", at = "2h", duration = "6h" }]
    grid.fts.duration = "1m"
    retry.transfer = { cooloff = "30m", backoff = "fixed", max_attempts = 20 }
    daemons.fts_monitor.timeout = "2h"
"""


async def test_the_retries_after_an_outage_crowd_out_new_files_and_run_into_timeouts():
    """The link is two-thirds full. The outage's 24 files then need 4 hours, all at once."""
    link = 'links = [{ destination = "B", bandwidth = "1MB" }]'
    for survives in (soak(STORM), soak(STORM + link, {"faults.1.duration": "0s"})):
        assert (await survives).states["transfer"] == {"DONE": 96}
    run = await soak(STORM + link)
    lost = run.rows("transfer", to="FAILED")
    assert {row.reason for row in lost} == {"file_timeout"}
    assert len([row for row in lost if row.attempt > 1]) == 24
    assert any(run.times("transfer", row.id)[0] > 8 * HOUR for row in lost)


MIXED = """
    sites = [{ name = "A" }, { name = "B" }, { name = "C" }]
    transfers = [
      { name = "a", rate = "9/h", count = 15, size = "333MB", source = "A", destination = "B" },
      { name = "c", count = 7, size = "77MB", source = "C", destination = "B" },
    ]
    links = [{ destination = "B", bandwidth = "700kB", slots_per_link = 3 }]
    faults = [
      { name = "hang", target = "C", at = "7m", duration = "11m", effect = "hang" },
      { name = "fail", target = "A", at = "50m", duration = "3m" },
    ]
    grid.fts = { duration = { exponential = { mean = "2m" } }, failure_rate = 0.2 }
    retry.transfer.cooloff = "10m"
    daemons.dbs_publisher.max_wait = "0s"
"""


async def copies(source, changes=(), stops=()):
    run_db = await in_memory(load_scenario(scenario(source), list(changes)))
    for stop in (*stops, None):
        await Soak(run_db, until=stop).run()
        run_db = type(run_db)(run_db.db, None)
    return [tuple(row) for row in run_db.db.execute("SELECT * FROM fts_file ORDER BY id")]


async def test_no_copy_depends_on_how_often_fts_is_called_or_on_a_resume():
    plain = await copies(MIXED)
    assert await copies(MIXED, [("bus.enabled", False)]) == plain
    assert await copies(MIXED, stops=range(SECOND, 7 * 10**6, 1_234_567)) == plain


async def test_an_event_costs_no_more_with_more_copies_in_flight():
    async def instructions(count, bandwidth):
        tables = GRID | {"transfers": [file("f", 600, count=count, rate="1/m")]}
        changes = [("grid.fts.slots_per_link", count), ("daemons.fts_monitor.timeout", "never")]
        changes += [("grid.fts.duration", "1d"), ("links.1.bandwidth", bandwidth)]
        run_db, hundreds = await in_memory(load_scenario(tables, changes)), []
        run_db.db.set_progress_handler(lambda: hundreds.append(None), 100)
        await Soak(run_db).run()
        return len(hundreds)

    few, many = [
        await instructions(count, "1MB") - await instructions(count, "unlimited")
        for count in (20, 100)
    ]
    assert many < 1.1 * 5 * few
