"""`gridfleet chaos`."""

import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import asdict
from functools import partial
from typing import Any

import click
from rich.text import Text

from gridfleet.chaos.campaign import ChaosCampaign, legal_transitions
from gridfleet.chaos.cases import CaseInputs, RandomCases
from gridfleet.chaos.engines import EngineCampaign, EngineCase
from gridfleet.cli import batch, options
from gridfleet.cli.output import Parts, print_json, show, table
from gridfleet.common.errors import BadInput
from gridfleet.common.formatting import counted
from gridfleet.run.workers import open_pool
from gridfleet.scenario.loader import load_scenario
from gridfleet.scenario.plugins import Plugin
from gridfleet.scenario.tables import read_change


@click.command()
@click.argument("scenario", required=False)
@click.option(
    "--seeds",
    type=click.IntRange(1, 10**9),
    default=100,
    metavar="N",
    help="How many seeds to run. The default is 100.",
)
@click.option(
    "--seed",
    type=click.IntRange(0, 10**14),
    default=1,
    metavar="S",
    help="The first seed. The default is 1.",
)
@options.changes
@options.plugins
@batch.jobs
@batch.scheduler
@click.option(
    "--crash-points",
    is_flag=True,
    help="After the seeds, crash each daemon at each of its crash points.",
)
@click.option(
    "--engines",
    is_flag=True,
    help="Compare the fast engine with the daemons, instead of checking invariants.",
)
@options.json_output
@options.asynchronous
async def chaos(
    scenario: str | None,
    seeds: int,
    seed: int,
    changes: tuple[str, ...],
    plugins: tuple[Plugin, ...],
    jobs: int | None,
    scheduler: str | None,
    crash_points: bool,
    engines: bool,
    as_json: bool,
) -> None:
    """Inject random faults, and check that nothing is lost or done twice.

    Each seed draws a workload, settings and faults. With SCENARIO, it draws only the faults. A seed
    that fails is reduced to the faults that matter, and saved under runs/ for `soak` to replay.
    --set applies to every run, but cannot address drawn work or faults.

    With --engines, each seed draws a scenario that the fast engine covers, or takes SCENARIO as it
    is. Both engines run it, and must give the same transitions and metrics.

    The exit status is 3 if a run failed, and 4 if Ctrl-C stopped a search that had found nothing.
    After Ctrl-C, the report covers the runs that had ended.
    """
    pairs = list(map(_change, changes))
    arguments = [scenario] if scenario else []
    arguments += [word for change in changes for word in ("--set", change)]
    if engines and crash_points:
        raise click.UsageError("choose --engines or --crash-points")
    with options.suggesting_import(scenario):
        loaded = load_scenario(scenario, pairs, plugins=plugins) if scenario else None
    if engines:
        arguments += [word for plugin in plugins for word in ("--plugin", str(plugin.path))]
        comparison = EngineCampaign(EngineCase(seed, loaded, pairs, plugins), seeds, arguments)
        sys.exit(await _compare_engines(comparison, jobs, scheduler, as_json))
    source = loaded or RandomCases(pairs, CaseInputs(plugins))
    campaign = ChaosCampaign(
        source, range(seed, seed + seeds), crash_points=crash_points, arguments=arguments
    )
    began = time.monotonic()
    finished = await batch.unless_stopped(_with_progress(campaign, jobs, scheduler))
    report = _report(campaign, finished, time.monotonic() - began)
    if as_json:
        print_json(report)
    else:
        show(*_parts(report))
    sys.exit(report["exit_status"])


def _change(text: str) -> tuple[str, object]:
    key, value = read_change(text)
    if key.lower() == "seed":
        raise BadInput("--set: seed: each run has its own; give the first with --seed")
    return key, value


async def _with_progress(campaign: ChaosCampaign, jobs: int | None, scheduler: str | None) -> None:
    def refresh() -> None:
        done = campaign.seeds_run + campaign.crashes_run
        total = len(campaign.seeds) + campaign.crashes_planned
        update(done, total, f"{len(campaign.found):,} failed")

    async with open_pool(jobs, scheduler, campaign.most_runs_at_once) as pool:
        with batch.progress("chaos", pool) as update:
            await campaign.run(pool, refresh)


