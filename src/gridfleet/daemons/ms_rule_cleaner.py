"""MSRuleCleaner: releases a finished request's rules, and archives it."""

from gridfleet.common.settings import Duration, setting
from gridfleet.common.states import ELEMENT, Request, among
from gridfleet.common.store.transaction import IDS, change, ids
from gridfleet.common.units import NEVER
from gridfleet.core.daemon import Daemon, DaemonSettings, every
from gridfleet.core.requests import ARCHIVED

_ARCHIVE = {
    Request.ANNOUNCED: Request.NORMAL_ARCHIVED,
    Request.REJECTED: Request.REJECTED_ARCHIVED,
    Request.ABORTED_COMPLETED: Request.ABORTED_ARCHIVED,
}
ARCHIVABLE = f"""
    FROM request r WHERE state IN {among(_ARCHIVE)} AND due IS NOT NULL AND NOT EXISTS (
        SELECT 1 FROM element WHERE request = r.id AND +state IN {among(ELEMENT.live)})
"""
_DUE = f"""
    SELECT id, attempt, state, name {ARCHIVABLE} AND due <= :now - :delay ORDER BY state, due, id
"""

# When a dataset's last reader is archived, the rules of all its readers are released.
_INPUT_NO_LONGER_NEEDED = f"""
    SELECT reader.name FROM request r CROSS JOIN request reader ON reader.dataset = r.dataset
    WHERE r.id IN {IDS} AND NOT EXISTS (
        SELECT 1 FROM request other WHERE other.dataset = r.dataset
          AND other.state NOT IN {among(ARCHIVED)} AND other.id NOT IN {IDS})
    ORDER BY r.id, reader.id
"""


class CleanerSettings(DaemonSettings):
    interval: Duration = every("8h")
    archive_delay: Duration = setting("48h", "From `announced`, `rejected` or `aborted-completed`.")


class MsRuleCleaner(Daemon[CleanerSettings]):
    """Releases transient output, and input that no other request needs; then archives."""

    name = "ms_rule_cleaner"
    owns = dict.fromkeys(_ARCHIVE, "archive it, after daemons.ms_rule_cleaner.archive_delay")
    listens = (*_ARCHIVE, *ELEMENT.settled)
    steps = ("rucio.release", "archive")

    async def cycle(self) -> int:
        delay = self.settings.archive_delay
        if due := await self.read(_DUE, delay=delay):
            readers = await self.read(_INPUT_NO_LONGER_NEEDED, ids=ids(due))
            await self.grid.rucio.release(
                outputs=[request["name"] for request in due],
                inputs=[reader["name"] for reader in readers],
            )
            async with self.transaction("archive") as tx:
                for source, target in _ARCHIVE.items():
                    changes = [change(request) for request in due if request["state"] == source]
                    await tx.move_each(source, target, changes)
        ((oldest,),) = await self.read(f"SELECT min(due) {ARCHIVABLE}")
        return NEVER if oldest is None else oldest + delay
