"""Retries a transfer as soon as its site is back, without waiting for the end of its cooloff.

    gridfleet soak retry-soak --plugin examples/site_is_back.py

A site is known to be back once another file has arrived over the same link. If none does, the
RetryManager releases the transfer as usual.
"""

from gridfleet.plugin import NEVER, Daemon, Settings, Transfer, ids, setting

FAILED = f"state = {Transfer.RETRY} AND due > :now AND instr(lower(reason), lower(:error))"
ANY_FAILED = f"SELECT 1 FROM transfer WHERE {FAILED} LIMIT 1"
LINK_WORKS = f"""
    SELECT id FROM transfer JOIN (
        SELECT source, destination, max(since) AS arrived FROM transfer
        WHERE state = {Transfer.DONE} GROUP BY source, destination
    ) USING (source, destination)
    WHERE {FAILED} AND since < arrived ORDER BY id
"""


class SiteWatchSettings(Settings):
    error: str = setting("outage", "Only failures whose reason has this text are retried early.")


class SiteWatch(Daemon[SiteWatchSettings]):
    name = "site_watch"
    listens = (Transfer.DONE,)
    ends_cooloffs_early = True

    async def cycle(self) -> int:
        error = self.settings.error
        if await self.read(ANY_FAILED, error=error):  # the next query reads every transfer
            await self.batch("release", Transfer, LINK_WORKS, self._release, error=error)
        return NEVER

    async def _release(self, tx, transfers):
        reason = "its site is back"
        await tx.move(
            Transfer.RETRY, Transfer.NEW, ids(transfers), reason=reason, next_attempt=True
        )
