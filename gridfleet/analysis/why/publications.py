"""What publications wait for."""

from functools import partial

from gridfleet.analysis.why.answers import Cause, Verdict
from gridfleet.analysis.why.outages import Outage, having, of_service
from gridfleet.analysis.why.retries import cooloff, into_outage
from gridfleet.analysis.why.scene import Hold, Rule, Rules, Scene, always, listed, turn
from gridfleet.common.states import Publication
from gridfleet.common.units import NEVER, show_duration
from gridfleet.daemons.aso.dbs_publisher import DbsPublisher
from gridfleet.daemons.grid.dbs import Dbs
from gridfleet.daemons.model.eligibility import OLDEST_READY_FILES, READY_DATASETS, TASK_HAS_ENDED
from gridfleet.daemons.world.faults import Effect, Fault, FaultKind, Victim

_NAME = DbsPublisher.name


def _select(state: Publication, columns: str) -> str:
    return f"SELECT id, {columns} FROM publication WHERE state = {state} AND due IS NOT NULL"


def rules(scene: Scene) -> Rules:
    faults = of_service(scene, Dbs.name)
    hung, failing = (Outage(having(each, faults), scene.now) for each in (Effect.HANG, Effect.FAIL))

    def retried(error: str | None, attempt: int, due: int) -> Hold:
        if failing and due < failing.end:
            return into_outage(scene, "publication", failing, attempt, due, _NAME)
        return cooloff(_NAME, error)

    if hung:
        acquired = Hold(hung.cause("no block is published", _NAME), hung.end, relayed=True)
    else:
        acquired = turn(_NAME, "send its block to DBS")
    yield Rule("publication", _select(Publication.ACQUIRED, "due"), always(acquired))
    yield Rule("publication", _select(Publication.RETRY, "due, reason, attempt, due"), retried)
    yield from _ready(scene)


def _ready(scene: Scene) -> Rules:
    settings = scene.settings(DbsPublisher)
    reason = (
        f"a dataset is published once it has {settings.files_per_block:,} files ready, "
        f"or has waited {show_duration(settings.max_wait)}"
    )
    remedy = "lower daemons.dbs_publisher.max_wait, or set flush_when_task_ends"
    filling = Cause(Verdict.WAITING, "block-filling", reason, _NAME, remedy)
    holds, last_ripe = {}, {}
    for dataset in scene.rows(READY_DATASETS):
        task = dataset["task"]
        flush = settings.flush_when_task_ends and scene.rows(TASK_HAS_ENDED, task=task)[0][0]
        holds[task] = Hold(filling, dataset["since"] + settings.max_wait)
        if count := settings.ripe(dataset, scene.now, flush=flush):
            last_ripe[task] = scene.rows(OLDEST_READY_FILES, task=task, count=count)[-1]["id"]
        yield from _poisoned(scene, task, dataset["ready"])
    ripe = " ".join(f"WHEN {task} THEN id <= {last}" for task, last in last_ripe.items())
    yield Rule(
        "publication",
        _select(Publication.NEW, f"0, task, CASE task WHEN 0 THEN 0 {ripe} END"),
        lambda task, is_ripe: turn(_NAME, "put it in a block") if is_ripe else holds[task],
    )


def _poisoned(scene: Scene, task: int, ready: int) -> Rules:
    """Without the safeguard, files with no metadata stay at the head of their dataset's queue."""
    world, size = scene.scenario, scene.settings(DbsPublisher).files_per_block
    if world.safeguards.drop_bad_rows or not world.faults_of(FaultKind.POISON):
        return
    files = scene.rows(OLDEST_READY_FILES, task=task, count=ready)
    bad = {
        file["id"]: fault
        for file in files
        if (fault := world.poison(Victim.PUBLICATION, file["name"], file["file"], scene.now))
    }
    if bad:
        end_of_block = list(bad)[size - 1] if len(bad) >= size else NEVER
        stuck = [str(f["id"]) for f in files if f["id"] in bad or f["id"] > end_of_block]
        query = f"SELECT id, 0 FROM publication WHERE id IN ({', '.join(stuck)})"
        yield Rule("publication", query, partial(_stuck_behind, list(bad.values())))


def _stuck_behind(faults: list[Fault]) -> Hold:
    until = min(fault.end for fault in faults)
    reason = (
        f"files with no metadata (fault {listed(dict.fromkeys(f.name for f in faults))}) stay at "
        "the head of the publisher's queue, and a block of them starves all that follow"
    )
    verdict = Verdict.IMPOSSIBLE if until >= NEVER else Verdict.BLOCKED
    remedy, settings = "fail them, so that they leave it", ("safeguards.drop_bad_rows=true",)
    return Hold(Cause(verdict, "poison-rows", reason, _NAME, remedy, settings), until)
