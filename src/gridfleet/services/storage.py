"""Which storage can give a job its input, and what the outages of that storage do to the job."""

from dataclasses import replace

from gridfleet.common.phases import Phase
from gridfleet.common.store.transaction import Transaction
from gridfleet.services.job_run import Ad, WorkerNode
from gridfleet.settings.faults import Outages, SiteResource
from gridfleet.settings.shared import SharedSettings

HOLDERS = f"""
    SELECT lane FROM rucio_replica WHERE dataset = :dataset AND block = :block AND deleted IS NULL
    GROUP BY lane HAVING min(phase = {Phase.ENDED} AND ends <= :time) ORDER BY lane
"""
"""The sites at which a block had arrived by a time."""


async def reading(
    tx: Transaction, scenario: SharedSettings, worker: WorkerNode, site: str, ad: Ad, time: int
) -> WorkerNode:
    """The slot for one run, with the replicas that each part of its input has at that time."""
    if ad.reads is None:
        return worker
    dataset, blocks, fallback = ad.reads.dataset, ad.reads.blocks, [ad.reads.site or site]
    holders = [
        [name for (name,) in await tx.rows(HOLDERS, dataset=dataset, block=block, time=time)]
        for block in blocks
    ]
    replicas = [
        [_outages(scenario, name) for name in names or fallback] for names in holders or [[]]
    ]
    return replace(worker, replicas=replicas)


def _outages(scenario: SharedSettings, site: str) -> Outages:
    return Outages(
        fault for fault in scenario.storage_outages if fault.hits_site(site, SiteResource.STORAGE)
    )
