"""The bounds of `gridfleet check` hold in real soaks, and a little beyond them work is lost."""

import random
from collections import defaultdict

import pytest
from support import HOUR, MINUTE, quick_slice, soak

from gridfleet.analysis.check import check_timers
from gridfleet.analysis.check.results import WarningCode
from gridfleet.scenario.loader import load_scenario

ASO = ("asynch_transfer", "fts_monitor", "reporter", "retry_manager")
ENDS = {"source": "A", "destination": "B"}
SITES = {"sites": [{"name": "A"}, {"name": "B", "slots": 0}]}
# One a minute, so that some transfer meets each phase of the default five-minute polls.
BARE = SITES | {"transfers": [{"count": 5, "rate": "1/m", "at": "1h", "publish": False, **ENDS}]}
TASK = {"jobs": 5, "release_every": "1m", "runtime": "58m", "destination": "B", "publish": False}
OF_JOBS = SITES | {"tasks": [TASK], "retry": {"node": {"max_attempts": 1}}}


def timers(scenario, settings):
    return check_timers(load_scenario(scenario, list(settings.items())).scenario)


def bounds(scenario, settings):
    return timers(scenario, settings).periods[0]


def ms(seconds):
    return f"{round(seconds * 1000)}ms"


def outage(at, length, effect="fail", target="B"):
    return {"faults": [{"target": target, "at": ms(at), "duration": ms(length), "effect": effect}]}


def ages(run, entity, state):
    """By attempt: how long after their creation rows entered this state."""
    born = {row.id: row.time for row in run.rows(entity) if row.from_state is None}
    found = defaultdict(list)
    for row in run.rows(entity, to=state):
        found[row.attempt].append(round(row.time - born[row.id], 3))
    return found


async def lost(scenario, settings, entity="transfer"):
    states = (await soak(scenario, settings)).states[entity]
    assert states
    return sum(states.values()) - states.get("DONE", states.get("PUBLISHED", 0))


async def test_the_timeline_and_the_worst_stage_out_are_reached_and_not_passed():
    transfer = bounds(BARE, {}).transfer
    attempts = transfer.timelines[0].attempts
    # A release at 2h comes after AsynchTransfer's turn in that instant, and so costs a poll.
    assert [each.earliest / MINUTE for each in attempts] == [0, 125, 250]
    assert [each.latest / MINUTE for each in attempts] == [4, 4 + 135, 4 + 270]
    assert transfer.links[0].stage_out == (4 + 270 + 10) * MINUTE

    at_once = ages(await soak(BARE, outage(0, 9 * HOUR)), "transfer", "ACQUIRED")
    assert [min(at_once[n]) for n in (1, 2, 3)] == [each.earliest for each in attempts]
    slowly = await soak(BARE, {"grid.fts.failure_rate": 1})
    starts = ages(slowly, "transfer", "ACQUIRED")
    assert [max(starts[n]) for n in (1, 2, 3)] == [each.latest for each in attempts]
    assert max(ages(slowly, "transfer", "FAILED")[3]) == transfer.links[0].stage_out


async def test_a_stalled_stage_out_is_three_timeouts_two_cooloffs_and_their_polls():
    stalled = bounds(BARE, {}).transfer.links[0].stage_out_stalled
    assert stalled == 3 * 6 * HOUR + 2 * 2 * HOUR + (4 + 2 * 5) * MINUTE
    run = await soak(BARE, {"grid.fts.failure_rate": 1, "grid.fts.duration": "6h"})
    assert max(ages(run, "transfer", "FAILED")[3]) == stalled


RETRIED = {"daemons.reporter.retry_timeouts": True}
UNCANCELLED = RETRIED | {"daemons.fts_monitor.cancel_on_timeout": False}
IMPATIENT = {"daemons.post_job.timeout": "3h"}


@pytest.mark.parametrize(
    ("scenario", "settings", "effect", "minutes"),
    [
        (BARE, {}, "fail", 2 * 125),
        (BARE, {"retry.transfer.backoff": "exponential"}, "fail", 125 + 245),
        (BARE, {"retry.transfer.overrides": [{"error": "of B", "cooloff": "1h"}]}, "fail", 2 * 65),
        (OF_JOBS, IMPATIENT, "fail", 125),  # the third attempt would come too late
        (BARE, {}, "hang", 360 - 10),
        (BARE, RETRIED, "hang", 3 * 360 + 2 * 125 - 2 * 10),
        (OF_JOBS, IMPATIENT, "hang", 180 - 4 - 10 - 1),
        (BARE, UNCANCELLED | {"safeguards.overwrite": False}, "hang", 360 - 10),
    ],
)
@pytest.mark.mostly_campaign
async def test_an_outage_of_the_bound_is_survived_and_a_longer_one_is_not(
    scenario, settings, effect, minutes
):
    (link,) = bounds(scenario, settings).transfer.links
    bound = link.outage_survived if effect == "fail" else link.hang_survived
    assert bound == minutes * MINUTE
    # The worst moments: as a first attempt starts, or as it is about to end.
    onset = 65 * MINUTE + (10 * MINUTE - 0.001 if effect == "hang" else 0)
    assert await lost(scenario, settings | outage(onset, bound, effect)) == 0
    assert await lost(scenario, settings | outage(onset, bound + 1, effect)) > 0


