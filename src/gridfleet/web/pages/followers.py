"""The pages that are open in browsers, so that `up` can show them the end before it exits."""

import asyncio
import time

_GONE_AFTER = 10.0
"""Wall seconds of silence. The page of a live run calls every two."""


class Followers:
    """Only the server's event loop may use it."""

    def __init__(self) -> None:
        self.closing = False
        """The run is ending, and the server stays up only for these pages."""
        self._heard: dict[str, float] = {}

    def hear(self, page: str, *, leaving: bool) -> None:
        self._forget_the_silent()
        self._heard[page] = time.monotonic()
        if leaving:
            del self._heard[page]

    async def close(self, limit: float) -> None:
        """Wait until every page has left, but for no more than `limit` wall seconds."""
        self.closing = True
        deadline = time.monotonic() + limit
        while self._heard and time.monotonic() < deadline:
            await asyncio.sleep(0.1)
            self._forget_the_silent()

    def _forget_the_silent(self) -> None:
        oldest = time.monotonic() - _GONE_AFTER
        self._heard = {page: heard for page, heard in self._heard.items() if heard > oldest}
