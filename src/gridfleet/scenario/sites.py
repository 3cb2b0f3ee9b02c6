"""Works out which sites a scenario has, and checks each mention of a site against them."""

from collections.abc import Collection, Iterable, Sequence
from typing import TypeVar

from gridfleet.common.errors import suggest
from gridfleet.common.settings import Settings
from gridfleet.scenario.faults import resolve_target
from gridfleet.scenario.schema import Scenario
from gridfleet.scenario.tables import BadKey, label
from gridfleet.services import SERVICES
from gridfleet.settings.faults import Fault
from gridfleet.settings.grid import DEFAULT_SLOTS, DISK, Site, host_of
from gridfleet.settings.work import TraceableWork, TracePlace, TransferSpec, TransferWork

DEFAULT_SITE = "T2_XX_Default"

S = TypeVar("S", bound=Settings)

_SERVICES = [service.name for service in SERVICES]
_WORK = ("datasets", "requests", "tasks", "jobs", "transfers", "actions")
_SITE_KEYS = ("sites", "site_whitelist", "site_blacklist", "source", "destination")


class Sites:
    """The known sites. If none is declared, each one that is mentioned is created."""

    def __init__(self, declared: Iterable[Site], daemons: Sequence[str] = ()) -> None:
        self._daemons = daemons
        self.all: dict[str, Site] = {}
        for site in declared:
            self._add(site, f"sites.{site.name}")
        self._declared = bool(self.all)

    def name(self, written: str, where: str) -> str:
        """The site or `_Disk` endpoint meant, as it is declared."""
        key = written.lower()
        if key in self.all:
            return self.all[key].name
        if key.endswith(DISK.lower()):
            host = written[: -len(DISK)]
            return self.name(host, where) + DISK
        if self._declared:
            known = [site.name for site in self.all.values()]
            raise BadKey(where, f"unknown site {written!r}; {suggest(written, known)}")
        self._add(Site(name=written), where)
        return written

    def respell(self, entry: S, where: str) -> S:
        """The entry with each of its sites spelled as declared."""
        changes: dict[str, object] = {}
        for key, value in entry:
            at = f"{where}.{key}"
            if key in _SITE_KEYS and isinstance(value, tuple):
                changes[key] = tuple(dict.fromkeys(self.name(site, at) for site in value))
            elif key in _SITE_KEYS and value and (value != "*" or isinstance(entry, TransferWork)):
                changes[key] = self.name(value, at)
        if isinstance(entry, TraceableWork) and entry.trace_summary:
            places = tuple(self._respell_place(each, where) for each in entry.traced_places)
            changes["trace_summary"] = entry.trace_summary.replace(places=places)
        if isinstance(entry, Fault):
            changes["target"] = resolve_target(entry, where, self.name, self._daemons)
        return entry.replace(**changes)

    def _respell_place(self, place: TracePlace, where: str) -> TracePlace:
        sites = (site and self.name(site, f"{where}.trace") for site in place.sites)
        return place.replace(sites=tuple(sites))

    def with_default_ends(self, entry: S, where: str) -> S:
        """The entry with the ends that it leaves out filled in."""
        if not isinstance(entry, TransferWork) or getattr(entry, "resubmits", None):
            return entry  # a Resubmission falls back on its original's destination
        ends = {"destination": entry.destination}
        if isinstance(entry, TransferSpec):
            ends["source"] = entry.source
        for key, site in ends.items():
            names = [each.name for each in self.all.values()] if self._declared else [DEFAULT_SITE]
            others = [name for name in names if name not in ends.values()]
            ends[key] = site or self.name((others or names)[0], where)
        return entry.replace(**ends)

    def _add(self, site: Site, where: str) -> None:
        name = site.name
        if not name or "*" in name or "->" in name or name.lower() in _SERVICES:
            raise BadKey(where, f"{name!r} cannot be the name of a site")
        if name.lower() in self.all:
            raise BadKey(where, "two sites have this name")
        storage_only = host_of(name) != name
        if storage_only and site.slots:
            raise BadKey(f"{where}.slots", f"a {DISK} endpoint runs no jobs")
        slots = (0 if storage_only else DEFAULT_SLOTS) if site.slots is None else site.slots
        self.all[name.lower()] = site.replace(slots=slots)


def resolve_sites(
    scenario: Scenario, notices: list[str], announced: Collection[str] = ()
) -> Scenario:
    """`announced` are the undeclared sites that an earlier notice already mentions."""
    sites = Sites(scenario.sites, scenario.daemon_names)

    def resolved(key: str) -> tuple[Settings, ...]:
        entries = getattr(scenario, key)
        places = (f"{key}.{label(dict(entry), i)}" for i, entry in enumerate(entries))
        return tuple(
            sites.with_default_ends(sites.respell(e, at), at)
            for e, at in zip(entries, places, strict=True)
        )

    lists = {key: resolved(key) for key in _WORK}
    with_work = set(sites.all)
    lists["links"] = resolved("links")
    linked = set(sites.all)
    lists["faults"] = resolved("faults")
    for key in sorted(sites.all.keys() - with_work) if with_work else ():
        # Otherwise adding an outage would add slots, and speed the work up.
        site = sites.all[key] = sites.all[key].replace(slots=0)
        if key in linked:  # a fault there gets a notice of its own
            notices.append(f"Only a link names {site.name}, so no work goes there.")
        announced = (*announced, site.name)
    if not sites.all:
        sites.name(DEFAULT_SITE, "sites")
    accounted = {DEFAULT_SITE, *announced, *map(host_of, announced)}
    named = [site.name for site in sites.all.values()]
    if not scenario.sites and not accounted.issuperset(named):
        notices.append(
            f"No site is declared, so these exist with default capacity: {', '.join(named)}."
        )
    return scenario.replace(sites=tuple(sites.all.values()), **lists)
