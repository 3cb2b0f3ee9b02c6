"""What the services held at once, by their own records. A slot is free again at `ends`."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterator

from gridfleet.analysis.invariants.context import CheckContext, Finding, Findings, host
from gridfleet.common.formatting import counted
from gridfleet.common.phases import Phase
from gridfleet.common.states import JOB, NODE, TRANSFER, StateMachine
from gridfleet.common.units import NEVER, SECOND, show_duration, spell_size
from gridfleet.scenario.schema import Scenario
from gridfleet.settings.grid import Link

# A job that a scenario starts as running is backdated, so it counts only from when it was queued.
_RUNS = """
    SELECT site AS lane, max(started, queued) AS started, ends, job AS owner, attempt
    FROM condor_run WHERE started IS NOT NULL
"""
_SLOT_USE = "SELECT lane, started, ends, {owner} AS owner FROM {table}"

_CACHE = f"""
    WITH cached AS (SELECT * FROM hpss_recall WHERE phase >= {Phase.ENDED} AND failure IS NULL)
    SELECT * FROM (
        SELECT time, sum(size) OVER (ORDER BY time) AS used, :most AS most FROM (
            SELECT ends AS time, 1.0 * size AS size FROM cached
            UNION ALL SELECT evicted, -size FROM cached WHERE evicted IS NOT NULL))
    WHERE used > most
"""
_FTS_JOBS = """
    SELECT min(transfer), job, count(*) AS files, :most AS most FROM fts_file
    WHERE job IS NOT NULL GROUP BY job HAVING files > most
"""

# A copy that was under way when the run began had moved some of its bytes already.
_MOVED = f"""
    SELECT lane, started, ends, size, transfer FROM fts_file
    WHERE phase >= {Phase.ENDED} AND (failure IS NULL OR stray) AND NOT head_start
    ORDER BY started, id
"""
_MISCOUNTED = f"""
    SELECT id + 1 AS entry, copies, (
        SELECT count(*) FROM fts_progress p JOIN fts_file f USING (id)
        WHERE bottleneck = b.id AND mark IS NOT NULL AND phase = {Phase.ACTIVE}) AS moving
    FROM fts_bottleneck b WHERE copies != moving
"""

_RUNS_TWICE = f"""
    SELECT * FROM (
        SELECT owner, attempt, started AS time, max(ends) OVER (
            PARTITION BY owner ORDER BY started, ends
            ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING) AS busy
        FROM ({_RUNS} AND job IN (SELECT job FROM condor_run WHERE attempt > 1)))
    WHERE time < busy
"""
_TWO_JOBS = """
    SELECT node, min(id), max(id), count(*) AS jobs FROM job
    WHERE node IS NOT NULL GROUP BY node, name HAVING jobs > 1
"""

# FTS may start a queued file at any moment, so a writer counts from when FTS takes it.
_TWO_WRITERS = f"""
    SELECT transfer, nullif(earlier, transfer), job, queued AS time FROM (
        SELECT *, lag(transfer) OVER turns AS earlier,
               max(iif(phase = {Phase.QUEUED}, {NEVER}, ends)) OVER turns AS busy
        FROM fts_file WHERE file IN (SELECT file FROM fts_file GROUP BY file HAVING count(*) > 1)
        WINDOW turns AS (
            PARTITION BY file ORDER BY queued, id ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING))
    WHERE queued < busy
"""
_SUBMITTED_TWICE = """
    SELECT transfer, attempt, count(*) AS times FROM fts_file
    WHERE transfer IS NOT NULL GROUP BY transfer, attempt HAVING times > 1
