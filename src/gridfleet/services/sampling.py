"""Draws users' own measurements, a whole row at a time, so duration and outcome stay together.

The outcome is drawn first, at the measured rate, and then a row that had this outcome. That is
the same as drawing any row, and lets a scenario override the rate and keep the correlation.
"""

from collections.abc import Mapping
from typing import Any

from gridfleet.common.rng import KeyedRng
from gridfleet.common.store.transaction import Transaction
from gridfleet.common.units import SECOND
from gridfleet.services.job_run import Payload
from gridfleet.settings.grid import link_name
from gridfleet.settings.samples import F, Sample, Sampled
from gridfleet.settings.shared import SharedSettings

_PLACE = """
    SELECT first, successes, failures FROM sample_place WHERE service = :service AND place = :place
"""
_SAMPLE = "SELECT duration, failure FROM sample WHERE id = :id"


async def draw_transfer(
    tx: Transaction, scenario: SharedSettings, file: Mapping[str, Any]
) -> Sample[str] | None:
    """One attempt at a file, with what `[[links]]` overrides. None if its link has no samples."""
    rng, ends = scenario.rng(file["key"], file["attempt"]), (file["source"], file["destination"])
    overrides = scenario.overrides(*ends)
    rate, mix, fallback = (
        overrides.get("failure_rate"),
        overrides.get("errors"),
        scenario.grid.fts.errors,
    )
    link = Sampled.FTS, link_name(*ends)
    sample = await _draw(tx, link, rng, rate=rate, mix=mix, fallback=fallback)
    if sample is None:
        return None
    duration = (
        overrides["duration"].draw(rng, "fts duration")
        if "duration" in overrides
        else sample.duration
    )
    if "throughput" in overrides:
        duration += file["size"] * SECOND // overrides["throughput"]
    return Sample(duration, sample.failure)


async def draw_job(
    tx: Transaction, scenario: SharedSettings, site: str, payload: Payload, rng: KeyedRng
) -> Sample[int] | None:
    """One job run, with what its work or site overrides. None if its site has no samples."""
    rate = payload.failure_rate
    if rate is None:
        rate = next(each.failure_rate for each in scenario.sites if each.name == site)
    mix, fallback = payload.exit_codes, scenario.grid.condor.exit_codes
    return await _draw(tx, (Sampled.CONDOR, site), rng, rate=rate, mix=mix, fallback=fallback)


async def _draw(
    tx: Transaction,
    where: tuple[Sampled, str],
    rng: KeyedRng,
    *,
    rate: float | None,
    mix: Mapping[F, float] | None,
    fallback: Mapping[F, float],
) -> Sample[F] | None:
    """`rate` and `mix` override the samples. `fallback` is for a place that never failed."""
    service, place = where
    found = await tx.rows(_PLACE, service=service, place=place.lower())
    if not found:
        return None
    first, successes, failures = found[0]
    ids = range(first, first + successes + failures)
    fails = rng.happens(f"{service} sample fails", failures / len(ids) if rate is None else rate)
    candidates = (ids[successes:] if fails else ids[:successes]) or ids
    chosen = candidates[int(rng.uniform(f"{service} sample") * len(candidates))]
    ((duration, failure),) = await tx.rows(_SAMPLE, id=chosen)
    if fails and (mix or failure is None):
        failure = rng.pick(f"{service} sample failure", mix or fallback)
    return Sample(duration, failure if fails else None)
