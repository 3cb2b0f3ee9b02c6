"""Outages that are started and ended by hand. Each start and end is a change of the scenario."""

from collections.abc import Collection, Mapping
from itertools import count
from typing import Any

from pydantic import ValidationError

from gridfleet.common.errors import BadInput, suggest
from gridfleet.common.formatting import listed
from gridfleet.common.units import NEVER, show_duration
from gridfleet.scenario import tables
from gridfleet.scenario.faults import check_faults
from gridfleet.scenario.schema import Scenario
from gridfleet.scenario.sites import Sites
from gridfleet.scenario.tables import BadKey, Table
from gridfleet.scenario.unused import ONLY_DELAY
from gridfleet.settings.calendars import Calendar
from gridfleet.settings.faults import FaultKind, ManualOutage
from gridfleet.settings.grid import host_of

START = "outage.start"
"""The key of a change whose value is a fault's table."""
END = "outage.end"
"""The key of a change whose value has, by the name of a fault, the targets that are back."""

_CAN_END = (FaultKind.OUTAGE, FaultKind.STORAGE_FULL, FaultKind.DRAIN)
_KEYS = ("duration", "effect", "affects", "error")
_MOST_NAMED = 5


def start_of(scenario: Scenario, keys: Mapping[str, object]) -> Table:
    """The value of START, from keys of a `[[faults]]` entry."""
    for key in sorted(keys.keys() - {"target", *_KEYS}):
        raise BadInput(f"{key}: is no key of an outage by hand; {suggest(key, _KEYS)}")
    taken = {fault.name for fault in scenario.faults}
    name = next(name for number in count(1) if (name := f"manual-{number}") not in taken)
    where = f"faults.{name}"
    try:
        fault = ManualOutage.model_validate({"name": name, "duration": "never", **keys})
        fault = Sites(scenario.sites, scenario.daemon_names).respell(fault, where)
        check_faults(scenario.replace(faults=(fault,)))
    except ValidationError as failure:
        error = failure.errors()[0]
        raise BadInput(f"{error['loc'][0]}: {tables.problem_of(error)}") from None
    except BadKey as error:
        raise BadInput(str(error).removeprefix(f"{where}.")) from None
    if not fault.duration.fixed:
        raise BadInput("duration: must be one length of time, longer than zero")
    if fault.target in ONLY_DELAY and (ignored := keys.keys() & {"effect", "error"}):
        raise BadInput(f"{min(ignored)}: has no effect, since an outage of {fault.target} delays")
    return fault.model_dump(mode="json", include={"name", "duration", *keys})


def end_of(scenario: Scenario, name: str, now: int) -> dict[str, list[str]]:
    """The value of END, for what holds now and has this name or this target."""
    declared = {fault.name: fault.target for fault in scenario.faults}
    calendars = scenario.calendars_of(*_CAN_END)

    def is_named(each: Calendar) -> bool:
        names = (each.fault.name, each.fault.target, declared[each.fault.name])
        return _spelling(name) in map(_spelling, names)

    ended: dict[str, list[str]] = {}
    for each in filter(is_named, calendars):
        if each.at(now) and each.fault.target not in ended.setdefault(each.fault.name, []):
            ended[each.fault.name].append(each.fault.target)
    if ended:
        return ended
    problem = f"{name!r} has no outage of its own at {show_duration(now)}"
    if starts := [
        window.start for each in calendars if is_named(each) and (window := each.next(now))
    ]:
        problem += f", and its next begins at {show_duration(min(starts))}"
    raise BadInput(f"{problem}; out now: {out_at(scenario, now)}")


def out_at(scenario: Scenario, now: int) -> str:
    faults = (each.fault for each in scenario.calendars_of(*_CAN_END) if each.at(now))
    holding = dict.fromkeys(f"{fault.target} (fault {fault.name})" for fault in faults)
    return listed(holding, _MOST_NAMED) if holding else "nothing"


def _spelling(name: str) -> list[str]:
    return [host_of(end.strip()).lower() for end in name.split("->")]


def with_outage(scenario: Scenario, key: str, value: Any, time: int) -> Scenario:
    """The scenario after a START or an END at that time."""
    if key == START:
        fault = ManualOutage.model_validate(value).replace(at=time)
        return scenario.replace(faults=(*scenario.faults, fault))
    for name, targets in value.items():
        for target in targets:
            scenario = scenario.with_window_ended(name, target, time)
    return scenario


def open_ended(scenario: Scenario, now: int) -> list[str]:
    """The names of the outages that were started by hand, and last until they are ended."""
    manual = (each for each in scenario.calendars if isinstance(each.fault, ManualOutage))
    waiting = (each for each in manual if (window := each.at(now)) and window.end >= NEVER)
    return list(dict.fromkeys(each.fault.name for each in waiting))


def describe(key: str, value: Any, still_open: Collection[str]) -> str:
    """A START or an END, in words that follow its time. `still_open` is from `open_ended`."""
    if key == END:
        ended = (f"{listed(each, _MOST_NAMED)} (fault {name})" for name, each in value.items())
        return f"the outage of {listed(ended)} was ended by hand"
    started = f"an outage of {value['target']} (fault {value['name']}) was started by hand"
    if value["duration"] != "never":
        return f"{started}, for {value['duration']}"
    return f"{started}, and has no end yet" if value["name"] in still_open else started
