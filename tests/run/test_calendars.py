"""Faults that recur: when their windows are, and what they do to a run."""

import math
import pickle
from itertools import islice

import pytest
from support import scenario, soak
from support.commands import ask, run, scenario_file
from support.fleets import ASO

from gridfleet.common.distributions import Distribution
from gridfleet.common.errors import BadInput
from gridfleet.common.units import DAY, HOUR, MINUTE, NEVER, SECOND, YEAR
from gridfleet.daemons import DAEMONS
from gridfleet.run.fault_injector import FaultInjector
from gridfleet.scenario.loader import load_scenario
from gridfleet.settings.calendars import Outages

SITES = {"sites": [{"name": name} for name in ("T1_A", "T2_B", "T2_C")]}
COPY = {"name": "t", "source": "T2_C", "destination": "T2_B", "publish": False}
RANDOM = {
    "every": {"exponential": {"mean": "110d"}},
    "duration": {"lognormal": {"median": "1d", "sigma": 1.3}},
}


def loaded(*faults, **keys):
    return load_scenario(SITES | {"faults": list(faults)} | keys).scenario


def windows(scenario, count=3):
    return {c.fault.target: list(islice(c.between(0, NEVER), count)) for c in scenario.calendars}


async def soaked(*faults, transfer=COPY, **keys):
    result = await soak(SITES | {"transfers": [transfer], "faults": list(faults)} | keys)
    assert result.summary.violations == []
    return result


@pytest.mark.parametrize(("at", "days"), [({}, (7, 14, 21)), ({"at": "0s"}, (0, 7, 14))])
def test_the_first_window_is_at_the_time_given_or_else_one_period_in(at, days):
    found = windows(loaded({"target": "T2_B", "every": "7d", "duration": "3h"} | at))
    assert found == {"T2_B": [(day * DAY, day * DAY + 3 * HOUR) for day in days]}


def test_windows_that_overlap_merge():
    fault = {"target": "T2_B", "every": "2h", "duration": {"values": ["1h", "3h"]}}
    lengths = [end - start for start, end in windows(loaded(fault), 2000)["T2_B"]]
    assert all(length % (2 * HOUR) == HOUR for length in lengths)
    assert lengths.count(5 * HOUR) / 2000 == pytest.approx(1 / 8, abs=0.025)  # 3h, 3h, then 1h


@pytest.mark.parametrize(("target", "sites"), [("t2_*", 2), ("*", 3), ("T2_*->T1_A", 2)])
def test_each_site_that_matches_has_a_calendar_of_its_own(target, sites):
    found = windows(loaded({"target": target} | RANDOM))
    assert len(set(map(tuple, found.values()))) == sites


def test_a_calendar_depends_on_the_seed_and_not_on_the_policy_or_the_order_of_questions():
    first = loaded({"target": "T2_*"} | RANDOM)
    first.calendars[1].next(9 * YEAR)
    other = loaded({"target": "T2_C"} | RANDOM, retry={"transfer": {"max_attempts": 9}})
    assert windows(other)["T2_C"] == windows(first)["T2_C"]
    assert windows(first.replace(seed=2)) != windows(first)
    assert windows(pickle.loads(pickle.dumps(first))) == windows(first)


def test_work_stands_still_in_each_window_that_hangs_it():
    fault = {"target": "T2_B", "every": "3h", "duration": "1h", "effect": "hang"}
    outages = Outages(loaded(fault).calendars)
    assert outages.finish(0, 8 * HOUR) == 11 * HOUR  # 3h, 2h and 2h of work, then 1h from 10h
    assert outages.hung(0, 11 * HOUR) == 3 * HOUR


async def test_a_steady_stream_loses_the_part_of_each_outage_beyond_the_span_of_its_retries():
    # A copy takes no time, and the second attempt is two hours after the first.
    result = await soaked(
        {"target": "T2_B", "every": "1d", "duration": "8h"},
        transfer=COPY | {"at": "1d30m", "rate": "1/h", "for": "5d"},
        grid={"fts": {"duration": "0s"}},
        retry={"transfer": {"max_attempts": 2, "cooloff": "2h"}},
    )
    assert result.metrics["transfer.FAILED.share"] == pytest.approx((8 - 2) / 24)


