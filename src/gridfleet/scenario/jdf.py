"""Translates a CRS job description file into the keys of `[[jobs]]`. Nothing in it is run."""

import configparser
import difflib
import re
from pathlib import Path

from gridfleet.common.errors import suggest
from gridfleet.scenario import files
from gridfleet.scenario.files import Translation
from gridfleet.scenario.tables import BadKey, Table
from gridfleet.settings.work import MAX_FILES_PER_JOB, StorageType

MAX_BYTES = 1_000_000

_HOOKS = ("on_complete", "on_error")
_FILE_KEYS = ("type", "path", "name", "file")
_KEYS = {
    "main": ("num_inputs", "num_outputs", "name", "queue", "max_tries", "auto_remove", *_HOOKS),
    "exec": ("exec", "args", "env", "stdout", "stderr", "gzip_output"),
    "input": _FILE_KEYS,
    "output": _FILE_KEYS,
}
_TYPES = {storage.value: storage for storage in StorageType} | {"UNIX": StorageType.NFS}
"""STAR's scripts write UNIX for a mounted disk."""
_SECTION = re.compile(r"main|(exec|input|output)[-_ ]?(\d{1,9})")
_INDENT = re.compile(
    rf"^[ \t]+(?=\[|(?:{'|'.join(key for keys in _KEYS.values() for key in keys)})[ \t]*[=:])",
    re.IGNORECASE | re.MULTILINE,
)
"""INI would read an indented key as more of the value above it."""
_HEADER = re.compile(r"\[(?P<header>[^]]+)\]")
"""Ends at the first bracket, since a comment may follow it."""
_MAIN = re.compile(r"^[ \t]*\[[ \t]*main[ \t]*\]", re.IGNORECASE | re.MULTILINE)
_QUOTED = re.compile(r"""(["'])(.*?)\1\s*(?:[#;].*)?""")
_COMMENT = re.compile(r"(?:^|\s)[#;]")
_COMMENT_AFTER_A_NAME = re.compile(r"(?:^|\s)[#;]+(?:\s|$)")
"""A name may be `run #1.daq`, so here a comment needs a space on both sides of its mark."""
_NAMES = ("name", "file", "path")


class _Section:
    def __init__(self, name: str, values: dict[str, str]) -> None:
        self.name = name
        self.values = values
        """As written, with any quotes and comment."""

    def refuse(self, key: str, problem: str) -> BadKey:
        return BadKey(f"[{self.name}] {key}", problem)

    def get(self, key: str) -> str | None:
        value = self.values.get(key, "")
        if "\n" in value:
            raise self.refuse(key, "runs on into the next line; remove that line's indent")
        if quoted := _QUOTED.fullmatch(value):
            return quoted[2].strip() or None
        comment = _COMMENT_AFTER_A_NAME if key in _NAMES else _COMMENT
        return comment.split(value)[0].strip() or None

    def names_with_comments(self) -> list[str]:
        """The keys whose value is a name of which the end is read as a comment."""
        return [
            key
            for key, value in self.values.items()
            if key in _NAMES
            and _COMMENT_AFTER_A_NAME.search(value)
            and not _QUOTED.fullmatch(value)
        ]

    def require(self, key: str) -> str:
        if value := self.get(key):
            return value
        raise self.refuse(key, "is required")

    def count(self, key: str) -> int:
        value = self.require(key)
        if not re.fullmatch(r"\+?\d{1,9}(\.0*)?", value) or float(value) > MAX_FILES_PER_JOB:
            expected = f"expected a whole number from 0 to {MAX_FILES_PER_JOB}"
            raise self.refuse(key, f"{expected}, not {value!r:.80}")
        return int(float(value))

    def unknown_keys(self) -> list[str]:
        """The keys that CRS is not known to have. One that looks misspelt is refused."""
        known = _KEYS[self.name.partition("-")[0]]
        unknown = [key for key in self.values if key not in known]
        for key in unknown:
            if difflib.get_close_matches(key, known, cutoff=0.75):
                raise self.refuse(key, f"unknown key; {suggest(key, known)}")
        return unknown


def is_job_file(text: str) -> bool:
    """CRS's files have no extension of their own, and only they have a `[main]`."""
    return bool(_MAIN.search(text))


