"""What a scenario's keys must satisfy together. For keys without effect, see unused.py."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from gridfleet.common.errors import suggest
from gridfleet.common.states import Category, Job, Node, Publication, Request, State, Transfer
from gridfleet.common.units import spell_duration
from gridfleet.core import requests
from gridfleet.core.loading import AFTER_A_FAILURE, IN_A_SLOT, starts_in_a_slot
from gridfleet.core.plans import INHERITED, RequestPlan, UnknownTask, complete_resubmission
from gridfleet.core.transfers import FILE_TIMEOUT
from gridfleet.daemons.post_job import PostJob
from gridfleet.daemons.reporter import Reporter
from gridfleet.scenario.expectations import check_expectation, check_measured
from gridfleet.scenario.faults import check_faults
from gridfleet.scenario.schema import Scenario
from gridfleet.scenario.tables import BadKey, label
from gridfleet.scenario.workload import size_of
from gridfleet.services.fts import EXPIRED
from gridfleet.services.job_run import RESULTS_AFTER, Ending
from gridfleet.settings.actions import Action, Command
from gridfleet.settings.faults import FaultKind
from gridfleet.settings.work import (
    KINDS,
    OK,
    Algorithm,
    AnyWork,
    Cost,
    JobSpec,
    JobWork,
    Processing,
    RequestSpec,
    Spacing,
    StorageType,
    TaskSpec,
    TransferSpec,
)

MAX_WORK = 20_000_000
"""Jobs, transfers and files in one scenario: about ten days of CMS."""

_SIZED_BY = {
    "lumis_per_job": Algorithm.LUMI_BASED,
    "files_per_job": Algorithm.FILE_BASED,
}


def check(scenario: Scenario) -> None:
    work = [(f"{kind}.{entry.name}", entry) for kind in KINDS for entry in getattr(scenario, kind)]
    _check_names(scenario)
    total = 0
    for where, entry in work:
        check_work(scenario, entry, where)
        total += size_of(scenario, entry)
        if total > MAX_WORK:
            raise BadKey(
                where, f"brings the scenario past the limit of {MAX_WORK:,} jobs and files"
            )
    _check_resubmissions(scenario)
    for i, action in enumerate(scenario.actions):
        _refuse(f"actions.{label(dict(action), i)}", _action_problems(scenario, action))
    _check_slots(scenario, work)
    check_overrides(scenario)
    check_faults(scenario)
    for text in scenario.expect:
        check_expectation(scenario, text)
    check_measured(scenario)


def check_work(scenario: Scenario, entry: AnyWork, where: str) -> None:
    """The checks of one entry, which also hold for work that is submitted to a running fleet."""
    _refuse(where, _problems(scenario, entry))
    check_attempts(scenario, entry, where)


def check_attempts(scenario: Scenario, entry: AnyWork, where: str) -> None:
    """The retry policies must allow the attempt on which the entry starts."""
    for attempt, state, error in _starts(entry):
        of = state.machine.entity
        policy, key = getattr(scenario.retry, of), f"retry.{of}.max_attempts"
        most = policy.max_attempts
        needed = attempt + 1 if state is state.machine.cooloff else attempt
        if error and needed > attempt and policy.for_error(error).max_attempts != most:
            most, key = policy.for_error(error).max_attempts, f"max_attempts for {error!r}"
        if needed > most:
            problem = f"{state.label} on attempt {attempt} needs {needed} attempts"
            raise BadKey(f"{where}.attempt", f"{problem}, but {key} is {most}")


def _starts(entry: AnyWork) -> Iterator[tuple[int, State, str | None]]:
    """The attempt, state and result with which it starts each entity that has a retry policy."""
    match entry:
        case TransferSpec(publication=str(publication)):
            yield entry.attempt, Publication.labelled(publication), entry.result
        case TransferSpec():
            yield entry.attempt, Transfer.labelled(entry.state), entry.result
        case TaskSpec():
            yield entry.attempt, Node.labelled(entry.state), None
            if entry.transfer_state:
                yield 1, Transfer.labelled(entry.transfer_state), entry.transfer_result


Problems = Iterator[tuple[str, str]]
"""Each is a key of an entry, or "" for the whole entry, and what is wrong with it."""


def _refuse(where: str, problems: Problems) -> None:
    for key, problem in problems:
        raise BadKey(f"{where}.{key}" if key else where, problem)


def _problems(scenario: Scenario, entry: AnyWork) -> Problems:
    if entry.rate is None and entry.lasts is not None:
        yield "for", "needs a rate"
    if entry.rate is None and entry.arrivals is not Spacing.EVEN:
        yield "arrivals", "needs a rate"
    if entry.rate and entry.lasts is None and entry.count is None and scenario.until is None:
        yield "rate", "this stream never ends; give it for or count, or give the scenario until"
    ends = entry.lasts is None and entry.count is None and scenario.until
    if entry.rate and (entry.lasts == 0 or (ends and ends <= entry.at)):
        yield "rate", "this stream ends before it begins"
    if isinstance(entry, JobWork):
        if both := set(entry.site_whitelist).intersection(entry.site_blacklist):
            yield "site_blacklist", f"{min(both)} is in the whitelist too"
        queues = [queue.name for queue in scenario.queues]
        if queues and entry.queue != "default":
            yield from _unknown("queue", entry.queue, queues)
    match entry:
        case TransferSpec():
            yield from _transfer_problems(entry)
        case JobSpec():
            if not entry.submit and entry.state != Job.CREATED.label:
                yield "submit", "is only for jobs that start CREATED"
            yield from _external_problems(entry)
            yield from _job_problems(entry, "state", Job.labelled(entry.state))
            yield from _job_result_problems("", entry.state, entry.result, entry.outputs)
        case TaskSpec():
            yield from _task_problems(entry)
        case RequestSpec():
            yield from _request_problems(scenario, entry)


def _unknown(key: str, name: str, known: Collection[str], kind: str = "") -> Problems:
    if name not in known:
        yield key, f"unknown {kind or key} {name!r}; {suggest(name, known)}"


def _transfer_problems(spec: TransferSpec) -> Problems:
    if spec.publication and (spec.state != Transfer.DONE.label or not spec.publish):
        yield "publication", 'needs state = "DONE" and publish = true'
    if spec.publication and spec.result:
        if Publication.labelled(spec.publication) not in AFTER_A_FAILURE or spec.result == OK:
            yield "result", "is the error of a publication that starts RETRY or FAILED"
    else:
        yield from _transfer_result_problems("", spec.state, spec.result)
    stages = {"result": spec.result, "fts_result": spec.fts_result, "submitted": not spec.submitted}
    given = [key for key in stages if stages[key]]
    if len(given) > 1:
        yield given[1], f"cannot be given with {given[0]}"
    if given not in ([], ["result"]) and spec.state != Transfer.ACQUIRED.label:
        yield given[-1], 'needs state = "ACQUIRED"'


def _transfer_result_problems(prefix: str, state: str | None, result: str | None) -> Problems:
    if result and state != Transfer.ACQUIRED.label:
        if result == OK:
            yield f"{prefix}result", f'a success needs {prefix}state = "ACQUIRED"'
        if state not in (Transfer.RETRY.label, Transfer.FAILED.label):
            yield f"{prefix}result", f'needs {prefix}state = "ACQUIRED", "RETRY" or "FAILED"'


def _job_result_problems(
    prefix: str, state: str | None, result: str | None, outputs: int
) -> Problems:
    if not result:
        return
    key, start = f"{prefix}result", Job.labelled(state or Job.QUEUED.label)
    if result.isdecimal():
        if not 0 < int(result[:20]) < 2**31:
            yield key, f"an exit code is below {2**31:,}"
        fitting = [Job.RUNNING, Job.ERROR]
    else:
        known = dict.fromkeys(str(each) for ends in RESULTS_AFTER.values() for each in ends)
        yield from _unknown(key, result, known, "result")
        fitting = [each for each in IN_A_SLOT if result in RESULTS_AFTER[IN_A_SLOT[each]]]
    if start not in fitting:
        states = " or ".join(f'"{each.label}"' for each in fitting)
        yield key, f"{result} needs {prefix}state = {states}"
    if result in (Ending.MISSING_OUTPUT, Ending.OUTPUT_DATA) and not outputs:
        yield key, f"{result} needs a job with an output"


def _job_problems(spec: JobSpec | TaskSpec, key: str, state: Job) -> Problems:
    if state is Job.STAGING and all(file.type is not StorageType.HPSS for file in spec.inputs):
        yield key, 'a STAGING job needs an input on tape: inputs = [{ type = "HPSS" }]'
    if state in IN_A_SLOT and (spec.at or spec.rate):
        yield key, f"a job can start {state.label} only at time 0, when a slot is sure to be free"


def _external_problems(spec: JobSpec) -> Problems:
    if spec.stall_timers and not spec.external:
        yield "stall_timers", "needs external = true; other jobs always have them"
    if spec.external and spec.local:
        yield "external", "a local job reports nothing to DIRAC, so no wrapper could run it"
    if spec.external and spec.state != Job.CREATED.label:
        yield "state", "an external job starts CREATED, and its wrapper's reports move it on"


def _task_problems(spec: TaskSpec) -> Problems:
    state = Node.labelled(spec.state)
    if spec.release_every and state is not Node.UNSUBMITTED:
        yield "release_every", "is only for nodes that start UNSUBMITTED"
    if spec.job_state and state is not Node.RUNNING:
        yield "job_state", 'needs state = "RUNNING"'
    if spec.job_state:
        yield from _job_problems(spec, "job_state", Job.labelled(spec.job_state))
    if spec.transfer_state and state is not Node.TRANSFERRING:
        yield "transfer_state", 'needs state = "TRANSFERRING"'
    yield from _job_result_problems("job_", spec.job_state, spec.job_result, spec.outputs_per_job)
    yield from _transfer_result_problems("transfer_", spec.transfer_state, spec.transfer_result)
    if state in (Node.DEFERRED, Node.TRANSFERRING) and not spec.outputs_per_job:
        yield "state", f"a {state.label} node needs an output"


def _request_problems(scenario: Scenario, spec: RequestSpec) -> Problems:
    if spec.resubmits:
        for key in sorted(INHERITED & spec.model_fields_set):
            hint = f"; to change it, give costs = [{{ {key} = ... }}]"
            problem = "a Resubmission takes this from its original"
            yield key, problem + hint if key in Cost.model_fields else problem
        if any(not (cost.time_per_event or cost.cores) for cost in spec.costs):
            yield "costs", "each needs time_per_event or cores"
        if Request.labelled(spec.state).category is not Category.QUEUED:
            yield "state", "a Resubmission can start no later than staged"
    elif spec.initial_task:
        yield "initial_task", "needs resubmits"
    elif spec.costs:
        yield "costs", "needs resubmits"
    if spec.placed is not None and (spec.state != Request.STAGING.label or not spec.input_dataset):
        yield "placed", 'needs state = "staging" and an input_dataset'
    if spec.input_dataset:
        if spec.events is not None:
            yield "events", "give either events or input_dataset"
        names = [dataset.name for dataset in scenario.datasets]
        yield from _unknown("input_dataset", spec.input_dataset, names, "dataset")
    if spec.campaign:
        yield from _unknown("campaign", spec.campaign, [each.name for each in scenario.campaigns])
    if not spec.resubmits:
        yield from _splitting_problems(spec, "", has_input=bool(spec.input_dataset))
        for step in spec.chain:
            yield from _splitting_problems(step, f"chain.{step.name}.", has_input=True)
    steps = [spec.task]
    for step in spec.chain:
        if step.input:
            yield from _unknown(f"chain.{step.name}.input", step.input, steps, "earlier task")
        if step.name in steps:
            yield f"chain.{step.name}", "two tasks have this name"
        steps.append(step.name)


def _splitting_problems(step: Processing, prefix: str, *, has_input: bool) -> Problems:
    """Refuse a job size that would be ignored, unless the user has chosen the algorithm."""
    chosen = has_input and "splitting" in step.model_fields_set
    for key, algorithm in _SIZED_BY.items():
        if key in step.model_fields_set and not chosen:
            yield prefix + key, f'needs input, and splitting = "{algorithm}"'
    if "runs" in step.model_fields_set and not has_input:
        yield prefix + "runs", "needs input"


def _check_slots(scenario: Scenario, work: Sequence[tuple[str, AnyWork]]) -> None:
    taken: Counter[tuple[str, ...]] = Counter()
    for where, entry in work:
        if isinstance(entry, JobSpec | TaskSpec) and starts_in_a_slot(entry):
            sites = tuple(scenario.eligible(entry.site_whitelist, entry.site_blacklist))
            count = 1 if entry.count is None else entry.count
            taken[sites] += count * (entry.jobs if isinstance(entry, TaskSpec) else 1)
            if taken[sites] > (slots := sum(scenario.farm[site] for site in sites)):
                raise BadKey(where, f"{taken[sites]} jobs start in a slot, and there are {slots}")


def _check_resubmissions(scenario: Scenario) -> None:
    plans: dict[str, RequestPlan] = {}
    for place, spec in enumerate(scenario.requests):
        if not spec.resubmits:
            continue
        where, earlier = f"requests.{spec.name}", scenario.requests[:place]
        original = next((entry for entry in earlier if entry.makes(spec.resubmits)), None)
        problem = f"its original {spec.resubmits!r}"
        if original is None:
            hint = suggest(spec.resubmits, [request.name for request in earlier])
            raise BadKey(f"{where}.resubmits", f"{problem} is not declared before it; {hint}")
        if original.rate or original.at > spec.at:
            raise BadKey(f"{where}.resubmits", f"{problem} must have arrived before it")
        plan = plans.get(original.name) or scenario.plan(original)
        try:
            plans[spec.name] = complete_resubmission(scenario.plan(spec), plan)
        except UnknownTask as error:
            raise BadKey(f"{where}.{error.key}", str(error)) from None


def _check_names(scenario: Scenario) -> None:
    """An entry named "a" makes ids such as "a/1", so no other may have such a name."""
    names = {entry.name for kind in KINDS for entry in getattr(scenario, kind)}
    for kind in KINDS:
        for entry in getattr(scenario, kind):
            stems = (entry.name[:i] for i, letter in enumerate(entry.name) if letter == "/")
            if clash := next((stem for stem in stems if stem in names), None):
                raise BadKey(f"{kind}.{entry.name}", f"this name could be an id of {clash!r}")
    request_names = {request.name for request in scenario.requests}
    for task in scenario.tasks:
        if task.name in request_names:
            raise BadKey(f"tasks.{task.name}", "a request has this name too")


def _action_problems(scenario: Scenario, action: Action) -> Problems:
    if action.set:
        return  # see changes.py
    if sum(map(bool, (action.request, action.task, action.job))) != 1:
        yield "", "name one request, task or job"
    if action.request:
        if action.command or not (action.status or action.edits):
            yield "", "for a request, give a status, a priority or site lists"
        if action.status and Request.labelled(action.status) not in requests.SET_BY_OPERATOR:
            choices = ", ".join(status.label for status in requests.SET_BY_OPERATOR)
            yield "status", f"a person can only set {choices}"
    elif action.command is Command.RESUBMIT:
        if action.job:
            yield "command", "only a task can be resubmitted; a job is reset and then submitted"
        if action.status or action.edits.keys() - {"site_whitelist", "site_blacklist"}:
            yield "", "to resubmit a task, give nothing else but site lists"
    elif action.status or action.edits or not action.command:
        yield "", "for a task or a job, give a command and nothing else"
    elif action.task and action.command is not Command.KILL:
        yield "command", "a task can only be killed or resubmitted"
    for key, entries in (("request", scenario.requests), ("task", scenario.tasks)):
        id_ = getattr(action, key)
        if id_ and not any(entry.makes(id_) for entry in entries):
            yield from _unknown(key, id_, [entry.id_of(1) for entry in entries])
    id_ = action.request or action.task or action.job or ""
    for entry in (*scenario.requests, *scenario.tasks, *scenario.jobs):
        if entry.makes(id_) and action.at < entry.at:
            yield "at", f"{id_!r} arrives only at {spell_duration(entry.at)}"
    if action.job and not any(entry.makes(action.job) for entry in scenario.jobs):
        parents = (*scenario.requests, *scenario.tasks)
        if not any(action.job.startswith(f"{entry.name}/") for entry in parents):
            yield from _unknown("job", action.job, [entry.id_of(1) for entry in scenario.jobs])


def check_overrides(scenario: Scenario) -> None:
    """Refuse a retry override whose error is never retried, unless a plugin decides that."""
    if not scenario.plugin_of("reporter"):
        _check_transfer_overrides(scenario)
    if not scenario.plugin_of("post_job"):
        _check_node_overrides(scenario)


def _check_transfer_overrides(scenario: Scenario) -> None:
    reporter = scenario.table_of(Reporter)
    errors = {FILE_TIMEOUT, EXPIRED, *scenario.grid.fts.errors}
    errors.update(error for link in scenario.links for error in link.errors or ())
    errors.update(
        c.fault.error_text for c in scenario.calendars_of(FaultKind.OUTAGE, FaultKind.STORAGE_FULL)
    )
    for place, override in enumerate(scenario.retry.transfer.overrides, start=1):
        matched = sorted(filter(override.matches, errors))
        if matched and override.max_attempts != 1 and not any(map(reporter.recoverable, matched)):
            key = reporter.forbids_retry(matched[0])
            raise BadKey(
                f"retry.transfer.overrides.{place}",
                f"{matched[0]!r} is never retried; change daemons.reporter.{key} first",
            )


def _check_node_overrides(scenario: Scenario) -> None:
    post_job = scenario.table_of(PostJob)
    for place, override in enumerate(scenario.retry.node.overrides, start=1):
        is_code = override.error.isdecimal() and override.max_attempts != 1
        if is_code and not post_job.recoverable(int(override.error)):
            raise BadKey(
                f"retry.node.overrides.{place}",
                f"exit code {override.error} is never retried; "
                "add it to daemons.post_job.recoverable_exit_codes first",
            )