RERUN = {"retry.node.max_attempts": 3}
RERUNS = (1 + 60) + (2 + 60)
"""The minutes that two reruns add: each has a cooloff, and a job of an hour in its slot."""


@pytest.mark.parametrize(
    ("settings", "effect", "minutes"),
    [
        (RERUN, "fail", 3 * 2 * 125 + RERUNS),
        (RERUN | {"retry.transfer.max_attempts": 1}, "fail", RERUNS),
        (RERUN | {"retry.transfer.max_attempts": 12}, "fail", 3 * 11 * 125 + RERUNS),
        # PostJob gives up before a 13th attempt, and then the node does not run again.
        (RERUN | {"retry.transfer.max_attempts": 20}, "fail", 11 * 125),
        (RERUN | {"daemons.post_job.retry_on_transfer_failure": False}, "fail", 2 * 125),
        (RERUN | {"daemons.post_job.max_fail_time": "30m"}, "fail", 2 * 125),
        (RERUN, "hang", 3 * 360 + RERUNS - 2 * 10),
        (RERUN | IMPATIENT, "hang", 180 - 4 - 10 - 1),
    ],
)
@pytest.mark.mostly_campaign
async def test_a_file_survives_through_its_nodes_reruns_unless_post_job_gives_up(
    settings, effect, minutes
):
    onset = 65 * MINUTE + (10 * MINUTE - 0.001 if effect == "hang" else 0)
    (link,) = bounds(OF_JOBS, settings).transfer.links
    bound = link.file_outage_survived if effect == "fail" else link.file_hang_survived
    assert bound == minutes * MINUTE
    (verdict,) = timers(OF_JOBS, settings | outage(onset, bound, effect)).outages
    assert (verdict.entity, verdict.longest_survived) == ("file", bound)
    for length, loses in ((bound, False), (bound + 20 * MINUTE, True)):  # the polls of two reruns
        run = await soak(OF_JOBS, settings | outage(onset, length, effect))
        assert bool(run.metrics["file.lost"]) == loses


@pytest.mark.parametrize(
    "fault", [{"target": "fts"}, {"target": "A", "affects": ["storage", "compute"]}]
)
def test_no_rerun_is_counted_on_in_an_outage_that_stops_fts_or_the_jobs(fault):
    (verdict,) = timers(OF_JOBS, RERUN | {"faults": [fault]}).outages
    assert verdict.longest_survived == 2 * 125 * MINUTE


async def test_an_outage_is_worst_just_before_a_poll_when_the_cooloff_is_defeated():
    settings = {"daemons.asynch_transfer.pick_up_retry": True}
    bound = bounds(BARE, settings).transfer.links[0].outage_survived
    assert bound == (1 + 5) * MINUTE
    assert await lost(BARE, settings | outage(69 * MINUTE, bound)) == 0
    assert await lost(BARE, settings | outage(69 * MINUTE, bound + 1)) > 0


async def test_an_outage_of_dbs_is_survived_until_the_last_attempt_starts():
    scenario = {"transfers": [{"state": "DONE", "at": "1h"}]}
    settings = {"daemons.dbs_publisher.files_per_block": 1, "retry.publication.cooloff": "25m"}
    bound = bounds(scenario, settings).publication.outage_survived
    assert bound == 3 * 30 * MINUTE
    for extra, losses in ((0, 0), (1, 1)):
        fault = outage(HOUR, bound + extra, target="dbs")
        assert await lost(scenario, settings | fault, "publication") == losses


@pytest.mark.parametrize(("timeout", "warned"), [("4h44m", True), ("4h45m", False)])
async def test_post_job_kills_a_transfer_just_when_check_warns_of_it(timeout, warned):
    settings = {"grid.fts.failure_rate": 1, "daemons.post_job.timeout": timeout}
    codes = [warning.code for warning in timers(OF_JOBS, settings).warnings]
    assert (WarningCode.STAGE_OUT_TOO_LONG in codes) == warned
    assert ("KILLED" in (await soak(OF_JOBS, settings)).states["transfer"]) == warned


@pytest.mark.parametrize(
    ("scenario", "key", "short", "enough"),
    [
        (OF_JOBS, "daemons.post_job.timeout", "4h9m", "4h11m"),
        (BARE | {"transfers": [ENDS]}, "until", "4h9m59s", "4h10m"),
    ],
)
async def test_an_attempt_that_is_said_never_to_happen_does_not(scenario, key, short, enough):
    for limit, attempts in ((short, 2), (enough, 3)):
        settings = {key: limit} | outage(0, 9 * HOUR)
        codes = [warning.code for warning in timers(scenario, settings).warnings]
        assert (WarningCode.UNREACHABLE in codes) == (attempts == 2)
        assert max(ages(await soak(scenario, settings), "transfer", "ACQUIRED")) == attempts


