"""Condor: the batch system, with its slots and the job runs that wait for or hold them."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from sqlite3 import Row
from typing import NamedTuple

from gridfleet.common.bus import Signal
from gridfleet.common.errors import BadInput
from gridfleet.common.phases import Phase
from gridfleet.common.store.transaction import IDS, Transaction
from gridfleet.common.units import NEVER
from gridfleet.services.hpss import Hpss
from gridfleet.services.job_run import Ad, Ending, Interruption, Milestone, WorkerNode, read_ad
from gridfleet.services.negotiator import Negotiation, start_runs, worker_for, worker_nodes
from gridfleet.services.rucio import Rucio
from gridfleet.services.service import Service
from gridfleet.settings.shared import SharedSettings

PROGRESS = Signal("condor/progress")
LOST = Signal("condor/lost")

JobRun = tuple[int, int]
"""A job and its attempt: the key by which Condor knows a job run."""

_RUN = "job = ?1 AND attempt = ?2"
_HAS_PROGRESS = "news <= :now"
_IS_LOST = "lost <= :now AND +news IS NULL"  # once its earlier milestones are acknowledged
_LOSSES = f"""
    SELECT job, attempt, cut, site, exit_code FROM condor_run WHERE {_IS_LOST} ORDER BY lost, id
"""
_ENDED = f"""
    SELECT site, ends FROM condor_run
    WHERE phase = {Phase.ACTIVE} AND ends <= :now ORDER BY ends, id
"""
_RUNS = """
    SELECT r.* FROM json_each(:runs) wanted CROSS JOIN condor_run r
    ON r.job = json_extract(wanted.value, '$[0]') AND r.attempt = json_extract(wanted.value, '$[1]')
"""
_TIMES = " ".join(f"WHEN {milestone} THEN {milestone.name}" for milestone in Milestone)
_PASSED = f"""
    WITH milestones (milestone) AS (VALUES {", ".join(f"({each})" for each in Milestone)})
    SELECT job, attempt, id, milestone, CASE milestone {_TIMES} END AS at,
           site, ending, failover, detail, exit_code, cut
    FROM condor_run CROSS JOIN milestones
    WHERE {_HAS_PROGRESS} AND milestone > relayed AND at <= :now
    ORDER BY news, id, milestone
"""
_MILESTONE_AFTER = f"""CASE
    WHEN {{0}} < {Milestone.IMPORTED} AND imported IS NOT NULL THEN imported
    WHEN {{0}} < {Milestone.EXECUTED} AND executed IS NOT NULL THEN executed
    WHEN {{0}} < {Milestone.ENDS} THEN ends END
"""
_MARK_RELAYED = f"""
    UPDATE condor_run SET relayed = :reached, news = {_MILESTONE_AFTER.format(":reached")}
    WHERE id IN {IDS} AND relayed < :reached AND +news IS NOT NULL
"""
_SKIP_RELAYED = f"""
    UPDATE condor_run SET news = {_MILESTONE_AFTER.format("relayed")} WHERE id IN {IDS} AND relayed
"""
_ACTIVE = f"""
    SELECT r.*, c.ad, max(started, queued) AS matched
    FROM condor_run r CROSS JOIN condor_cluster c ON c.id = r.cluster
    WHERE phase = {Phase.ACTIVE} AND matched >= :first AND matched < :last ORDER BY r.id
"""
_IDLE_SINCE = f"""
    SELECT min((
        SELECT queued FROM condor_run
        WHERE phase = {Phase.QUEUED} AND cluster = c.id ORDER BY id LIMIT 1))
    FROM condor_cluster c WHERE idle > 0
"""
_USAGE = f"""
    SELECT job, coalesce(sum(ends - started), 0), max(attempt),
           iif(cut IS NULL, ends - imported, NULL)
    FROM condor_run WHERE job IN {IDS} GROUP BY job
