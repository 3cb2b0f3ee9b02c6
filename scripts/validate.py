"""Prints the tables of docs/internals/trust.md, which set measurements beside gridfleet's figures.

Usage: validate.py [--lpc LOG] [--outages CSV] [--dag HISTORY]. The page says where to get the data.
"""

import argparse
import asyncio
import gzip
import heapq
import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import gridfleet
from gridfleet.analysis.metrics import statistic
from gridfleet.common.formatting import percent, seconds
from gridfleet.common.units import SECOND, YEAR
from gridfleet.importers import import_files
from gridfleet.importers.reader import Options
from gridfleet.scenario.loader import load_scenario

WEEK = 7 * 24 * 3600
LPC_SLOTS = {2: 84, 3: 56}
LPC_PERIODS = [(2, 24, 31), (2, 26, 26), (2, 37, 37), (3, 20, 20)]
"""A partition, and its first and last week, counted from 0."""
NEGLIGIBLE_WAIT = 60
"""Seconds."""

CRAB_RETRY_GAPS = [(68, 165), (129, 48)]
"""Seconds before the first and the second automatic retry, and the cases, in 62 public tasks."""

DAG_NODES: dict[str, tuple[str, dict[str, Any]]] = {
    "ok": ("`RETRY 2`; POST exits 0", {}),
    "always2": ("`RETRY 2`; POST always exits 1", {"grid.condor.failure_rate": 1}),
    "always3": (
        "`RETRY 3`; POST always exits 1",
        {"grid.condor.failure_rate": 1, "retry.node.max_attempts": 4},
    ),
    "fatal": (
        "`RETRY 2 UNLESS-EXIT 2`; POST exits 2",
        {"grid.condor.failure_rate": 1, "grid.condor.exit_codes": {"50660": 1}},
    ),
    "defer": (
        "`RETRY 2`, `DEFER 4`; POST exits 4 three times, then 0",
        {"grid.fts.duration": "70m"},
    ),
}
"""Each node of the DAG, and the settings under which PostJob exits as its POST script does."""
ONE_NODE = {"extends": "crab-today", "tasks": [{"name": "t", "jobs": 1, "publish": False}]}


def print_table(heading: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"| {' | '.join(heading)} |\n{'|---' * len(heading)}|")
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |")
    print(flush=True)


class LpcJob(NamedTuple):
    """Times are seconds."""

    submitted: int
    wait: int
    runtime: int
    line: str

    @property
    def week(self) -> int:
        return self.submitted // WEEK


def read_lpc(log: Path) -> dict[int, list[LpcJob]]:
    """Each partition's jobs that ran. The importer is not used, so that it is checked too."""
    partitions = defaultdict(list)
    with gzip.open(log, "rt") as lines:
        for line in lines:
            if (fields := line.partition(";")[0].split()) and int(fields[3]) >= 0:
                job = LpcJob(int(fields[1]), int(fields[2]), int(fields[3]), line)
                partitions[int(fields[15])].append(job)
    return partitions


def first_come_waits(jobs: Sequence[LpcJob], slots: int) -> list[float]:
    free, waits = [0] * slots, []
    for job in jobs:
        start = max(job.submitted, free[0])
        heapq.heapreplace(free, start + job.runtime)
        waits.append(float(start - job.submitted))
    return waits


async def soaked_waits(jobs: Sequence[LpcJob], slots: int, folder: Path) -> list[float]:
    log, scenario = folder / "week.swf", folder / "week.toml"
    log.write_text("".join(job.line for job in jobs))
    import_files([log], scenario, force=True, options=Options(slots=slots))
    async with gridfleet.load(scenario) as fleet:
        await fleet.soak()
        history = await fleet.history("job")
    created = {row.id: row.time for row in history if row.to_state == "CREATED"}
    started = {row.id: row.time for row in history if row.to_state == "IMPORTING"}
    return [started[f"job/{n}"] - created[f"job/{n}"] for n in range(1, len(jobs) + 1)]


def figures(waits: Sequence[float]) -> list[str]:
    long = sum(wait > 3600 for wait in waits) / len(waits)
    return [seconds(fmean(waits)), seconds(statistic("p99", sorted(waits))), percent(long)]


def agreement(measured: float, simulated: float) -> str:
    if max(measured, simulated) < NEGLIGIBLE_WAIT:
        return "Both under a minute"
    if measured / 2 <= simulated <= measured * 2:
        return "Within a factor of two"
    return "Too short" if simulated < measured else "Too long"


