#!/usr/bin/env bash
# Sets up an environment and runs the tests. Arguments go to pytest.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/../scripts/environment.sh"
ensure_environment test
ensure_wmcore || echo "WMCore could not be installed, so its client cannot be tested." >&2
cd "$ROOT"
exec "$VENV/bin/pytest" --numprocesses 2 --dist loadgroup "$@"
