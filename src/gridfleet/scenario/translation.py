"""What the reader of a real system's file hands to the loader."""

from dataclasses import dataclass, field

from gridfleet.scenario.tables import Table
from gridfleet.settings.work import Dataset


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
