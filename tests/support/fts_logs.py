"""A model of transfers with outages and retries, which writes FTS's log. It uses no gridfleet.

Times are in seconds.
"""

import json
import random
from dataclasses import dataclass
from pathlib import Path

START = 1_700_000_000
HOUR = 3600
LINKS = [(source, destination) for source in ("CERN", "DESY") for destination in ("MIT", "UCSD")]


def message(number, start, end, error="", link=LINKS[0], **others):
    source, destination = link
    return {
        "src_site_name": source,
        "dst_site_name": destination,
        "src_hostname": f"se.{source.lower()}.org",
        "dst_hostname": f"se.{destination.lower()}.org",
        "dst_url": f"davs://se.{destination.lower()}.org/store/user/jdoe/out_{number}.root",
        "tr_timestamp_start": round((START + start) * 1000),
        "tr_timestamp_complete": round((START + end) * 1000),
        "f_size": 1000 + number,
        "t_final_transfer_state": "Error" if error else "Ok",
        "t__error_message": error,
    } | others


def write_log(messages, name="log.jsonl"):
    Path(name).write_text("".join(json.dumps(each) + "\n" for each in messages))
    return name


@dataclass(frozen=True)
class Model:
    files: int = 1200
    hours: float = 40
    outages: tuple = (("MIT", 5, 10), ("DESY", 20, 27))
    """A source or a destination, and the hours at which its outage begins and ends."""
    failure_rate: float = 0.05
    bad_files: float = 0
    """The share of files that always fail."""
    time_to_fail: float = 20
    """In an outage."""
    cooloff: float = HOUR
    growth: float = 1
    attempts: int = 3
    poll: float = 120
    seed: int = 1

    def log(self):
        messages = [each for number in range(self.files) for each in self._attempts(number)]
        return sorted(messages, key=lambda each: each["tr_timestamp_complete"])

    def lost(self):
        return self.files - sum(each["t_final_transfer_state"] == "Ok" for each in self.log())

    def _attempts(self, number):
        rng = random.Random(f"{self.seed} {number}")
        time, link = rng.uniform(0, self.hours * HOUR), rng.choice(LINKS)
        is_bad = rng.random() < self.bad_files
        for attempt in range(self.attempts):
            duration, error = rng.lognormvariate(5, 0.5), ""
            if any(site in link and a <= time / HOUR < b for site, a, b in self.outages):
                duration, error = self.time_to_fail, f"connection to 10.0.0.{number % 9} refused"
            elif is_bad or rng.random() < self.failure_rate:
                error = f"HTTP 500 for /store/user/jdoe/out_{number}.root"
            yield message(number, time, time + duration, error, link)
            if not error:
                return
            time += duration + self.cooloff * self.growth**attempt + rng.uniform(0, self.poll)
