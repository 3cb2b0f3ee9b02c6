"""At rest, every row that is still live must be waiting for something that cannot come.

It may wait for another live row, since that row is checked too. So a violation names the row at
which a chain of waiting stops, and not all those that wait behind it.
"""

import json
from collections.abc import Iterator, Mapping
from functools import cache

from gridfleet.analysis.invariants.context import (
    ARRIVED,
    LOCKED,
    CheckContext,
    Findings,
    Json,
    PermanentFaults,
    fraction_of,
    host,
    input_of,
)
from gridfleet.common.phases import Phase
from gridfleet.common.states import (
    ELEMENT,
    JOB,
    MACHINES,
    NODE,
    REPORT,
    REQUEST,
    TRANSFER,
    Category,
    Element,
    Job,
    Node,
    Publication,
    Report,
    Request,
    State,
    StateMachine,
    Transfer,
    among,
)
from gridfleet.common.units import NEVER

AllowedWaits = Mapping[State, str]
"""By state, the SQL condition on which row `x` may stay in it for good."""

_UNFINISHED = among(REQUEST.of(Category.QUEUED, Category.PENDING, Category.ACTIVE))
_WINDING_UP = (Request.ABORTED, Request.FORCE_COMPLETE)
_TIMED = among((Report.RUNNING, Report.COMPLETING, Report.STALLED))

_ENDLESS_RUNS = f"""
    SELECT site, count(*) FROM condor_run
    WHERE phase = {Phase.ACTIVE} AND ends >= {NEVER} GROUP BY site
"""
_HOLDERS = f"""
    SELECT block, lane FROM rucio_replica r WHERE dataset = :dataset AND deleted IS NULL
    GROUP BY block, lane HAVING min({ARRIVED})
"""
_AVAILABLE = f"""
    SELECT e.id, e.block, r.team, r.plan FROM element e CROSS JOIN request r ON r.id = e.request
    WHERE e.state = {Element.AVAILABLE}
"""
_CHARGED = f"""
    SELECT DISTINCT site FROM element
    WHERE state IN {among(ELEMENT.of(Category.PENDING, Category.ACTIVE))}
"""


def all_work_ends(context: CheckContext) -> Findings:
    if not context.at_rest:
        return
    check = LivenessCheck(context)
    allowed = check.allowed_waits()
    for machine in MACHINES.values():
        cases = " ".join(f"WHEN {state} THEN {allowed.get(state, 0)}" for state in machine.live)
        query = f"""SELECT id, state FROM {machine.entity} x
                    WHERE state IN {among(machine.live)} AND error IS NULL
                      AND (CASE state {cases} END) IS NOT TRUE"""
        if cases:
            message = "it is left {state}, and nothing that it could be waiting for is in the way"
            yield from context.find(message, query, machine)
    yield from check.background_work()


def _sql(fact: bool) -> str:
    return "TRUE" if fact else "FALSE"


def _any(*conditions: str) -> str:
    return f"({' OR '.join(conditions)})"


def _waits_for(machine: StateMachine, link: str) -> str:
    """Row `x` has a related row `y` that is live, or was set aside."""
    return f"""EXISTS (SELECT 1 FROM {machine.entity} y WHERE {link}
                         AND (y.state IN {among(machine.live)} OR y.error IS NOT NULL))"""


def _never_ends(table: str, row: str) -> str:
    """The row of a service never ends, or queues behind one that never does."""
    return f"""({row}.phase < {Phase.ENDED} AND iif({row}.phase = {Phase.QUEUED}, {row}.lane IN (
        SELECT lane FROM {table} WHERE phase = {Phase.ACTIVE} AND ends >= {NEVER}
    ), {row}.ends >= {NEVER}))"""


def _ids(ids: Iterator[int]) -> str:
    return f"({', '.join(map(str, ids))})"


