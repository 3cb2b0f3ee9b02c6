"""Draws users' own measurements, a whole row at a time, so duration and outcome stay together.

The outcome is drawn first, at the measured rate, and then a row that had this outcome. That is
the same as drawing any row, and lets a scenario override the rate and keep the correlation.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

from gridfleet.common.rng import KeyedRng
from gridfleet.common.store.transaction import Transaction
from gridfleet.common.units import SECOND
from gridfleet.services.job_run import Payload, WorkerNode
from gridfleet.settings.samples import Sample, Sampled
from gridfleet.settings.shared import SharedSettings
from gridfleet.settings.sites import link_name

F = TypeVar("F", str, int)

_PLACE = """
    SELECT first, successes, failures FROM sample_place WHERE service = :service AND place = :place
"""
_SAMPLE = "SELECT duration, failure FROM sample WHERE id = :id"


async def draw_transfer(
    tx: Transaction, scenario: SharedSettings, file: Mapping[str, Any]
) -> Sample[str] | None:
    """One attempt at a file, with what `[[links]]` overrides. None if its link has no samples."""
    rng, ends = scenario.rng(file["key"], file["attempt"]), (file["source"], file["destination"])
    own = scenario.overrides(*ends)
    sample = await _draw(
        tx,
        (Sampled.FTS, link_name(*ends)),
        rng,
        rate=own.get("failure_rate"),
        mix=own.get("errors"),
        fallback=scenario.grid.fts.errors,
    )
    if sample is None:
        return None
    duration = own["duration"].draw(rng, "fts duration") if "duration" in own else sample.duration
    if "throughput" in own:
        duration += file["size"] * SECOND // own["throughput"]
    return Sample(duration, sample.failure)


async def replaying(
    tx: Transaction,
    scenario: SharedSettings,
    worker: WorkerNode,
    site: str,
    payload: Payload,
    rng: KeyedRng,
) -> WorkerNode:
    """The slot for one run, with a sample of its site's, and what its work or site overrides."""
    if not payload.sampled:
        return worker
    rate = payload.failure_rate
    if rate is None:
        rate = next(each.failure_rate for each in scenario.sites if each.name == site)
    sample = await _draw(
        tx,
        (Sampled.CONDOR, site),
        rng,
        rate=rate,
        mix=payload.exit_codes,
        fallback=scenario.grid.condor.exit_codes,
    )
    return replace(worker, sample=sample)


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
    alike = (ids[successes:] if fails else ids[:successes]) or ids
    chosen = alike[int(rng.uniform(f"{service} sample") * len(alike))]
    ((duration, failure),) = await tx.rows(_SAMPLE, id=chosen)
    if fails and (mix or failure is None):
        failure = rng.pick(f"{service} sample failure", mix or fallback)
    return Sample(duration, failure if fails else None)
