"""Each kind of report in Chromium: its charts stand alone, and it loses nothing on paper."""

import re
import shlex
import subprocess
from collections import Counter
from contextlib import chdir, contextmanager
from pathlib import Path

import pytest
from playwright.sync_api import expect
from support import fts_logs
from support.browser import chromium, drawn
from support.commands import ask, run, scenario_file
from support.fleets import program

pytestmark = [pytest.mark.campaign, pytest.mark.xdist_group("reports")]

COOLOFF, ATTEMPTS = "retry.transfer.cooloff", "retry.transfer.max_attempts"
YEARS = """
until = "1000d"
sites = [{ name = "T2_A_Site_With_A_Long_Name_{1-4}" }]
transfers = [{ rate = "2/d", for = "990d", destination = "T2_A_Site_With_A_Long_Name_1" }]
faults = [
    { name = "weekly-maintenance", target = "T2_*", every = "7d", duration = "8h" },
    { name = "the-power-cut", target = "fts", at = "100d", duration = "2d" },
    { name = "the-second-power-cut", target = "fts", at = "103d", duration = "2d" },
]
"""
OUTAGE = """
expect = "file.lost.share < 30%"
transfers = [{ destination = "B", rate = "1/h", count = 20, publish = false }]
faults = [{ name = "down", target = "B", at = "4h50m", duration = "10h" }]
grid.fts = { duration = { uniform = { min = "5m", max = "50m" } }, failure_rate = 0.1 }
"""
SPACED = "faults.down.error=two  spaces"


def demo():
    run("soak", "demo")


def years():
    run("soak", scenario_file(YEARS), status=(0, 4))


def imported():
    run("import", fts_logs.write_log(fts_logs.Model().log()), "-o", "week.toml", db=None)
    run("soak", "week.toml", "--set", f"{COOLOFF}=2h", status=(0, 3, 4))


def sweep():
    varied = "--vary", f"{COOLOFF}=2h,1h,4h,8h,30m,15m,12h,6h", "--vary", f"{ATTEMPTS}=3,2"
    metrics = "file.latency.mean", "file.latency.p95", "fts.submissions", "transfer.attempts.mean"
    shown = [word for name in metrics for word in ("--metric", name)]
    same = "--set", SPACED, "--seeds", 2, "--engine", "daemons", "--jobs", 1
    run("sweep", scenario_file(OUTAGE), *varied, *shown, *same)


def tuning():
    varied = "--vary", f"{COOLOFF}=30m..8h", "--vary", f"{ATTEMPTS}=2..6"
    aims = "--minimize", "file.latency.mean", "--minimize", "fts.submissions"
    few = "--budget", 30, "--seeds", 2, "--jobs", 1
    run("tune", scenario_file(OUTAGE), *varied, *aims, "--require", "file.lost.share < 30%", *few)


KINDS = [demo, years, imported, sweep, tuning]


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    """Opens the report of a kind, which is made once."""
    folders = {}

    @contextmanager
    def open_report(kind):
        if kind not in folders:
            with chdir(folder := tmp_path_factory.mktemp(kind.__name__)):
                kind()
                run("report", "-o", "r.html")
            folders[kind] = folder
        with chromium((folders[kind] / "r.html").as_uri()) as page:
            drawn(page)
            yield page

    return open_report


# The texts of one plot that overlap each other, or reach beyond it.
CLASHES = """() => [...document.querySelectorAll(".plot")].flatMap((plot) => {
  const edge = plot.querySelector(".main-svg").getBoundingClientRect();
  const texts = [...plot.querySelectorAll("svg text")].filter((each) => each.textContent.trim());
  const slanted = (each) => /rotate\\((?!0|-90)/.test(each.getAttribute("transform") ?? "");
  const boxes = texts.map((each) => each.getBoundingClientRect());
  const overlap = (a, b) => Math.min(a.right, b.right) - Math.max(a.left, b.left) > 1
    && Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top) > 3;
  const outside = (box) => box.left < edge.left - 1 || box.right > edge.right + 1
    || box.top < edge.top - 1 || box.bottom > edge.bottom + 1;
  return texts.flatMap((text, n) => [
    ...(outside(boxes[n]) ? [[plot.id, text.textContent, "outside"]] : []),
    ...texts.slice(0, n)
      .filter((other, m) => !(slanted(text) && slanted(other)) && overlap(boxes[n], boxes[m]))
      .map((other) => [plot.id, text.textContent, other.textContent]),
  ]);
})"""
FITTED = """() => [...document.querySelectorAll(".plot")].every(
  (plot) => plot.drawn === plot.parentElement.clientWidth + plot.dataset.figure)"""