class LivenessCheck:
    def __init__(self, context: CheckContext) -> None:
        self._context = context
        self._faults = PermanentFaults(context)
        self._farm = {site.name: site.slots for site in context.scenario.sites if site.slots}
        self._fts_keeps_it = f"""EXISTS (
            SELECT 1 FROM fts_file f WHERE f.id = d.id AND {_never_ends("fts_file", "f")})"""

    def allowed_waits(self) -> AllowedWaits:
        return {
            **self._requests(),
            **self._elements(),
            **self._nodes(),
            **self._jobs(),
            **self._reports(),
            **self._transfers(),
            **self._publications(),
        }

    def background_work(self) -> Findings:
        find, gone = self._context.find, self._faults.gone
        query = "SELECT kind, name FROM stream WHERE due IS NOT NULL"
        yield from find("{kind} {name!r} never finished arriving", query)
        query = f"""SELECT transfer FROM fts_progress JOIN fts_file USING (id)
                    WHERE mark IS NOT NULL OR wake < {NEVER}"""
        yield from find("FTS never moved the rest of its bytes", query, TRANSFER)
        if not gone("operator"):
            query = "SELECT due AS time FROM action WHERE due IS NOT NULL"
            yield from find("the action at {time} was never carried out", query)
        if not gone("submitd"):
            query = "SELECT job, attempt FROM withdrawal"
            yield from find("its run {attempt} was never withdrawn from Condor", query, JOB)
        if not gone("fts_monitor"):
            query = f"""
                SELECT transfer, attempt FROM dropbox_input d
                WHERE reported AND (cancel OR NOT {self._fts_keeps_it})"""
            yield from find("its attempt {attempt} was never ended in FTS", query, TRANSFER)

    def _gone(self, *names: str) -> str:
        return _sql(self._faults.gone(*names))

    def _never(self, daemon: str, timeout: str) -> str:
        return _sql(self._context.setting(daemon, timeout) >= NEVER)

    def _requests(self) -> AllowedWaits:
        gone, setting = self._gone, self._context.setting
        elements = _waits_for(ELEMENT, "y.request = x.id")
        publications = """EXISTS (
            SELECT 1 FROM task CROSS JOIN publication p ON p.task = task.id
            WHERE task.request = x.id AND p.due IS NOT NULL)"""
        original = f"""EXISTS (
            SELECT 1 FROM request y WHERE y.name = json_extract(x.plan, '$.spec.resubmits')
              AND (y.state IN {_UNFINISHED} OR y.state IN {among(_WINDING_UP)}))"""
        split = "EXISTS (SELECT 1 FROM element WHERE request = x.id AND attempt = x.attempt)"
        assign = _any(gone("operator"), _sql(not setting("operator", "assign")))
        review = _any(gone("operator"), _sql(not setting("operator", "review")))
        derive = _any(gone("reqmgr"), elements)
        archive = _any(gone("ms_rule_cleaner"), elements)
        return {
            **dict.fromkeys((Request.NEW, Request.ASSIGNMENT_APPROVED), assign),
            Request.ASSIGNED: _any(gone("ms_transferor"), f"id IN {_ids(self._without_storage())}"),
            Request.STAGING: _any(gone("ms_monitor"), f"id IN {_ids(self._without_input())}"),
            Request.STAGED: f"iif({split}, {gone('reqmgr')}, {gone('global_workqueue')} "
            f"OR {original} OR id IN {_ids(self._poisoned())})",
            **dict.fromkeys(
                (Request.ACQUIRED, Request.RUNNING_OPEN, Request.RUNNING_CLOSED), derive
            ),
            **dict.fromkeys(_WINDING_UP, derive),
            Request.COMPLETED: _any(review, publications),
            Request.CLOSED_OUT: review,
            **dict.fromkeys(
                (Request.ANNOUNCED, Request.REJECTED, Request.ABORTED_COMPLETED), archive
            ),
        }

    def _poisoned(self) -> Iterator[int]:
        staged = f"SELECT id, name, key FROM request WHERE state = {Request.STAGED}"
        for id_, name, key in self._context.tuples(staged):
            if self._faults.poisoned(name, key):
                yield id_

    def _with_input(self, status: Request) -> Iterator[tuple[int, str, Json]]:
        query = f"SELECT id, name, plan FROM request WHERE state = {status}"
        for id_, name, text in self._context.tuples(query):
            if input_of(plan := json.loads(text)):
                yield id_, name, plan

    def _without_storage(self) -> Iterator[int]:
        """The requests whose input no site may store. A Tier-3 stores none."""
        for id_, _, plan in self._with_input(Request.ASSIGNED):
            spec = plan["spec"]
            allowed = set(map(host, spec["site_whitelist"] or self._farm))
            allowed -= set(map(host, spec["site_blacklist"]))
            if all(site.startswith("T3_") for site in allowed):
                yield id_

    def _without_input(self) -> Iterator[int]:
        """The requests that need more of their input than can ever arrive."""
        never_arrives = f"r.failure IS NOT NULL OR {_never_ends('rucio_replica', 'r')}"
        query = f"SELECT avg(NOT ({never_arrives})) {LOCKED} AND r.deleted IS NULL"
        for id_, name, plan in self._with_input(Request.STAGING):
            (possible,) = self._context.tuples(query, request=name).fetchone()
            if possible is not None and possible < fraction_of(self._context, plan):
                yield id_

    def _elements(self) -> AllowedWaits:
        wanted = f"""EXISTS (
            SELECT 1 FROM request
            WHERE id = x.request AND attempt = x.attempt AND state IN {_UNFINISHED})"""
        agent = self._gone("agent")
        nodes = _any(agent, _waits_for(NODE, "y.element = x.id"))
        if_wanted = {
            Element.AVAILABLE: _any(agent, f"id IN {_ids(self._unplaceable())}"),
            Element.NEGOTIATING: agent,
            Element.ACQUIRED: agent,
            Element.RUNNING: nodes,
        }
        return {
            Element.CANCEL_REQUESTED: nodes,
            **{
                state: f"iif({wanted}, {wait}, {self._gone('global_workqueue')})"
                for state, wait in if_wanted.items()
            },
        }

    def _unplaceable(self) -> Iterator[int]:
        """The elements with no agent, or no site that is allowed, has their input and is free."""
        context, read = self._context, cache(json.loads)

        @cache
        def holders(dataset: str) -> set[tuple[int, str]]:
            return set(context.tuples(_HOLDERS, dataset=dataset))

        charged = {site for (site,) in context.tuples(_CHARGED)}
        for id_, block, team, text in context.tuples(_AVAILABLE):
            spec, dataset = read(text)["spec"], input_of(read(text))
            sites = set(spec["site_whitelist"] or self._farm).intersection(self._farm)
            sites -= {*spec["site_blacklist"], *charged}
            if dataset and block is not None and not spec["trust_sitelists"]:
                count = -(-dataset["files"] // dataset["files_per_block"])
                blocks, held = range(count) if block < 0 else [block], holders(dataset["name"])
                sites = {site for site in sites if all((each, site) in held for each in blocks)}
            if not sites or team not in context.setting("agent", "teams"):
                yield id_

    def _nodes(self) -> AllowedWaits:
        dagman, post_job = self._gone("dagman"), self._gone("post_job")
        cancelled = f"""(
            EXISTS (SELECT 1 FROM task WHERE id = x.task AND killed IS NOT NULL)
            OR EXISTS (SELECT 1 FROM element WHERE id = x.element
                         AND state = {Element.CANCEL_REQUESTED} AND stage >= 0))"""
        held = f"""({self._never("post_job", "held_limit")}
                    AND EXISTS (SELECT 1 FROM job WHERE id = x.job AND state = {Job.HELD}))"""
        no_timeout = f"coalesce(x.deadline >= {NEVER}, {self._never('post_job', 'timeout')})"
        if_wanted = {
            Node.UNSUBMITTED: dagman,
            Node.COOLOFF: dagman,
            Node.RUNNING: _any(post_job, _waits_for(JOB, "y.id = x.job"), held),
            Node.DEFERRED: post_job,
            Node.TRANSFERRING: _any(
                post_job, f"({no_timeout} AND {_waits_for(TRANSFER, 'y.job = x.job')})"
            ),
        }
        return {state: f"iif({cancelled}, {dagman}, {wait})" for state, wait in if_wanted.items()}

    def _jobs(self) -> AllowedWaits:
        gone, submitd = self._gone, self._gone("submitd")
        nowhere = "pool IN (SELECT id FROM pool WHERE sites = '[]')"
        behind = f"pool IN (SELECT pool FROM job WHERE state IN ({Job.STAGING}, {Job.SUBMITTED}))"
        on_tape = f"""EXISTS (
            SELECT 1 FROM input_file f
            LEFT JOIN hpss_request q ON q.file = f.id AND q.attempt = f.attempt
            LEFT JOIN hpss_recall r ON r.id = q.recall
            WHERE f.job = x.id AND (f.error IS NOT NULL OR {_never_ends("hpss_recall", "r")}))"""
        no_stall_timers = _any(
            gone("stalled_job_agent", "diracx"), self._never("stalled_job_agent", "stalled_after")
        )
        never_expires = _sql(self._context.scenario.grid.condor.idle_timeout >= NEVER)
        # A run that froze for good is the stalled job agent's to end, if DIRAC knows of it.
        unwatched = _any(
            f"coalesce(r.silent_until, 0) < {NEVER} OR r.silent_from >= {NEVER}",
            no_stall_timers,
            "(SELECT json_extract(profile, '$.local') FROM task WHERE id = x.task)",
        )
        outside = f"""EXISTS (
            SELECT 1 FROM external_job e CROSS JOIN report r ON r.id = e.job
            WHERE e.job = x.id AND r.attempt = x.attempt AND r.state IN {among(REPORT.live)}
              AND (NOT e.watched OR r.state NOT IN {_TIMED} OR {no_stall_timers}))"""
        in_condor = _any(
            gone("submitd", "job_wrapper"),
            outside,
            f"""EXISTS (SELECT 1 FROM condor_run r WHERE job = x.id AND attempt = x.attempt AND (
                    (phase = {Phase.QUEUED} AND {never_expires}
                     AND cluster IN {_ids(self._unmatchable())})
                    OR (phase = {Phase.ACTIVE} AND ends >= {NEVER} AND {unwatched})))""",
        )
        return {
            Job.CREATED: _any(submitd, "due IS NULL"),
            Job.QUEUED: _any(submitd, nowhere, behind),
            Job.STAGING: _any(submitd, on_tape),
            **dict.fromkeys((Job.SUBMITTED, Job.IMPORTING, Job.RUNNING, Job.EXPORTING), in_condor),
            Job.RETRY: submitd,
        }

    def _unmatchable(self) -> Iterator[int]:
        """The clusters whose every site is closed, or full of runs that never end."""
        taken = dict(self._context.tuples(_ENDLESS_RUNS))
        for id_, ad in self._context.tuples("SELECT id, ad FROM condor_cluster"):
            if all(
                self._faults.closed(site) or taken.get(site, 0) >= self._farm.get(site, 0)
                for site in json.loads(ad)["sites"]
            ):
                yield id_

    def _reports(self) -> AllowedWaits:
        wait = _any(
            self._gone("diracx"),
            _waits_for(JOB, "y.id = x.id"),
            "id IN (SELECT job FROM withdrawal)",
            f"state = {Report.RESCHEDULED} AND id IN (SELECT job FROM external_job)",
        )
        return dict.fromkeys(REPORT.live, wait)

    def _transfers(self) -> AllowedWaits:
        gone = self._gone
        no_timeout = " AND ".join(
            self._never("fts_monitor", key) for key in ("timeout", "job_timeout")
        )
        in_fts = _any(gone("fts_monitor"), f"{no_timeout} AND {self._fts_keeps_it}")
        return {
            Transfer.NEW: _any(
                gone("asynch_transfer"), "EXISTS (SELECT 1 FROM dropbox_input WHERE file = x.file)"
            ),
            Transfer.ACQUIRED: _any(
                f"{gone('reporter')} AND id IN (SELECT transfer FROM dropbox_output)",
                f"""EXISTS (SELECT 1 FROM dropbox_input d
                            WHERE file = x.file AND transfer = x.id AND NOT reported
                              AND iif(submitted IS NULL, {gone("asynch_transfer")}, {in_fts}))""",
            ),
            Transfer.RETRY: gone("retry_manager"),
        }

    def _publications(self) -> AllowedWaits:
        return {
            **dict.fromkeys((Publication.NEW, Publication.RETRY), self._gone("dbs_publisher")),
            Publication.ACQUIRED: self._gone("dbs_publisher", "dbs"),
        }
