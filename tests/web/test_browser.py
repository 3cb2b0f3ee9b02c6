"""The pages in Chromium: they draw, show names as text, load nothing else, and follow a run."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright
from support import servers
from support.commands import run, scenario_file
from support.fleets import lacks
from support.html import ERROR, FAULT, MARKUP, REQUEST, SITE

QUIET = "--disable-background-networking --disable-component-update --disable-sync --no-first-run"
PATIENCE = 60_000


def in_chromium(visit):
    """`visit` gets the page, and returns the prefix of the only addresses it may have asked."""
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        lacks("Chromium is not installed")
    expect.set_options(timeout=PATIENCE)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=QUIET.split())
        page, asked, complaints = browser.new_page(), [], []
        page.set_default_timeout(PATIENCE)
        page.on("request", lambda request: asked.append(request.url))
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", lambda error: complaints.append(error))
        page.on("dialog", lambda dialog: (complaints.append(dialog.message), dialog.dismiss()))
        home = visit(page)
        assert (complaints, [url for url in asked if not url.startswith(home)]) == ([], [])


def copy(source, target):
    with closing(sqlite3.connect(source)) as old, closing(sqlite3.connect(target)) as new:
        old.backup(new)


def drawn(page):
    expect(page.locator(".pending, .plot:not(:has(.main-svg))")).to_have_count(0)
    assert page.locator("main img, .plot svg a, .plot [data-title*=hare]").count() == 0


def hover_text(page, plot, shape):
    page.locator(plot).scroll_into_view_if_needed()
    page.locator(f"{plot} {shape}").first.hover(force=True)
    return page.locator(f"{plot} .hoverlayer")


def the_report(page):
    page.goto(home := Path("r.html").absolute().as_uri())
    drawn(page)
    expect(page.locator("#requests tbody th")).to_have_text(REQUEST)
    expect(page.locator("#plot-slots .legend")).to_contain_text(SITE)
    expect(page.locator("#plot-transfer-under-way .annotation")).to_contain_text(FAULT)
    expect(page.locator("#plot-failed-transfer .ytick")).to_have_text(SITE)
    expect(hover_text(page, "#plot-failed-transfer", ".point")).to_have_text(f"2: {ERROR}")
    expect(hover_text(page, "#plot-slots", ".nsewdrag")).to_contain_text(SITE)
    return home


def the_server(page):
    with servers.serving("served.db") as home:
        page.goto(f"{home.rstrip('/')}/requests")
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
        expect(hover_text(page, "#plot-timeline", ".point:has-text('RETRY')")).to_contain_text(
            ERROR
        )
        page.goto("about:blank")
    return home


@pytest.mark.campaign
def test_the_html_report_draws_with_names_as_text_and_loads_nothing_else():
    run("soak", scenario_file(MARKUP))
    run("report", "-o", "r.html")
    in_chromium(the_report)


@pytest.mark.campaign
def test_the_served_pages_draw_with_names_as_text_load_nothing_else_and_follow_the_run():
    run("soak", scenario_file(MARKUP), "--until", "1m", status=4)
    copy("t.db", "served.db")
    run("soak", "--resume")
    in_chromium(the_server)
