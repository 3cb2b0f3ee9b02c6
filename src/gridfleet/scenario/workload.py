"""How much work a scenario declares, worked out without making any of it."""

import math

from gridfleet.common.units import parse_rate
from gridfleet.core.plans import DEFAULT_EVENTS
from gridfleet.core.splitting import File, count_jobs, generator_shape
from gridfleet.scenario.schema import Scenario
from gridfleet.settings.work import AnyWork, JobSpec, TaskSpec, TransferSpec, Work


def size_of(scenario: Scenario, entry: AnyWork) -> int:
    """The jobs and files that an entry makes, without retries."""
    return _arrivals(scenario, entry) * _each(scenario, entry)


def _arrivals(scenario: Scenario, entry: Work) -> int:
    if entry.rate is None:
        return 1 if entry.count is None else entry.count
    span = entry.lasts
    if span is None and entry.count is None:
        span = max(0, (scenario.until or 0) - entry.at)
    by_time = None if span is None else math.ceil(span * parse_rate(entry.rate))
    return min(count for count in (entry.count, by_time) if count is not None)


def _each(scenario: Scenario, entry: AnyWork) -> int:
    match entry:
        case TransferSpec():
            return 1
        case JobSpec():
            return max(1, len(entry.inputs), entry.outputs)
        case TaskSpec():
            return max(1, entry.jobs * max(1, len(entry.inputs), entry.outputs_per_job))
    plan = scenario.plan(entry)
    made: list[tuple[int, File]] = []
    for _, parent, step in plan.steps:
        if parent is not None:
            files, file = made[parent]
        elif data := plan.dataset:
            files, file = data.files, File(data.events_per_file, data.lumis_per_file)
        else:
            events = DEFAULT_EVENTS if entry.events is None else entry.events
            total, per_job, per_lumi = generator_shape(step, events)
            kept = round(per_job * step.filter_efficiency)
            made.append((-(-total // per_job), File(kept, -(-per_job // per_lumi))))
            continue
        jobs = max(1, count_jobs(step, file, files))
        each = File(
            round(files * file.events * step.filter_efficiency / jobs),
            max(1, files * file.lumis // jobs),
        )
        made.append((jobs, each))
    return max(1, sum(jobs for jobs, _ in made), plan.dataset.files if plan.dataset else 0)
