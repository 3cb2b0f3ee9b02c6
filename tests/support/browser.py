"""Opens a page in Chromium, and holds it to loading nothing else and complaining of nothing."""

from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from support.fleets import program

QUIET = "--disable-background-networking --disable-component-update --disable-sync --no-first-run"
PATIENCE = 60_000


@contextmanager
def chromium(home, errors=()):
    """The page may ask only for addresses under `home`, and log only these kinds of `errors`."""
    executable = program("chromium", "chromium")
    expect.set_options(timeout=PATIENCE)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable, args=QUIET.split())
        page, asked, complaints = browser.new_page(), [], []
        page.set_default_timeout(PATIENCE)
        page.on("request", lambda request: asked.append(request.url))
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", lambda error: complaints.append(str(error)))
        page.on("dialog", lambda dialog: (complaints.append(dialog.message), dialog.dismiss()))
        page.goto(home)
        yield page
        assert [each for each in complaints if not any(kind in each for kind in errors)] == []
        assert [url for url in asked if not url.startswith(home)] == []


def drawn(page):
    """Waits for every plot, and checks that no name has become markup."""
    expect(page.locator(".pending, .plot:not(:has(.main-svg))")).to_have_count(0)
    assert page.locator("main img, .plot svg a, .plot [data-title*=hare]").count() == 0
