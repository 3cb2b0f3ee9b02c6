# Sourced by run_all.sh, tests/run.sh and .ci/run. Keeps the checkout installed in .venv.

ROOT="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)"
VENV="$ROOT/.venv"

find_python() {
    local candidate
    for candidate in ${PYTHON:+"$PYTHON"} python3 python3.14 python3.13 python3.12 python3.11 python; do
        if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            echo "$candidate"
            return
        fi
    done
    echo "gridfleet needs Python 3.11 or later; set PYTHON to one that is not on PATH." >&2
    return 1
}

# ensure_environment [EXTRA]: installs once, and again when pyproject.toml changes or we are moved.
ensure_environment() {
    local extra="${1:-}" python
    local stamp="$VENV/installed${extra:+-$extra}"
    local wanted="$ROOT $(cksum <"$ROOT/pyproject.toml")"
    [[ -f "$stamp" && "$(<"$stamp")" == "$wanted" ]] && return

    echo "Setting up $VENV ..." >&2
    if ! "$VENV/bin/pip" --version >/dev/null 2>&1; then
        python="$(find_python)"
        "$python" -m venv --clear "$VENV" >&2
    fi
    "$VENV/bin/python" -m pip install --quiet --disable-pip-version-check \
        --editable "$ROOT${extra:+[$extra]}" >&2
    echo "$wanted" >"$stamp"
}

# ensure_wmcore: gives WMCore's client an environment of its own, inside ours, for one test.
ensure_wmcore() {
    local home="$VENV/wmcore" requirements="$ROOT/tests/wmcore-requirements.txt"
    cmp -s "$requirements" "$home/installed" && return

    echo "Setting up $home ..." >&2
    "$VENV/bin/python" -m venv --clear --without-pip "$home" &&
        "$VENV/bin/python" -m pip --python "$home/bin/python" install --quiet --no-deps \
            --disable-pip-version-check --requirement "$requirements" >&2 &&
        cp "$requirements" "$home/installed"
}
