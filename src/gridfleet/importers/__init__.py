"""`gridfleet import`: makes a scenario of users' own logs and configuration. Nothing is run."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from gridfleet.analysis.measured import own_settings
from gridfleet.common.errors import BadInput
from gridfleet.common.formatting import listed
from gridfleet.importers.condor import CondorReader
from gridfleet.importers.crab import CrabReader
from gridfleet.importers.draft import Draft
from gridfleet.importers.fts import FtsReader
from gridfleet.importers.outage_csv import OutageCsvReader
from gridfleet.importers.output import require_replaceable, staging, write_csv, write_texts
from gridfleet.importers.reader import Options, Reader
from gridfleet.importers.source import Source
from gridfleet.importers.swf import SwfReader
from gridfleet.importers.wmagent import WmagentReader
from gridfleet.scenario.loader import load_scenario
from gridfleet.settings.work import KINDS

READERS: list[type[Reader]] = [
    FtsReader,
    CondorReader,
    SwfReader,
    CrabReader,
    OutageCsvReader,
    WmagentReader,
]
"""In the order in which they write, so that a configuration overrides what a log suggests."""

_FLAGS = {"begin": "from", "length": "for"}

OnProgress = Callable[[str, float | None], None]
"""Is told what is being done, and the share of it that is done, if that is known."""


class ImportSummary(NamedTuple):
    read: list[str]
    inferred: list[str]
    left_out: list[str]
    written: list[str]
    has_work: bool


def import_files(
    inputs: Sequence[Path],
    target: Path,
    *,
    force: bool = False,
    options: Options | None = None,
    on_progress: OnProgress = lambda doing, share: None,
) -> ImportSummary:
    require_replaceable([target], inputs, force=force)
    readers, read = _read(inputs, options or Options(), on_progress)
    on_progress("working out the scenario", None)
    starts = [reader.start for reader in readers if reader.start is not None]
    presets = [reader.preset for reader in readers if reader.preset]
    draft = Draft(target.stem, min(starts, default=None), presets)
    while readers:  # each is freed once it has written, with what it has read
        readers.pop(0).write(draft)
    draft.record_figures()

    heading = ["Made by `gridfleet import` from:", *read]
    beside = [*draft.side_files, *filter(None, draft.files(heading, {}))]
    written = [target, *(target.parent / name for name in beside)]
    require_replaceable(written, inputs, force=force)
    on_progress(f"writing {target.name}", None)
    with staging(target) as folder:
        while draft.side_files:
            name, content = draft.side_files.popitem()
            write_csv(folder / name, content)
        staged = folder / target.name
        write_texts(staged, draft.files(heading, {}))
        on_progress(f"checking {target.name}", None)
        try:
            scenario = load_scenario(staged).scenario
        except BadInput as error:
            problem = str(error).removeprefix(f"{staged}: ").replace(f"{folder.absolute()}/", "")
            raise BadInput(f"{listed(inputs)}: no valid scenario follows: {problem}") from None
        write_texts(staged, draft.files(heading, own_settings(scenario)))
    has_work = any(getattr(scenario, kind) for kind in KINDS)
    return ImportSummary(read, draft.inferred, draft.left_out, list(map(str, written)), has_work)


def importable_kind(path: Path) -> str | None:
    """What the file holds, such as "FTS completion messages", if it is something to import."""
    try:
        return _kind_of(Source(path)).kind
    except BadInput:
        return None


def _read(
    inputs: Sequence[Path], options: Options, on_progress: OnProgress
) -> tuple[list[Reader], list[str]]:
    """A reader for each kind among the inputs, and a line about each input."""
    kinds = [_kind_of(Source(path)) for path in inputs]
    for place, path in enumerate(inputs):
        if any(map(path.samefile, inputs[:place])):
            raise BadInput(f"{path}: is given twice")
    _require_effect(options, kinds)
    readers = {kind: kind(options) for kind in READERS if kind in kinds}
    sizes = [path.stat().st_size for path in inputs]

    def show_position(place: int, position: int) -> None:
        on_progress(f"reading {inputs[place].name}", (sum(sizes[:place]) + position) / sum(sizes))

    read = []
    for place, (path, kind) in enumerate(zip(inputs, kinds, strict=True)):
        held = readers[kind].read(Source(path, partial(show_position, place)))
        read.append(f"{path.name}: {held}")
    for reader in readers.values():
        has_period = options.begin is not None or options.length
        if has_period and "begin" not in reader.takes and reader.start is not None:
            raise BadInput(f"--from and --for cannot take a part of {reader.kind}")
    return list(readers.values()), read


def _require_effect(options: Options, kinds: Sequence[type[Reader]]) -> None:
    for name, value in options._asdict().items():
        if value is not None and not any(name in kind.takes for kind in kinds):
            takers = listed((each.kind for each in READERS if name in each.takes), conjunction="or")
            raise BadInput(f"--{_FLAGS.get(name, name)} is only for {takers}")


def _kind_of(source: Source) -> type[Reader]:
    if not source.head.strip(" \t\n[]"):
        raise source.error(None, "is empty")
    for reader in READERS:
        if reader.recognises(source):
            return reader
    lines = enumerate(source.head.split("\n"), start=1)
    number, line = next((number, line) for number, line in lines if line.strip(" \t[]"))
    known = listed((reader.kind for reader in READERS), conjunction="or")
    raise source.error(number, f"{line.strip()!r:.60} is of an unknown kind; expected {known}")
