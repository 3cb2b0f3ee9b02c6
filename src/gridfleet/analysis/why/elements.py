"""What work queue elements wait for: above all, why no agent pulls one."""

from collections import Counter, defaultdict
from collections.abc import Callable
from functools import cached_property

from gridfleet.analysis.why.context import (
    Blocker,
    Dependency,
    Rule,
    Rules,
    WhyContext,
    assignment,
    blocked,
    first_few,
    impossible,
    largest_first,
    next_cycle,
    owner_acts,
)
from gridfleet.analysis.why.jobs import nowhere_to_run
from gridfleet.analysis.why.requests import Copies, Placement
from gridfleet.common.formatting import counted
from gridfleet.common.states import ELEMENT, NODE, REQUEST, Category, Element, Request, among
from gridfleet.common.units import NEVER
from gridfleet.core.elements import WANTED
from gridfleet.core.eligibility import SiteLoad
from gridfleet.core.plans import ALL_BLOCKS, RequestPlan, read_plan
from gridfleet.daemons.agent import Agent
from gridfleet.daemons.global_workqueue import GlobalWorkQueue

_LIVE = "FROM element e CROSS JOIN request r ON r.id = e.request WHERE e.due IS NOT NULL"
_CANCELLABLE = ELEMENT.of(Category.QUEUED, Category.PENDING, Category.ACTIVE)
_UNWANTED = f"SELECT e.id, 0 {_LIVE} AND e.state IN {among(_CANCELLABLE)} AND NOT {WANTED}"
_AVAILABLE = f"""
    SELECT e.id, 0, r.plan, e.block {_LIVE} AND e.state = {Element.AVAILABLE} AND {WANTED}
"""
_BETWEEN_STAGES = f"""
    SELECT e.id, 0, e.state {_LIVE} AND e.state IN ({Element.RUNNING}, {Element.CANCEL_REQUESTED})
    AND NOT EXISTS (SELECT 1 FROM node WHERE element = e.id AND state IN {among(NODE.live)})
"""
_NODES = f"SELECT id, element FROM node WHERE element IS NOT NULL AND state IN {among(NODE.live)}"
_BEFORE_PLACEMENT = [
    s for s in REQUEST.of(Category.QUEUED) if s not in (Request.STAGING, Request.STAGED)
]
_YET_TO_PLACE = f"""
    SELECT name FROM request
    WHERE dataset = :dataset AND state IN {among((*_BEFORE_PLACEMENT, Request.FAILED))}
    UNION ALL
    SELECT name FROM stream
    WHERE due IS NOT NULL AND json_extract(spec, '$.dataset.name') = :dataset
"""

Locations = dict[tuple[str, int], set[str]]


def rules(context: WhyContext) -> Rules:
    yield Rule("element", _UNWANTED, next_cycle(GlobalWorkQueue.name, "cancel it"))
    yield Rule("element", _AVAILABLE, _Pull(context).judge)
    yield Rule("element", _BETWEEN_STAGES, owner_acts)
    yield Dependency("element", "node", _NODES)


class _BlockLocations:
    """Where a dataset's blocks are whole, where they will be, and where they were meant to be."""

    def __init__(self, context: WhyContext, dataset: str) -> None:
        self.placement = placement = Placement(context, dataset)

        def where(test: Callable[[Copies], bool]) -> Locations:
            found = defaultdict(set)
            for (block, site), copies in placement.at.items():
                if all(map(test, copies)):
                    found[dataset, block].add(site)
            return found

        self.now = where(lambda copies: copies.arrived)
        self.later = where(placement.may_arrive)
        self.meant = where(lambda _: True)


class _Pull:
    """The agent's tests of an available element, in its order."""

    def __init__(self, context: WhyContext) -> None:
        self._context = context
        self._scenario = context.scenario
        self._settings = context.settings(Agent)
        self._inputs: dict[str, _BlockLocations] = {}
        self._full: dict[tuple[int, tuple[str, ...]], Blocker] = {}

    def judge(self, text: str, block: int | None) -> Blocker:
        plan = read_plan(text)
        spec = plan.spec
        if spec.team not in self._settings.teams:
            return self._wrong_team(spec.team)
        if not (sites := self._scenario.eligible(spec.site_whitelist, spec.site_blacklist)):
            return nowhere_to_run(self._context, "requests", spec, Agent.name)
        if plan.input and block is not None:
            if (name := plan.input.name) not in self._inputs:
                self._inputs[name] = _BlockLocations(self._context, name)
            if not (sites := plan.sites(self._scenario, block, self._inputs[name].now)):
                return self._no_input(plan, name, block)
        if any(self._load.has_room(site, spec.priority) for site in sites):
            return owner_acts(Element.AVAILABLE)
        if (key := (spec.priority, tuple(sites))) not in self._full:
            self._full[key] = self._no_room(spec.priority, sites)
        return self._full[key]

    @cached_property
    def _load(self) -> SiteLoad:
        charges = self._context.rows(SiteLoad.QUERY)
        return SiteLoad(charges, self._scenario.farm, self._settings.queue_depth)

    def _wrong_team(self, team: str) -> Blocker:
        teams = self._settings.teams
        reason = (
            f"no agent works for the team {team!r}; the teams are {first_few(teams, 10) or 'none'}"
        )
        remedy = "resubmit it for one of those teams, or have the agent work for this one"
        settings = (assignment("daemons.agent.teams", [*teams, team]),)
        return impossible("wrong-team", reason, Agent.name, remedy, settings)

    def _no_input(self, plan: RequestPlan, dataset: str, block: int) -> Blocker:
        data = self._inputs[dataset]

        def copies_at(sites: list[str]) -> list[Copies]:
            if block != ALL_BLOCKS:
                return [c for site in sites for c in data.placement.at[block, site]]
            return [c for each in data.placement.at.values() for c in each if c.site in sites]

        if sites := plan.sites(self._scenario, block, data.later):
            return data.placement.awaited(copies_at(sites), Agent.name)
        if sites := plan.sites(self._scenario, block, data.meant):
            blocker = data.placement.never(copies_at(sites), Agent.name)
        else:
            blocker = self._elsewhere(plan, dataset, block)
        others = [name for (name,) in self._context.tuples(_YET_TO_PLACE, dataset=dataset)]
        if others and blocker.cause.code != "lost-input":
            return blocker._replace(
                cause=blocker.cause.unless(f"{first_few(others)} may yet place it")
            )
        return blocker

    def _elsewhere(self, plan: RequestPlan, dataset: str, block: int) -> Blocker:
        meant = self._inputs[dataset].meant
        places = list(meant.values()) if block == ALL_BLOCKS else [meant[dataset, block]]
        holders = sorted(set.intersection(*places)) if places else []
        reason = f"its input is at {first_few(holders) or 'no one site'}, where it may not run"
        remedy = "whitelist a site that has the input and runs jobs, or let jobs read it from afar"
        settings = self._context.entry_setting("requests", plan.spec.name, trust_sitelists=True)
        return impossible("input-elsewhere", reason, Agent.name, remedy, settings)

    def _no_room(self, priority: int, sites: list[str]) -> Blocker:
        ahead = sum((self._load.ahead(site, priority) for site in sites), Counter[str]())
        limit = counted(round(sum(map(self._load.limit, sites))), "job")
        reason = (
            f"the agent takes no more than {limit} for {first_few(sites)}, and at "
            f"priority {priority} or higher it has those of {largest_first(+ahead)}"
        )
        remedy = "raise its priority above theirs, give it more sites, or raise the queue_depth"
        return blocked("agent-full", reason, Agent.name, remedy, until=NEVER)
