"""Importing a CSV file of outage windows."""

import random
from datetime import UTC, datetime, timedelta
from pathlib import Path
from statistics import fmean

import pytest
from support.commands import ask, refusal

from gridfleet.common.units import DAY, HOUR, NEVER
from gridfleet.scenario.loader import load_scenario

START = datetime(2024, 1, 1, tzinfo=UTC)


def write(outages, header="site,start,end"):
    """Each outage is a site, its start in days and its length in hours."""
    rows = [
        f"{site},{START + timedelta(day)},{START + timedelta(day, hours=hours)}"
        for site, day, hours in outages
    ]
    Path("o.csv").write_text("\n".join([header, *rows]))


def imported(*options):
    ask("import", "o.csv", *options, db=None)
    return load_scenario("o.toml").scenario


def windows(scenario):
    return {each.fault.target: list(each.between(0, NEVER)) for each in scenario.calendars}


def test_a_weekly_outage_recurs_weekly():
    write([("A", 7 * week, 4) for week in range(5)], "Site Name,Start Time,End Time")
    (fault,) = imported().faults
    assert (fault.every.fixed, fault.duration.fixed) == (7 * DAY, 4 * HOUR)


def test_two_outages_close_together_in_a_long_record_do_not_recur_so_often():
    write([*(("A", 10 * n, 1) for n in range(98)), ("B", 501, 1), ("B", 502, 1)])
    assert imported().faults[1].every.mean == pytest.approx(490 * DAY, rel=0.01)


def test_a_fit_keeps_the_mean_of_a_long_tail():
    draw = random.Random(1)
    hours = [draw.lognormvariate(3, 1.5) for _ in range(60)]
    write(("A", 50 * n, each) for n, each in enumerate(hours))
    assert imported().faults[0].duration.mean == pytest.approx(fmean(hours) * HOUR, rel=0.05)


def test_a_replay_keeps_the_chosen_windows_and_merges_those_that_overlap():
    write([("A", 0, 1), ("A", 2, 30), ("A", 3, 10), ("B", 4, 1), ("B", 9, 1)])
    scenario = imported("--outages", "replay", "--from", "2024-01-02", "--for", "5d")
    assert windows(scenario) == {"A": [(DAY, DAY + 34 * HOUR)], "B": [(3 * DAY, 3 * DAY + HOUR)]}


def test_beside_a_log_outages_are_replayed_on_the_logs_clock():
    write([("cluster", 0, 1), ("cluster", 2, 1), ("elsewhere", 2, 1)])
    job = "1 86400 0 9 1 -1 -1 -1 -1 -1 1 1 1 -1 1 -1 -1 -1"
    Path("log.swf").write_text(f"; UnixStartTime: {START.timestamp():.0f}\n{job}\n")
    assert windows(imported("log.swf")) == {"cluster": [(DAY, DAY + HOUR)]}


def test_an_outage_that_ends_before_it_starts_is_refused_with_its_row():
    write([("A", 0, 1), ("A", 2, -1)])
    assert "o.csv: row 3: end:" in refusal("import", "o.csv", db=None)
