"""Brings work in flight in line with a change of the grid's outages or failure rates.

A service works out how an item ends when it gives the item a slot. Draws are keyed, and a change
leaves the past as it was, so working it out again gives what a scheduled outage would have given.
"""

from collections.abc import Sequence

from gridfleet.common.phases import Phase
from gridfleet.common.session import Session
from gridfleet.common.states import Job, among
from gridfleet.common.store.transaction import IDS, Transaction, ids
from gridfleet.common.units import NEVER
from gridfleet.core import jobs, tasks
from gridfleet.core.loading import IN_A_SLOT
from gridfleet.services import Grid
from gridfleet.services.job_run import read_ad
from gridfleet.settings.shared import SharedSettings

_ADOPTED = f"""
    SELECT subject, attempt, target FROM event
    WHERE source IS NULL AND target IN {among(tuple(IN_A_SLOT))} ORDER BY subject
"""
"""The job runs that a scenario started in a slot."""
_OPEN_RUNS = f"""
    SELECT r.id, r.job, c.ad FROM condor_run r CROSS JOIN condor_cluster c ON c.id = r.cluster
    WHERE r.phase < {Phase.ENDED} ORDER BY r.id
"""


async def replan(
    tx: Transaction,
    session: Session,
    earlier: Sequence[tuple[int, SharedSettings]],
    scenario: SharedSettings,
) -> None:
    """Go by `scenario` from now on. `earlier` has those before it, each with the time it began.

    Work in flight meets the new outages, and keeps the failure rates of the time it started.
    """
    before = earlier[-1][1]
    grid = Grid(session, before)
    queues = (grid.rucio, grid.hpss, grid.fts)
    for service in (*queues, grid.condor):
        await service.advance(tx)
    if scenario.storage_outages and not before.storage_outages:
        await _locate_inputs(tx, grid)

    adopted = {(job, run): IN_A_SLOT[Job(state)] for job, run, state in await tx.rows(_ADOPTED)}
    periods = [*earlier, (tx.now, scenario)]
    ends = [time for time, _ in periods[1:]] + [NEVER]
    for (start, then), end in zip(periods, ends, strict=True):
        grid.use(scenario.replace(grid=then.grid, sites=then.sites, links=then.links))
        for queue in queues:
            await queue.replan(tx, range(start, end))
        await grid.condor.replan(tx, range(start, end), adopted)

    await grid.diracx.replan(tx, before)
    for queue in queues:
        await queue.advance(tx)
    await grid.condor.renegotiate(tx)
    for each in (*queues, grid.diracx):
        each.reschedule(tx)


async def _locate_inputs(tx: Transaction, grid: Grid) -> None:
    """Ads say where a job's input is only in a run that has outages of storage."""
    runs = await tx.rows(_OPEN_RUNS)
    rows = await tx.rows(f"SELECT * FROM job WHERE id IN {IDS} ORDER BY id", ids=ids(runs, "job"))
    reads = await jobs.reads_of(tx, rows, await tasks.of(tx, rows))
    ads = {run: read_ad(ad).replace(reads=reads[job]) for run, job, ad in runs if job in reads}
    await grid.condor.edit_ads(tx, ads)
