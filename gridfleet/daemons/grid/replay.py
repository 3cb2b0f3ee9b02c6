"""Draws users' own measurements, a whole row at a time, so duration and outcome stay together.

The outcome is drawn first, at the measured rate, and then a row that had this outcome. That is
the same as drawing any row, and lets a scenario override the rate and keep the correlation.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

from gridfleet.common.chance import Luck
from gridfleet.common.store.transaction import Transaction
from gridfleet.common.units import SECOND
from gridfleet.daemons.grid.timeline import Payload, Worker
from gridfleet.daemons.world.samples import Sample, Sampled
from gridfleet.daemons.world.settings import World
from gridfleet.daemons.world.sites import link_name

F = TypeVar("F", str, int)

_PLACE = """
    SELECT first, successes, failures FROM sample_place WHERE service = :service AND place = :place
"""
_SAMPLE = "SELECT duration, failure FROM sample WHERE id = :id"


async def draw_transfer(
    tx: Transaction, world: World, file: Mapping[str, Any]
) -> Sample[str] | None:
    """One attempt at a file, with what `[[links]]` overrides. None if its link has no samples."""
    luck, ends = world.luck(file["key"], file["attempt"]), (file["source"], file["destination"])
    own = world.overrides(*ends)
    sample = await _draw(
        tx,
        (Sampled.FTS, link_name(*ends)),
        luck,
        rate=own.get("failure_rate"),
        mix=own.get("errors"),
        fallback=world.grid.fts.errors,
    )
    if sample is None:
        return None
    duration = own["duration"].draw(luck, "fts duration") if "duration" in own else sample.duration
    if "throughput" in own:
        duration += file["size"] * SECOND // own["throughput"]
    return Sample(duration, sample.failure)


async def replaying(
    tx: Transaction, world: World, worker: Worker, site: str, payload: Payload, luck: Luck
) -> Worker:
    """The slot for one run, with a sample of its site's, and what its work or site overrides."""
    if not payload.sampled:
        return worker
    rate = payload.failure_rate
    if rate is None:
        rate = next(each.failure_rate for each in world.sites if each.name == site)
    sample = await _draw(
        tx,
        (Sampled.CONDOR, site),
        luck,
        rate=rate,
        mix=payload.exit_codes,
        fallback=world.grid.condor.exit_codes,
    )
    return replace(worker, sample=sample)


async def _draw(
    tx: Transaction,
    where: tuple[Sampled, str],
    luck: Luck,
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
    fails = luck.happens(f"{service} sample fails", failures / len(ids) if rate is None else rate)
    alike = (ids[successes:] if fails else ids[:successes]) or ids
    chosen = alike[int(luck.uniform(f"{service} sample") * len(alike))]
    ((duration, failure),) = await tx.rows(_SAMPLE, id=chosen)
    if fails and (mix or failure is None):
        failure = luck.pick(f"{service} sample failure", mix or fallback)
    return Sample(duration, failure if fails else None)
