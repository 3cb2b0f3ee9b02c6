"""What the checker may look at, and the form in which its checks report."""

import sqlite3
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from gridfleet.common.states import STATES, StateMachine
from gridfleet.common.units import show_duration
from gridfleet.scenario.schema import Scenario


class Finding(NamedTuple):
    message: str
    rows: tuple[tuple[StateMachine, int], ...] = ()


Findings = Iterator[Finding]


class SettingsPeriod(NamedTuple):
    after: int
    """The id of the last event before it."""
    scenario: Scenario


@dataclass(frozen=True)
class CheckContext:
    db: sqlite3.Connection
    eras: Sequence[SettingsPeriod]
    """The scenario as it began, and as each change of a setting left it."""
    at_rest: bool
    without: frozenset[str]

    @property
    def scenario(self) -> Scenario:
        return self.eras[-1].scenario

    def tuples(self, query: str, **parameters: Any) -> sqlite3.Cursor:
        """Plain tuples, which are much cheaper than named rows."""
        cursor = self.db.cursor()
        cursor.row_factory = None
        return cursor.execute(query, parameters)

    def find(
        self, message: str, query: str, *machines: StateMachine, **parameters: Any
    ) -> Findings:
        """A finding per row of a query, whose first columns are ids of `machines`, in order.

        The message may name any column. One whose name ends in `state` is shown as a state, and
        in `time` as a time.
        """
        for row in self.db.execute(query, parameters):
            shown = {name: _show(name, value) for name, value in dict(row).items()}
            about = zip(machines, row, strict=False)
            yield Finding(
                message.format_map(shown), tuple(pair for pair in about if pair[1] is not None)
            )

    def setting(self, daemon: str, key: str) -> Any:
        return getattr(self.scenario.settings_of(daemon), key)


def label(code: int | None) -> str:
    state = STATES.get(code or 0)
    return state.label if state else f"the unknown state {code}"


def host(endpoint: str) -> str:
    return endpoint.removesuffix("_Disk")


def _show(column: str, value: Any) -> Any:
    if column.endswith("state"):
        return label(value)
    return show_duration(value) if column.endswith("time") else value
