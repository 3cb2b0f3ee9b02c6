"""What a command costs, from the start of its process to its end."""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

HERE = Path(__file__).resolve().parent
GRIDFLEET = (sys.executable, "-m", "gridfleet")


class Usage(NamedTuple):
    seconds: float
    megabytes: float
    """The peak of resident memory. On Linux it is never less than that of this process."""
    output: bytes

    @property
    def summary(self) -> Any:
        return json.loads(self.output)

    def __str__(self) -> str:
        return f"{self.seconds:,.2f} s, {self.megabytes:,.0f} MB"


def measure(*command: object) -> Usage:
    began = time.perf_counter()
    out, log = Path("stdout"), Path("stderr")
    with out.open("w") as stdout, log.open("w") as stderr:
        process = subprocess.Popen(list(map(str, command)), stdout=stdout, stderr=stderr)
        _, process.returncode, resources = os.wait4(process.pid, 0)
    seconds, output = time.perf_counter() - began, out.read_bytes()
    if process.returncode:
        sys.exit(f"{command} failed:\n{(output + log.read_bytes()).decode()[-2000:]}")
    kilobytes = resources.ru_maxrss / (1024 if sys.platform == "darwin" else 1)
    return Usage(seconds, kilobytes * 1024 / 1e6, output)


def soak(scenario: object, *changes: str) -> Usage:
    """Into soak.db, with the final check and the summary."""
    sets = [word for change in changes for word in ("--set", change)]
    return measure(*GRIDFLEET, "soak", scenario, *sets, "--db", "soak.db", "--force", "--json")


def crab_task(jobs: int) -> Usage:
    return soak(HERE / "crab-task.toml", f"tasks.analysis.jobs={jobs}")


def median(runs: Sequence[Usage]) -> Usage:
    seconds, megabytes, outputs = zip(*runs, strict=True)
    return Usage(statistics.median(seconds), statistics.median(megabytes), outputs[0])
