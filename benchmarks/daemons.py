"""Compares the daemons' speed on `retry-soak` with that of another checkout.

    .venv/bin/python benchmarks/daemons.py OTHER_CHECKOUT [--days 30] [--rounds 3]

The two take turns. Each is timed by the CPU time of its whole process, the final check and the
summary included, and they must write the same history.
"""

import argparse
import contextlib
import resource
import statistics
import sys
import tempfile
from pathlib import Path

from usage import GRIDFLEET, HERE, measure


def package_root(checkout: Path) -> Path:
    for root in (checkout / "src", checkout):
        if (root / "gridfleet" / "__init__.py").is_file():
            return root.resolve()
    sys.exit(f"{checkout} is not a checkout of gridfleet")


def cpu_of_children() -> float:
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    return used.ru_utime + used.ru_stime


def soak(root: Path, hours: int) -> tuple[float, str]:
    """Its CPU time and its digest."""
    # The streams end early, and the outage moves with them. An expectation may then fail.
    changes = [f"transfers.{name}.for={hours}h" for name in ("to-mit", "to-desy")]
    changes += [f"faults.mit.at={hours // 3}h", "expect=[]"]
    sets = [word for change in changes for word in ("--set", change)]
    environment = "env", f"PYTHONPATH={root}", f"PYTHONPYCACHEPREFIX={Path.cwd()}"
    before = cpu_of_children()
    usage = measure(
        *environment,
        *GRIDFLEET,
        "soak",
        "retry-soak",
        *sets,
        "--db",
        "soak.db",
        "--force",
        "--json",
    )
    return cpu_of_children() - before, usage.summary["digest"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Compare the daemons' speed with a checkout's.")
    parser.add_argument("other", type=Path, help="the folder of another checkout")
    parser.add_argument("--days", type=int, default=30, help="of arrivals")
    parser.add_argument("--rounds", type=int, default=3, help="of which the median counts")
    given = parser.parse_args()
    roots = package_root(given.other), package_root(HERE.parent)
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        for root in roots:
            soak(root, 1)  # compiles the modules
        rounds = [[soak(root, 24 * given.days) for root in roots] for _ in range(given.rounds)]
    if len(digests := {digest for each in rounds for _, digest in each}) > 1:
        sys.exit(f"the histories differ: {', '.join(sorted(digests))}")
    theirs, ours = (statistics.median(each[side][0] for each in rounds) for side in (0, 1))
    print(f"retry-soak over {given.days} days, digest {digests.pop()}")
    print(f"the other {theirs:.1f} s, this {ours:.1f} s: {theirs / ours:.2f} times as fast")
