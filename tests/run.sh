#!/usr/bin/env bash
# Sets up an environment and runs the tests. Arguments go to pytest.
# It leaves out the tests marked `campaign`: `-m campaign` runs those, and `-m ""` runs all.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/../scripts/environment.sh"
ensure_environment test
ensure_wmcore || echo "WMCore could not be installed, so its client cannot be tested." >&2
cd "$ROOT"
unset PYTHONDONTWRITEBYTECODE  # or every process that a test starts compiles gridfleet again
# Three workers keep two cores busy, since many tests wait for the disk or for a live fleet.
exec "$VENV/bin/pytest" --numprocesses 3 --dist loadgroup -m "not campaign" "$@"
