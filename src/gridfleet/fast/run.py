"""One fast run, from a loaded scenario to its rows."""

import gc
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

from gridfleet.analysis.history import Transition
from gridfleet.analysis.verdict import End
from gridfleet.common.states import NODE, TRANSFER
from gridfleet.fast import unqueued
from gridfleet.fast.draws import DrawnWork, draws_of
from gridfleet.fast.first_tries import FirstTries, can_be_apart, nothing_was_full
from gridfleet.fast.jobs import Jobs
from gridfleet.fast.metrics import FastMetrics
from gridfleet.fast.post_job import FastPostJob
from gridfleet.fast.rows import TransferRow
from gridfleet.fast.stage_out import StageOut
from gridfleet.fast.state import ARRIVALS, RunState
from gridfleet.scenario.loader import Loaded


class FastRun(NamedTuple):
    end: End
    """Of its nodes and transfers. Publication is left out, and the daemons would wait for it."""
    metrics: dict[str, float | None]
    history: list[Transition]
    """Of nodes and transfers, in no particular order. It is empty unless it was asked for."""


def simulate(loaded: Loaded, metrics: Iterable[str] = (), *, record: bool = False) -> FastRun:
    """The scenario and the metrics must be ones for which `coverage.refusal` gives None."""
    collecting = gc.isenabled()
    gc.disable()  # a run only adds objects, and looking through them would take a third of its time
    try:
        new_run = partial(RunState, loaded.scenario, draws_of(loaded), record=record)
        return _simulate(new_run, metrics)
    finally:
        if collecting:
            gc.enable()


def _simulate(new_run: Callable[[], RunState], metrics: Iterable[str]) -> FastRun:
    run = new_run()
    draws, first_tries = run.draws, run.draws.first_tries
    if isinstance(first_tries, FirstTries) and first_tries.hold_in(run):
        run, end = _run(new_run, first_tries.others)
        if first_tries.leave_room_for(run):
            values = FastMetrics(run, first_tries.metrics).values(metrics)
            run.release()
            return FastRun(end, values, [*(run.history or ()), *(first_tries.rows.history or ())])
    else:
        draws.first_tries = first_tries = None
    run, end = _run(new_run, draws.work)
    values = FastMetrics(run).values(metrics)
    if not first_tries and can_be_apart(run) and nothing_was_full(run):
        draws.first_tries = FirstTries(run)
    else:
        run.release()
    return FastRun(end, values, run.history or [])


def _run(new_run: Callable[[], RunState], work: DrawnWork) -> tuple[RunState, End]:
    run = new_run()
    if not work.tasks and not run.shares_bandwidth:
        if end := unqueued.follow(run, work.transfers):
            return run, end
        run = new_run()
    return run, _take_turns(run, work)


def _take_turns(run: RunState, work: DrawnWork) -> End:
    stage_out = StageOut(run)
    jobs = Jobs(run, stage_out)
    post_job = FastPostJob(run, jobs, stage_out)
    tasks, transfers = deque(work.tasks), deque(work.transfers)

    def arrivals(now: int) -> None:
        while tasks and tasks[0][0] <= now:
            jobs.add(*tasks.popleft())
        made: list[TransferRow] = []
        while transfers and transfers[0].time <= now:
            _, key, route, size, number = transfers.popleft()
            id_ = len(run.transfers) + len(made)
            made.append(TransferRow(id_, key, route, size, number, None, now, now))
        stage_out.add(made)
        for coming in (tasks, transfers):
            if coming:
                run.wake(ARRIVALS, coming[0][0])

    run.wake(ARRIVALS, 0)
    at_limit = run.take_turns(
        [
            *(arrivals, jobs.dagman, post_job.post_job, jobs.submitd, jobs.job_wrapper),
            *(stage_out.asynch_transfer, stage_out.fts_monitor),
            *(stage_out.reporter, stage_out.retry_manager),
        ]
    )
    run.most_in_flight = {link: lane.most_active for link, lane in stage_out.fts.lanes.items()}
    states = {row.state for rows in (run.nodes, run.transfers) for row in rows}
    if run.draws.more_arrives or stage_out.abandoned or jobs.withdrawals:
        finished = False
    else:
        finished = states.isdisjoint((*NODE.live, *TRANSFER.live))
    if finished:
        return End.FINISHED
    jobs.stop()
    return End.LIMIT if at_limit or run.draws.more_arrives else End.STUCK
