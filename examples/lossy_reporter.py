"""A Reporter with a deliberate bug, which loses nothing until it crashes.

    gridfleet chaos --plugin examples/lossy_reporter.py --seeds 3 --crash-points

It empties the dropbox in one transaction and records the results in another. If it dies between
the two, the results are gone, and their transfers stay `ACQUIRED` for ever.
"""

from gridfleet.plugin import NEVER, RESULTS, Daemon, Settings


class LossyReporter(Daemon[Settings]):
    name = "reporter"
    listens = (RESULTS,)

    async def cycle(self) -> int:
        async with self.transaction("take") as tx:
            results = await self.take_results(tx)
        async with self.transaction("record") as tx:
            for transfer in results:
                if transfer["failure"] is None:
                    await self.succeed(tx, transfer)
                else:
                    await self.retry(tx, transfer, transfer["failure"])
        return NEVER