async def test_a_slow_link_at_both_ends_slows_a_copy_once():
    result = await soaked({"kind": "slow-link", "target": "T2_*", "factor": 3})
    assert result.times("transfer", to="DONE") == [30 * 60]


async def test_a_crash_with_no_rate_strikes_once_in_each_window():
    crash = {"kind": "crash", "target": "asynch_transfer", "every": "1d", "duration": "12h"}
    result = await soaked(crash, transfer=COPY | {"rate": "1/4h", "for": "3d13h"})
    assert result.metrics["daemon.restarts"] == 3


@pytest.mark.parametrize("bus", [True, False])
@pytest.mark.parametrize("kind", ["down", "duplicate"])
async def test_a_fault_that_recurs_on_daemons_does_not_keep_a_run_going(kind, bus, monkeypatch):
    times, cycle = [], FaultInjector.cycle

    async def watched(self):
        times.append(self.session.now)
        assert self.session.now < 3 * DAY
        return await cycle(self)

    monkeypatch.setattr(FaultInjector, "cycle", watched)
    faults = [
        {"kind": kind, "target": name, "at": at, "every": "1h", "duration": "30m"}
        for name, at in (("reporter", "0s"), ("fts_monitor", "30m"))
    ]
    daemons = {name: {"interval": "10m", "enabled": name in ASO} for name in DAEMONS}
    result = await soaked(*faults, bus={"enabled": bus}, daemons=daemons)
    assert result.summary.finished
    assert times


@pytest.mark.parametrize(
    ("faults", "words"),
    [
        ([{"every": "1h", "duration": "59m", "at": "0s"}], "is down each time"),
        ([{"every": "2h", "at": at} for at in ("0s", "1h")], "is down for good"),
    ],
)
def test_a_daemon_that_windows_never_let_cycle_leaves_the_run_stuck_and_why_says_so(
    faults, words, monkeypatch
):
    monkeypatch.setattr("gridfleet.settings.calendars.MAX_UNBROKEN", 50)
    faults = [{"kind": "down", "target": "reporter"} | each for each in faults]
    source = {"transfers": [COPY], "faults": faults, "daemons": {"reporter": {"interval": "5m"}}}
    assert words in " ".join(run("soak", scenario_file(source), status=4).stdout.split())


def test_why_names_the_site_and_the_end_of_the_window_that_holds():
    fault = {"name": "weekly", "target": "T2_*", "every": "7d", "duration": "3h", "effect": "hang"}
    transfer = COPY | {"source": "T1_A", "at": "21d"}
    source = SITES | {"transfers": [transfer], "faults": [fault], "until": "21d1h"}
    run("soak", scenario_file(source), status=4)
    assert "T2_B is out until 21d3h (fault weekly)" in " ".join(run("why").stdout.split())


def verdict(**fault):
    source = SITES | {"transfers": [COPY], "faults": [{"target": "T2_B"} | fault]}
    (outage,) = ask("check", scenario_file(source), db=None)["outages"]
    return outage


def test_check_gives_the_share_of_windows_that_are_within_the_bound():
    outage = verdict(every="100d", duration={"loguniform": {"min": "1h", "max": "100h"}})
    expected = math.log(outage["longest_survived"] / 3600) / math.log(100)
    assert outage["share_survived"] == pytest.approx(expected, abs=0.001)
    assert not outage["within_bound"]


def test_check_counts_windows_that_merge_as_one():
    # Of the merged windows of 1h, 3h, 5h, ..., which are 1/2, 1/4, 1/8, ... of all, two are short.
    outage = verdict(every="2h", duration={"values": ["1h", "3h"]})
    assert 3 * 3600 < outage["longest_survived"] < 5 * 3600
    assert outage["share_survived"] == pytest.approx(3 / 4, abs=0.015)


