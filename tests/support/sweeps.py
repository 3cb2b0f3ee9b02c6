"""Runs `gridfleet sweep` in this process, on scenarios that take a moment."""

import json
from pathlib import Path

from support.commands import run, scenario_file

COOLOFF, OUTAGE = "retry.transfer.cooloff", "faults.mit.duration"

# One file, whose three attempts fail at once for as long as the outage lasts. So it gets through
# if two cooloffs are longer than the outage.
ONE_FILE = """
expect = ["transfer.FAILED == 0"]
[[transfers]]
destination = "T2_US_MIT"
publish = false
[[faults]]
name = "mit"
target = "T2_US_MIT"
duration = "8h"
[grid.fts]
duration = { uniform = { min = "5m", max = "55m" } }
[daemons]
asynch_transfer.interval = "0s"
fts_monitor.interval = "0s"
reporter.interval = "0s"
retry_manager.interval = "0s"
"""


def sweep(*arguments, status=0):
    if not Path("s.toml").exists():
        scenario_file(ONE_FILE)
    return run("sweep", *arguments, status=status, db=None)


def swept(*arguments, status=0):
    return json.loads(sweep(*arguments, "--json", status=status).stdout)
