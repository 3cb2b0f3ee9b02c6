"""The scenario that an import is putting together, and its text."""

import re
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import tomli_w

from gridfleet.common.terminal import escape
from gridfleet.scenario.files import free_names
from gridfleet.settings.work import KINDS

_WIDTH = 100
_MOST_ENTRIES = 15
"""A longer list goes into a file of its own."""
_ABOUT_FIGURES = "What the log shows; times are in seconds. A run shows its own beside each."
_ABOUT_SETTINGS = "The settings as imported. A run with any others says that it is a what-if."
_BARE_KEY = re.compile(r"[A-Za-z0-9_-]+")


def plain_name(text: str) -> str:
    """An input's name for a site or a task, without what a scenario or a spreadsheet acts on."""
    return re.sub(r"[^\w.-]+", "_", text.strip()[:100]).lstrip(".-") or "_"


class SideFile(NamedTuple):
    """A CSV file beside the scenario."""

    header: Sequence[str]
    rows: Iterable[Sequence[object]]


@dataclass
class _Table:
    comment: str = ""
    values: dict[str, object] = field(default_factory=dict)
    comments: dict[str, str] = field(default_factory=dict)


class Draft:
    """Values are as a scenario has them: a duration is text, such as `spell_duration` gives."""

    def __init__(self, stem: str, origin: int | None, presets: Sequence[str]) -> None:
        self.origin = origin
        """The scenario's time 0, in milliseconds since 1970: the earliest start of any input."""
        self.inferred: list[str] = []
        self.left_out: list[str] = []
        """Whole sentences for the report."""
        self.side_files: dict[str, SideFile] = {}
        self.figures: dict[str, float] = {}
        """The log's own value of each metric, in the metric's unit."""
        self._stem = stem
        self.presets = presets
        self._tables: dict[str, _Table] = {"": _Table()}
        self._lists: dict[str, list[_Table]] = {"sites": []}
        self._sites: dict[str, _Table] = {}

    def set(self, dotted: str, value: object, comment: str = "") -> None:
        """Give a key, such as `retry.transfer.cooloff`. It replaces an earlier reader's value."""
        path, _, key = dotted.rpartition(".")
        table = self._tables.setdefault(path, _Table())
        if table.values.get(key, value) != value:
            old, new = _spell(table.values[key]), _spell(value)
            self.left_out.append(f"The inputs give {dotted} both as {old} and as {new}, which won.")
        table.values[key], table.comments[key] = value, comment

    def add(
        self,
        kind: str,
        entry: Mapping[str, object],
        comment: str = "",
        comments: Mapping[str, str] | None = None,
    ) -> str:
        """Add an entry to a list such as `faults`, with `comments` on its keys. Returns its name.

        A name that is taken gets a number.
        """
        entries, values = self._lists.setdefault(kind, []), dict(entry)
        if "name" in values:
            taken = {each.values.get("name") for each in entries}
            values["name"] = next(free_names(str(values["name"]), taken))
        entries.append(_Table(comment, values, dict(comments or {})))
        return str(values.get("name", ""))

    def site(self, name: str, slots: int | None = None, comment: str = "") -> None:
        """Declare a site, as a reader must for each that it names.

        `slots` is 0 for one that only stores, and None for the default. The most that any reader
        gives holds.
        """
        if name.lower() not in self._sites:
            self._sites[name.lower()] = _Table(values={"name": name, "slots": 0})
            self._lists["sites"].append(self._sites[name.lower()])
        site = self._sites[name.lower()]
        known = site.values.get("slots")
        if slots is None and known == 0:
            del site.values["slots"]
        elif slots and slots > (known if isinstance(known, int) else 0):
            site.values["slots"], site.comments["slots"] = slots, comment

    def compute_sites(self) -> list[str]:
        """Those declared so far that have slots."""
        sites = (site.values for site in self._sites.values())
        return [str(site["name"]) for site in sites if site.get("slots") != 0]

    def has_site(self, name: str) -> bool:
        return name.lower() in self._sites

    def has_work(self) -> bool:
        return any(self._lists.get(kind) for kind in KINDS)

    def rows(self, what: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
        """Put rows in a CSV file beside the scenario, and return its name. None is an empty cell.

        `rows` may be a generator, which is read when the file is written.
        """
        names = (f"{self._stem}.{each}.csv" for each in free_names(what, ()))
        name = next(each for each in names if each not in self.side_files)
        self.side_files[name] = SideFile(header, rows)
        return name

    def record_figures(self) -> None:
        """Give `figures` to the scenario. Beside a task, each is kept to its own log's work."""
        for metric, value in self.figures.items():
            entity, _, what = metric.partition(".")
            entries = self._lists.get("jobs" if entity == "job" else "transfers", [])
            if self._lists.get("tasks") and len(entries) == 1 and "[" not in entity:
                metric = f"{entity}[task={entries[0].values['name']}].{what}"
            table = self._tables.setdefault("measured.figures", _Table(_ABOUT_FIGURES))
            table.values[metric] = value if isinstance(value, int) else float(f"{value:.8g}")

    def files(self, heading: Iterable[str], settings: Mapping[str, str]) -> dict[str, str]:
        """The text of the scenario, by the name "", and of the TOML files that it extends.

        Those hold its long lists, and the `settings` under which the figures were measured.
        """
        beside = {}
        for kind, entries in self._lists.items():
            if len(entries) > _MOST_ENTRIES:
                beside[f"{self._stem}.{kind}.toml"] = (
                    "\n".join(_list(kind, entries)).lstrip() + "\n"
                )
        if self.figures:
            lines = [*_comment(_ABOUT_SETTINGS), "[measured.settings]"]
            lines += _keys(_Table(values=dict(settings)))
            beside[f"{self._stem}.imported.toml"] = "\n".join(lines) + "\n"
        return {"": self._text(heading, [*self.presets, *beside]), **beside}

    def _text(self, heading: Iterable[str], extends: Sequence[str]) -> str:
        top, *tables = self._tables.items()
        lines = [line for paragraph in heading for line in _comment(paragraph)]
        lines.append("")
        if extends:
            lines.append(f"extends = {_spell(extends)}")
        lines += _keys(top[1])
        for kind, entries in self._lists.items():
            if 0 < len(entries) <= _MOST_ENTRIES:
                lines += _list(kind, entries)
        for path, table in tables:
            lines += ["", *_comment(table.comment), f"[{path}]", *_keys(table)]
        return "\n".join(lines) + "\n"


def _list(kind: str, entries: Iterable[_Table]) -> Iterator[str]:
    if kind == "sites":
        yield from ("sites = [", *map(_inline_entry, entries), "]")
        return
    for entry in entries:
        yield from ("", *_comment(entry.comment), f"[[{kind}]]", *_keys(entry))


def _comment(text: str) -> list[str]:
    return textwrap.wrap(
        _on_one_line(text),
        _WIDTH,
        initial_indent="# ",
        subsequent_indent="# ",
        break_on_hyphens=False,
    )


def _on_one_line(text: str) -> str:
    """A comment may quote an input, whose line ends and control characters would end it."""
    return escape(" ".join(text.split()))


def _keys(table: _Table) -> Iterator[str]:
    for key, value in table.values.items():
        line, comment = f"{_key(key)} = {_spell(value)}", _on_one_line(table.comments.get(key, ""))
        if not comment:
            yield line
        elif len(line) + len(comment) + 4 <= _WIDTH:
            yield f"{line}  # {comment}"
        else:
            yield from (*_comment(comment), line)


def _inline_entry(entry: _Table) -> str:
    comment = _on_one_line(" ".join(entry.comments.values()))
    return f"    {_spell(entry.values)}," + (f"  # {comment}" if comment else "")


def _key(key: object) -> str:
    return str(key) if _BARE_KEY.fullmatch(str(key)) else _spell(str(key))


def _spell(value: object) -> str:
    """As TOML, on one line."""
    if isinstance(value, Mapping):
        pairs = ", ".join(f"{_key(key)} = {_spell(each)}" for key, each in value.items())
        return f"{{ {pairs} }}" if pairs else "{}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_spell, value))}]"
    return tomli_w.dumps({"v": value}).removeprefix("v = ").rstrip("\n")