async def _compare_engines(
    campaign: EngineCampaign, jobs: int | None, scheduler: str | None, as_json: bool
) -> int:
    def refresh(update: Callable[[int, int, str], None]) -> None:
        update(campaign.seeds_run, len(campaign.seeds), f"{len(campaign.found):,} differ")

    async def run() -> None:
        async with open_pool(jobs, scheduler, len(campaign.seeds)) as pool:
            with batch.progress("engines", pool) as update:
                await campaign.run(pool, partial(refresh, update))

    began = time.monotonic()
    finished = await batch.unless_stopped(run())
    found = sorted(campaign.found, key=lambda each: each.seed)
    status = 3 if found else 0 if finished else 4
    report = {
        "finished": finished,
        "first_seed": campaign.seeds.start,
        "seeds": campaign.seeds_run,
        "wall_seconds": round(time.monotonic() - began, 1),
        "transitions": campaign.transitions,
        "metrics": campaign.metrics,
        "differences": list(map(asdict, found)),
        "exit_status": status,
    }
    if as_json:
        print_json(report)
        return status
    verdict = f"they differ on {len(found):,}" if found else "they are equal"
    done = f"{counted(campaign.seeds_run, 'seed')} in {report['wall_seconds']:,} s"
    style = "bold red" if found else "bold green" if finished else "bold yellow"
    show(
        Text(f"{'Ran' if finished else 'Stopped after'} {done} on both engines: {verdict}.", style),
        f"Compared {counted(campaign.transitions, 'transition')} of nodes and transfers, "
        f"and {counted(campaign.metrics, 'metric')}.",
    )
    for each in found:
        show("", Text(f"✗ seed {each.seed}", "bold red"), f"  {each.message}", "  To replay it:")
        click.echo(f"  {each.command}")
    return status


def _report(campaign: ChaosCampaign, finished: bool, seconds: float) -> dict[str, Any]:
    found = sorted(campaign.found, key=lambda each: (each.seed, each.crash_point or ""))
    return {
        "finished": finished,
        "first_seed": campaign.seeds.start,
        "seeds": campaign.seeds_run,
        "crash_runs": campaign.crashes_run,
        "wall_seconds": round(seconds, 1),
        "failures": list(map(asdict, found)),
        "transitions": len(legal_transitions()),
        "transitions_never_reached": _grouped(
            (source.machine.entity, f"{source.label} -> {target.label}")
            for source, target in campaign.transitions_missed
        ),
        "crash_points": len(campaign.points),
        "crash_points_never_reached": _grouped(campaign.points_missed),
        "crash_points_never_crashed": _grouped(campaign.points_spared),
        "exit_status": 3 if found else 0 if finished else 4,
    }


def _grouped(pairs: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for owner, item in pairs:
        groups[owner].append(item)
    return dict(groups)


def _parts(report: dict[str, Any]) -> Parts:
    failures, seeds = report["failures"], report["seeds"]
    done = counted(seeds, "seed")
    if report["crash_runs"]:
        done += f" and {counted(report['crash_runs'], 'planned crash')}"
    verdict = f"{len(failures):,} failed" if failures else "none failed"
    style = "bold red" if failures else "bold green" if report["finished"] else "bold yellow"
    lead = "Ran" if report["finished"] else "Stopped after"
    yield Text(f"{lead} {done} in {report['wall_seconds']:,} s: {verdict}.", style)
    for what, total, missed in (
        ("legal transitions were made", "transitions", "transitions_never_reached"),
        ("crash points were reached", "crash_points", "crash_points_never_reached"),
        ("crash points had a crash", "crash_points", "crash_points_never_crashed"),
    ):
        yield from _coverage(what, report[total], report[missed])
    for each in failures:
        crash = f", crashing {each['crash_point']}" if each["crash_point"] else ""
        title = f"✗ seed {each['seed']}{crash}: {each['kind']}"
        yield from ("", Text(title, "bold red"), f"  {each['message']}")
        yield f"  It needs {each['faults_kept']} of {each['faults_drawn']} faults. To replay it:"
        yield f"  {each['command']}"


def _coverage(what: str, total: int, missed: dict[str, list[str]]) -> Parts:
    count = total - sum(map(len, missed.values()))
    yield from ("", f"{count} of {total} {what}.{' Not these:' if missed else ''}")
    if missed:
        rows = table("", "")
        for owner, items in missed.items():
            rows.add_row(f"  {owner}", ", ".join(items))
        yield rows
