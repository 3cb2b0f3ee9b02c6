"""One fast run, from a loaded scenario to its rows."""

import gc
from collections import deque
from typing import NamedTuple

from gridfleet.analysis.history import Transition
from gridfleet.analysis.verdict import End
from gridfleet.common.states import NODE, TRANSFER
from gridfleet.fast import unqueued
from gridfleet.fast.draws import draws_of
from gridfleet.fast.jobs import Jobs
from gridfleet.fast.metrics import FastMetrics
from gridfleet.fast.post_job import PostJob
from gridfleet.fast.rows import TransferRow
from gridfleet.fast.stage_out import StageOut
from gridfleet.fast.state import ARRIVALS, RunState
from gridfleet.scenario.loader import Loaded


class FastRun(NamedTuple):
    end: End
    """Of its nodes and transfers. Publication is left out, and the daemons would wait for it."""
    metrics: FastMetrics
    history: list[Transition]
    """Of nodes and transfers, in no particular order. It is empty unless it was asked for."""


def simulate(loaded: Loaded, *, record: bool = False) -> FastRun:
    """The scenario must be one for which `coverage.refusal` gives None."""
    collecting = gc.isenabled()
    gc.disable()  # a run only adds objects, and looking through them would take a third of its time
    try:
        draws = draws_of(loaded)
        run = RunState(loaded.scenario, draws, record=record)
        if (end := unqueued.follow(run)) is None:
            run = RunState(loaded.scenario, draws, record=record)
            end = _take_turns(run)
    finally:
        if collecting:
            gc.enable()
    return FastRun(end, FastMetrics(run), run.history or [])


def _take_turns(run: RunState) -> End:
    stage_out = StageOut(run)
    jobs = Jobs(run, stage_out)
    post_job = PostJob(run, jobs, stage_out)
    tasks, transfers = deque(run.draws.tasks), deque(run.draws.transfers)

    def arrivals(now: int) -> None:
        while tasks and tasks[0][0] <= now:
            jobs.add(tasks.popleft()[1], now)
        while transfers and transfers[0].time <= now:
            _, key, route, size, number = transfers.popleft()
            id_ = len(run.transfers)
            stage_out.add(TransferRow(id_, key, key, route, size, number, None, now, now))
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
    states = {row.state for rows in (run.nodes, run.transfers) for row in rows}
    if run.draws.more_arrives or stage_out.writers or jobs.withdrawals:
        finished = False
    else:
        finished = states.isdisjoint((*NODE.live, *TRANSFER.live))
    if finished:
        return End.FINISHED
    jobs.stop()
    return End.LIMIT if at_limit or run.draws.more_arrives else End.STUCK
