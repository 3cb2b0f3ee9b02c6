"""Served pages in Chromium: they draw, show names as text, follow a run, and show its end."""

import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from playwright.sync_api import expect
from support import servers
from support.browser import PATIENCE, chromium, drawn
from support.commands import ask, init, run, scenario_file
from support.fleets import Live, closed_port, live_scenario
from support.html import ERROR, FAULT, MARKUP, REQUEST, SITE

pytestmark = pytest.mark.campaign

GREEN, RED, AMBER = "rgb(23, 105, 74)", "rgb(165, 42, 35)", "rgb(138, 86, 8)"
SLOW = """
speed = 60
transfers = [{ name = "file", publish = false }]
grid.fts.duration = "10h"
daemons.fts_monitor.timeout = "never"
"""


def copy(source, target):
    with closing(sqlite3.connect(source)) as old, closing(sqlite3.connect(target)) as new:
        old.backup(new)


def hover_text(page, plot, shape):
    page.locator(plot).scroll_into_view_if_needed()
    page.locator(f"{plot} {shape}").first.hover(force=True)
    return page.locator(f"{plot} .hoverlayer")


def test_the_html_report_draws_with_names_as_text_and_loads_nothing_else():
    run("soak", scenario_file(MARKUP))
    run("report", "-o", "r.html")
    with chromium(Path("r.html").absolute().as_uri()) as page:
        drawn(page)
        expect(page.locator("#requests tbody th")).to_have_text(REQUEST)
        expect(page.locator("#plot-slots .legend")).to_contain_text(SITE)
        expect(page.locator("#plot-transfer-under-way .annotation")).to_contain_text(FAULT)
        expect(page.locator("#plot-failed-transfer .ytick")).to_have_text(SITE)
        expect(hover_text(page, "#plot-failed-transfer", ".point")).to_have_text(f"2: {ERROR}")
        expect(hover_text(page, "#plot-slots", ".nsewdrag")).to_contain_text(SITE)


def test_the_served_pages_draw_with_names_as_text_load_nothing_else_and_follow_the_run():
    run("soak", scenario_file(MARKUP), "--until", "1m", status=4)
    copy("t.db", "served.db")
    run("soak", "--resume")
    with servers.serving("served.db") as home, chromium(home) as page:
        page.get_by_role("link", name="Requests").first.click()
        page.get_by_role("link", name=REQUEST).click()
        drawn(page)
        expect(page.locator("h1")).to_have_text(f"request {REQUEST}")
        expect(page.locator("#plot-timeline .ytick")).to_contain_text(REQUEST[:13])
        copy("t.db", "served.db")
        expect(page.locator("#subject")).to_contain_text("normal-archived")  # with no reload
        expect(page.locator("#plot-timeline .ytick")).to_have_count(2)
        page.locator("#tasks a[href*=success]").first.click()
        page.locator("#list tbody a").first.click()
        drawn(page)
        retried = hover_text(page, "#plot-timeline", ".point:has-text('RETRY')")
        expect(retried).to_contain_text(ERROR)


def test_a_live_page_keeps_a_selection_and_the_focus_and_shows_how_the_run_ended():
    scenario = live_scenario(SLOW, ["asynch_transfer", "fts_monitor", "reporter"])
    with Live("up", scenario, "--db", "t.db") as fleet, chromium(servers.url_of(fleet)) as page:
        expect(page.locator("h1")).to_have_text("Running")
        clock, about = page.locator("#clock"), page.locator("#verdict .headline p")

        about.select_text()
        selected = page.evaluate("getSelection().toString()")
        expect(page.locator("#stale")).to_have_text("paused where text is selected")
        expect(clock).to_be_hidden()
        assert page.evaluate("getSelection().toString()") == selected
        page.evaluate("getSelection().removeAllRanges()")
        expect(clock).to_contain_text("live")
        expect(clock).to_be_visible()

        link = page.locator("#pipeline a[href*=transfer]").first
        link.focus()
        before = link.element_handle()
        run("set", "speed=7200")
        page.wait_for_function("link => !link.isConnected", arg=before)
        expect(link).to_be_focused()

        fleet.ends()
        assert fleet.output.startswith("Finished. ")
        expect(page.locator("h1")).to_have_text("Finished")
        expect(page.locator(".banner:visible")).to_contain_text("this page shows how the run ended")
        expect(page.locator(".banner:visible .command")).to_have_text(
            f"gridfleet serve --db {Path('t.db').absolute()}"
        )


