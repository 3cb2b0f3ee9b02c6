"""Each command of a guide prints what the page shows."""

import re
import shlex
from pathlib import Path

import pytest
from click.testing import CliRunner
from support import ROOT

from gridfleet.cli.main import main

FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
GUIDES = sorted(
    page.name
    for page in (ROOT / "docs").glob("*.md")
    if "```console\n$ gridfleet" in page.read_text(encoding="utf-8")
)


def pattern(shown):
    """Three dots stand for anything, and columns may be wider."""
    return ".*".join(r"\s+".join(map(re.escape, part.split())) for part in shown.split("..."))


@pytest.mark.parametrize("name", GUIDES)
def test_each_command_of_the_guide_prints_what_it_shows(name, monkeypatch):
    monkeypatch.setenv("COLUMNS", "120")
    Path("examples").symlink_to(ROOT / "examples")
    commands = 0
    for kind, text in FENCE.findall((ROOT / "docs" / name).read_text(encoding="utf-8")):
        if kind != "console":
            Path(text.partition("\n")[0].removeprefix("# ")).write_text(text, encoding="utf-8")
            continue
        for session in text.split("$ gridfleet ")[1:]:
            command, *shown = session.splitlines()
            result = CliRunner().invoke(main, shlex.split(command), catch_exceptions=False)
            refused = any(line.startswith("gridfleet:") for line in shown)
            assert result.exit_code in ((2,) if refused else (0, 3, 4)), result.output
            for line in shown:
                assert re.search(pattern(line), result.output), f"{line}\n{result.output}"
            commands += 1
    assert commands > 1
