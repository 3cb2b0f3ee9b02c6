"""The draws that a seed's scenario is made with."""

import random
from typing import Any, TypeVar

from gridfleet.scenario.tables import Table

T = TypeVar("T")


class CaseRng(random.Random):
    def one(self, *options: T) -> T:
        return self.choice(options)

    def happens(self, chance: float) -> bool:
        return self.random() < chance

    def some(self, chance: float, /, **options: tuple[Any, ...]) -> Table:
        """A table that has each key with this chance, and one of its options as the value."""
        return {key: self.choice(each) for key, each in options.items() if self.happens(chance)}

    def moment(self, seconds: int) -> str:
        """A time up to `seconds`. Half are whole minutes, at which the daemons act too."""
        return f"{self.randrange(0, seconds + 1, self.one(1, 60))}s"