@pytest.mark.parametrize(("every", "risks"), [("7d", []), ("4h", ["meeting two of its windows"])])
def test_check_promises_survival_only_if_a_transfer_cannot_meet_two_windows(every, risks):
    outage = verdict(every=every, duration="3h")
    assert (outage["within_bound"], outage["risks"]) == (True, risks)


@pytest.mark.parametrize(
    ("every", "duration", "copy", "lost"),
    [
        ("1h", "5m", "1h", True),  # no copy fits between two windows
        ("2h", "1h", "10m", True),  # the retries keep step with the windows
        ("7d", "3h", "2h", False),  # a long copy meets only one window
        ("4h", "1h", "10m", False),  # the second attempt falls between two
        ("2h", "5m", "1m", False),  # polling puts each attempt five minutes later
    ],
)
def test_check_warns_of_windows_that_every_attempt_can_meet(every, duration, copy, lost):
    source = SITES | {
        "transfers": [COPY],
        "grid": {"fts": {"duration": copy}},
        "faults": [{"target": "T2_B", "at": "0s", "every": every, "duration": duration}],
    }
    warnings = ask("check", scenario_file(source), db=None)["warnings"]
    assert ("outage-not-survived" in [each["code"] for each in warnings]) == lost
    assert ask("soak", scenario_file(source))["metrics"]["file.lost"] == int(lost)


@pytest.mark.parametrize(
    ("written", "quartiles"),
    [
        ('loguniform = { min = "1s", max = "16s" }', (2, 4, 8)),
        ('values = ["9s", "1s", "5s"]', (1, 5, 9)),
        ('quantiles = { min = "1s", median = "4s", max = "100s" }', (2, 4, 20)),
        ('quantiles = { p70 = "9s", p30 = "4s" }', (4, 6, 9)),
        ('quantiles = { min = "0s", "p50.0" = "4s" }', (2, 4, 4)),
    ],
)
def test_a_distribution_has_the_quartiles_that_its_keys_imply(written, quartiles):
    stored = Distribution.model_validate(scenario(written)).model_dump_json()
    quantile = Distribution.model_validate_json(stored).quantile
    assert [quantile(share) / SECOND for share in (0.25, 0.5, 0.75)] == pytest.approx(quartiles)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"every": "0s"}, "every: must be longer than zero"),
        ({"every": {"exponential": {"mean": "0s"}}}, "every: must be longer than zero"),
        ({"every": "1s"}, "every: gives about 315,360,000 windows .* limit is 2,000,000"),
        ({"every": "1d", "duration": "never"}, "duration: a fault that recurs needs one that ends"),
        ({"every": "1d", "kind": "slow-link", "duration": "0s"}, "duration: a fault that recurs"),
        ({"target": "T3_*"}, r"target: 'T3_\*' matches no site"),
        ({"kind": "lost-file", "target": "*", "every": "1d"}, "every: has no effect"),
        ({"windows": [{"site": "T1_A"}]}, "windows.1.site: 'T1_A' is no site of the target"),
        ({"windows": [{"at": "1d"}], "every": "1d"}, "every: has no effect"),
        ({"duration": {"loguniform": {"min": "0s", "max": "1h"}}}, "duration.*min must be above"),
        ({"duration": {"quantiles": {"p10": "2h", "p90": "1h"}}}, "duration.*p10 is above p90"),
        ({"duration": {"quantiles": {"mean": "2h", "max": "3h"}}}, "duration.*is no quantile"),
        ({"duration": {"values": []}}, "duration.values: give from 1 to"),
    ],
)
def test_a_bad_fault_is_refused_with_its_key(keys, message):
    with pytest.raises(BadInput, match=f"faults.f.{message}"):
        loaded({"name": "f", "target": "T2_B"} | keys)


def test_a_short_run_may_have_frequent_windows():
    found = windows(loaded({"target": "T2_B", "every": "1m", "duration": "1s"}, until="1d"), 1)
    assert found == {"T2_B": [(MINUTE, MINUTE + SECOND)]}
