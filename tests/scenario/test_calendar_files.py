"""A recorded calendar gives the same windows however it was saved, or says what is wrong."""

from pathlib import Path

import pytest
from support.commands import ask, run, scenario_file

from gridfleet.common.errors import BadInput
from gridfleet.common.units import HOUR, NEVER
from gridfleet.scenario.loader import load_scenario

HEADER = "site,start,end,affects\n"


def source(text, **keys):
    Path("out.csv").write_text(text)
    return {
        "transfers": [{"source": "T1_A", "destination": "T2_B", "at": "12d15h", "publish": False}],
        "faults": [{"name": "osg", "calendar": "out.csv", "start": "2024-03-01"} | keys],
    }


def hours(text, **keys):
    calendars = load_scenario(source(text, **keys)).scenario.calendars
    return {
        (each.fault.target, *(each.fault.affects or ())): [
            (start / HOUR, end / HOUR) for start, end in each.between(0, NEVER)
        ]
        for each in calendars
    }


@pytest.mark.parametrize(
    "text",
    [
        "site,start,end\nT2_B,2024-03-02 06:00:00+00:00,2024-03-13T18:00Z",
        "site,start,end\nt2_b_disk,2024-03-02 00:00-06:00,2024-03-13 20:00 GMT+2",
        "Outages\n\nEnd;Site;Start (UTC);Note\n13.03.2024 18:00;T2_B;02.03.2024 06:00;a, b\n;;;",
        "site,start,end\nT2_B,3/2/24 6:00 AM,3/13/24 6:00 PM",
        "site,start,end\nT2_B,02/03/2024 06:00,13/03/2024 18:00",
        "site,start,end\nT2_B,2024/03/02 06:00,13/03/2024 18:00",
        'site,start,end\nT2_B,"Mar 2, 2024 06:00 +0000",13-Mar-2024 18:00 UTC',
        "site;start;end\nT2_B;45353,25;45364,75",
        "site,start,end\nT2_B,1709359200,1710352800000",
    ],
)
def test_every_spelling_of_a_window_gives_the_same_times(text):
    assert hours(text) == {("T2_B",): [(24 + 6, 12 * 24 + 18)]}


ROWS = f"""{HEADER}\
T2_B,2024-02-01,2024-02-02,storage
T2_B,2024-02-29,2024-03-02,Storage
T2_B,2024-03-01 12:00,2024-03-03,both
T1_A,2024-03-05,2024-03-06,compute
T2_Z,2024-03-05,2024-03-06,storage
"""


def test_rows_are_cut_at_the_start_merged_and_kept_to_the_sites_and_parts_asked_for():
    assert hours(ROWS) == {
        ("T2_B", "storage"): [(0, 48)],
        ("T2_B", "compute"): [(12, 48)],
        ("T1_A", "compute"): [(96, 120)],
    }
    assert hours(ROWS, affects="storage") == {("T2_B", "storage"): [(0, 48)]}
    assert hours(ROWS, target="T1_*") == {("T1_A", "compute"): [(96, 120)]}
    assert hours(ROWS, kind="storage-full") == {("T2_B",): [(0, 48)]}


def test_a_notice_counts_the_rows_that_are_left_out():
    notices = " ".join(load_scenario(source(ROWS, affects="storage")).notices)
    assert "2 windows from 2024-03-01 00:00 UTC on, at T2_B" in notices
    assert "1 row for other sites (T2_Z), 1 row not for storage, 1 row over by then" in notices


@pytest.mark.parametrize("zone", ["CET", "UTC+2", "local time", "Europe/Zurich"])
def test_a_time_zone_in_a_heading_is_not_taken_for_utc(zone):
    with pytest.raises(BadInput, match="a time zone in a heading is not applied"):
        hours(f"site,start ({zone}),end\nT2_B,2024-03-02 10:00,2024-03-03 10:00")


def test_a_run_keeps_the_rows_and_needs_the_file_no_more():
    text = f"{HEADER}T2_B,2024-03-13,2024-03-15,"
    run("soak", scenario_file(source(text)), "--until", "1d", status=4)
    Path("out.csv").unlink()
    assert ask("soak", "--resume")["states"]["transfer"] == {"FAILED": 1}


GOOD = "T2_B,2024-03-02,2024-03-03,\n"


@pytest.mark.parametrize(
    ("rows", "keys", "message"),
    [
        (f"{GOOD}T2_B,2024-03-05,2024-03-04,", {}, "out.csv: row 3: end: .* is before the start"),
        ("T2_B,2024-03-05,,", {}, "out.csv: row 2: end: is empty"),
        ("T2_B,March 2024,2024-04-01,", {}, "row 2: start: 'March 2024' is no date"),
        ("T2_B,03/04/2024,03/05/2024,", {}, "row 2: start: .* the day or the month first"),
        ("T2_B,03/14/2024,15/03/2024,", {}, "row 2: start: .* has the month first, and"),
        ("T2_B,2024-03-05 10:00 CST,2024-03-06,", {}, "row 2: start: CST names no single time"),
        ("T2_B,2024-03-05,2024-03-06,tape", {}, "row 2: affects: 'tape' is not storage"),
        ("T2_Z,2024-03-05,2024-03-06,", {}, "out.csv: has no row for .*T1_A, only for T2_Z"),
        pytest.param(GOOD * 100_000, {}, "out.csv: has more than the limit of 100,000", id="long"),
        (GOOD, {"start": "2025-01-01"}, "start: .* from 2024-03-02 to 2024-03-03"),
        (GOOD, {"start": None}, "start: is required"),
        (GOOD, {"duration": "1h"}, "duration: has no effect"),
        (GOOD, {"columns": {"affects": "what"}}, "no column is called 'what'"),
        (GOOD, {"target": "fts"}, "calendar: has no effect"),
    ],
)
def test_a_bad_calendar_is_refused_with_its_file_and_row_or_its_key(rows, keys, message):
    with pytest.raises(BadInput, match=f"faults.osg.*{message}"):
        load_scenario(source(HEADER + rows, **keys))