"""
"""SQLite takes the last column from the row that has the `max`."""


class Usage(NamedTuple):
    """The time that a job has used."""

    in_slots: int = 0
    """In slots, by all of its runs."""
    reported: int | None = None
    """By its last run, from the payload's start. None if that run left no job report."""


class JobSubmission(NamedTuple):
    job: int
    attempt: int
    ad: str
    key: int
    events: int
    staged: str | None
    """JSON: [file, attempt] of each HPSS request whose file must still be in the cache."""


class Condor(Service):
    name = "condor"
    listens = (Signal("condor/scheduled"),)
    NEXT_EVENT = f"""
        SELECT min(ends) FROM condor_run WHERE phase = {Phase.ACTIVE}
        UNION ALL SELECT min(news) FROM condor_run WHERE news > :now
        UNION ALL SELECT min(reopens) FROM condor_site
    """

    async def cycle(self) -> int:
        async with self.call("advance") as tx:
            await self._announce(tx)  # milestones pass with time alone, and change no row
            return await self.next_event(tx)

    async def advance(self, tx: Transaction) -> None:
        ended = await tx.rows(_ENDED)
        if (
            ended
            or await tx.value("SELECT 1 FROM condor_site WHERE reopens <= :now")
            or await self._next_expiry(tx) <= tx.now
        ):
            await self._negotiate(tx, ended, new_jobs=False)

    async def next_event(self, tx: Transaction) -> int:
        return min(await super().next_event(tx), await self._next_expiry(tx))

    async def submit(self, submissions: Sequence[JobSubmission]) -> None:
        async with self.call("submit") as tx:
            await self.enqueue(tx, submissions)

    async def enqueue(self, tx: Transaction, submissions: Sequence[JobSubmission]) -> None:
        await self.advance(tx)  # arriving work comes here directly, not through `call`
        await self._insert(tx, submissions)
        await self._negotiate(tx, [], new_jobs=True)

    async def adopt(
        self, tx: Transaction, job: JobSubmission, reached: Milestone, age: int, result: str | None
    ) -> str:
        """Put a job in a slot as if it had passed a milestone `age` ago, and return its site.

        With a `result`, its run ends now in that way.
        """
        ad = read_ad(job.ad)
        busy = dict(map(tuple, await tx.rows("SELECT name, busy FROM condor_site")))
        site = max(ad.sites, key=lambda s: self.scenario.farm[s] - busy.get(s, 0), default=None)
        if site is None or busy.get(site, 0) >= self.scenario.farm[site]:
            raise BadInput("more jobs start in a slot than their sites have slots")
        rng = self.scenario.rng(job.key, job.attempt)
        worker = await worker_for(tx, self.scenario, self._workers[site], site, ad, rng, tx.now)
        if result:
            timeline = worker.ended(rng, tx.now, reached, age, result)
            if timeline.cut:  # submitd hears of it once the wrapper has nothing left to relay
                reached = Milestone.ENDS
        else:
            timeline = worker.resume(ad, job.events, rng, tx.now, reached, age)
        await self._insert(tx, [job], idle=False)
        run = await tx.value("SELECT max(id) FROM condor_run")
        await start_runs(tx, [(run, site, timeline)])
        await tx.execute(_MARK_RELAYED, ids=[run], reached=reached)
        self.reschedule(tx)
        await tx.execute(
            """INSERT INTO condor_site VALUES (:site, 1, NULL)
               ON CONFLICT (name) DO UPDATE SET busy = busy + 1""",
            site=site,
        )
        return site

    def use(self, scenario: SharedSettings) -> None:
        super().use(scenario)
        vars(self).pop("_workers", None)

    async def replan(
        self, tx: Transaction, started: range, adopted: Mapping[JobRun, Milestone]
    ) -> None:
        """Work out again the timelines of the active runs that got their slots at these times.

        `adopted` has the milestone of each run that `adopt` put in its slot.
        """
        timelines = []
        for run in await tx.rows(_ACTIVE, first=started.start, last=started.stop):
            ad, site, start = read_ad(run["ad"]), run["site"], run["matched"]
            rng = self.scenario.rng(run["key"], run["attempt"])
            worker = await worker_for(tx, self.scenario, self._workers[site], site, ad, rng, start)
            if reached := adopted.get((run["job"], run["attempt"])):
                age = start - run["started"]
                timeline = worker.resume(ad, run["events"], rng, start, reached, age)
            else:
                missed = json.loads(run["detail"]) if run["ending"] == Ending.CACHE_MISS else []
                timeline = worker.run(ad, run["events"], rng, start, missed)
            timeline.ends = max(timeline.ends, tx.now)
            timelines.append((run["id"], site, timeline))
        await start_runs(tx, timelines)
        await tx.execute(_SKIP_RELAYED, ids=[run for run, _, _ in timelines])

    async def renegotiate(self, tx: Transaction) -> None:
        """Offer every free slot now, since the times at which sites reopen may have changed."""
        await tx.execute("UPDATE condor_site SET reopens = NULL")
        await self._negotiate(tx, await tx.rows(_ENDED), new_jobs=True)

    async def edit_ads(self, tx: Transaction, ads: Mapping[int, Ad]) -> None:
        """Give these runs, by id, other ads. Each moves to the cluster of its new ad."""
        texts = {run: ad.model_dump_json() for run, ad in ads.items()}
        rows = [{"ad": text} for text in dict.fromkeys(texts.values())]
        await tx.insert("condor_cluster", rows, if_new=True)
        await tx.execute_many(
            """UPDATE condor_run SET cluster = (SELECT id FROM condor_cluster WHERE ad = ?2)
               WHERE id = ?1""",
            list(texts.items()),
        )
        await tx.execute(
            f"""UPDATE condor_cluster SET idle = (
                    SELECT count(*) FROM condor_run
                    WHERE phase = {Phase.QUEUED} AND cluster = condor_cluster.id)"""
        )

    async def remove(self, runs: Sequence[JobRun]) -> None:
        """End runs now. One that has not arrived yet is ended too, so that it never starts."""
        async with self.call("remove") as tx:
            await tx.execute_many(
                f"""UPDATE condor_cluster SET idle = idle - 1
                    WHERE id = (SELECT cluster FROM condor_run
                                WHERE {_RUN} AND phase = {Phase.QUEUED})""",
                runs,
            )
            await tx.execute_many(
                f"""INSERT INTO condor_run (job, attempt, phase, queued, ends, cut)
                    VALUES (?1, ?2, {Phase.ENDED}, ?3, ?3, '{Interruption.REMOVED}')
                    ON CONFLICT (job, attempt) DO UPDATE
                    SET phase = iif(phase = {Phase.QUEUED}, {Phase.ENDED}, phase),
                        ends = ?3, cut = excluded.cut,
                        imported = iif(imported <= ?3, imported, NULL),
                        executed = iif(executed <= ?3, executed, NULL),
                        exit_code = NULL, news = NULL, lost = NULL
                    WHERE phase != {Phase.ENDED}""",
                [(*run, tx.now) for run in runs],
            )
            await self.advance(tx)

    async def progress(self) -> list[Row]:
        """The unacknowledged milestones that job runs have passed, each with its time `at`."""
        async with self.call("progress") as tx:
            return await tx.rows(_PASSED)

    async def acknowledge_progress(self, passed: Sequence[Row]) -> None:
        reached = defaultdict(list)
        for each in passed:
            reached[each["milestone"]].append(each["id"])
        async with self.call("acknowledge_progress") as tx:
            for milestone in sorted(reached, reverse=True):
                await tx.execute(_MARK_RELAYED, ids=reached[milestone], reached=milestone)
            self.reschedule(tx)

    async def losses(self) -> list[Row]:
        """The unacknowledged job runs that were interrupted from outside their wrapper."""
        async with self.call("losses") as tx:
            return await tx.rows(_LOSSES)

    async def acknowledge_losses(self, runs: Sequence[JobRun]) -> None:
        async with self.call("acknowledge_losses") as tx:
            await tx.execute_many(f"UPDATE condor_run SET lost = NULL WHERE {_RUN}", runs)

    async def heartbeats(self, runs: Sequence[JobRun]) -> dict[JobRun, int]:
        """When each run last sent a heartbeat; NEVER for one that has ended.

        Heartbeats are regular, so they are worked out when asked for instead of being stored.
        """
        period = self.scenario.grid.wrapper.heartbeat
        async with self.call("heartbeats") as tx:
            rows = await tx.rows(_RUNS, runs=list(runs))
        return {(run["job"], run["attempt"]): _last_heartbeat(run, tx.now, period) for run in rows}

    async def usage(self, tx: Transaction, jobs: list[int]) -> dict[int, Usage]:
        """The time used by jobs that have ended. One that never reached Condor is left out."""
        rows = await tx.rows(_USAGE, ids=jobs)
        return {job: Usage(in_slots, reported) for job, in_slots, _, reported in rows}

    async def _next_expiry(self, tx: Transaction) -> int:
        timeout = self.scenario.grid.condor.idle_timeout
        since = await tx.value(_IDLE_SINCE) if timeout < NEVER else None
        return NEVER if since is None else int(since) + timeout

    async def _insert(
        self, tx: Transaction, submissions: Sequence[JobSubmission], *, idle: bool = True
    ) -> None:
        clusters = {}
        for ad in dict.fromkeys(job.ad for job in submissions):
            await tx.insert("condor_cluster", [{"ad": ad}], if_new=True)
            clusters[ad] = await tx.value("SELECT id FROM condor_cluster WHERE ad = :ad", ad=ad)
        newest = await tx.value("SELECT coalesce(max(id), 0) FROM condor_run")
        await tx.execute_many(
            f"""INSERT OR IGNORE INTO condor_run
                    (job, attempt, cluster, key, events, staged, queued, phase)
                VALUES (?, ?, ?, ?, ?, ?, ?, {Phase.QUEUED})""",
            [(*job[:2], clusters[job.ad], *job[3:], tx.now) for job in submissions],
        )
        if idle:
            added = "SELECT count(*), cluster FROM condor_run WHERE id > :id GROUP BY +cluster"
            await tx.execute_many(
                "UPDATE condor_cluster SET idle = idle + ? WHERE id = ?",
                [tuple(row) for row in await tx.rows(added, id=newest)],
            )

    async def _negotiate(self, tx: Transaction, ended: list[Row], *, new_jobs: bool) -> None:
        hpss = Hpss(self.session, self.scenario)
        await hpss.advance(tx)  # a match must see the cache as it was at that moment
        if self.scenario.storage_outages:
            await Rucio(self.session, self.scenario).advance(tx)  # and the replicas
        await Negotiation(tx, self.scenario, self._workers, hpss).run(ended, new_jobs=new_jobs)
        await self._announce(tx)
        self.reschedule(tx)

    async def _announce(self, tx: Transaction) -> None:
        for condition, signal in ((_HAS_PROGRESS, PROGRESS), (_IS_LOST, LOST)):
            query = f"SELECT EXISTS (SELECT 1 FROM condor_run WHERE {condition})"
            tx.announce(signal, await tx.value(query))

    @cached_property
    def _workers(self) -> dict[str, WorkerNode]:
        return worker_nodes(self.scenario)


def _last_heartbeat(run: Row, now: int, period: int) -> int:
    origin: int = run["started"]
    alive: int = min(now, run["ends"] if run["ends"] is not None else now)
    froze = run["silent_from"] is not None and run["silent_from"] <= alive
    if froze and alive < run["silent_until"]:
        alive = run["silent_from"]  # an interruption since then is not a heartbeat
    elif run["phase"] != Phase.ACTIVE or (run["ends"] >= NEVER and run["silent_from"] is None):
        return NEVER  # it has ended, or an endless outage holds it and it keeps beating
    elif froze:
        origin = run["silent_until"]
    return alive - (alive - origin) % period
