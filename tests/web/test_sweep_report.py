"""A sweep's report: it says what the command says, and its plots are in order."""

from pathlib import Path

import pytest
from support.commands import run
from support.html import Page
from support.sweeps import COOLOFF, ONE_FILE, OUTAGE, sweep, swept

from gridfleet.web.pages.sweeps import in_order


def report():
    run("report", "--db", "r.db", "-o", "r.html", db=None)
    return Page(Path("r.html").read_text())


def test_the_condition_is_along_x_and_values_are_in_order_whatever_was_typed():
    varied = "--vary", f"{COOLOFF}=2h,30m,5h", "--vary", f"{OUTAGE}=8h,3h", "--by", OUTAGE
    found = swept("s.toml", *varied, "--seeds", 2, "--jobs", 1, "--db", "r.db")
    page = report()
    # The file is lost unless two cooloffs outlast the outage.
    heat = page.figures["heat-1"]
    assert heat["layout"]["xaxis"]["ticktext"] == ["3h", "8h"]
    assert heat["layout"]["yaxis"]["ticktext"] == ["30m", "2h", "5h"]
    assert heat["data"][0]["z"] == [[1, 1], [0, 1], [0, 0]]
    assert page.traces("curves-1")["2h"]["y"] == [0, 1]
    assert page.text("verdict").startswith(f"Best: {COOLOFF}=5h")
    # With an outage of 3h the file needs a third attempt 2h apart, and only a second 5h apart.
    assert page.rows[6][-1].endswith("-1 ± 0")
    first = found["runs"][0]
    assert f"{first['command']} {first['digest']}" in map(" ".join, (r[2:] for r in page.rows))
    assert str(Path.cwd()) in page.text("replay")


def test_the_page_has_every_sentence_that_follows_the_commands_table():
    Path("s.toml").write_text(f'{ONE_FILE}[[faults]]\ntarget = "T2_Unused"')
    arguments = "s.toml", "--vary", f"{COOLOFF}=2h,5h", "--seeds", 1, "--jobs", 1, "--db", "r.db"
    lines = sweep(*arguments).stdout.partition("Row 1: missed")[2].splitlines()
    said = [
        line.removeprefix("! ") for line in lines if "replay" not in line and "soak" not in line
    ]
    assert all(word in " ".join(said) for word in ("T2_Unused", "One seed", "Best")), said
    shown = report().text("verdict")
    assert [line for line in said if line not in shown] == []


@pytest.mark.parametrize(
    "values",
    [
        ["90s", "1h", "1d", "never"],
        ["3", "12", "unlimited"],
        ["0", "0.5%", "0.01", "10%"],
        ["500MB", '"2GB"'],
        ["5/d", "1/h"],
    ],
)
def test_quantities_are_sorted_by_size(values):
    assert in_order(values[::-1]) == values


def test_names_have_no_order():
    assert in_order(["crab-today", "aso-2015"]) is None
