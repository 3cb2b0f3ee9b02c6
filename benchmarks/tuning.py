"""A whole tuning of `real-outages`, on two cores."""

import shlex
from collections.abc import Iterator

from usage import GRIDFLEET, measure

COMMAND = """
    tune real-outages --vary retry.transfer.cooloff=5m..12h --vary retry.transfer.max_attempts=3..12
    --vary retry.transfer.backoff=fixed,exponential --vary daemons.post_job.timeout=1d..7d
    --minimize file.latency.mean --require "file.lost.share < 0.5%"
    --require "fts.submissions.peak < 5000" --jobs 2
"""


def tune() -> Iterator[str]:
    usage = measure(*GRIDFLEET, *shlex.split(COMMAND), "--json")
    answer = usage.summary
    confirmation = answer["confirmation"]
    yield f"{usage}, {len(answer['trials'])} policies, {answer['runs']:,} runs"
    yield f"confirmed on {confirmation['seeds']} seeds with {confirmation['outages']:,} outages"
    yield str(answer["best"]["setting"])
