"""The `samples` keys of a scenario: where their files are, and what is made of them."""

from collections.abc import Sequence
from pathlib import Path

from gridfleet.analysis.sample_coverage import notice
from gridfleet.scenario.samples.reader import read_samples
from gridfleet.scenario.schema import Scenario
from gridfleet.scenario.tables import BadKey, Table
from gridfleet.settings.grid import CondorSettings, FtsSettings
from gridfleet.settings.samples import Sampled, Samples


def anchor_samples(table: Table, folder: Path) -> Table:
    """One file's tables, with its paths made to hold in any working directory."""
    grid = dict(table.get("grid", {}))
    for service in Sampled:
        if written := grid.get(service, {}).get("samples"):
            grid[service] = grid[service] | {"samples": _absolute(written, folder)}
    return table | {"grid": grid} if grid else table


def settle_samples(
    scenario: Scenario, notices: list[str], at_hand: Sequence[Samples]
) -> tuple[Scenario, tuple[Samples, ...]]:
    """The scenario with the hashes of its samples. Only files not `at_hand` are opened."""
    found = []
    for service in Sampled:
        settings: FtsSettings | CondorSettings = getattr(scenario.grid, service)
        given = settings.model_fields_set
        if "samples" not in given and (idle := given & {"columns", "samples_hash"}):
            raise BadKey(f"grid.{service}.{min(idle)}", "has no effect without samples")
        path, digest = _absolute(settings.samples, Path()), ""
        if path:
            key = service, path, dict(settings.columns)
            known = (each for each in at_hand if (each.service, each.path, each.columns) == key)
            samples = next(known, None) or read_samples(*key)
            digest = samples.digest
            if settings.samples_hash not in ("", digest):
                problem = f"{path} has other rows than it had; to use them, delete this key"
                raise BadKey(f"grid.{service}.samples_hash", problem)
            found.append(samples)
            notices.append(notice(scenario, samples))
        if (path, digest) != (settings.samples, settings.samples_hash):
            settled = {service.value: settings.replace(samples=path, samples_hash=digest)}
            scenario = scenario.replace(grid=scenario.grid.replace(**settled))
    return scenario, tuple(found)


def _absolute(written: str, folder: Path) -> str:
    if not written.strip():
        return ""
    path = Path(written.strip())
    return str(folder.absolute() / (path.expanduser() if path.parts[:1] == ("~",) else path))