async def test_a_node_waits_out_its_cooloffs_to_the_next_poll():
    scenario = {"tasks": [{"jobs": 1, "failure_rate": 1}]}
    settings = {"retry.node.cooloff": "7m", "daemons.dagman.interval": "5m"}
    settings |= {"daemons.post_job.interval": "5m"}
    attempts = bounds(scenario, settings).node.timelines[0].attempts
    assert [each.earliest / MINUTE for each in attempts] == [0, 10, 10 + 15]
    metrics = (await soak(scenario, settings)).metrics
    assert [metrics[f"node.cooloff.{how}"] / MINUTE for how in ("min", "max")] == [10, 15]


def drawn(seed):
    """A scenario whose polls, timeouts and waits collide, and its random source."""
    draw = random.Random(seed)
    pick = draw.choice
    intervals = pick([("1m", "5m", "10m"), ("0s", "1m", "2m"), ("0s", "45s", "3m", "7m", "11m")])
    names = (*ASO, "post_job", "job_wrapper", "dbs_publisher")
    settings = {f"daemons.{name}.interval": pick(intervals) for name in names}
    for entity in ("transfer", "publication"):
        settings[f"retry.{entity}"] = {
            "cooloff": pick(["0s", "90s", "10m", "17m", "1h"]),
            "backoff": pick(["fixed", "linear", "exponential", "wmagent-squared"]),
            "jitter": pick([0, 0, 0.3]),
            "cap": pick(["never", "40m"]),
            "max_attempts": draw.randint(1, 5),
            "overrides": pick([[], [{"error": "reset", "cooloff": "33m", "max_attempts": 4}]]),
        }
    settings |= {
        "seed": seed,
        "grid.fts.duration": pick(["0s", "1m", "10m", "13m20s", {"uniform": {"max": "25m"}}]),
        "daemons.asynch_transfer.pick_up_retry": draw.random() < 0.15,
        "daemons.fts_monitor.timeout": pick(["26m", "1h", "6h", "never"]),
        "daemons.fts_monitor.cancel_on_timeout": pick([True, False]),
        "daemons.reporter.retry_timeouts": pick([True, False]),
        "daemons.post_job.timeout": pick(["50m", "2h", "311m", "24h", "never"]),
        "daemons.post_job.defer_while_waiting": pick([True, False]),
        "daemons.job_wrapper.injection_failure_rate": pick([0, 0.5]),
        "daemons.dbs_publisher.files_per_block": pick([1, 3]),
        "daemons.dbs_publisher.max_wait": "5m",
        "safeguards.overwrite": draw.random() < 0.8,
    }
    gap, work = pick([60, 97]), {"publish": True}
    if pick([True, False]):
        task = TASK | work | {"jobs": 12, "release_every": f"{gap}s", "runtime": "45m"}
        return OF_JOBS | {"tasks": [task]}, settings, draw
    stream = ENDS | work | {"count": 12, "rate": f"1/{gap}s", "at": "50m"}
    return BARE | {"transfers": [stream]}, settings, draw


def within(values, low, high):
    return all(low <= value and (high is None or value <= high) for value in values)


async def hold_every_bound(seed):
    scenario, settings, draw = drawn(seed)
    period = bounds(scenario, settings)
    transfer, (link,) = period.transfer, period.transfer.links

    run = await soak(scenario, settings | {"grid.fts.failure_rate": 1})
    if len(transfer.timelines) == 1:
        starts = ages(run, "transfer", "ACQUIRED")
        for each in transfer.timelines[0].attempts:
            assert within(starts[each.attempt], each.earliest, each.latest)
    for times in ages(run, "transfer", "FAILED").values():
        assert within(times, 0, link.stage_out)
    for times in ages(run, "transfer", "KILLED").values():
        assert within(times, transfer.post_job.earliest_kill, transfer.post_job.latest_kill)
        assert link.stage_out >= transfer.post_job.earliest_kill

    jam = {"grid.fts.slots_per_link": 2, "grid.fts.duration": {"exponential": {"mean": "20m"}}}
    run = await soak(scenario, settings | jam | {"grid.fts.failure_rate": 1})
    for times in ages(run, "transfer", "FAILED").values():
        assert within(times, 0, link.stage_out_stalled)

    for entity, bound, effect, target in (
        ("transfer", link.outage_survived, "fail", "B"),
        ("transfer", link.hang_survived, "hang", "B"),
        ("publication", period.publication.outage_survived, "fail", "dbs"),
    ):
        if bound != 0:
            onset = draw.randint(55, 75) * MINUTE - draw.choice([0, 0, 0.001, 21])
            fault = outage(onset, bound or 40 * HOUR, effect, target)
            states = (await soak(scenario, settings | fault)).states[entity]
            assert set(states) <= {"DONE", "PUBLISHED"}, (entity, effect)


@pytest.mark.parametrize("seed", quick_slice(range(3)))
async def test_every_bound_holds_under_random_settings(seed):
    await hold_every_bound(seed)
