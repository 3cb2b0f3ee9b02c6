"""A backoff: any wait from none to the exponential one, which spreads a burst of retries most.

    gridfleet soak --plugin examples/full_jitter.py --set retry.transfer.backoff=full-jitter

While `jitter` only lengthens a wait, this halves it on average.
"""

from gridfleet.plugin import backoff


@backoff("full-jitter")
def full_jitter(attempt: int, cooloff: int, reason: str, draw: float) -> float:
    return draw * cooloff * 2.0 ** min(attempt - 1, 30)
