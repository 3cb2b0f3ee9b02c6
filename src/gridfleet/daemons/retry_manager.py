"""RetryManager: releases the transfers whose cooloff is over."""

from sqlite3 import Row

from gridfleet.common.settings import Duration
from gridfleet.common.states import Transfer
from gridfleet.common.store.transaction import Transaction, ids
from gridfleet.core.daemon import Daemon, DaemonSettings, every

_COOLED_OFF = f"""
    SELECT id FROM transfer WHERE state = {Transfer.RETRY} AND due <= :now ORDER BY due, id
"""


class RetryManagerSettings(DaemonSettings):
    interval: Duration = every("5m")


class RetryManager(Daemon[RetryManagerSettings]):
    """`RETRY` to `NEW`, after the cooloff that `retry.transfer` sets."""

    name = "retry_manager"
    owns = {Transfer.RETRY: "release it"}
    listens = (Transfer.RETRY,)
    steps = ("release",)

    async def cycle(self) -> int:
        await self.batch("release", Transfer, _COOLED_OFF, self._release)
        return await self.next_due(Transfer.RETRY)

    async def _release(self, tx: Transaction, cooled_off: list[Row]) -> None:
        await tx.move(Transfer.RETRY, Transfer.NEW, ids(cooled_off), next_attempt=True)
