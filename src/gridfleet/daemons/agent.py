"""The agent: pulls elements from the global queue, and takes each through its stages."""

from collections.abc import Mapping
from functools import partial
from sqlite3 import Row
from typing import Annotated

from pydantic import Field

from gridfleet.common.settings import Duration, Names, Positive, Share, Weight, setting
from gridfleet.common.states import NODE, Element, Node, among
from gridfleet.common.store.transaction import IDS, Transaction, change, ids
from gridfleet.common.units import NEVER
from gridfleet.core import elements, requests, tasks
from gridfleet.core.daemon import Daemon, DaemonSettings, every
from gridfleet.core.elements import CLEANUP, WANTED, WITH_PLAN
from gridfleet.core.eligibility import WANTS_A_SLOT, SiteLoad
from gridfleet.core.plans import read_plan
from gridfleet.services.rucio import COPIED

_DUE = f"{WITH_PLAN} WHERE e.state = {{}} AND e.due <= :now {{}} ORDER BY e.due, e.id"
_NEGOTIATING = _DUE.format(Element.NEGOTIATING, "")
_ACQUIRED = _DUE.format(Element.ACQUIRED, "")
_STILL_ACQUIRED = _DUE.format(Element.ACQUIRED, f"AND e.id IN {IDS}")
_BETWEEN_STAGES = f"""
    {WITH_PLAN}
    WHERE e.state IN ({Element.RUNNING}, {Element.CANCEL_REQUESTED}) AND e.due IS NOT NULL
      AND NOT EXISTS (SELECT 1 FROM node WHERE element = e.id AND state IN {among(NODE.live)})
    ORDER BY e.state, e.due, e.id
"""
_FOR_OUR_TEAMS = f"""
    FROM element e CROSS JOIN request r ON r.id = e.request
    WHERE e.state = {Element.AVAILABLE} AND e.due IS NOT NULL AND r.team IN {IDS} AND {WANTED}
"""
_AVAILABLE = f"""
    SELECT e.id, e.attempt, e.key, e.block, e.jobs, r.plan, r.priority {_FOR_OUR_TEAMS}
    ORDER BY r.priority DESC, e.id
"""


class AgentSettings(DaemonSettings):
    interval: Duration = every("3m")
    teams: Names = setting(
        ["mc", "mc_highprio", "repro_lowprio", "repro_highprio", "step0", "hlt", "relval"],
        "The teams that it pulls work for.",
    )
    queue_depth: Annotated[Weight, Field(le=1e6)] = setting(
        0.5, "A site takes elements while it has fewer jobs than its slots times one plus this."
    )
    elements_per_cycle: Positive = setting(200, "The most that it pulls at once.")
    failure_rate: Share = setting(0, "Elements that it cannot split into jobs: `Failed`.")


class Agent(Daemon[AgentSettings]):
    """Pulls elements, makes their nodes, runs log collection and cleanup, and finishes them."""

    name = "agent"
    owns = {
        Element.AVAILABLE: "pull it",
        Element.NEGOTIATING: "make its nodes",
        Element.ACQUIRED: "make its nodes",
        Element.RUNNING: "go on to its next stage",
        Element.CANCEL_REQUESTED: "go on to its next stage",
    }
    listens = (
        *(Element.AVAILABLE, Element.NEGOTIATING, Element.ACQUIRED, Element.CANCEL_REQUESTED),
        *(state for state in Node if state not in WANTS_A_SLOT),
        *(COPIED, requests.EDITED),
    )
    steps = ("progress", "rucio.hold_output", "start", "acquire", "rucio.locations", "pull")

    async def cycle(self) -> int:
        """An element takes one step per cycle, so the steps run in reverse order."""
        await self.batch("progress", Element, _BETWEEN_STAGES, self._progress)
        if acquired := await self.read(_ACQUIRED):
            await self.grid.rucio.hold_output(sorted({e["request_name"] for e in acquired}))
            await self.batch("start", Element, _STILL_ACQUIRED, self._start, ids=ids(acquired))
        await self.batch("acquire", Element, _NEGOTIATING, self._acquire)
        teams = list(self.settings.teams)
        if wanted := await self.read(f"SELECT DISTINCT r.dataset {_FOR_OUR_TEAMS}", ids=teams):
            locations = await self.grid.rucio.locations({name for (name,) in wanted if name})
            pull = partial(self._pull, locations)
            await self.batch("pull", Element, _AVAILABLE, pull, ids=teams)
        return NEVER

    async def _pull(
        self, locations: Mapping[tuple[str, int], set[str]], tx: Transaction, available: list[Row]
    ) -> None:
        charges = await tx.rows(SiteLoad.QUERY)
        load = SiteLoad(charges, self.scenario.farm, self.settings.queue_depth)
        claims = []
        for element in available:
            sites = read_plan(element["plan"]).sites(self.scenario, element["block"], locations)
            with_room = {site: 1 for site in sites if load.has_room(site, element["priority"])}
            if not with_room:
                continue
            site = self.scenario.rng(element["key"], 1).pick("site", with_room)
            load.charge(site, element["priority"], element["jobs"])
            claims.append(change(element, site=site, pool=await tasks.pool(tx, sites)))
            if len(claims) == self.settings.elements_per_cycle:
                break
        await tx.move_each(Element.AVAILABLE, Element.NEGOTIATING, claims)

    async def _acquire(self, tx: Transaction, claimed: list[Row]) -> None:
        failed = [
            element["id"]
            for element in claimed
            if self.scenario.rng(element["key"], 1).happens("split", self.settings.failure_rate)
        ]
        reason = "the agent could not split it"
        await tx.move(Element.NEGOTIATING, Element.FAILED, failed, reason=reason)
        await tx.move(Element.NEGOTIATING, Element.ACQUIRED, ids(claimed))

    async def _start(self, tx: Transaction, acquired: list[Row]) -> None:
        wanted = [element for element in acquired if element["wanted"]]
        await tx.move(Element.ACQUIRED, Element.RUNNING, ids(wanted))
        for element in wanted:
            await elements.next_stage(tx, element)

    async def _progress(self, tx: Transaction, idle: list[Row]) -> None:
        for element in idle:
            cancelled = element["state"] == Element.CANCEL_REQUESTED
            if element["stage"] in (None, CLEANUP):
                target = Element.CANCELED if cancelled else Element.DONE
                await tx.move(Element(element["state"]), target, [element["id"]])
            elif cancelled:
                await elements.clean_up(tx, element)
            elif element["wanted"]:
                await elements.next_stage(tx, element)
