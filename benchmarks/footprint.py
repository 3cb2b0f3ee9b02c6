"""Measures the figures in docs/performance.md. Run it on an idle machine.

Needs psutil, which the `test` extra installs.
"""

import json
import signal
import statistics
import subprocess
import sys
import tempfile
import time

import psutil

GRIDFLEET = [sys.executable, "-m", "gridfleet"]
IDLE_SECONDS = 30


def timed(folder: str, *arguments: str, runs: int = 1) -> None:
    times = []
    for _ in range(runs):
        began = time.perf_counter()
        done = subprocess.run(
            [*GRIDFLEET, *arguments, "--json"], cwd=folder, capture_output=True, check=True
        )
        times.append(time.perf_counter() - began)
    summary = json.loads(done.stdout)
    print(
        f"{' '.join(arguments)}: {statistics.median(times):.1f} s (median of {runs}), "
        f"{summary['transitions']:,} transitions, "
        f"{summary['simulated_seconds'] / 3600:.1f} simulated hours, notices {summary['notices']}"
    )


def idle(folder: str) -> None:
    """The demo's fleet with its work taken away."""
    no_work = ["--set", "requests=[]", "--set", "tasks=[]"]
    command = [*GRIDFLEET, "up", "demo", "--keep-running", *no_work]
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=folder, **pipes) as fleet:
        began = time.perf_counter()
        next(line for line in fleet.stderr if b"fleet is up" in line)
        print(f"ready after {time.perf_counter() - began:.1f} s")
        time.sleep(5)
        processes = [psutil.Process(fleet.pid), *psutil.Process(fleet.pid).children()]
        before = cpu_seconds(processes)
        time.sleep(IDLE_SECONDS)
        share = (cpu_seconds(processes) - before) / IDLE_SECONDS
        largest = max(process.memory_info().rss for process in processes[1:])
        fleet.send_signal(signal.SIGINT)
        fleet.communicate()
    print(f"idle: {len(processes)} processes use {share:.1%} of a core")
    print(f"largest daemon: {largest / 1e6:.0f} MB resident")


def cpu_seconds(processes: list[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        timed(scratch, "soak", "demo", runs=5)
        timed(scratch, "soak", "retry-soak")
        timed(scratch, "up", "demo")
        idle(scratch)
