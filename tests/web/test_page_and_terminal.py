"""A run's pages say what its command says, and every name and cause on them leads somewhere."""

import re
from html import unescape
from operator import itemgetter
from pathlib import Path
from urllib.parse import urlencode

import pytest
from support import ROOT, query, servers
from support.commands import ask, run, scenario_file
from support.html import Page, visitor

INCIDENTS = (ROOT / "docs/guides/faults.md").read_text().partition("## Incidents")[2]
WRONG = {
    row[1]: re.findall(r"`(\S+=\S+)`", row[0])
    for row in re.finditer(r"^\| \[?`([\w-]+)`.*", INCIDENTS, re.MULTILINE)
}


def words(text):
    return re.findall(r"[\w%]+(?:[.,/]\w+)*", text.lower())


def is_within(line, shown):
    """Whether its words are on the page in that order, with hardly any others between them."""
    return re.search(r"(?: \S+){0,3}? ".join(map(re.escape, words(line))), shown)


def assert_backticks_became_code(said, page):
    """Returns what the terminal has in backticks."""
    quoted = set(re.findall("`(.+?)`", " ".join(said.split())))
    assert quoted <= set(map(unescape, re.findall("<code[^>]*>(.*?)</code>", page.html)))
    assert [name for name, text in page.sections.items() if "`" in text] == []
    return quoted


@pytest.mark.parametrize("name", WRONG)
@pytest.mark.mostly_campaign
def test_the_page_of_an_incident_has_every_line_of_the_terminal(name, monkeypatch):
    monkeypatch.setenv("COLUMNS", "1000")
    changes = [word for change in WRONG[name] for word in ("--set", change)]
    headline, *lines, last = run("soak", name, *changes, status=3).stdout.splitlines()
    page = visitor()("")
    assert 'class="card verdict bad"' in page.html
    assert words(page.text("verdict"))[: len(words(headline))] == words(headline)
    shown = " ".join(words(" ".join([*page.sections.values(), *map(" ".join, page.rows)])))
    labels = r"^(Note:|Expectations$| +(next|chain|such as|remedy|holds up) )"
    # A violation's history is on the timeline that the page links to.
    lines = [line for line in lines if not re.match(r" +(\d+d \d\d:|\(\d+ earlier )", line)]
    assert [line for line in lines if not is_within(re.sub(labels, "", line), shown)] == []
    assert last.split()[-1] in page.text("summary")
    assert_backticks_became_code("\n".join(lines), page)


def test_one_failure_in_2501_is_not_rounded_away():
    source = """
    expect = "transfer.DONE.share >= 100%"
    transfers = [{ count = 2500, state = "DONE", publish = false }, { state = "FAILED" }]
    """
    said = run("soak", scenario_file(source), status=3).stdout
    for text in (said, visitor()("").text("verdict")):
        assert re.search(r">= 100%\s+99\.96%", text)
        assert "0.04%" in text


@pytest.fixture
def _midway():
    run("soak", "demo", "--until", "100m", status=4)


@pytest.mark.usefixtures("_midway")
def test_search_finds_every_kind_of_name_and_id():
    names = {id_ for (id_,) in query("t.db", "SELECT min(id) FROM history GROUP BY entity")}
    shown = {"files WHERE attempts": "id user destination", "jobs": "site queue task"}
    for view, columns in shown.items():
        for column in columns.split():
            rows = query("t.db", f"SELECT DISTINCT {column} FROM {view} ORDER BY 1 DESC LIMIT 5")
            names.update(name for (name,) in rows if name)
    names |= {"relval-zmm/GenSim", "mit-storage", "/Muon/Run2024C-v1/RAW", "retry_manager"}
    names |= {"retry.transfer.cooloff", "outage of T2_US_MIT", "RETRY", ask("status")["digest"]}
    get = visitor()

    def is_found(name):
        sections = get(f"find?{urlencode({'id': name})}").sections
        return "Nothing in this run" not in sections.get("found", "")

    assert [name for name in sorted(names) if not is_found(name)] == []
    assert not is_found("relval-zmm/Nothing")


