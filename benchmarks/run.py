"""Measures the figures of docs/internals/performance.md, and prints a line for each.

    .venv/bin/python benchmarks/run.py [NAME]...

It needs the `test` extra, which tests/run.sh installs, and a machine that is otherwise idle.
"""

import argparse
import contextlib
import platform
import sqlite3
import tempfile

import engine
import imports
import live
import soaks
import tuning

BENCHMARKS = (
    *(soaks.start, soaks.peer, soaks.sweep, soaks.samples, imports.fts_import),
    imports.job_import,
    *(engine.fast_soak, engine.fast_task, engine.fast_outages, engine.fast_million),
    tuning.tune,
    *(live.demo, live.idle, live.latency, live.load, live.pages),
    *(soaks.cms_day, soaks.growth, soaks.months),
)

if __name__ == "__main__":
    named = {each.__name__.replace("_", "-"): each for each in BENCHMARKS}
    parser = argparse.ArgumentParser(description="Measure gridfleet's speed and memory.")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(named)}; else all")
    chosen = parser.parse_args().names or named
    if unknown := set(chosen) - set(named):
        parser.error(f"no benchmark {min(unknown)!r}; there are {', '.join(named)}")
    print(f"Python {platform.python_version()}, SQLite {sqlite3.sqlite_version}")
    for name in chosen:
        with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
            for line in named[name]():
                print(f"{name}: {line}", flush=True)
