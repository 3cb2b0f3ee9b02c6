"""MSTransferor: places the input of assigned requests through Rucio rules."""

from sqlite3 import Row

from gridfleet.common.settings import Duration
from gridfleet.common.states import Request
from gridfleet.common.store.transaction import change
from gridfleet.common.units import NEVER
from gridfleet.core.daemon import Daemon, DaemonSettings, every
from gridfleet.core.plans import read_plan
from gridfleet.services.rucio import ReplicationRule

_ASSIGNED = f"""
    SELECT * FROM request WHERE state = {Request.ASSIGNED} AND due <= :now
    ORDER BY priority DESC, id
"""


class TransferorSettings(DaemonSettings):
    interval: Duration = every("10m")


class MsTransferor(Daemon[TransferorSettings]):
    """Places input through Rucio rules: `assigned` to `staging`."""

    name = "ms_transferor"
    owns = {Request.ASSIGNED: "place its input"}
    listens = (Request.ASSIGNED,)
    steps = ("select", "rucio.add_rules", "record")

    async def cycle(self) -> int:
        assigned = await self.select("select", Request, _ASSIGNED, self._with_rule)
        # With input and nowhere to put it, a request stays assigned.
        placeable = [(request, rule) for request, rule in assigned if not rule or rule.candidates]
        if placeable:
            await self.grid.rucio.add_rules([rule for _, rule in placeable if rule])
            async with self.transaction("record") as tx:
                changes = [change(request) for request, _ in placeable]
                await tx.move_each(Request.ASSIGNED, Request.STAGING, changes)
        return NEVER

    def _with_rule(self, request: Row) -> tuple[Row, ReplicationRule | None]:
        plan = read_plan(request["plan"])
        return request, plan.rule(self.scenario, request["name"], request["attempt"])
