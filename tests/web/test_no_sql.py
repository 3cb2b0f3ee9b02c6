"""Pages, routes and commands leave their queries to the layers below."""

import re
from pathlib import Path

import pytest

import gridfleet

SOURCE = Path(gridfleet.__file__).parent
SQL = re.compile(
    r"\b(SELECT|INTO|UPDATE|DELETE|WHERE|JOIN|BEGIN|PRAGMA)\b"
    r"|\.execute\w*\(|\btx\.(rows?|value|insert|update)\("
)


def lines_with_sql(package):
    files = [path for path in (SOURCE / package).rglob("*") if path.suffix in (".py", ".html")]
    assert files
    return [
        f"{path.relative_to(SOURCE)}:{number}"
        for path in files
        for number, line in enumerate(path.read_text(encoding="utf-8").splitlines(), 1)
        if SQL.search(line)
    ]


@pytest.mark.parametrize("package", ["web", "cli"])
def test_pages_routes_and_commands_hold_no_sql(package):
    assert lines_with_sql(package) == []


def test_the_search_finds_sql_where_there_is_some():
    assert lines_with_sql("analysis")