"""


def capacity(context: CheckContext) -> Findings:
    scenario, grid = context.scenario, context.scenario.grid
    slots = {site.name: site.slots or 0 for site in scenario.sites}
    yield from _over_capacity(context, "Condor", _RUNS, lambda site: slots.get(site, 0), JOB)
    files = _SLOT_USE.format(table="fts_file", owner="transfer")
    yield from _over_capacity(
        context, "FTS", files, lambda link: _link_slots(scenario, link), TRANSFER
    )
    yield from _over_bandwidth(context)
    message = "the bandwidth of links.{entry} is split {copies} ways, among {moving} copies"
    yield from context.find(message, _MISCOUNTED)
    copies = _SLOT_USE.format(table="rucio_replica", owner="NULL")
    yield from _over_capacity(context, "Rucio", copies, lambda _: grid.rucio.slots_per_site)
    recalls = _SLOT_USE.format(table="hpss_recall", owner="NULL")
    yield from _over_capacity(context, "HPSS", recalls, lambda _: grid.hpss.drives)
    message = "HPSS had {used:,.0f} bytes cached at {time}, and has room for {most:,}"
    yield from context.find(message, _CACHE, most=grid.hpss.cache)
    yield from context.find(
        "FTS job {job} has {files} files, and the limit is {most}",
        _FTS_JOBS,
        TRANSFER,
        most=context.setting("asynch_transfer", "files_per_job"),
    )


def one_run(context: CheckContext) -> Findings:
    message = "run {attempt} started at {time}, while another run of the job held a slot"
    yield from context.find(message, _RUNS_TWICE, JOB)
    yield from context.find("one attempt of the node has {jobs} jobs", _TWO_JOBS, NODE, JOB, JOB)


def one_writer(context: CheckContext) -> Findings:
    message = "FTS job {job} took its destination file at {time}, while FTS still held it"
    yield from context.find(message, _TWO_WRITERS, TRANSFER, TRANSFER)
    message = "attempt {attempt} was given to FTS {times} times"
    yield from context.find(message, _SUBMITTED_TWICE, TRANSFER)


def _over_capacity(
    context: CheckContext,
    service: str,
    uses: str,
    slots_of: Callable[[str], int],
    *owners: StateMachine,
) -> Findings:
    """With k slots, the n-th use may start only when n - k uses have ended."""
    lanes: dict[str, tuple[list[tuple[int, int]], list[int]]] = {}
    query = f"SELECT lane, started, ends, owner FROM ({uses}) WHERE started < ends"
    for lane, start, end, owner in context.tuples(query):
        starts, ends = lanes.setdefault(lane, ([], []))
        starts.append((start, owner))
        ends.append(end)
    for lane, (starts, ends) in lanes.items():
        slots = slots_of(lane)
        for (start, owner), freed in zip(sorted(starts)[slots:], sorted(ends), strict=False):
            if start < freed:
                yield Finding(
                    f"{service} used more than the {counted(slots, 'slot')} of {lane} "
                    f"at {show_duration(start)}",
                    tuple((machine, owner) for machine in owners),
                )


def _over_bandwidth(context: CheckContext) -> Findings:
    links = context.scenario.links
    if not any(link.bandwidth for link in links):
        return
    copies = defaultdict(list)
    for lane, start, end, size, owner in context.tuples(_MOVED):
        for place, link in _entries(context.scenario, lane):
            if link.bandwidth:
                # A millisecond is allowed for rounding.
                copies[place].append((start, end, size * SECOND / link.bandwidth - 1, owner))
                break
    for place, moved in copies.items():
        link = links[place]
        for end, owner in _ended_too_soon(moved):
            yield Finding(
                f"FTS had moved more than {spell_size(link.bandwidth or NEVER)} a second through "
                f"{link.source}->{link.destination} by {show_duration(end)}",
                ((TRANSFER, owner),),
            )


def _ended_too_soon(copies: list[tuple[int, int, float, int]]) -> Iterator[tuple[int, int]]:
    """Each copy has its start, end, time with the whole bandwidth, and owner, in order of start.

    If any way of sharing ends them all in time, so does giving everything to the earliest end.
    """
    begun: list[tuple[int, float, int]] = []
    now = 0.0
    for start, its_end, alone, its_owner in [*copies, (NEVER, NEVER, 0, 0)]:
        while begun and now < start:
            end, needs, owner = heapq.heappop(begun)
            if now + needs > end:
                yield end, owner
            elif now + needs > start:
                heapq.heappush(begun, (end, now + needs - start, owner))
                break
            else:
                now += max(needs, 0)
        now = start
        heapq.heappush(begun, (its_end, alone, its_owner))


def _link_slots(scenario: Scenario, lane: str) -> int:
    own = (link.slots_per_link for _, link in _entries(scenario, lane) if link.slots_per_link)
    return next(own, scenario.grid.fts.slots_per_link)


def _entries(scenario: Scenario, lane: str) -> Iterator[tuple[int, Link]]:
    """The entries of `[[links]]` that match a link, with their places, from the last one back."""
    source, _, destination = lane.partition("->")
    for place, link in reversed(list(enumerate(scenario.links))):
        ends = (link.source, source), (link.destination, destination)
        if all(host(pattern) in ("*", site) for pattern, site in ends):
            yield place, link
