"""Bringing work into the store, in whatever state it starts, with the rows that this implies."""

from collections.abc import Sequence
from itertools import starmap
from sqlite3 import Row

from gridfleet.common.retry import RetryPolicy
from gridfleet.common.rng import child_key, key_of
from gridfleet.common.states import (
    JOB,
    NODE,
    PUBLICATION,
    REQUEST,
    TRANSFER,
    Category,
    Element,
    Job,
    Node,
    Publication,
    Request,
    State,
    StateMachine,
    Transfer,
)
from gridfleet.common.store.transaction import IDS, Transaction, ids
from gridfleet.common.units import NEVER
from gridfleet.core import elements, external_jobs, jobs, nodes, requests, tasks, transfers
from gridfleet.core.plans import RequestPlan, read_plan
from gridfleet.core.tasks import Profile, Task, TaskKind
from gridfleet.services import Grid
from gridfleet.services.job_run import Milestone
from gridfleet.settings.shared import SharedSettings
from gridfleet.settings.traces import TracedJob
from gridfleet.settings.work import OK, JobSpec, TaskSpec, TransferSpec

IN_A_SLOT = {
    Job.IMPORTING: Milestone.STARTED,
    Job.RUNNING: Milestone.IMPORTED,
    Job.EXPORTING: Milestone.EXECUTED,
}

AFTER_A_FAILURE = (Transfer.RETRY, Transfer.FAILED, Publication.RETRY, Publication.FAILED)

_PLACED = (Request.STAGED, Request.ACQUIRED, Request.RUNNING_OPEN, Request.RUNNING_CLOSED)
_RUNNING = (Request.RUNNING_CLOSED, Request.FORCE_COMPLETE, Request.ABORTED)
_COMPLETED = (Request.COMPLETED, Request.CLOSED_OUT, Request.ANNOUNCED, Request.NORMAL_ARCHIVED)
_CANCELED = (Request.ABORTED_COMPLETED, Request.ABORTED_ARCHIVED)


def starts_in_a_slot(entry: object) -> bool:
    labels = [state.label for state in jobs.IN_A_SLOT]
    if isinstance(entry, TaskSpec):
        return entry.job_state in labels
    return isinstance(entry, JobSpec) and entry.state in labels


def _reason(state: State, result: str | None) -> str | None:
    """The error with which a transfer or a publication starts."""
    return result if state in AFTER_A_FAILURE else None


