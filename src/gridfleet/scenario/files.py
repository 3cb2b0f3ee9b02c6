"""Finding and reading files, and what the reader of a request or job file returns."""

from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

from gridfleet.common.errors import BadInput, suggest
from gridfleet.scenario.tables import Table
from gridfleet.settings.work import Dataset

MAX_BYTES = 16_000_000

_BUNDLED = Path(__file__).parent.parent / "config"


def absolute(written: str, folder: Path) -> str:
    """The path that a scenario in `folder` means. Empty if it names none."""
    if not written.strip():
        return ""
    path = Path(written.strip())
    return str(folder.absolute() / (path.expanduser() if path.parts[:1] == ("~",) else path))


def bundled() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_BUNDLED.rglob("*.toml"))}


def is_preset(path: Path) -> bool:
    return path.resolve().parent == (_BUNDLED / "presets").resolve()


def locate(name: str, folder: Path, *, unless: Path | None = None) -> Path:
    """A file in `folder`, or else a bundled scenario. The file `unless` is passed over."""
    path = folder / Path(name).expanduser()
    try:
        if path.is_file() and path.resolve() != unless:
            return path
        if known := bundled().get(name.lower().removesuffix(".toml")):
            return known
        if path.exists():
            return path
    except (OSError, ValueError) as error:
        raise BadInput(f"{name[:200]!r}: {error}") from None
    hint = (
        "" if Path(name).suffix or "/" in name else f", and not bundled; {suggest(name, bundled())}"
    )
    raise BadInput(f"{path}: no such file{hint}")


def free_names(stem: str, taken: Container[object]) -> Iterator[str]:
    """Those of stem, stem-2, stem-3, ... that are not taken."""
    names = (stem if n == 1 else f"{stem}-{n}" for n in count(1))
    return (name for name in names if name not in taken)


def read_text(path: Path, limit: int = MAX_BYTES) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(limit + 1)
    except UnicodeDecodeError:
        raise BadInput(f"{path}: is not UTF-8 text; save it as UTF-8") from None
    except OSError as error:
        raise BadInput(f"{path}: {error.strerror}") from None
    if len(text) > limit:
        raise BadInput(f"{path}: is larger than the limit of {limit // 10**6} MB")
    return text


@dataclass
class Translation:
    """One request or job, in a scenario's keys."""

    name: str
    named: bool = False
    """The file gives the name, so it cannot be changed to make it unique."""
    keys: Table = field(default_factory=dict)
    assumed: list[tuple[str, str]] = field(default_factory=list)
    """Pairs of a key and an assumption, which is reported unless the scenario sets that key."""
    ignored: list[str] = field(default_factory=list)
    words: dict[str, str] = field(default_factory=dict)
    """What the file calls each dotted key, for messages."""
    dataset: Dataset | None = None
    """Stands in for its input, unless the scenario declares that."""
    sized_by: str = ""
    """What the size of `dataset` is based on."""
    masks: list[str] = field(default_factory=list)
    """The file's run, block and lumi lists. They do not narrow a dataset that is declared."""
