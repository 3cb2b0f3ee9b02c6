#!/usr/bin/env bash
# Launches the whole fleet: `gridfleet up`, with these arguments. Needs only Python 3.11 or later.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/scripts/environment.sh"
ensure_environment
exec "$VENV/bin/gridfleet" up "$@"
