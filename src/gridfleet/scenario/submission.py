"""Reads a request or job file that is submitted to an existing run."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from gridfleet.common.errors import BadInput
from gridfleet.scenario import tables
from gridfleet.scenario.checks import check, check_work
from gridfleet.scenario.loader import validate
from gridfleet.scenario.schema import Scenario
from gridfleet.scenario.sites import resolve_sites
from gridfleet.scenario.tables import BadKey, Table
from gridfleet.scenario.unused import unused_keys
from gridfleet.scenario.workfiles import WorkFiles
from gridfleet.settings.work import KINDS, Dataset

_TIMING = {"at", "rate", "for", "arrivals", "trace"}
_SCENARIO_ONLY = {"name", "file", "state", "attempt", "age", "submit", "result", "placed", *_TIMING}
_REPLACED_LISTS = (*KINDS, "datasets", "actions", "faults", "expect")
"""Taken from the file, or left empty. The run's own were checked when it was created."""


class Submission(NamedTuple):
    scenario: Scenario
    """The run's scenario, with the file's work in place of its own, and no faults."""
    named: set[str]
    """The names that the file or the user chose. The others may be changed to make them unique."""
    notices: list[str]


def read_submission(
    current: Scenario,
    kind: str,
    path: Path,
    name: str | None,
    changes: Sequence[tuple[str, object]],
    stand_ins: Sequence[Dataset] = (),
    text: str | None = None,
) -> Submission:
    """`stand_ins` are the undeclared datasets that earlier submissions have added.

    Requests may come as `text`, and `path` is then only what messages call it.
    """
    work = WorkFiles(stand_ins)
    if text is not None:
        work.supply(path, text)
    elif not path.is_file():
        raise BadInput(f"{path}: no such file")
    declared = [dataset.model_dump(mode="json") for dataset in (*current.datasets, *stand_ins)]
    entry = {"file": str(path)} | ({} if name is None else {"name": name})
    with work.errors_from(path):
        validate({kind: [entry]})
        table = work.expand({kind: [entry], "datasets": declared})
    for key, value in changes:
        with work.errors_from("--set"):
            table[kind] = [_changed(kind, each, key, value) for each in table[kind]]
            validate(table)
            table = work.expand(table)
    with work.errors_from(path):
        own = validate(table)
        lists = {key: getattr(own, key) for key in _REPLACED_LISTS}
        written = work.adapt(current.replace(**lists))
        scenario = resolve_sites(written, [])
        # The original of a Resubmission is looked for in the database.
        check(scenario.replace(requests=tuple(r for r in scenario.requests if not r.resubmits)))
        for request in scenario.requests:
            check_work(scenario, request, f"requests.{request.name}")
    names = {each.name for each in getattr(scenario, kind)}
    named = {each for each in names if name is not None or work.is_named(kind, each)}
    unused = [each for each in unused_keys(written, work.supplied) if each.startswith(f"{kind}.")]
    return Submission(scenario, named, work.notices + unused)


def _changed(kind: str, entry: Table, key: str, value: object) -> Table:
    if key.strip().lower() in _SCENARIO_ONLY:
        raise BadKey(key, "can be set only in a scenario")
    return tables.assign(KINDS[kind], entry, key, value)
