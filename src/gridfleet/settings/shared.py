"""The part of a scenario that every daemon and service may read."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field

from gridfleet.common.retry import RetryPolicy
from gridfleet.common.rng import KeyedRng, key_of
from gridfleet.common.settings import Count, Duration, Name, Positive, Settings, Weight, setting
from gridfleet.settings.calendars import Calendar, Outages, calendars
from gridfleet.settings.faults import Effect, Fault, FaultKind, SiteResource, TargetEntity
from gridfleet.settings.grid import FtsSettings, GridSettings, Link, Site, host_of, on_link


def _policy(meaning: str, **defaults: Any) -> Any:
    """A retry policy whose keys fall back on defaults of its own."""

    def fill(table: object) -> object:
        return defaults | table if isinstance(table, dict) else table

    field = setting(defaults, meaning)
    field.metadata.append(BeforeValidator(fill))
    return field


class RetrySettings(Settings):
    node: RetryPolicy = _policy(
        "PreJob's wait before a node's next job.", cooloff="1m", backoff="linear"
    )
    transfer: RetryPolicy = _policy("RetryManager's cooloff.")
    publication: RetryPolicy = _policy(
        "After DBS has refused a block.", cooloff="10m", max_attempts=4
    )


class Safeguards(Settings):
    """Each is on by default, and prevents one of the [incidents](../guides/faults.md#incidents)."""

    cancel_in_flight: bool = setting(True, "PostJob's timeout also kills transfers past `NEW`.")
    overwrite: bool = setting(True, "A transfer may replace a file that is already there.")
    stable_fts_keys: bool = setting(True, "A repeated FTS submission is known to be the same one.")
    accept_already_published: bool = setting(True, "A block that is already in DBS is a success.")
    drop_bad_rows: bool = setting(True, "A file without metadata leaves the publisher's queue.")
    repeat_cancellation: bool = setting(True, "Elements written after an abort are caught too.")
    check_report_run: bool = setting(True, "A report from an earlier run changes nothing.")


class BusSettings(Settings):
    enabled: bool = setting(True, "Without messages, every daemon polls at its interval.")


class Queue(Settings):
    """A CRS queue. Queues with work share the farm in proportion to their priorities."""

    name: Name = setting("default", "Work names it with `queue`.")
    priority: Positive = setting(1, "Its weight.")


class SharedSettings(Settings):
    seed: Count = setting(1, "Every random number is drawn from it.")
    until: Duration | None = setting(None, "Stop here. If left out: at the end, or at 10 years.")
    speed: Annotated[Weight, Field(gt=0, le=1e9)] = setting(
        720, "Simulated seconds per wall second, for `up` and `daemon`."
    )
    sites: tuple[Site, ...] = setting([], "If none is declared, those named or needed exist.")
    queues: tuple[Queue, ...] = setting([], "If none is declared, all have priority 1.")
    links: tuple[Link, ...] = setting([], "")
    faults: tuple[Fault, ...] = setting([], "")
    grid: GridSettings = setting({}, "")
    retry: RetrySettings = setting({}, "")
    bus: BusSettings = setting({}, "")
    safeguards: Safeguards = setting({}, "")

    _early_ends: tuple[tuple[str, str, int], ...] = ()
    """The fault, target and time of each window that was ended by hand. No scenario has the key."""

    def replace(self, **changes: Any) -> Self:
        changed = super().replace(**changes)
        for name in vars(changed).keys() - type(self).model_fields.keys():
            del vars(changed)[name]  # a cached property, which may no longer be true
        return changed

    def __getstate__(self) -> dict[Any, Any]:
        """A copy for another process leaves the cached properties behind."""
        return Settings.__getstate__(self.replace())

    def with_window_ended(self, fault: str, target: str, time: int) -> Self:
        changed = self.replace()
        changed._early_ends += ((fault, target, time),)
        return changed

    def rng(self, key: int, attempt: int) -> KeyedRng:
        return KeyedRng(self.seed, key, attempt)

    def faults_of(self, *kinds: FaultKind) -> list[Fault]:
        return [fault for fault in self.faults if fault.kind in kinds]

    @cached_property
    def calendars(self) -> list[Calendar]:
        """When each fault holds, at each of its targets."""
        sites = [site.name for site in self.sites]
        found = [each for fault in self.faults for each in calendars(fault, sites, self.seed)]
        for name, target, time in self._early_ends:
            for place, each in enumerate(found):
                if (each.fault.name, each.fault.target) == (name, target):
                    found[place] = each.ended_at(time)
        return found

    def calendars_of(self, *kinds: FaultKind) -> list[Calendar]:
        return [each for kind in kinds for each in self._calendars_by_kind.get(kind, ())]

    @cached_property
    def _calendars_by_kind(self) -> Mapping[FaultKind, list[Calendar]]:
        kinds = {fault.kind for fault in self.faults}
        return {kind: [c for c in self.calendars if c.fault.kind is kind] for kind in kinds}

    def service_calendars(self, service: str) -> list[Calendar]:
        """The outages of a service."""
        return self._service_calendars.get(service, [])

    @cached_property
    def _service_calendars(self) -> Mapping[str, list[Calendar]]:
        found: dict[str, list[Calendar]] = {}
        for each in self.calendars_of(FaultKind.OUTAGE):
            found.setdefault(each.fault.target, []).append(each)
        return found

    def site_calendars(self, site: str, resource: SiteResource) -> list[Calendar]:
        """The outages of that part of a site."""
        return [each for each in self.calendars if each.fault.hits_site(site, resource)]

    def link_calendars(self, service: str, source: str, destination: str) -> list[Calendar]:
        """What stops a service's copies on a link."""
        stops = [each for each in self.calendars if each.fault.hits_link(source, destination)]
        return stops + self.service_calendars(service)

    def drains(self, site: str) -> list[Calendar]:
        return [each for each in self.calendars_of(FaultKind.DRAIN) if each.fault.on(site, site)]

    def closures(self, site: str) -> list[Calendar]:
        """What keeps jobs from starting at a site. An outage that fails them does not."""
        outages = self.site_calendars(site, SiteResource.COMPUTE) + self.service_calendars("condor")
        return [each for each in outages if each.fault.effect is Effect.HANG] + self.drains(site)

    def sites_for(self, sites: Sequence[str], avoid: str | None, time: int) -> tuple[str, ...]:
        """Where a job may run. It avoids a site only if it has another that is not draining."""
        others = tuple(site for site in sites if site != avoid)
        if avoid and all(any(drain.at(time) for drain in self.drains(site)) for site in others):
            return tuple(sites)
        return others

    def poison(self, entity: TargetEntity, id_: str, identity: int, time: int) -> Fault | None:
        """The fault that makes an item always fail. `identity` is the same on all its attempts."""
        if FaultKind.POISON not in self._calendars_by_kind:
            return None
        for calendar in self.poisons(entity, id_, identity):
            if calendar.at(time):
                return calendar.fault
        return None

    def poisons(self, entity: TargetEntity, id_: str, identity: int) -> list[Calendar]:
        """The faults that pick an item, whether or not they hold now."""
        return [
            each
            for each in self.calendars_of(FaultKind.POISON)
            if (each.fault.entity or TargetEntity.TRANSFER) is entity
            and each.fault.covers(id_)
            and each.picks(self.rng(identity, 0))
        ]

    def lost_files(self, dataset: str, files: int, time: int) -> set[int]:
        """The numbers of a dataset's files that have been lost for good by this time."""
        lost: set[int] = set()
        for fault in self.faults_of(FaultKind.LOST_FILE):
            if fault.has_target(dataset) and (fault.at or 0) <= time:
                first = int(self.rng(key_of(dataset), 0).uniform(f"fault {fault.name}") * files)
                lost.update((first + n) % files for n in range(min(fault.files or 1, files)))
        return lost

    @cached_property
    def farm(self) -> Mapping[str, int]:
        """Slots by site, for the sites that run jobs."""
        return {site.name: site.slots for site in self.sites if site.slots}

    @cached_property
    def storage_outages(self) -> Mapping[str, Outages]:
        """By site, for the sites whose storage has any."""
        hosts = {host_of(site.name) for site in self.sites}
        found = {host: self.site_calendars(host, SiteResource.STORAGE) for host in sorted(hosts)}
        return {host: Outages(each) for host, each in found.items() if each}

    def eligible(self, whitelist: tuple[str, ...], blacklist: tuple[str, ...]) -> list[str]:
        """The sites at which work may run. An empty whitelist allows all."""
        return sorted(set(whitelist or self.farm).intersection(self.farm).difference(blacklist))

    def link(self, source: str, destination: str) -> FtsSettings:
        return self.grid.fts.replace(**self.overrides(source, destination))

    def overrides(self, source: str, destination: str) -> dict[str, Any]:
        """The keys that `[[links]]` gives a link, which win over its samples too."""
        return {
            key: value
            for link in self.links
            if on_link((link.source, link.destination), source, destination)
            for key, value in link
            if value is not None and key in FtsSettings.model_fields
        }
