"""The docs are true to the code: generated pages are fresh, links lead somewhere, examples work."""

import json
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT
from support.commands import run

from gridfleet.daemons import DAEMONS
from gridfleet.scenario.expectations import Metric
from gridfleet.scenario.loader import load_scenario

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]
GENERATED = runpy.run_path(str(ROOT / "scripts" / "generate_docs.py"))["PAGES"]
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def read(page):
    return page.read_text(encoding="utf-8")


def blocks(page, language):
    return [text for kind, text in FENCE.findall(read(page)) if kind == language]


def prose(page):
    return FENCE.sub("", read(page))


def links(page):
    targets = re.findall(r"\]\(([^)\s]+)\)", prose(page))
    return [target for target in targets if "://" not in target]


def anchors(page):
    headings = re.findall(r"^#+ (.*)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def save(block, otherwise):
    """A block whose first line is a comment with a file's name is saved under that name."""
    named = re.match(r"# ([\w-]+\.(?:toml|py|csv))\n", block)
    path = Path(named[1] if named else otherwise)
    path.write_text(block, encoding="utf-8")
    return path


@pytest.mark.parametrize("name", GENERATED)
def test_a_generated_page_is_fresh(name):
    assert read(DOCS / "reference" / name) == GENERATED[name](), "run scripts/generate_docs.py"


def test_the_reference_gives_each_retry_policy_its_own_defaults():
    assert re.search(
        r"\| `cooloff` .* `\"1m\"` \| `\"2h\"` \| `\"10m\"` \|", GENERATED["scenario-keys.md"]()
    )


@every_page
def test_every_relative_link_leads_somewhere(page):
    for link in links(page):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_written_pages_stay_within_the_word_limit():
    written = [page for page in PAGES if page.name not in GENERATED]
    assert sum(len(read(page).split()) for page in written) <= 31_000


def test_the_index_lists_every_page():
    listed = {DOCS / link.partition("#")[0] for link in links(DOCS / "README.md")}
    assert set(DOCS.glob("*/*.md")) <= listed


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "toml")], ids=lambda page: page.name
)
def test_every_toml_block_is_a_valid_scenario(page):
    request = {
        "RequestType": "TaskChain",
        "TaskChain": 2,
        "Task1": {"TaskName": "Gen", "RequestNumEvents": 1000},
        "Task2": {"TaskName": "Digi", "InputTask": "Gen"},
    }
    Path("request.json").write_text(json.dumps(request))
    Path("reco.jdf").write_text("[main]\nnum_inputs = 0\nnum_outputs = 0\n[exec-0]\nexec = reco\n")
    for block in blocks(page, "csv"):
        save(block, "example.csv")
    for block in blocks(page, "toml"):
        load_scenario(save(block, "example.toml"))


@pytest.mark.campaign
def test_the_pytest_example_passes_in_a_project_of_its_own():
    page = DOCS / "guides/one-daemon.md"
    (scenario,), (example,) = blocks(page, "toml"), blocks(page, "python")
    save(scenario, "example.toml")
    command = [sys.executable, "-m", "pytest", "-q", str(save(example, "test_example.py"))]
    result = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert result.returncode == 0, result.stdout
    assert f"{example.count('async def test_')} passed" in result.stdout


def test_the_metrics_that_the_metrics_page_shows_exist():
    section = prose(DOCS / "reference/metrics.md").partition("The statistics")[0]
    shown = re.findall(r"`(\w+(?:\[.*?\])?\.[\w.-]+)`", section)
    examples = [name for name in shown if name[0].islower()]
    assert examples
    for name in examples:
        Metric.parse(name)


def test_the_model_page_names_every_daemon():
    assert [name for name in DAEMONS if name not in read(DOCS / "internals/model.md")] == []


SLOW_GUIDES = ("sweep.md", "import.md", "plugins.md", "which-cooloff.md")
GUIDES = [
    pytest.param(page, marks=[pytest.mark.campaign] if page.name in SLOW_GUIDES else [])
    for page in PAGES[1:]
    if "```console\n$ gridfleet" in read(page)
]


def pattern(shown):
    """Three dots stand for anything, and columns may be wider."""
    return ".*".join(r"\s+".join(map(re.escape, part.split())) for part in shown.split("..."))


@pytest.mark.parametrize("page", GUIDES, ids=lambda page: page.name)
def test_each_command_of_the_guide_prints_what_it_shows(page, monkeypatch):
    monkeypatch.setenv("COLUMNS", "120")
    Path("examples").symlink_to(ROOT / "examples")
    commands = 0
    for kind, text in FENCE.findall(read(page)):
        if kind != "console":
            Path(text.partition("\n")[0].removeprefix("# ")).write_text(text, encoding="utf-8")
            continue
        for session in text.split("$ gridfleet ")[1:]:
            command, *shown = session.splitlines()
            refused = any(line.startswith("gridfleet:") for line in shown)
            result = run(*shlex.split(command), status=2 if refused else (0, 3, 4), db=None)
            for line in shown:
                assert re.search(pattern(line), result.output), f"{line}\n{result.output}"
            commands += 1
    assert commands > 1
