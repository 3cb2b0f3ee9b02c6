"""The path of the database that is served, as a parameter of routes."""

from pathlib import Path
from typing import Annotated

from fastapi import Depends, Request


def _path(request: Request) -> Path:
    path: Path = request.app.state.database
    return path


Database = Annotated[Path, Depends(_path)]
"""A route opens it for itself, since a SQLite connection belongs to one thread."""
