"""What publications wait for."""

from functools import partial

from gridfleet.analysis.why.context import (
    Blocker,
    Cause,
    CauseVerdict,
    Rule,
    Rules,
    WhyContext,
    first_few,
    owner_acts,
    rows_in,
)
from gridfleet.analysis.why.outages import Outage, having, of_service
from gridfleet.analysis.why.retries import cooloff, into_outage
from gridfleet.common.formatting import counted
from gridfleet.common.states import NODE, PUBLICATION, Publication, among
from gridfleet.common.units import NEVER, show_duration
from gridfleet.core.eligibility import OLDEST_READY_FILES, READY_DATASETS, TASK_HAS_ENDED
from gridfleet.daemons.dbs_publisher import DbsPublisher
from gridfleet.services.dbs import Dbs
from gridfleet.settings.faults import Effect, Fault, FaultKind, TargetEntity

_NAME = DbsPublisher.name
_MORE_FILES_MAY_COME = f"""
    SELECT EXISTS (SELECT 1 FROM node WHERE task = :task AND state IN {among(NODE.live)})
        OR EXISTS (SELECT 1 FROM publication
                   WHERE task = :task AND due IS NOT NULL AND state != {Publication.NEW})
"""


def rules(context: WhyContext) -> Rules:
    faults = of_service(context, Dbs.name)
    hung, failing = (
        Outage(having(each, faults), context.now) for each in (Effect.HANG, Effect.FAIL)
    )

    def retried(error: str | None, attempt: int, due: int) -> Blocker:
        if failing and due < failing.end:
            return into_outage(context, PUBLICATION, failing, attempt, due)
        return cooloff(_NAME, error)

    if hung:
        acquired = Blocker(hung.cause("no block is published", _NAME), hung.end, relayed=True)
    else:
        acquired = owner_acts(Publication.ACQUIRED)
    yield Rule("publication", rows_in(Publication.ACQUIRED, "due"), acquired)
    yield Rule("publication", rows_in(Publication.RETRY, "due, reason, attempt, due"), retried)
    yield from _ready(context)


def _ready(context: WhyContext) -> Rules:
    settings = context.settings(DbsPublisher)
    reason = (
        f"a dataset is published once it has {counted(settings.files_per_block, 'file')} ready, "
        f"or has waited {show_duration(settings.max_wait)}"
    )
    remedy = "lower daemons.dbs_publisher.max_wait, or set flush_when_task_ends"
    filling = Cause(CauseVerdict.WAITING, "block-filling", reason, _NAME, remedy)
    blockers, last_ripe = {}, {}
    for dataset in context.rows(READY_DATASETS):
        task = dataset["task"]
        ((ended,),) = context.tuples(TASK_HAS_ENDED, task=task)
        ((growing,),) = context.tuples(_MORE_FILES_MAY_COME, task=task)
        # While the task goes on, nobody can tell when the block fills or is flushed.
        until = dataset["since"] + settings.max_wait if ended and not growing else NEVER
        blockers[task] = Blocker(filling, until)
        flush = settings.flush_when_task_ends and ended
        if count := settings.publishable(dataset, context.now, flush=flush):
            last_ripe[task] = context.rows(OLDEST_READY_FILES, task=task, count=count)[-1]["id"]
        yield from _poisoned(context, task, dataset["ready"])
    ripe = " ".join(f"WHEN {task} THEN id <= {last}" for task, last in last_ripe.items())
    yield Rule(
        "publication",
        rows_in(Publication.NEW, f"0, task, CASE task WHEN 0 THEN 0 {ripe} END"),
        lambda task, is_ripe: owner_acts(Publication.NEW) if is_ripe else blockers[task],
    )


def _poisoned(context: WhyContext, task: int, ready: int) -> Rules:
    """Without the safeguard, files with no metadata stay at the head of their dataset's queue."""
    scenario, size = context.scenario, context.settings(DbsPublisher).files_per_block
    if scenario.safeguards.drop_bad_rows or not scenario.faults_of(FaultKind.POISON):
        return
    files = context.rows(OLDEST_READY_FILES, task=task, count=ready)
    bad = {
        file["id"]: fault
        for file in files
        if (
            fault := scenario.poison(
                TargetEntity.PUBLICATION, file["name"], file["file"], context.now
            )
        )
    }
    if bad:
        end_of_block = list(bad)[size - 1] if len(bad) >= size else NEVER
        stuck = [str(f["id"]) for f in files if f["id"] in bad or f["id"] > end_of_block]
        query = f"SELECT id, 0 FROM publication WHERE id IN ({', '.join(stuck)})"
        yield Rule("publication", query, partial(_stuck_behind, context, list(bad.values())))


def _stuck_behind(context: WhyContext, faults: list[Fault]) -> Blocker:
    poisons = context.scenario.calendars_of(FaultKind.POISON)
    until = min(w.end for each in poisons if each.fault in faults and (w := each.at(context.now)))
    names = first_few(dict.fromkeys(fault.name for fault in faults))
    reason = (
        f"files with no metadata (fault {names}) stay at the head of the publisher's queue, "
        "and a block of them holds up all that follow"
    )
    verdict = CauseVerdict.IMPOSSIBLE if until >= NEVER else CauseVerdict.BLOCKED
    remedy, settings = "fail them, so that they leave it", ("safeguards.drop_bad_rows=true",)
    return Blocker(Cause(verdict, "poison-rows", reason, _NAME, remedy, settings), until)