def read_job(path: Path) -> Translation:
    sections = _sections(path)
    if not (main := sections.get("main")):
        raise BadKey("[main]", "is missing, so this is no CRS job description file")
    inputs, outputs = (_files(sections, kind) for kind in ("input", "output"))
    name = main.get("name")
    out = Translation(name or path.stem, named=bool(name))
    out.keys = {"inputs": inputs, "outputs": len(outputs), "commands": _commands(sections)}
    if queue := main.get("queue"):
        out.keys["queue"] = queue
    if main.get("max_tries"):
        out.keys["max_tries"] = main.count("max_tries")
    if word := main.get("auto_remove"):
        if (remove := configparser.ConfigParser.BOOLEAN_STATES.get(word.lower())) is None:
            raise main.refuse("auto_remove", f"expected true or false, not {word!r:.80}")
        out.keys["auto_remove"] = remove
    out.assumed.append(("runtime", "a runtime of 1h"))
    if inputs:
        out.assumed.append(("inputs", "2GB per input"))
    out.ignored.append("its commands (recorded, never run)")
    if outputs:
        out.ignored.append("where its outputs go")
    for section in sections.values():
        if not section.name.startswith("exec"):
            out.ignored += [f"[{section.name}] {key}" for key in section.unknown_keys()]
            out.ignored += [
                f"the comment after [{section.name}] {k}" for k in section.names_with_comments()
            ]
    return out


def _sections(path: Path) -> dict[str, _Section]:
    parser = configparser.ConfigParser(interpolation=None)
    parser.SECTCRE = _HEADER
    text = _INDENT.sub("", files.read_text(path, MAX_BYTES))
    try:
        parser.read_string(text, path.name)
    except configparser.Error as error:
        problem = " ".join(str(error).split())[:300]
        raise BadKey("", f"is not a valid job description file: {problem}") from None
    sections: dict[str, _Section] = {}
    for written in parser.sections():
        if not (match := _SECTION.fullmatch(written.strip().lower())):
            hint = suggest(written, ("main", "exec-0", "input-0", "output-0"))
            raise BadKey(f"[{written}]", f"unknown section; {hint}")
        name = f"{match[1]}-{int(match[2])}" if match[1] else "main"
        if name in sections:
            raise BadKey(f"[{written}]", "is given twice, in different spellings")
        sections[name] = _Section(name, dict(parser[written]))
    return sections


def _numbered(sections: dict[str, _Section], kind: str) -> list[_Section]:
    names = [f"{kind}-{n}" for n in range(sum(name.startswith(kind) for name in sections))]
    if missing := next((name for name in names if name not in sections), None):
        raise BadKey(f"[{missing}]", "is missing; sections are numbered from 0, without gaps")
    return [sections[name] for name in names]


def _files(sections: dict[str, _Section], kind: str) -> list[Table]:
    main, found = sections["main"], _numbered(sections, kind)
    main.unknown_keys()
    if (count := main.count(f"num_{kind}s")) != len(found):
        raise main.refuse(f"num_{kind}s", f"is {count}, but [{kind}-N] sections: {len(found)}")
    return [_file(section) for section in found]


def _file(section: _Section) -> Table:
    section.unknown_keys()
    if (word := section.require("type").upper()) not in _TYPES:
        raise section.refuse("type", f"{word!r:.80} is not known; {suggest(word, _TYPES)}")
    name = section.get("file") or section.require("name")
    if section.get("name") not in (None, name):
        raise section.refuse("file", "give either name or file")
    return {"type": _TYPES[word].value, "path": f"{section.require('path').rstrip('/')}/{name}"}


def _commands(sections: dict[str, _Section]) -> dict[str, str]:
    """As written: in a shell command, # and ; are part of the text."""
    if not (steps := _numbered(sections, "exec")):
        raise BadKey("[exec-0]", "is missing")
    commands = {}
    for step in steps:
        rest = dict(sorted(step.values.items()))
        if not rest.get("exec"):
            raise step.refuse("exec", "is required")
        commands[step.name] = f"{rest.pop('exec')} {rest.pop('args', '')}".strip()
        commands |= {f"{step.name} {key}": value for key, value in rest.items() if value}
    hooks = sections["main"].values
    return commands | {key: hooks[key] for key in _HOOKS if hooks.get(key)}
