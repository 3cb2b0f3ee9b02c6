"""Runs `gridfleet sweep` in this process, on scenarios that take a moment."""

import json
from pathlib import Path

from click.testing import CliRunner

from gridfleet.cli.main import main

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


def gridfleet(*arguments, status=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def sweep(*arguments, status=0):
    if not Path("s.toml").exists():
        Path("s.toml").write_text(ONE_FILE)
    return gridfleet("sweep", *arguments, status=status)


def swept(*arguments, status=0):
    return json.loads(sweep(*arguments, "--json", status=status).stdout)
