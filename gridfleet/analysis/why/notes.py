"""What a reader of any answer should know."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from gridfleet.analysis.stalls import compute_outages
from gridfleet.analysis.why.outages import Outage
from gridfleet.analysis.why.scene import Scene, fillers, listed
from gridfleet.common.states import JOB, NODE, Node, among
from gridfleet.common.units import NEVER, show_duration
from gridfleet.daemons.grid.timeline import Cut
from gridfleet.daemons.registry import DAEMONS
from gridfleet.daemons.world.faults import Effect, FaultKind

_COMPUTING = f"""
    SELECT destination, name FROM task WHERE destination IS NOT NULL AND EXISTS (
        SELECT 1 FROM node WHERE task = task.id AND state IN ({Node.UNSUBMITTED}, {Node.RUNNING}))
"""
_FAILED_BY_OUTAGES = f"""
    SELECT r.site, r.ends, task.name, count(*)
    FROM condor_run r CROSS JOIN job ON job.id = r.job CROSS JOIN task ON task.id = job.task
    WHERE r.cut = '{Cut.OUTAGE}' AND r.ends <= :now AND task.id IN (
        SELECT task FROM node WHERE state IN {among(NODE.live)} AND due IS NOT NULL
        UNION SELECT task FROM job WHERE state IN {among(JOB.live)} AND due IS NOT NULL)
    GROUP BY 1, 2, 3 ORDER BY 1, 2, 3
"""


def notes(scene: Scene) -> tuple[str, ...]:
    return (*_failing_sites(scene), *_futile_computing(scene), *_plugins(scene))


def _failing_sites(scene: Scene) -> Iterator[str]:
    """The outages that have failed jobs of unfinished tasks. Their retries show no sign of it."""
    world = scene.scenario
    outages = {site: compute_outages(world, site, Effect.FAIL) for site in world.farm}
    if not any(outages.values()):
        return
    sites: defaultdict[str, dict[str, None]] = defaultdict(dict)
    failed: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for site, time, task, jobs in scene.tuples(_FAILED_BY_OUTAGES):
        if fault := next((each for each in outages[site] if each.at <= time < each.end), None):
            sites[fault.name][site] = None
            failed[fault.name][task] += jobs
    for fault in (each for each in world.faults if each.name in failed):
        end = "never ends" if fault.end >= NEVER else f"lasts until {show_duration(fault.end)}"
        if fault.end <= scene.now:
            end = f"ended at {show_duration(fault.end)}"
        yield (
            f"An outage of compute at {listed(sites[fault.name])} (fault {fault.name}) has failed "
            f"jobs of {fillers(failed[fault.name])}. It {end}."
        )


def _futile_computing(scene: Scene) -> Iterator[str]:
    for fault in scene.scenario.faults_of(FaultKind.STORAGE_FULL):
        tasks = [name for to, name in scene.tuples(_COMPUTING) if fault.on(to, to)]
        if tasks and (full := Outage([fault], scene.now)):
            yield (
                f"{full}, and jobs of {listed(tasks)} go on making output for it. "
                "A task's failure_limit, or killing it, saves their core-hours."
            )


def _plugins(scene: Scene) -> Iterator[str]:
    for plugin in scene.scenario.plugins:
        for name in plugin.daemons:
            yield (
                f"The plugin {plugin.name} {'replaces' if name in DAEMONS else 'adds'} {name}. "
                "These reasons follow the built-in rules, and cannot allow for its own."
            )
