"""MSMonitor: watches input placement."""

from sqlite3 import Row

from gridfleet.common.formatting import percent_in_history
from gridfleet.common.settings import Duration, setting
from gridfleet.common.states import Request
from gridfleet.common.store.transaction import change
from gridfleet.common.units import NEVER, next_multiple
from gridfleet.core.daemon import Daemon, DaemonSettings, every
from gridfleet.core.plans import read_plan
from gridfleet.services.rucio import COPIED

_STAGING = f"""
    SELECT * FROM request
    WHERE state = {Request.STAGING} AND (due <= :now OR due = {NEVER}) AND due IS NOT NULL
    ORDER BY due, id
"""
_LOOK_AGAIN = (
    f"UPDATE request SET due = ?1 WHERE id = ?2 AND state = {Request.STAGING} AND due != ?1"
)


class MonitorSettings(DaemonSettings):
    interval: Duration = every("10m")
    recheck: Duration = setting(
        "0s", "After its first look at a request, it looks only this often. 0 is every cycle."
    )


class MsMonitor(Daemon[MonitorSettings]):
    """`staging` to `staged`, once the campaign's fraction of the input is in place."""

    name = "ms_monitor"
    owns = {Request.STAGING: "make it staged"}
    listens = (Request.STAGING, COPIED)
    steps = ("select", "rucio.completion", "record")

    async def cycle(self) -> int:
        staging = await self.select("select", Request, _STAGING, self._requirement)
        if not staging:
            return await self._next_look()
        placed = await self.grid.rucio.completion([rule for _, rule, _ in staging if rule])
        recheck, now = self.settings.recheck, self.current_time()
        staged, looks = [], []
        for request, rule, fraction in staging:
            if rule and placed[rule] < fraction:
                if recheck:  # checks that would find too little are skipped; a new copy wakes it
                    looks.append((NEVER, request["id"]))
            elif request["due"] == NEVER:
                look = request["since"] + next_multiple(now - request["since"], recheck)
                looks.append((look, request["id"]))
            else:
                reason = "no input"
                if rule:
                    reason = f"{percent_in_history(placed[rule], fraction)} of input in place"
                staged.append(change(request, reason=reason))
        async with self.transaction("record") as tx:
            await tx.move_each(Request.STAGING, Request.STAGED, staged)
            await tx.execute_many(_LOOK_AGAIN, looks)
        return await self._next_look()

    async def _next_look(self) -> int:
        return await self.next_due(Request.STAGING) if self.settings.recheck else NEVER

    def _requirement(self, request: Row) -> tuple[Row, str | None, float]:
        plan = read_plan(request["plan"])
        rule = plan.rule(self.scenario, request["name"], request["attempt"])
        return request, rule.name if rule else None, plan.partial_copy
