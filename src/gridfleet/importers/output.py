"""Writes an imported scenario and the files beside it, whole or not at all."""

import csv
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from gridfleet.common.errors import BadInput
from gridfleet.common.store.formats import application_of
from gridfleet.importers.draft import SideFile


def require_replaceable(targets: Iterable[Path], inputs: Sequence[Path], *, force: bool) -> None:
    for target in targets:
        if not target.exists():
            continue
        if any(each.exists() and target.samefile(each) for each in inputs):
            raise BadInput(f"{target}: is an input, which is never replaced; name another with -o")
        if not target.is_file():
            raise BadInput(f"{target}: is not a file")
        if application_of(target):
            raise BadInput(f"{target}: is a database, which is never replaced; use -o")
        if not force:
            raise BadInput(f"{target}: exists; add --force to replace it, or name another with -o")


@contextmanager
def staging(scenario: Path) -> Iterator[Path]:
    """A folder whose files move beside `scenario` if all goes well. The scenario moves last."""
    try:
        scenario.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".gridfleet-", dir=scenario.parent) as name:
            yield Path(name)
            for file in sorted(Path(name).iterdir(), key=lambda each: each.name == scenario.name):
                file.replace(scenario.parent / file.name)
    except OSError as error:
        raise BadInput(f"{scenario}: cannot be written: {error.strerror}") from None


def write_texts(scenario: Path, texts: Mapping[str, str]) -> None:
    """By the name of each file beside the scenario, and by "" for the scenario itself."""
    for name, text in texts.items():
        scenario.with_name(name or scenario.name).write_text(text, encoding="utf-8")


def write_csv(path: Path, content: SideFile) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(content.header)
        writer.writerows(content.rows)
