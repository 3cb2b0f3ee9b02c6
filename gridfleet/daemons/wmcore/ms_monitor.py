"""MSMonitor: watches input placement."""

from sqlite3 import Row

from gridfleet.common.settings import Duration
from gridfleet.common.states import REQUEST, Request
from gridfleet.common.store.transaction import change
from gridfleet.common.units import NEVER
from gridfleet.daemons.base import Daemon, DaemonSettings, every
from gridfleet.daemons.grid.rucio import COPIED
from gridfleet.daemons.model.plans import read_plan

_STAGING = f"SELECT * FROM request WHERE state = {Request.STAGING} AND due <= :now"


class MonitorSettings(DaemonSettings):
    interval: Duration = every("10m")


class MsMonitor(Daemon[MonitorSettings]):
    """`staging` to `staged`, once the campaign's fraction of the input is in place."""

    name = "ms_monitor"
    listens = (Request.STAGING, COPIED)

    async def cycle(self) -> int:
        staging = await self.session.select("select", REQUEST, _STAGING, self._needs)
        if not staging:
            return NEVER
        placed = await self.grid.rucio.completion([rule for _, rule, _ in staging if rule])
        staged = [
            change(request, reason=f"{placed[rule]:.1%} of input in place" if rule else "no input")
            for request, rule, fraction in staging
            if not rule or placed[rule] >= fraction
        ]
        async with self.session.transaction("record") as tx:
            await tx.move_each(Request.STAGING, Request.STAGED, staged)
        return NEVER

    def _needs(self, request: Row) -> tuple[Row, str | None, float]:
        plan = read_plan(request["plan"])
        rule = plan.rule(self.world, request["name"], request["attempt"])
        return request, rule.name if rule else None, plan.partial_copy