# For each plot that is wider than its frame: what the frame says, and whether the heading fits.
SCROLLING = """() => [...document.querySelectorAll(".frame")]
  .filter((frame) => frame.scrollWidth > frame.clientWidth)
  .map((frame) => [
    getComputedStyle(frame, "::before").content,
    frame.querySelector(".gtitle").getBoundingClientRect().right
      <= frame.getBoundingClientRect().right,
  ])"""
# The short words in tables that are split between two lines.
SPLIT_WORDS = """() => [...document.querySelectorAll("tbody")].flatMap((body) => {
  const texts = document.createTreeWalker(body, NodeFilter.SHOW_TEXT), split = [];
  while (texts.nextNode()) {
    for (const word of texts.currentNode.data.matchAll(/(?<!\\S)([\\w.=*]|->){2,20}(?!\\S)/g)) {
      const range = new Range();
      range.setStart(texts.currentNode, word.index);
      range.setEnd(texts.currentNode, word.index + word[0].length);
      if (range.getClientRects().length > 1) split.push(word[0]);
    }
  }
  return split;
})"""
OPEN = "(all, open) => all.forEach((each) => each.open = open)"


@pytest.mark.parametrize("kind", KINDS)
def test_every_chart_has_its_titles_and_no_text_is_hidden_at_any_width(opened, kind):
    with opened(kind) as page:
        plots = page.locator(".plot").count()
        assert plots > 2
        for title in ("gtitle", "xtitle", "ytitle"):
            assert page.locator(f".plot .{title}", has_text=re.compile(r"\w")).count() == plots
        for width in (1280, 900, 390):
            page.set_viewport_size({"width": width, "height": 900})
            page.wait_for_function(FITTED)
            assert page.evaluate(CLASHES) == [], width
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            for tab in page.locator("nav a").all():
                expect(tab).to_be_in_viewport(ratio=1)


@pytest.mark.parametrize("kind", [demo, years])
def test_the_means_over_time_are_high_enough_to_read_whatever_the_peaks(opened, kind):
    heights = """plots => plots.map((plot) => Math.max(
      ...[...plot.querySelectorAll(".js-fill")].map((area) => area.getBBox().height)))"""
    with opened(kind) as page:
        plots = page.locator(".plot", has_text="peak of all")
        assert min(plots.evaluate_all(heights)) > 50


def test_a_heat_map_that_is_wider_than_the_window_says_so_and_keeps_its_heading_in_view(opened):
    with opened(sweep) as page:
        assert page.evaluate(SCROLLING) == []
        page.set_viewport_size({"width": 390, "height": 900})
        page.wait_for_function(FITTED)
        heat_maps = page.locator("[id^=plot-heat]").count()
        cue = '"Scroll sideways to see all of this chart →"'
        assert page.evaluate(SCROLLING) == [[cue, True]] * heat_maps


@pytest.mark.parametrize("kind", KINDS)
def test_no_short_value_in_a_table_is_split_between_lines(opened, kind):
    with opened(kind) as page:
        page.locator("details").evaluate_all(OPEN, True)
        for width in (1280, 900, 390):
            page.set_viewport_size({"width": width, "height": 900})
            assert page.evaluate(SPLIT_WORDS) == [], width


