"""A Reporter with its own error classes.

    gridfleet soak retry-soak --plugin examples/error_classes.py

Each reason begins with its class, so `retry.transfer.overrides` can give a class its own waits.
"""

from gridfleet.plugin import NEVER, RESULTS, Daemon, Names, Settings, setting

CLASSES = {
    "auth": ("permission denied", "not permitted", "login incorrect"),
    "space": ("quota", "enough space", "pools are full"),
    "network": ("timeout", "timed out", "connection", "outage"),
    "data": ("checksum",),
}


def classify(error: str) -> str:
    text = error.lower()
    fits = (name for name, phrases in CLASSES.items() if any(each in text for each in phrases))
    return next(fits, "other")


class ReporterSettings(Settings):
    permanent_classes: Names = setting(["auth"], "Errors of these classes are not retried.")


class ClassifyingReporter(Daemon[ReporterSettings]):
    name = "reporter"
    listens = (RESULTS,)

    async def cycle(self) -> int:
        async with self.transaction("report") as tx:
            for transfer in await self.take_results(tx):
                if (error := transfer["failure"]) is None:
                    await self.succeed(tx, transfer)
                elif (kind := classify(error)) in self.settings.permanent_classes:
                    await self.fail(tx, transfer, f"[{kind}] {error}")
                else:
                    await self.retry(tx, transfer, f"[{kind}] {error}")
        return NEVER