class WorkLoader:
    """Each public method takes one entry of a scenario, and the numbers of those that arrive."""

    def __init__(self, tx: Transaction, scenario: SharedSettings, grid: Grid) -> None:
        self._tx = tx
        self._scenario = scenario
        self._grid = grid

    async def add_transfers(self, spec: TransferSpec, numbers: range) -> None:
        tx, state = self._tx, Transfer.labelled(spec.state)
        task = await tasks.create(
            tx, TaskKind.TRANSFERS, spec.name, None, user=spec.user, publish=spec.publish
        )
        rows, stream_key = [], key_of(f"transfer {spec.name}")
        for number in numbers:
            key = child_key(stream_key, number)
            rows.append({"name": spec.id_of(number), "key": key, "file": key})
        if spec.trace:
            traced = await self._traced("transfer", "source, destination, size", spec, numbers)
            rows = [row | dict(own) for row, own in zip(rows, traced, strict=True)]
        made = await tx.create(
            state,
            rows,
            task=task,
            source=spec.source,
            destination=spec.destination,
            size=spec.size,
            attempt=1 if spec.publication else spec.attempt,
            reason=_reason(state, spec.result),
        )
        await self._start_transfers(made, state, spec.age)
        if state is Transfer.ACQUIRED:
            await self._hand_over(made, spec.age, spec.result, spec.fts_result, spec.submitted)
        if state is Transfer.DONE:
            await self._add_publications(made, spec)

    async def add_jobs(self, spec: JobSpec, numbers: range) -> None:
        profile = Profile.of(
            spec,
            spec.runtime,
            spec.cores,
            inputs=spec.inputs,
            outputs=spec.outputs,
            local=spec.local,
            external=spec.external,
            auto_remove=spec.auto_remove,
            commands=spec.commands,
        )
        id_ = await tasks.create(
            self._tx, TaskKind.JOBS, spec.name, profile, priority=spec.priority
        )
        task = Task(id_, None, spec.priority, profile)
        pool = await tasks.pool(self._tx, []) if spec.external else await self._pool(spec)
        key = key_of(f"job {spec.name}")
        new_jobs = [jobs.NewJob(spec.id_of(n), child_key(key, n), task, pool) for n in numbers]
        if spec.trace:
            new_jobs = await self._from_trace(spec, numbers, new_jobs)
        state = Job.labelled(spec.state)
        made = await self._create_jobs(new_jobs, state, spec.age, spec.attempt, spec.result)
        if spec.external:
            await external_jobs.register(self._tx, made, watched=spec.stall_timers)
        if not spec.submit:
            await self._tx.set_due(JOB, made, None)
        elif spec.external:
            await external_jobs.hand_out(self._tx, self._grid.diracx, made)

    async def _from_trace(
        self, spec: JobSpec, numbers: range, new_jobs: list[jobs.NewJob]
    ) -> list[jobs.NewJob]:
        """The jobs, each tied to its row of the trace and to that row's site."""
        eligible = self._scenario.eligible(spec.site_whitelist, spec.site_blacklist)
        rows = await self._traced("job", ", ".join(TracedJob._fields), spec, numbers)
        pools: dict[str | None, int] = {}
        result = []
        for new, number, row in zip(new_jobs, numbers, starmap(TracedJob, rows), strict=True):
            if row.site not in pools:
                pools[row.site] = await tasks.pool(self._tx, row.sites(eligible))
            pool = new.pool if spec.external else pools[row.site]
            result.append(new._replace(pool=pool, trace_row=(spec.name, number)))
        return result

    async def _traced(
        self, kind: str, columns: str, spec: JobSpec | TransferSpec, numbers: range
    ) -> list[Row]:
        return await self._tx.rows(
            f"""SELECT {columns} FROM trace_{kind}
                WHERE entry = :entry AND number BETWEEN :first AND :last ORDER BY number""",
            entry=spec.name,
            first=numbers.start,
            last=numbers.stop - 1,
        )

    async def add_tasks(self, spec: TaskSpec, numbers: range) -> None:
        tx, state = self._tx, Node.labelled(spec.state)
        profile = Profile.of(
            spec,
            spec.runtime,
            spec.cores,
            inputs=spec.inputs,
            outputs=spec.outputs_per_job,
            output_size=spec.output_size,
            failure_limit=spec.failure_limit,
        )
        columns = spec.model_dump(include={"user", "destination", "publish", "priority"})
        for name in map(spec.id_of, numbers):
            task = await tasks.create(tx, TaskKind.CRAB, name, profile, **columns)
            common = {"task": task, "pool": await self._pool(spec), "attempt": spec.attempt}
            key, rows = key_of(f"task {name}"), []
            for n in range(1, spec.jobs + 1):
                due = NODE.due(state, tx.now + n * spec.release_every)
                rows.append({"name": f"{name}/{n}", "key": child_key(key, n), "due": due, **common})
            made = await tx.create(state, rows)
            await self._backdate(NODE, made, spec.age)
            if state is Node.COOLOFF:
                await self._cool_off(NODE, made, self._scenario.retry.node)
            elif state in (Node.RUNNING, Node.DEFERRED, Node.TRANSFERRING):
                await self._add_attempts(made, state, spec)

    async def add_requests(self, plan: RequestPlan, numbers: range) -> None:
        tx, status = self._tx, Request.labelled(plan.spec.state)
        for name in map(plan.spec.id_of, numbers):
            request = await requests.create(tx, name, plan, status)
            await self._backdate(REQUEST, [request["id"]], plan.spec.age)
            rule = plan.rule(self._scenario, name, request["attempt"])
            if rule and status in (Request.STAGING, *_PLACED, *_RUNNING, *_COMPLETED[:-1]):
                await self._grid.rucio.advance(tx)
                in_place, share = status is not Request.STAGING, plan.spec.placed or 0
                await self._grid.rucio.place(tx, rule, in_place=in_place, share=share)
            await self._add_elements(request, status)

    async def _add_elements(self, request: Row, status: Request) -> None:
        tx, plan = self._tx, read_plan(request["plan"])
        if status.category is Category.QUEUED:
            return
        work = list(plan.element_work())
        if status is Request.ACQUIRED:
            await elements.create(tx, request, work)
        elif status is Request.RUNNING_OPEN:
            made = await elements.create(tx, request, work[:1], Element.ACQUIRED)
            await self._assign_sites(request, made)
            await elements.create(tx, request, work[1:])
        elif status in _RUNNING:
            made = await elements.create(tx, request, work, Element.RUNNING)
            for element in await self._assign_sites(request, made):
                await elements.next_stage(tx, element)
        elif status in _COMPLETED:
            made = await elements.create(tx, request, work, Element.DONE)
            await self._assign_sites(request, made)
            while unfinished := await self._with_plan(made, f"e.stage IS NOT {elements.CLEANUP}"):
                for element in unfinished:
                    await elements.next_stage(tx, element, Node.DONE)
        elif status in _CANCELED:
            await elements.create(tx, request, work, Element.CANCELED)

    async def _assign_sites(self, request: Row, made: list[int]) -> list[Row]:
        """Give elements the sites that an agent would have."""
        spec = read_plan(request["plan"]).spec
        sites = self._scenario.eligible(spec.site_whitelist, spec.site_blacklist)
        await self._tx.execute(
            f"UPDATE element SET pool = :pool, site = :site WHERE id IN {IDS}",
            pool=await tasks.pool(self._tx, sites),
            site=next(iter(sites), None),
            ids=made,
        )
        return await self._with_plan(made, "TRUE")

    async def _with_plan(self, made: list[int], condition: str) -> list[Row]:
        query = f"{elements.WITH_PLAN} WHERE e.id IN {IDS} AND {condition} ORDER BY e.id"
        return await self._tx.rows(query, ids=made)

    async def _add_attempts(self, made: list[int], state: Node, spec: TaskSpec) -> None:
        """Give nodes the job of their current attempt, and its transfers."""
        tx = self._tx
        new_jobs = [new for _, new in await nodes.next_jobs(tx, await self._rows(NODE, made))]
        job_state = Job.labelled(spec.job_state or "QUEUED") if state is Node.RUNNING else Job.DONE
        current = await self._create_jobs(new_jobs, job_state, spec.age, 1, spec.job_result)
        await tx.execute_many(
            "UPDATE node SET job = ?, due = ? WHERE id = ?",
            [(job, tx.now, node) for job, node in zip(current, made, strict=True)],
        )
        if state is Node.TRANSFERRING:
            transfer_state = Transfer.labelled(spec.transfer_state or "NEW")
            reason = _reason(transfer_state, spec.transfer_result)
            injected = await transfers.inject(tx, current, transfer_state, reason)
            await self._start_transfers(injected, transfer_state, spec.age)
            if transfer_state is Transfer.ACQUIRED:
                await self._hand_over(injected, spec.age, spec.transfer_result)

    async def _create_jobs(
        self,
        new_jobs: Sequence[jobs.NewJob],
        state: Job,
        age: int,
        attempt: int,
        result: str | None,
    ) -> list[int]:
        tx, grid = self._tx, self._grid
        made = await jobs.create(tx, new_jobs, state, attempt=attempt)
        await self._backdate(JOB, made, age)
        if state in (Job.CREATED, Job.QUEUED) or not made:
            return made
        rows, profile = await self._rows(JOB, made), new_jobs[0].task.profile
        if state is Job.STAGING:
            await grid.hpss.enqueue(tx, await tx.rows(jobs.STAGE_REQUESTS))
        elif state is Job.SUBMITTED:
            await grid.condor.enqueue(tx, await jobs.submissions(tx, self._scenario, rows))
            await tx.set_due(JOB, made, NEVER)
        elif state in IN_A_SLOT:
            for run in await jobs.submissions(tx, self._scenario, rows):
                site = await grid.condor.adopt(tx, run, IN_A_SLOT[state], age, result)
                await tx.execute(
                    "UPDATE job SET site = :site WHERE id = :id", site=site, id=run.job
                )
            if result:
                await grid.condor.advance(tx)
        elif state in (Job.DONE, Job.ERROR):
            codes = profile.payload.exit_codes or self._scenario.grid.condor.exit_codes
            codes = {int(result): 1} if result else codes
            sites = await tasks.sites_of(tx, new_jobs[0].pool) or [self._scenario.sites[0].name]
            ended = []
            for job in rows:
                code = self._scenario.rng(job["key"], attempt).pick("exit code", codes)
                ended.append((code if state is Job.ERROR else 0, sites[0], job["id"]))
            await tx.execute_many("UPDATE job SET exit_code = ?, site = ? WHERE id = ?", ended)
        if not profile.local:
            await grid.diracx.advance(tx)
            await grid.diracx.receive(tx, [jobs.first_report(job, state) for job in rows])
        return made

    async def _start_transfers(self, made: list[int], state: Transfer, age: int) -> None:
        await self._backdate(TRANSFER, made, age)
        if state is Transfer.RETRY:
            await self._cool_off(TRANSFER, made, self._scenario.retry.transfer)

    async def _hand_over(
        self,
        made: list[int],
        age: int,
        result: str | None,
        fts_result: str | None = None,
        submitted: bool = True,
    ) -> None:
        """Take `ACQUIRED` transfers as far on their way to FTS and back as their keys say."""
        tx, fts = self._tx, self._grid.fts
        await transfers.hand_over(tx, [[row] for row in await self._rows(TRANSFER, made)])
        if not submitted:
            tx.announce(Transfer.NEW, len(made))  # which wakes asynch_transfer
            return
        query = f"SELECT * FROM ({transfers.UNSUBMITTED}) WHERE transfer IN {IDS} ORDER BY id"
        files = await tx.rows(query, ids=made)
        await fts.advance(tx)
        end = result or fts_result
        failure = None if end == OK else end
        if end:
            await fts.adopt_ended(tx, files, failure, acknowledged=bool(result))
        else:
            await fts.enqueue(tx, files, head_start=age)
        if result:
            await tx.execute(f"DELETE FROM dropbox_input WHERE id IN {IDS}", ids=ids(files))
            rows = [{"transfer": file["transfer"], "attempt": file["attempt"]} for file in files]
            tx.announce(transfers.RESULTS, await tx.insert("dropbox_output", rows, failure=failure))
        else:
            submit = f"UPDATE dropbox_input SET submitted = :now - :age WHERE id IN {IDS}"
            tx.announce(transfers.HANDED_OVER, await tx.execute(submit, age=age, ids=ids(files)))

    async def _add_publications(self, done: list[int], spec: TransferSpec) -> None:
        tx, state = self._tx, Publication.labelled(spec.publication or "NEW")
        attempt = spec.attempt if spec.publication else 1
        made = await transfers.offer_for_publication(
            tx, done, by="id", state=state, attempt=attempt, reason=_reason(state, spec.result)
        )
        await self._backdate(PUBLICATION, made, spec.age)
        if state is Publication.RETRY:
            await self._cool_off(PUBLICATION, made, self._scenario.retry.publication)
        elif state is not Publication.NEW and made:
            block = f"{made[0]}.{attempt}"
            await tx.execute(
                f"UPDATE publication SET block = :b WHERE id IN {IDS}", b=block, ids=made
            )
            if state is Publication.PUBLISHED:
                await self._grid.dbs.record(tx, block, await self._rows(TRANSFER, made))

    async def _cool_off(self, machine: StateMachine, made: list[int], policy: RetryPolicy) -> None:
        """Start the wait that follows the attempt that each row is on."""
        keyed = TRANSFER if machine is PUBLICATION else machine
        keys = {row["id"]: row["key"] for row in await self._rows(keyed, made)}
        dues = []
        for row in await self._rows(machine, made):
            rng = self._scenario.rng(keys[row["id"]], row["attempt"])
            wait = policy.wait(rng, row["reason"] or "")
            dues.append((row["since"] + (wait or 0), row["id"]))
        await self._tx.execute_many(f"UPDATE {machine.entity} SET due = ? WHERE id = ?", dues)

    async def _backdate(self, machine: StateMachine, made: list[int], age: int) -> None:
        """History shows the creation now; the row's own times show its age."""
        if age:
            await self._tx.execute(
                f"""UPDATE {machine.entity} SET created = created - :age, since = since - :age,
                        due = iif(due < {NEVER}, due - :age, due)
                    WHERE id IN {IDS}""",
                age=age,
                ids=made,
            )

    async def _rows(self, machine: StateMachine, made: list[int]) -> list[Row]:
        return await self._tx.rows(
            f"SELECT * FROM {machine.entity} WHERE id IN {IDS} ORDER BY id", ids=made
        )

    async def _pool(self, spec: JobSpec | TaskSpec) -> int:
        sites = self._scenario.eligible(spec.site_whitelist, spec.site_blacklist)
        return await tasks.pool(self._tx, sites)
