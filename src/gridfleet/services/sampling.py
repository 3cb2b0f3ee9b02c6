"""Draws users' own measurements, a whole row at a time, so duration and outcome stay together.

The outcome is drawn first, at the measured rate, and then a row that had this outcome. That is
the same as drawing any row, and lets a scenario override the rate and keep the correlation.
"""

from collections.abc import Iterable, Mapping
from typing import Any, Generic, NamedTuple

from gridfleet.common.rng import KeyedRng
from gridfleet.common.store.transaction import Transaction
from gridfleet.common.units import SECOND
from gridfleet.services.job_run import Payload
from gridfleet.settings.grid import link_name
from gridfleet.settings.samples import F, Sample, Sampled, Samples
from gridfleet.settings.shared import SharedSettings

_PLACE = """
    SELECT first, successes, failures FROM sample_place WHERE service = :service AND place = :place
"""
_SAMPLE = "SELECT duration, failure FROM sample WHERE id = :id"


class SampleDraw(NamedTuple, Generic[F]):
    """The draw of one sample at a link or site. It gives None if that place has no samples."""

    service: Sampled
    place: str
    rng: KeyedRng
    rate: float | None
    mix: Mapping[F, float] | None
    """It and `rate` override the samples."""
    fallback: Mapping[F, float]
    """The mix of a place that never failed."""

    async def stored(self, tx: Transaction) -> Sample[F] | None:
        found = await tx.rows(_PLACE, service=self.service, place=self.place.lower())
        if not found:
            return None
        first, successes, failures = found[0]
        row, fails = self._choose(successes, failures)
        ((duration, failure),) = await tx.rows(_SAMPLE, id=first + row)
        return self._sample(duration, failure, fails)

    def among(self, files: Iterable[Samples]) -> Sample[F] | None:
        """As `stored`, from the files that a run would store."""
        for file in files:
            if file.service is self.service and (measured := file.at(self.place)):
                successes = measured.successes
                row, fails = self._choose(successes, len(measured.failures))
                failure = measured.failures[row - successes] if row >= successes else None
                return self._sample(measured.durations[row], failure, fails)
        return None

    def _choose(self, successes: int, failures: int) -> tuple[int, bool]:
        """The number of a row, and whether the attempt fails."""
        rows, rng = range(successes + failures), self.rng
        rate = failures / len(rows) if self.rate is None else self.rate
        fails = rng.happens(f"{self.service} sample fails", rate)
        candidates = (rows[successes:] if fails else rows[:successes]) or rows
        return candidates[int(rng.uniform(f"{self.service} sample") * len(candidates))], fails

    def _sample(self, duration: int, failure: Any, fails: bool) -> Sample[F]:
        if fails and (self.mix or failure is None):
            failure = self.rng.pick(f"{self.service} sample failure", self.mix or self.fallback)
        return Sample(duration, failure if fails else None)


def transfer_draw(
    scenario: SharedSettings, rng: KeyedRng, source: str, destination: str
) -> SampleDraw[str]:
    overrides, link = scenario.overrides(source, destination), link_name(source, destination)
    rate, mix = overrides.get("failure_rate"), overrides.get("errors")
    return SampleDraw(Sampled.FTS, link, rng, rate, mix, scenario.grid.fts.errors)


def with_overrides(
    sample: Sample[str], overrides: Mapping[str, Any], rng: KeyedRng, size: int
) -> Sample[str]:
    """A transfer's sample, with the time that `[[links]]` gives it."""
    duration = sample.duration
    if "duration" in overrides:
        duration = overrides["duration"].draw(rng, "fts duration")
    if "throughput" in overrides:
        duration += size * SECOND // overrides["throughput"]
    return Sample(duration, sample.failure)


def job_draw(
    scenario: SharedSettings, site: str, payload: Payload, rng: KeyedRng
) -> SampleDraw[int]:
    """With what its work or its site overrides."""
    rate = payload.failure_rate
    if rate is None:
        rate = next(each.failure_rate for each in scenario.sites if each.name == site)
    mix, fallback = payload.exit_codes, scenario.grid.condor.exit_codes
    return SampleDraw(Sampled.CONDOR, site, rng, rate, mix, fallback)


async def draw_transfer(
    tx: Transaction, scenario: SharedSettings, file: Mapping[str, Any]
) -> Sample[str] | None:
    """One attempt at a file. None if its link has no samples."""
    rng, ends = scenario.rng(file["key"], file["attempt"]), (file["source"], file["destination"])
    sample = await transfer_draw(scenario, rng, *ends).stored(tx)
    return sample and with_overrides(sample, scenario.overrides(*ends), rng, file["size"])


async def draw_job(
    tx: Transaction, scenario: SharedSettings, site: str, payload: Payload, rng: KeyedRng
) -> Sample[int] | None:
    return await job_draw(scenario, site, payload, rng).stored(tx)
