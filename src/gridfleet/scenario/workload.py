"""How much work a scenario declares and where it can go, worked out without making any of it."""

import math
from collections.abc import Iterator
from itertools import product

from gridfleet.common.units import parse_rate
from gridfleet.core.plans import DEFAULT_EVENTS
from gridfleet.core.splitting import File, count_jobs, generator_shape
from gridfleet.scenario.schema import Scenario
from gridfleet.settings.grid import host_of, link_name
from gridfleet.settings.work import AnyWork, JobSpec, RequestSpec, TaskSpec, TransferSpec, Work


def size_of(scenario: Scenario, entry: AnyWork) -> int:
    """The jobs and files that an entry makes, without retries."""
    return count_arrivals(scenario, entry) * _size_of_each(scenario, entry)


def count_arrivals(scenario: Scenario, entry: Work) -> int:
    """For a stream with random spacing, this is the expected number."""
    if entry.rate is None:
        return 1 if entry.count is None else entry.count
    span = entry.lasts
    if span is None and entry.count is None:
        span = max(0, (scenario.until or 0) - entry.at)
    by_time = None if span is None else math.ceil(span * parse_rate(entry.rate))
    return min(count for count in (entry.count, by_time) if count is not None)


def _size_of_each(scenario: Scenario, entry: AnyWork) -> int:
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


def has_work(scenario: Scenario) -> bool:
    return any((scenario.requests, scenario.tasks, scenario.jobs, scenario.transfers))


def usable_sites(scenario: Scenario) -> list[str]:
    """The sites at which the scenario's jobs can run."""
    work = (*scenario.requests, *scenario.tasks, *scenario.jobs)
    lists = {(each.site_whitelist, each.site_blacklist) for each in work}
    return sorted({site for each in lists for site in scenario.eligible(*each)})


def usable_links(scenario: Scenario) -> list[str]:
    """The links that the scenario's transfers can take."""
    return sorted({link_name(*ends) for _, pairs in transfer_ends(scenario) for ends in pairs})


def unused_sites(scenario: Scenario) -> set[str]:
    """Those at which no job can run, no transfer can begin or end, and no dataset lies."""
    used = {end for _, pairs in transfer_ends(scenario) for ends in pairs for end in ends}
    if scenario.tasks or scenario.requests or scenario.jobs:
        used.update(scenario.farm)
    if scenario.requests:
        used.update(site for dataset in scenario.datasets for site in dataset.sites)
    hosts = set(map(host_of, used))
    return {site.name for site in scenario.sites if host_of(site.name) not in hosts}


def transfer_ends(
    scenario: Scenario,
) -> Iterator[tuple[TransferSpec | TaskSpec | RequestSpec, list[tuple[str, str]]]]:
    """Each entry that makes transfers, with the sources and destinations that they can have."""
    for spec in scenario.transfers:
        traced = list(map(spec.ends_of, spec.traced_places))
        yield spec, traced or [(str(spec.source), str(spec.destination))]
    for task in scenario.tasks:
        if task.count != 0 and task.jobs and task.outputs_per_job:
            sites = scenario.eligible(task.site_whitelist, task.site_blacklist)
            for action in scenario.actions:
                if action.task and task.makes(action.task) and action.site_whitelist is not None:
                    later = scenario.eligible(action.site_whitelist, action.site_blacklist or ())
                    sites = sorted({*sites, *later})
            yield task, [(site, str(task.destination)) for site in sites]
    lists = {"site_whitelist", "site_blacklist"}
    moved = any(lists & action.edits.keys() for action in scenario.actions if action.request)
    # A Resubmission with no destination has its original's, which is one of these.
    inherited = sorted({each.destination for each in scenario.requests if each.destination})
    for request in scenario.requests:
        if moved or request.resubmits:
            sites = list(scenario.farm)
        else:
            sites = scenario.eligible(request.site_whitelist, request.site_blacklist)
        destinations = [request.destination] if request.destination else inherited
        yield request, list(product(sites, destinations))
