"""Draws a mix of faults for a scenario. Each seed leaves kinds out, and every fault stops."""

from gridfleet.chaos.rng import CaseRng
from gridfleet.daemons import DAEMONS
from gridfleet.scenario.schema import Scenario
from gridfleet.scenario.tables import Table
from gridfleet.services.grid import SERVICES
from gridfleet.settings.faults import MESSAGES, REPORTS, FaultKind, TargetEntity

_SERVICES = tuple(service.name for service in SERVICES)
_DELAYS = ("1s", "61s", "11m", "47m", "2h")


def draw_faults(rng: CaseRng, scenario: Scenario, span: int) -> list[Table]:
    """They begin within `span` seconds, and last no longer than that."""
    kinds = [kind for kind in FaultKind if kind is not FaultKind.LOST_FILE or scenario.datasets]
    faults: list[Table] = []
    for kind in rng.sample(kinds, rng.randint(1, len(kinds) // 2)):
        for _ in range(rng.one(1, 1, 2, 3)):
            fault = {"name": f"chaos-{len(faults) + 1}", "kind": kind.value}
            fault["at"] = rng.moment(rng.one(0, span // 3, span))
            if kind is not FaultKind.LOST_FILE:
                fault["duration"] = f"{max(1, span // rng.one(1, 1, 3, 12))}s"
            faults.append(fault | _particulars(rng, scenario, kind))
    if rng.happens(0.4):
        # The sharpest race: one copy of a daemon acts on what it read before its twin moved on.
        race = {
            "target": rng.one("*", rng.choice(_busy_daemons(scenario))),
            "duration": f"{span}s",
        }
        pause = {"kind": FaultKind.PAUSE.value, "rate": 0.15, "delay": rng.choice(_DELAYS)}
        faults.append({"name": "chaos-twin", "kind": FaultKind.DUPLICATE.value} | race)
        faults.append({"name": "chaos-laggard"} | pause | race)
    return faults


def _busy_daemons(scenario: Scenario) -> list[str]:
    """Those that the work passes through, and any that a plugin adds."""
    packages = {"aso"} if scenario.transfers else set()
    if scenario.jobs:
        packages |= {"crs", "dirac"}
    if scenario.tasks:
        packages |= {"crab", "crs", "dirac", "aso"}
    busy = [name for name, daemon in DAEMONS.items() if packages & {*daemon.__module__.split(".")}]
    added = [name for name in scenario.daemon_names if name not in DAEMONS]
    return [*(DAEMONS if scenario.requests or not busy else busy), *added]


def _particulars(rng: CaseRng, scenario: Scenario, kind: FaultKind) -> Table:
    sites = [site.name for site in scenario.sites]
    site, link = rng.one("*", *sites), f"{rng.one('*', *sites)}->{rng.one(*sites)}"
    daemon = rng.choice(_busy_daemons(scenario))
    traffic = rng.one(MESSAGES, REPORTS) if scenario.bus.enabled else REPORTS
    rate = {"rate": rng.one(0.1, 0.3, 0.7)}
    delay = {"delay": rng.choice(_DELAYS)}
    match kind:
        case FaultKind.OUTAGE:
            where = rng.one(
                {"target": rng.choice(_SERVICES)},
                {"target": link},
                {"target": site, "affects": rng.one("storage", "compute", "storage,compute")},
            )
            return where | {"effect": rng.one("fail", "hang")}
        case FaultKind.STORAGE_FULL:
            return {"target": site}
        case FaultKind.SLOW_LINK:
            return {"target": rng.one(site, link), "factor": rng.one(2, 10)} | rng.one({}, rate)
        case FaultKind.LOST_FILE:
            return {"target": rng.choice(scenario.datasets).name, "files": rng.one(1, 2)}
        case FaultKind.POISON:
            return {"entity": rng.one(*TargetEntity).value} | rate
        case FaultKind.FALSE_FAILURE:
            return {"target": rng.one(site, link)} | rate
        case FaultKind.LOST_REPLY:
            # A cycle ends at a lost reply, so a high rate would only hold the fleet up.
            return {"target": rng.one("*", *_SERVICES), "rate": rng.one(0.05, 0.3)}
        case FaultKind.FAILED_CANCEL:
            return {"target": rng.one("*", "fts", "condor")} | rate
        case FaultKind.CRASH | FaultKind.PAUSE:
            return delay | rng.one(
                {"target": "*", "rate": rng.one(0.02, 0.1)},
                {"target": daemon, "rate": rng.one(0.1, 0.3)},
                {"target": daemon} | _point(rng, scenario, daemon) | rate,
            )
        case FaultKind.DOWN:
            return {"target": rng.one("*", daemon, daemon)}
        case FaultKind.DUPLICATE:
            return rng.one({"target": "*"}, {"target": daemon}, {"target": traffic} | rate | delay)
        case FaultKind.DROP:
            return {"target": traffic} | rate
        case FaultKind.DELAY | FaultKind.REORDER:
            return {"target": traffic} | rate | delay


def _point(rng: CaseRng, scenario: Scenario, daemon: str) -> Table:
    """A plugin's daemon may declare no steps."""
    points = scenario.daemon(daemon).points()
    return {"point": rng.choice(points)} if points else {}