@pytest.mark.usefixtures("_midway")
def test_each_cause_links_to_all_its_rows(monkeypatch):
    monkeypatch.setattr("gridfleet.web.pages.routes.PAGE_SIZE", 1000)
    get, groups = visitor(), ask("why")["groups"]
    counts = [n for each in groups for key in ("counts", "holds_up") for n in each[key].values()]
    links = [link for link in get("why").links if link.startswith("cause?")]
    assert len(groups) > 2
    assert [len(get(link).rows) - 1 for link in links] == counts


@pytest.mark.parametrize("path", ["nothing", "no/such/page", "timeline?entity=request&id=nothing"])
def test_an_unknown_path_or_request_gets_the_pages_own_refusal(path):
    run("init", scenario_file(""))
    reply = servers.client().get(f"/{path}", headers={"Accept": "text/html"})
    assert reply.status_code == 404
    assert Page(reply.text).text(None).startswith("Not found")


# B is down for good, so its file is lost. The file to C arrives.
HALF_LOST = """
sites = [{ name = "A" }, { name = "B" }, { name = "C" }, { name = "IDLE", slots = 0 }]
transfers = [{ source = "A", destination = "B" }, { source = "A", destination = "C" }]
faults = [{ name = "down", target = "B", duration = "9d" }]
"""
FEW = "--vary", "retry.transfer.cooloff=1h,2h", "--seeds", 2, "--jobs", 1


def verdict_of_report():
    run("report", "-o", "r.html")
    html = Path("r.html").read_text(encoding="utf-8")
    return re.search(r'class="card verdict (\w+)"', html)[1], Page(html).text("verdict")


@pytest.mark.parametrize("command", [("soak",), ("sweep", *FEW), ("tune", *FEW)], ids=itemgetter(0))
@pytest.mark.parametrize("expect", ["file.latency.max < 1h", "file[destination=C].lost.share < 1%"])
@pytest.mark.mostly_campaign
def test_a_loss_that_the_expectations_do_not_cover_is_never_green(command, expect):
    said = run(command[0], scenario_file(f'expect = "{expect}"{HALF_LOST}'), *command[1:]).stdout
    tone, shown = verdict_of_report()
    assert tone == "warn"
    for text in (" ".join(said.split()), shown):
        assert re.search(r"los(t|es)( as much as)? 50% of (its|the) files", text)


@pytest.mark.parametrize("command", ["sweep", "tune"])
@pytest.mark.parametrize("target", ["IDLE", "A->IDLE"])
def test_an_answer_whose_fault_meets_no_work_is_not_green(command, target):
    source = scenario_file(f'expect = "file.lost.share < 1%"{HALF_LOST}')
    run(command, source, "--set", f"faults.down.target={target}", *FEW)
    tone, shown = verdict_of_report()
    assert (tone, shown.count("The fault down tests nothing, since no work uses IDLE.")) == (
        "warn",
        1,
    )


@pytest.mark.parametrize("command", ["sweep", "tune"])
def test_what_an_answer_has_in_backticks_is_code_in_its_report(command):
    rare = "--set", 'faults.down.every={ exponential = { mean = "100d" } }'
    said = run(command, scenario_file(HALF_LOST), *rare, *FEW, status=(0, 3)).stdout
    run("report", "-o", "r.html")
    assert assert_backticks_became_code(said, Page(Path("r.html").read_text(encoding="utf-8")))


def test_a_remedys_command_is_code_and_a_name_in_it_stays_text():
    name = "<img src=x>a`b"
    run("soak", scenario_file({"tasks": [{"name": name, "jobs": 1, "failure_rate": 1}]}))
    page = visitor()(f"timeline?{urlencode({'entity': 'node', 'id': f'{name}/1'})}")
    assert f">gridfleet task resubmit '{name}'</code>" in unescape(page.html)
    assert "img" not in page.tags


def test_a_percentile_of_latency_is_not_met_by_files_that_never_arrive():
    asked = scenario_file(HALF_LOST), *FEW, "--require", "file.latency.p95 < 1d"
    assert "limited by file.lost.share < 5%" in " ".join(
        run("tune", *asked, status=3).stdout.split()
    )


def test_a_long_table_of_tasks_begins_with_those_that_failed():
    tasks = [{"name": "good", "count": 60, "state": "DONE"}, {"name": "bad", "state": "FAILED"}]
    run("init", scenario_file({"tasks": [each | {"jobs": 1} for each in tasks]}))
    assert visitor()("").row("bad")["failure"] == "1"
