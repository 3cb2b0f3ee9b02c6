"""A circuit breaker, which holds the retries to a destination for as long as it keeps failing.

    gridfleet soak retry-soak --plugin examples/circuit_breaker.py

First attempts are not held, so once they stop failing, the hold runs out. It keeps no state
of its own, so it may crash, or run twice, at any moment.
"""

from gridfleet.plugin import NEVER, Daemon, Duration, Positive, Settings, Transfer, setting

COOLING_OFF = f"state = {Transfer.RETRY} AND due IS NOT NULL"
FAILING = f"""
    SELECT destination, latest FROM (
        SELECT destination, since, max(since) OVER (PARTITION BY destination) AS latest
        FROM transfer WHERE {COOLING_OFF})
    WHERE since >= latest - :window
    GROUP BY destination HAVING count(*) >= :threshold ORDER BY destination
"""
HOLD = f"""
    UPDATE transfer SET due = :until
    WHERE {COOLING_OFF} AND destination = :destination AND due < :until
"""


class BreakerSettings(Settings):
    threshold: Positive = setting(5, "This many failures to one destination open the breaker.")
    window: Duration = setting("15m", "They count only if they come within this long.")
    hold: Duration = setting("3h", "Retries wait until this long after the latest of them.")


class Breaker(Daemon[BreakerSettings]):
    name = "breaker"
    listens = (Transfer.RETRY, Transfer.NEW, Transfer.KILLED)  # all that changes COOLING_OFF
    steps = ("hold",)

    async def cycle(self) -> int:
        settings = self.settings
        async with self.transaction("hold") as tx:
            failing = await tx.rows(FAILING, window=settings.window, threshold=settings.threshold)
            for destination, latest in failing:
                await tx.execute(HOLD, destination=destination, until=latest + settings.hold)
        return NEVER
