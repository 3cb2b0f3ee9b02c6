"""Finding and reading users' files, and the scenarios that ship with gridfleet."""

from dataclasses import dataclass, field
from pathlib import Path

from gridfleet.common.errors import BadInput, suggest
from gridfleet.scenario.tables import Table
from gridfleet.settings.work import Dataset

MAX_BYTES = 16_000_000

_BUNDLED = Path(__file__).parent.parent / "config"


def bundled() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_BUNDLED.rglob("*.toml"))}


def locate(name: str, folder: Path, *, unless: Path | None = None) -> Path:
    """A file in `folder`, or else a bundled scenario. `unless` is a file that cannot be meant."""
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
    """Each with the key that settles it, if the scenario gives that key."""
    ignored: list[str] = field(default_factory=list)
    words: dict[str, str] = field(default_factory=dict)
    """What the file calls each dotted key, for messages."""
    dataset: Dataset | None = None
    """Stands in for its input, unless the scenario declares that."""
    sized_by: str = ""
    masks: list[str] = field(default_factory=list)
    """The keys that would narrow a declared dataset, which is read whole."""
