"""A tuning's report says what the command says, and its charts stand alone."""

from contextlib import chdir
from pathlib import Path

import pytest
from support.commands import ask, run, scenario_file
from support.html import Page

COOLOFF, LOST = "retry.transfer.cooloff", "file.lost.share"

# An outage of 10 hours meets ten of twenty files. Six attempts span five cooloffs, so 2h loses
# none. The present 30m loses all but those of the last three hours, and 1h those of the first five.
OUTAGE = """
transfers = [{ destination = "B", rate = "1/h", count = 20, publish = false }]
faults = [{ name = "down", target = "B", at = "4h50m", duration = "10h" }]
grid.fts.duration = "5m"
retry.transfer = { cooloff = "30m", max_attempts = 6 }
"""
BOUNDED = "--require", f"{LOST} < 4%"


def reported(values, *arguments, status=0):
    """The lines that the command prints, and the report."""
    asked = "--vary", f"{COOLOFF}={values}", "--seeds", 2, "--confirm", 8, "--jobs", 1
    text = run("tune", scenario_file(OUTAGE), *asked, *arguments, status=status).stdout
    run("report", "-o", "r.html")
    return [" ".join(line.split()) for line in text.splitlines()], Path("r.html").read_text("utf-8")


@pytest.fixture(scope="module")
def good(tmp_path_factory):
    with chdir(folder := tmp_path_factory.mktemp("tune")):
        return folder, *reported("4h,1h,2h,8h", *BOUNDED)


def assert_says_the_same(lines, html, tone):
    page = Page(html)
    rows = {" ".join(filter(None, row)) for row in page.rows}
    first = next(n for n, line in enumerate(lines) if line.startswith(f"{COOLOFF} 30m "))
    last = next(n for n, line in enumerate(lines) if line.startswith(("Merge this", "To replay")))
    for line in filter(None, lines[first:last]):
        unmarked = " ".join(word for word in line.split() if word not in "✓✗!?")
        assert unmarked in rows or unmarked.removesuffix(".") in page.text("verdict")
    assert f'class="card verdict {tone}"' in html


def test_the_page_has_every_figure_and_remark_of_the_terminal_and_leads_with_the_answer(good):
    folder, lines, html = good
    assert_says_the_same(lines, html, "good")
    page = Page(html)
    assert f"The best is {COOLOFF}=2h." in page.text("verdict")
    assert f"--seed 1000001 Run it in {folder}" in page.text("replay")


@pytest.mark.parametrize(
    ("arguments", "status", "tone", "why"),
    [((), 0, "warn", "loses 25% of the files"), (BOUNDED, 3, "bad", "is limited by")],
)
def test_a_best_policy_that_loses_files_is_not_green(arguments, status, tone, why):
    lines, html = reported("1h", *arguments, status=status)
    assert_says_the_same(lines, html, tone)
    assert why in Page(html).text("verdict")
    assert not any(line.startswith("✓") for line in lines)


def test_the_plots_show_the_trials_the_front_and_the_present_policy_with_values_in_order(good):
    page = Page(good[2])
    traces = page.traces("1")
    assert traces["present"]["x"] == [pytest.approx(35)]
    assert traces["best"]["x"] == traces["front"]["x"][:1] == [0]
    assert traces["mean beyond a bound"]["x"] == [pytest.approx(25)]
    assert traces["mean within the bounds"]["x"] == [0, 0, 0]
    assert page.figures["2"]["layout"]["xaxis"]["ticktext"] == ["1h", "2h", "4h", "8h"]
    assert page.traces("2")["best"]["x"] == [1]


@pytest.mark.campaign
def test_on_the_daemons_it_gives_the_digest_of_its_replay():
    lines, html = reported("2h", "--engine", "daemons", "--set", "transfers.1.count=1")
    command = next(line for line in lines if line.startswith("gridfleet soak"))
    digest = ask(*command.split()[1:], db="replay.db")["digest"]
    assert digest in lines[-1]
    assert digest in Page(html).text("replay")