@pytest.mark.parametrize("kind", KINDS)
def test_a_table_shows_all_its_rows_or_says_how_many_it_has(opened, kind):
    cut_off = "boxes => boxes.filter((box) => box.scrollHeight > box.clientHeight + 1).length"
    with opened(kind) as page:
        for width in (1280, 390):
            page.set_viewport_size({"width": width, "height": 900})
            assert page.locator(".scrolls").evaluate_all(cut_off) == 0
        for table in page.locator(".long").all():
            rows = table.locator("tbody tr").count()
            if table.locator("tbody tr:visible").count() < rows:
                assert rows > 15
                table.get_by_text(f"Show all {rows} rows").click()
            expect(table.locator("tbody tr:visible")).to_have_count(rows)


def printed(page):
    """The text of its printout on A4, with a form feed after each sheet."""
    page.pdf(path="r.pdf", format="A4")
    page.wait_for_function(FITTED)  # and the screen is as it was
    subprocess.run([program("pdftotext", "poppler-utils"), "-raw", "r.pdf"], check=True)
    return Path("r.txt").read_text(encoding="utf-8")


def figures_in(text):
    return Counter(re.findall(r"\d[\d.,]*\d|\d", text))


@pytest.mark.parametrize("kind", KINDS)
def test_a_printout_on_a4_has_every_figure_of_the_tables_and_every_command_and_chart(opened, kind):
    with opened(kind) as page:
        page.locator("details").evaluate_all(OPEN, True)
        cells = page.locator("tbody :is(th, td):not(:has(.command, code))").all_inner_texts()
        commands = page.locator(".command").all_inner_texts()
        axes = page.locator(".plot .xtitle").all_text_contents()
        page.locator("details").evaluate_all(OPEN, False)
        on_paper = printed(page)
    words = " ".join(cells).split()
    may_wrap = [word for word in words if len(word) > 24]  # hashes and paths
    figures = figures_in(" ".join(word for word in words if word not in may_wrap))
    assert len(figures) > 10
    assert figures - figures_in(on_paper) == Counter()
    unspaced = "".join(on_paper.split())
    for text, times in Counter(
        "".join(each.split()) for each in commands + axes + may_wrap
    ).items():
        assert unspaced.count(text) >= times, text


def test_the_default_settings_are_printed_in_full_on_a_few_sheets(opened):
    with opened(imported) as page:
        rows = page.locator("#defaults tbody tr").all_text_contents()
        _, defaults = printed(page).split("settings that have their default")
    unspaced = "".join(defaults.split())
    assert len(rows) > 100
    assert [row for row in rows if "".join(row.split()) not in unspaced] == []
    assert defaults.count("\f") <= 3


def test_a_sweeps_values_are_drawn_in_order_and_times_that_leave_out_losses_are_marked(opened):
    with opened(sweep) as page:
        in_order = ["15m", "30m", "1h", "2h", "4h", "6h", "8h", "12h"]
        for plot in ("#plot-curves-1", "#plot-heat-1"):
            assert [*filter(None, page.locator(f"{plot} .xtick").all_text_contents())] == in_order
        # Three attempts 15 minutes apart lose most of the files that meet the outage.
        expect(page.locator("#plot-heat-1 .heatmap-label").nth(8)).to_contain_text("†")


def test_a_copied_replay_command_gives_its_digest_in_the_folder_that_the_page_names(opened):
    with opened(sweep) as page:
        page.locator("#replay").get_by_text("Show all 16 rows").click()
        row = page.locator("#replay tbody tr").last
        row.locator(".command").click()
        copied = page.evaluate("getSelection().toString()")
        folder = page.locator("#replay p .command").inner_text()
        digest = row.locator("td").last.inner_text()
    _, *arguments = shlex.split(copied)
    assert SPACED in arguments
    with chdir(folder):
        assert ask(*arguments, db="replay.db", status=(0, 3))["digest"] == digest


def test_an_imported_run_shows_what_was_measured_before_all_other_tables(opened):
    with opened(imported) as page:
        expect(page.locator("section").nth(1)).to_have_id("measured")
        expect(page.locator("#measured h2")).to_contain_text("written under other settings")
