"""A scenario's own outages, held against the longest that its work surely survives."""

from collections.abc import Iterator, Sequence

from gridfleet.analysis.check.cooloffs import Publications
from gridfleet.analysis.check.results import Code, Finding, OutageVerdict, Risk, seconds
from gridfleet.analysis.check.routes import Route
from gridfleet.analysis.check.transfers import Transfers
from gridfleet.common.units import NEVER, SECOND, spell_duration
from gridfleet.scenario.schema import Scenario
from gridfleet.settings.faults import Fault, FaultKind
from gridfleet.settings.work import TaskSpec, TransferSpec

OUTAGES = (FaultKind.OUTAGE, FaultKind.STORAGE_FULL)


def uncounted(scenario: Scenario) -> list[Fault]:
    """The faults that can upset the arithmetic. A lost file only keeps work from starting."""
    return [f for f in scenario.faults if f.kind not in (*OUTAGES, FaultKind.LOST_FILE)]


def head_starts(scenario: Scenario) -> list[str]:
    """The work that does not start at the beginning."""
    entries: list[TaskSpec | TransferSpec] = [*scenario.tasks, *scenario.transfers]
    return [
        entry.name
        for entry in entries
        if entry.attempt > 1 or entry.age or entry.state not in ("UNSUBMITTED", "NEW")
    ]


def on_transfers(
    scenario: Scenario, transfers: Transfers, routes: Sequence[Route]
) -> Iterator[OutageVerdict]:
    met = [(f, {r for r in routes if r.meets(f)}) for f in scenario.faults_of(*OUTAGES)]
    for outage, hit in met:
        if hit:
            risks = {
                Risk.FAILURES: any(route.fails for route in hit),
                Risk.QUEUES: any(route.crowded for route in hit),
                Risk.LONG_COPIES: any(map(transfers.can_time_out, hit)),
                Risk.OTHER_FAULTS: any(hit & others for f, others in met if f is not outage),
            }
            bound = transfers.survives(outage, list(hit))
            yield _verdict(scenario, outage, transfers.entity, bound, risks)


def on_publications(scenario: Scenario, publications: Publications) -> Iterator[OutageVerdict]:
    outages = [f for f in scenario.faults_of(FaultKind.OUTAGE) if f.target == "dbs"]
    risks = {
        Risk.FAILURES: scenario.grid.dbs.failure_rate > 0,
        Risk.OTHER_FAULTS: len(outages) > 1,
    }
    for outage in outages:
        yield _verdict(scenario, outage, publications.entity, publications.survives(outage), risks)


def not_survived(outage: OutageVerdict) -> Finding:
    if outage.duration is None:
        why = "it never ends"
    elif not outage.longest_survived:
        why = "no such outage is surely survived, however short"
    else:
        times = (outage.duration, outage.longest_survived)
        length, bound = (spell_duration(round(time * SECOND)) for time in times)
        why = f"it lasts {length}, and only {bound} is surely survived"
    return Finding(Code.OUTAGE, f"A {outage.entity} can be lost to fault {outage.fault!r}: {why}.")


def _verdict(
    scenario: Scenario, outage: Fault, entity: str, bound: int, own: dict[Risk, bool]
) -> OutageVerdict:
    risks = own | {
        Risk.OTHER_FAULTS: own[Risk.OTHER_FAULTS] or bool(uncounted(scenario)),
        Risk.HEAD_START: bool(head_starts(scenario)),
    }
    return OutageVerdict(
        fault=outage.name,
        entity=entity,
        duration=seconds(outage.duration),
        longest_survived=seconds(bound),
        within_bound=outage.duration <= bound and outage.duration < NEVER,
        risks=[risk for risk, present in risks.items() if present],
    )
