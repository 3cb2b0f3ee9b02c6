"""What a database says about itself."""

import json
import sqlite3
from dataclasses import dataclass
from functools import cached_property

from gridfleet.common.chance import key_of
from gridfleet.common.clock import Dial
from gridfleet.daemons.scenario import Scenario
from gridfleet.daemons.world.faults import AT_POINTS


@dataclass
class Record:
    db: sqlite3.Connection
    path: str | None

    def meta(self, name: str) -> str:
        return str(self.db.execute("SELECT value FROM meta WHERE name = ?", [name]).fetchone()[0])

    @cached_property
    def scenario(self) -> Scenario:
        return Scenario.model_validate_json(self.meta("scenario"))

    @property
    def file(self) -> str:
        """The absolute path."""
        return str(self.db.execute("PRAGMA database_list").fetchall()[0]["file"])

    @cached_property
    def run_id(self) -> str:
        """The second level of its MQTT topics. A copy of the file gets another."""
        return f"{key_of(self.meta('identity') + self.file):016x}"[:12]

    @property
    def dial(self) -> Dial:
        return Dial.of(self.db.execute(Dial.QUERY).fetchone())

    @property
    def notices(self) -> list[str]:
        refusals = self.db.execute("SELECT refusal FROM action WHERE refusal IS NOT NULL")
        refused = [f"An action was refused: {why}." for (why,) in refusals]
        struck = {name for (name,) in self.db.execute("SELECT DISTINCT fault FROM strike")}
        spared = [
            f"The fault {fault.name!r} has not struck."
            for fault in self.scenario.faults_of(*AT_POINTS)
            if fault.name not in struck
        ]
        return [*json.loads(self.meta("notices")), *refused, *spared]