def test_a_refused_token_is_told_from_a_server_that_does_not_answer():
    init(SLOW)
    serve = "serve", "--db", "t.db", "--port", closed_port()
    with chromium("about:blank") as blank:
        # Asked for a password, this page gives that one. Asked again, it cancels, as a user would.
        login = {"username": "me", "password": servers.TOKEN}
        page = blank.context.browser.new_page(http_credentials=login)
        banner = page.locator(".banner:visible")
        with Live(*serve, env={"GRIDFLEET_TOKEN": servers.TOKEN}) as server:
            page.goto(servers.url_of(server), timeout=PATIENCE)
            expect(page.locator("#verdict")).to_be_visible()
            expect(banner).to_have_count(0)
        expect(banner).to_contain_text("The server does not answer")
        with Live(*serve, env={"GRIDFLEET_TOKEN": f"another-{servers.TOKEN}"}) as server:
            servers.url_of(server)
            expect(banner).to_contain_text("refuses this page's token")


@pytest.mark.parametrize(
    ("source", "arguments", "headline", "colour"),
    [
        (SLOW, (), "Finished", GREEN),
        (SLOW, ("--until", "1h"), "Unfinished: cut off by its limit", AMBER),
        (SLOW, ("--without", "reporter"), "Unfinished: nothing more can happen", RED),
        (f"{SLOW}grid.fts.failure_rate = 1", (), "Finished, and lost 100% of its files", AMBER),
        ('expect = "transfer.DONE > 0"', (), "No work yet. It missed 1 of 1 expectation", RED),
    ],
)
def test_only_a_good_run_is_green_and_a_stuck_one_is_red(source, arguments, headline, colour):
    said = run("soak", scenario_file(source), *arguments, status=(0, 3, 4)).stdout
    assert said.startswith(f"{headline}. ")
    with servers.serving() as home, chromium(home) as page:
        expect(page.locator("h1")).to_have_text(headline)
        expect(page.locator("h1")).to_have_css("color", colour)
        if colour == RED and arguments:
            expect(page.locator("#why")).to_contain_text("Next to act: a person")


def test_search_and_causes_lead_to_their_rows_and_a_wrong_path_to_the_pages_own_refusal():
    run("soak", "demo", "--until", "100m", status=4)
    (waiting, *_) = ask("why")["groups"]
    with servers.serving() as home, chromium(home, errors=("404",)) as page:
        page.get_by_role("searchbox").fill("relval-zmm/GenSim")
        page.keyboard.press("Enter")
        expect(page.locator("h2")).to_contain_text("Nodes of relval-zmm/GenSim")

        page.get_by_role("link", name="Why").click()
        page.locator(".causes .reason a").first.click()
        count = next(iter(waiting["counts"].values()))
        expect(page.locator("h2")).to_contain_text(f"with this cause {count} in all")

        page.goto(f"{home.rstrip('/')}/no/such/page")
        expect(page.locator("h1")).to_have_text("Not found")
        expect(page.locator("h1")).to_have_css("color", AMBER)
        page.get_by_role("link", name="Overview").click()
        expect(page.locator("h1")).to_contain_text("Unfinished")


def test_no_served_page_hides_a_tab_or_is_wider_than_a_narrow_window():
    run("soak", "demo", "--until", "100m", status=4)
    timeline = "timeline?entity=node&id=higgs-skim/1"
    with servers.serving() as home, chromium(home) as page:
        page.set_viewport_size({"width": 390, "height": 800})
        for path in ("", "requests", "charts", "why", "settings", "list?entity=job", timeline):
            page.goto(f"{home.rstrip('/')}/{path}")
            drawn(page)
            assert page.evaluate("document.documentElement.scrollWidth") <= 390, path
            for tab in page.locator("nav a").all():
                expect(tab).to_be_in_viewport(ratio=1)
