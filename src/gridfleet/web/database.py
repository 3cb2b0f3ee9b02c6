"""The database that a server is about."""

from pathlib import Path
from typing import Annotated

from fastapi import Depends, Request


def _path(request: Request) -> Path:
    path: Path = request.app.state.database
    return path


Database = Annotated[Path, Depends(_path)]
"""A route opens it for itself, since a SQLite connection belongs to one thread."""
