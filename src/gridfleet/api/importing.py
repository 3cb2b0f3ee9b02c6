"""Making a scenario of logs and configuration."""

from pathlib import Path

from gridfleet.api.arguments import naming_arguments, without_flags
from gridfleet.common.errors import BadInput
from gridfleet.importers import ImportSummary, import_files


def import_logs(*files: str | Path, output: str | Path, force: bool = False) -> ImportSummary:
    """Write the scenario `output`, as `gridfleet import` does. `force` replaces an old one."""
    if not files:
        raise BadInput("name at least one file to import")
    with naming_arguments():
        summary = import_files(list(map(Path, files)), Path(output), force=force)
    return summary._replace(left_out=list(map(without_flags, summary.left_out)))