async def queue_waits(log: Path, folder: Path) -> None:
    """A soak gives the waits of a first-come queue, which stands in for it over many weeks."""
    partitions, rows = read_lpc(log), []
    for partition, first, last in LPC_PERIODS:
        jobs = [job for job in partitions[partition] if first <= job.week <= last]
        simulated = first_come_waits(jobs, LPC_SLOTS[partition])
        if first == last and simulated != await soaked_waits(jobs, LPC_SLOTS[partition], folder):
            raise SystemExit(f"week {first}: the soak differs from a first-come queue")
        pairs = zip(figures([job.wait for job in jobs]), figures(simulated), strict=True)
        period = first if first == last else f"{first} to {last}"
        rows.append([partition, period, f"{len(jobs):,}", *map(" / ".join, pairs)])
    print_table(["Partition", "Weeks", "Jobs", "Mean wait", "p99", "Over an hour"], rows)

    counts = {}
    for partition, slots in LPC_SLOTS.items():
        jobs, weekly = partitions[partition], defaultdict(list)
        for job, wait in zip(jobs, first_come_waits(jobs, slots), strict=True):
            weekly[job.week].append((job.wait, wait))
        means = (map(fmean, zip(*waits, strict=True)) for waits in weekly.values())
        counts[partition] = Counter(agreement(*pair) for pair in means)
    verdicts = ("Both under a minute", "Within a factor of two", "Too short", "Too long")
    print_table(
        ["Partition", "Weeks", *verdicts],
        ([key, each.total(), *(each[name] for name in verdicts)] for key, each in counts.items()),
    )


async def retry_gaps() -> None:
    async with gridfleet.load(ONE_NODE, overrides={"grid.condor.failure_rate": 1}) as fleet:
        await fleet.soak()
        history = await fleet.history("node")
    failed = [row.time for row in history if row.to_state == "COOLOFF"]
    again = [row.time for row in history if row.from_state == "COOLOFF"]
    gaps = zip(("First", "Second"), CRAB_RETRY_GAPS, failed, again, strict=True)
    print_table(
        ["Retry", "Cases", "Measured", "gridfleet"],
        ([name, cases, f"{gap} s", f"{b - a:g} s"] for name, (gap, cases), a, b in gaps),
    )


async def dagman(history: Path) -> None:
    ran = Counter(ad.get("DAGNodeName") for ad in json.loads(history.read_text()))
    rows = []
    for node, (rule, overrides) in DAG_NODES.items():
        async with gridfleet.load(ONE_NODE, overrides=overrides) as fleet:
            await fleet.soak()
            jobs = {row.id for row in await fleet.history("job")}
        rows.append([f"`{node}`", rule, ran[node], len(jobs)])
    print_table(["Node", "Rule", "Jobs in DAGMan", "Jobs in gridfleet"], rows)


def fitted_outages(record: Path, folder: Path) -> None:
    rows = []
    for name, way in (("Recorded", "replay"), ("Fitted, over 100 years", "fit")):
        import_files([record], folder / "outages.toml", force=True, options=Options(outages=way))
        calendars = load_scenario(folder / "outages.toml").scenario.calendars
        windows = [window for each in calendars for window in each.between(0, 100 * YEAR)]
        years = max(window.start for window in windows) / YEAR
        lengths = sorted((end - start) / SECOND for start, end in windows)
        lasts = (seconds(statistic(each, lengths)) for each in ("p50", "p90", "mean"))
        rows.append([name, f"{len(windows) / years:.1f}", *lasts])
    print_table(["Outages", "In a year", "Median length", "p90", "Mean"], rows)


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lpc", type=Path, help="LPC-EGEE-2004-1.2-cln.swf.gz")
    parser.add_argument("--outages", type=Path, help="a CSV file of outages")
    parser.add_argument("--dag", type=Path, help="condor_history -json, after the DAG has run")
    paths = parser.parse_args()
    with TemporaryDirectory() as folder:
        if paths.lpc:
            await queue_waits(paths.lpc, Path(folder))
        await retry_gaps()
        if paths.dag:
            await dagman(paths.dag)
        if paths.outages:
            fitted_outages(paths.outages, Path(folder))


if __name__ == "__main__":
    try:
        asyncio.run(main())
    except (gridfleet.BadInput, OSError) as error:
        raise SystemExit(str(error)) from None
