"""Notices for keys that have no effect on their entry, given its other keys and the scenario.

They are not errors, so that a sweep or a file that extends another can switch one key alone.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cache
from itertools import takewhile

from gridfleet.common.formatting import listed
from gridfleet.common.retry import Override
from gridfleet.common.settings import Settings
from gridfleet.common.states import Job, Node, Request, Transfer
from gridfleet.core import splitting
from gridfleet.daemons.job_wrapper import JobWrapper
from gridfleet.scenario.schema import Scenario
from gridfleet.scenario.tables import join, label, shapes
from gridfleet.scenario.workload import unused_sites
from gridfleet.settings.faults import AT_SITES, Fault, FaultKind
from gridfleet.settings.grid import Link, Site, host_of
from gridfleet.settings.work import (
    KINDS,
    Algorithm,
    Dataset,
    Input,
    JobSpec,
    JobWork,
    Processing,
    RequestSpec,
    StorageType,
    TaskSpec,
    TransferSpec,
)

Reasons = Iterator[tuple[str, Iterable[str]]]
"""Each is a fact about an entry, such as "has no input", and the keys that it leaves unused."""

_JOB_RUN_KEYS = ("runtime", "cores", "failure_rate", "exit_codes", "max_tries")
_QUEUEING_KEYS = ("site_whitelist", "site_blacklist", "priority")
_OUTPUT_KEYS = ("output_size", "destination", "publish")
_PLACEMENT_KEYS = ("campaign", "trust_sitelists", "copies", "keep_together")
_REQUEST_JOB_KEYS = ("size_per_event", "keep_output", "cleanup_time", "publish")
_JOBS_ENDED = (
    *(Request.COMPLETED, Request.CLOSED_OUT, Request.ANNOUNCED, Request.NORMAL_ARCHIVED),
    *(Request.REJECTED, Request.REJECTED_ARCHIVED),
    *(Request.ABORTED_COMPLETED, Request.ABORTED_ARCHIVED),
)
_IDLE = "tests nothing, since no work uses"

ONLY_DELAY = ("rucio", "diracx")
"""The services whose outage makes nothing fail."""


def unused_keys(scenario: Scenario, from_file: Callable[[str], Collection[str]]) -> list[str]:
    """`from_file` has the keys that a request or job file gave the entry at an address.

    Those are left to that file's notice, which uses the file's own words.
    """
    rules = _UnusedKeyRules(scenario)
    alike: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
    for where, entry, given in _entries(scenario, "", from_file):
        for reason, keys in rules.of(entry):
            if unused := sorted(given.intersection(keys)):
                alike[reason, ", ".join(unused)].append(where)
                given.difference_update(unused)
    return [
        f"{first} {reason}, so these have no effect: {keys}."
        + (f" The same holds for {len(others):,} more." if others else "")
        for (reason, keys), (first, *others) in alike.items()
    ]


def _entries(
    table: Settings, path: str, from_file: Callable[[str], Collection[str]]
) -> Iterator[tuple[str, Settings, set[str]]]:
    """Each entry of each list, with its address and the keys that differ from their defaults."""
    for key, shape in shapes(type(table)).items():
        if not shape.table or key in from_file(path) or key not in table.model_fields_set:
            continue
        value, where = getattr(table, key), join(path, key)
        if shape.many:
            for place, entry in enumerate(value):
                at = join(where, label(dict(entry), place))
                given = entry.model_fields_set.difference(from_file(at))
                plain = _with_defaults(shape.table)
                yield at, entry, {k for k in given if getattr(entry, k) != getattr(plain, k)}
                yield from _entries(entry, at, from_file)
        elif value is not None:
            yield from _entries(value, where, from_file)


@cache
def _with_defaults(model: type[Settings]) -> Settings:
    required = {name: "x" for name, field in model.model_fields.items() if field.is_required()}
    return model.model_validate(required)


class _UnusedKeyRules:
    def __init__(self, scenario: Scenario) -> None:
        condor, fts = scenario.grid.condor, scenario.grid.fts
        self._jobs_fail = bool(
            condor.failure_rate or condor.samples or any(s.failure_rate for s in scenario.sites)
        )
        self._transfers_fail = bool(
            fts.failure_rate or fts.samples or any(link.failure_rate for link in scenario.links)
        )
        self._links = scenario.links
        self._on_tape = {dataset.name for dataset in scenario.datasets if dataset.tape}
        self._restages = scenario.table_of(JobWrapper).restage_after_miss

    def of(self, entry: Settings) -> Reasons:
        if isinstance(entry, JobWork) and not self._restages:
            yield "is never restaged (daemons.job_wrapper.restage_after_miss)", ["max_tries"]
        match entry:
            case JobSpec():
                yield from self._job(entry)
            case TaskSpec():
                yield from self._task(entry)
            case RequestSpec():
                yield from self._request(entry)
            case Processing():
                yield from _splitting(entry, has_input=True)
            case TransferSpec() if entry.state in (Transfer.FAILED.label, Transfer.KILLED.label):
                yield f"starts {entry.state}", ["size", "publish"]
            case Input() if entry.type is not StorageType.HPSS:
                yield "is not on HPSS", ["size"]
            case Dataset() if not entry.tape:
                yield "is not on tape", ["file_size"]
            case Site() if entry.slots == 0 or host_of(entry.name) != entry.name:
                yield "runs no jobs", ["failure_rate"]
            case Link():
                yield from self._link(entry)
            case Fault(kind=FaultKind.OUTAGE) if entry.target.lower() in ONLY_DELAY:
                yield "only delays work", ["effect", "error"]
            case Override(max_attempts=1):
                yield "allows no retry", ["cooloff", "backoff", "waits", "cap", "jitter"]

    def _link(self, entry: Link) -> Reasons:
        if not self._transfers_fail:
            yield "has no failure rate", ["errors"]
        later = takewhile(lambda link: link is not entry, reversed(self._links))
        if any(link.bandwidth and link.matches(entry.source, entry.destination) for link in later):
            yield "is followed by an entry that gives all its links a bandwidth", ["bandwidth"]

    def _job(self, spec: JobSpec) -> Reasons:
        if spec.external:
            yield "is external", [*_JOB_RUN_KEYS, *_QUEUEING_KEYS]
        if spec.state == Job.DONE.label:
            yield "starts DONE", [*_JOB_RUN_KEYS, "priority"]
        if spec.state != Job.ERROR.label:
            yield from self._failures(spec)
        yield from _staging(spec)

    def _task(self, spec: TaskSpec) -> Reasons:
        if Node.labelled(spec.state) in (Node.DONE, Node.KILLED):  # FAILED can be resubmitted
            work = (*_JOB_RUN_KEYS, *_QUEUEING_KEYS, "inputs", "output_size", "publish")
            yield f"starts {spec.state}", [*work, "failure_limit"]
        if not spec.outputs_per_job:
            yield "has no outputs", _OUTPUT_KEYS
        if spec.failure_limit is not None and spec.failure_limit >= spec.jobs:
            yield "has no more nodes than its failure limit", ["failure_limit"]
        if spec.job_state != Job.ERROR.label:
            yield from self._failures(spec)
        yield from _staging(spec)

    def _request(self, spec: RequestSpec) -> Reasons:
        if Request.labelled(spec.state) in _JOBS_ENDED:
            yield f"starts {spec.state}", [*_JOB_RUN_KEYS, *_REQUEST_JOB_KEYS]
        yield from self._failures(spec)
        if spec.resubmits:
            yield "is a Resubmission", [*_PLACEMENT_KEYS, "whole_dataset", "jobs_per_element"]
            return
        yield from _splitting(spec, has_input=bool(spec.input_dataset))
        if not spec.publish:
            yield "publishes nothing", ["keep_output"]
        if not spec.input_dataset:
            yield "has no input", [*_PLACEMENT_KEYS, "whole_dataset"]
        else:
            yield "has input", ["jobs_per_element"]
            if spec.splitting is Algorithm.HARVEST:
                yield "harvests its whole input", ["whole_dataset", "keep_together"]
            if spec.whole_dataset:
                yield "takes its input whole", ["keep_together"]
        if spec.input_dataset not in self._on_tape:
            yield "has no input on tape", ["max_tries"]

    def _failures(self, spec: JobWork) -> Reasons:
        if not (self._jobs_fail if spec.failure_rate is None else spec.failure_rate):
            yield "has no failure rate", ["exit_codes"]


def _staging(spec: JobSpec | TaskSpec) -> Reasons:
    if all(file.type is not StorageType.HPSS for file in spec.inputs):
        yield "has no input on HPSS", ["max_tries"]


def _splitting(step: Processing, *, has_input: bool) -> Reasons:
    reason = f"is split by {step.splitting}" if has_input else "has no input"
    yield reason, splitting.unused_keys(step, has_input=has_input)


def idle_faults(scenario: Scenario) -> Iterator[str]:
    """A notice for each fault that is aimed only at sites which no work uses."""
    if not scenario.faults or not any(getattr(scenario, kind) for kind in KINDS):
        return
    unused, sites = unused_sites(scenario), [site.name for site in scenario.sites]
    for fault in scenario.faults:
        idle = [unused.intersection(target.split("->")) for target in fault.targets(sites)]
        if fault.kind in AT_SITES and idle and all(idle) and not fault.windows:
            where = listed(sorted(set[str]().union(*idle)), 5, "or")
            yield f"The fault {fault.name} {_IDLE} {where}."


def is_about_idle_fault(notice: str) -> bool:
    return _IDLE in notice
