"""The reports that the wrapper owes another DiracX server. `run.courier` takes them there."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import AfterValidator, AnyHttpUrl

from gridfleet.common.settings import Unit
from gridfleet.common.store.transaction import Transaction
from gridfleet.services.status_log import LogEntry

_POST = """
    INSERT OR IGNORE INTO diracx_outbox
        (job, attempt, due, step, status, minor, application, source)
    VALUES (?, ?, ?, ?, ?, ?, ?, ?)
"""


def _server(text: str) -> str:
    if not text:
        return text
    try:
        url = AnyHttpUrl(text)
    except ValueError:
        raise ValueError("give the server's address, such as http://127.0.0.1:8000") from None
    if url.username or url.password or url.query or url.fragment:
        raise ValueError(
            "give the server's address alone; a token belongs in diracx-client's credentials file"
        )
    return str(url)


ServerUrl = Annotated[str, AfterValidator(_server), Unit("URL")]


async def post(tx: Transaction, lines: Sequence[LogEntry]) -> None:
    await tx.execute_many(_POST, lines)
