"""What `gridfleet import` costs, for logs of growing size."""

import gzip
import json
import os
import random
from collections.abc import Iterator
from itertools import count, islice

from usage import GRIDFLEET, measure

_START = 1_700_000_000_000
_HOUR = 3_600_000
_WEEK = 168 * _HOUR
_SITES = 40
_OTHER_FIELDS = json.dumps({f"other_field_{n}": n * 1_000_003 for n in range(50)})[1:]
"""A real message has about 60 fields, and takes 1.5 to 2 kB."""


def _messages() -> Iterator[str]:
    """One attempt in twenty fails, and each destination is down for five hours of the week."""
    rng = random.Random(1)
    for file in count():
        source, destination = rng.sample(range(_SITES), 2)
        time, size = rng.randrange(_WEEK), rng.randrange(10**10)
        url = f"davs://se.site{destination}.org:1094/store/user/u{file % 99}/out_{file}.root"
        for _ in range(3):
            fails = 0 <= time / _HOUR - 4 * destination < 5 or rng.random() < 0.05
            end = time + round(rng.lognormvariate(11, 1))
            message = {
                "src_hostname": f"se.site{source}.org",
                "dst_hostname": f"se.site{destination}.org",
                "dst_url": url,
                "tr_timestamp_start": _START + time,
                "tr_timestamp_complete": _START + end,
                "f_size": size,
                "t_final_transfer_state": "Error" if fails else "Ok",
                "t__error_message": f"DESTINATION HTTP 500 while writing {url}" if fails else "",
            }
            yield f'{{"data": {json.dumps(message)[:-1]}, {_OTHER_FIELDS}}}\n'
            if not fails:
                break
            time = end + 2 * _HOUR + rng.randrange(300_000)


def fts_import(sizes: tuple[int, ...] = (100_000, 1_000_000)) -> Iterator[str]:
    for size in sizes:
        with gzip.open("log.jsonl.gz", "wt", compresslevel=1) as file:
            file.writelines(islice(_messages(), size))
        before = os.times()
        usage = measure(*GRIDFLEET, "import", "log.jsonl.gz", "--force", "--json")
        after = os.times()
        cpu = sum(after[2:4]) - sum(before[2:4])
        outages = next(line for line in usage.summary["inferred"] if "outage" in line)
        yield f"{size:,} messages {usage}, {cpu:.1f} s of CPU; {outages.partition(':')[0]}"


def _job_ads() -> Iterator[str]:
    """As `condor_history -json -attributes ...` prints them: a whole ad has over 100 attributes."""
    rng = random.Random(1)
    for job in count():
        submitted = _START // 1000 + 3 * job
        ad = {
            "GlobalJobId": f"schedd.example.org#{job}.0#{submitted}",
            "QDate": submitted,
            "JobStartDate": submitted + rng.randrange(1000),
            "RemoteWallClockTime": rng.randrange(1, 40_000),
            "MATCH_EXP_JOBGLIDEIN_CMSSite": f"T2_Site{job % _SITES}",
            "JobStatus": 4,
            "RequestCpus": 1,
            "ExitCode": 0,
        }
        yield f"{json.dumps(ad)}\n"


def job_import(sizes: tuple[int, ...] = (100_000, 1_000_000)) -> Iterator[str]:
    for size in sizes:
        with gzip.open("history.json.gz", "wt", compresslevel=1) as file:
            file.writelines(islice(_job_ads(), size))
        usage = measure(*GRIDFLEET, "import", "history.json.gz", "--force", "--json")
        yield f"{size:,} job ads {usage}"
