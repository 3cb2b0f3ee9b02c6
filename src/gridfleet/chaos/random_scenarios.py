"""Draws a seed's scenario: a small grid and its settings, a little work, and a mix of faults.

The order of the draws decides what a seed gives, so a change to it changes every seed's scenario.
"""

import random
from typing import Any, TypeVar

from gridfleet.common.retry import Backoff, RetryPolicy
from gridfleet.common.states import Job, Node, Publication, Request, State, Transfer
from gridfleet.common.units import HORIZON, SECOND, parse_duration, spell_duration
from gridfleet.core.loading import IN_A_SLOT
from gridfleet.core.requests import SET_BY_OPERATOR
from gridfleet.daemons import DAEMONS
from gridfleet.scenario.schema import Scenario
from gridfleet.scenario.tables import Table
from gridfleet.services import SERVICES
from gridfleet.settings.faults import AT_SITES, MESSAGES, REPORTS, FaultKind, TargetEntity
from gridfleet.settings.grid import WrapperFailures
from gridfleet.settings.work import Algorithm

T = TypeVar("T")

_RATES = (0.1, 0.3, 0.6)
_EITHER = (True, False)
_POLLS = ("0s", "20m", "30m", "1h")

_DURATIONS = (
    *("0s", "1m", "10m", "25m"),
    {"uniform": {"min": "0s", "max": "30m"}},
    {"exponential": {"mean": "10m"}},
    {"lognormal": {"median": "10m", "sigma": 0.7}},
)

SPAN = 3 * 3600
"""The seconds within which most of the work is done."""

_LATER_STATE = 0.3
_TAPE = ([{"type": "HPSS"}], [{"type": "HPSS"}, {"type": "HPSS", "path": "/shared"}, {}])
_SERVICES = tuple(service.name for service in SERVICES)
_MOST_WINDOWS = 300_000
"""Of one fault in ten years. Three of them stay well within a scenario's limit."""
_DELAYS = ("1s", "61s", "11m", "47m", "2h")


class CaseRng(random.Random):
    def one(self, *options: T) -> T:
        return self.choice(options)

    def happens(self, chance: float) -> bool:
        return self.random() < chance

    def some(self, chance: float, /, **options: tuple[Any, ...]) -> Table:
        """A table that has each key with this chance, and one of its options as the value."""
        return {key: self.choice(each) for key, each in options.items() if self.happens(chance)}

    def moment(self, seconds: int) -> str:
        """A time up to `seconds`. Half are whole minutes, at which the daemons act too."""
        return f"{self.randrange(0, seconds + 1, self.one(1, 60))}s"


def draw_settings(rng: CaseRng) -> Table:
    """Every safeguard stays on."""
    sites = [{"name": name, "slots": rng.one(1, 2, 4, 20)} for name in ("T1_A", "T2_B")]
    third: Table = {"name": "T2_C", "slots": rng.one(0, 3)}
    if rng.happens(0.5):
        sites.append(third)
    bus = rng.happens(0.85)
    daemons = _daemons(rng)
    for name, interval in _intervals(rng, bus).items():
        daemons.setdefault(name, {})["interval"] = interval
    return {
        "sites": sites,
        "bus": {"enabled": bus},
        "retry": {entity: _policy(rng) for entity in ("node", "transfer", "publication")},
        "grid": {name: table for name, table in _grid(rng).items() if table},
        "daemons": {name: table for name, table in daemons.items() if table},
    }


def draw_links(rng: CaseRng) -> Table:
    """Half of the seeds have bandwidths: of a site, of a link or of the whole grid."""
    if rng.happens(0.5):
        return {}
    ends = ("T1_A", "T2_B")
    links = [
        rng.some(0.5, source=ends, destination=ends)
        | {"bandwidth": rng.one("1MB", "7MB", "1GB", "unlimited")}
        | rng.some(0.2, throughput=("3MB",))
        for _ in range(rng.randint(1, 3))
    ]
    return {"links": links}


def _intervals(rng: CaseRng, bus: bool) -> dict[str, str]:
    options = rng.one(("0s",), ("1m", "5m"), ("0s", "7s", "1m", "3m", "10m", "30m"))
    intervals = {name: rng.choice(options if bus else _POLLS) for name in DAEMONS}
    if not bus:  # every poll is simulated, and the services poll each minute unless one is "0s"
        intervals["retry_manager"] = "0s"
    # It looks at a stalled job on every cycle, which a short interval makes slow to simulate.
    return intervals | {"stalled_job_agent": rng.one("10m", "30m", "1h")}


def _policy(rng: CaseRng) -> Table:
    policy: Table = {"max_attempts": rng.randint(1, 4)}
    if rng.happens(0.2):
        policy["waits"] = [rng.one("0s", "2m", "20m") for _ in range(rng.randint(1, 3))]
    else:
        policy |= {"cooloff": rng.one("0s", "1m", "20m"), "backoff": rng.one(*Backoff).value}
        policy["cap"] = rng.one("15m", "1h")
    if rng.happens(0.2):
        error = rng.one("8021", "HTTP 500", "outage", "unavailable")
        policy["overrides"] = [{"error": error, "cooloff": "7m", "max_attempts": rng.one(1, 5)}]
    return policy | rng.some(0.3, jitter=(0.1, 1))


def _grid(rng: CaseRng) -> Table:
    failure_chance = rng.one(0.0, 0.25, 0.5)
    condor = rng.some(
        failure_chance,
        failure_rate=_RATES,
        exit_codes=({"8021": 2, "222": 1, "50660": 1},),
        missing_output_rate=_RATES,
        hold_rate=_RATES,
        vanish_rate=_RATES,
        stall_rate=_RATES,
    )
    if "stall_rate" in condor:
        condor["stall_duration"] = rng.one("20m", "50m", "2h", "never")
    condor |= rng.some(
        0.2,
        idle_timeout=("5m", "40m"),
        idle_exit_code=(8021,),
        running_timeout=("15m", "2h"),
        enforces_wall_limit=(True,),
    )
    wrapper = rng.some(
        0.3,
        import_time=_DURATIONS,
        export_time=_DURATIONS,
        heartbeat=("5m", "15m"),
        wall_limit=("20m",),
        sandbox_lfns=(True,),
        enters_existing_directory=(True,),
        sandbox_as_output_data=(True,),
        pending_requests_rate=_RATES,
    )
    steps = dict.fromkeys(WrapperFailures.model_fields, _RATES[:2])
    if failures := rng.some(failure_chance / 2, **steps):
        wrapper["failures"] = failures
    errors = ({"connection reset by peer": 3, "permission denied": 1},)
    return {
        "condor": condor,
        "wrapper": wrapper,
        "rucio": rng.some(0.5, duration=_DURATIONS, slots_per_site=(1, 3)),
        "hpss": rng.some(0.5, drives=(1, 2), mount=_DURATIONS, cache=("2GB", "5GB"))
        | rng.some(failure_chance, failure_rate=_RATES, loss_rate=_RATES),
        "fts": rng.some(0.5, duration=_DURATIONS, slots_per_link=(1, 3))
        | rng.some(failure_chance * 1.5, failure_rate=_RATES)
        | rng.some(failure_chance, errors=errors, queue_timeout=("15m",)),
        "dbs": rng.some(failure_chance, failure_rate=_RATES),
    }


def _daemons(rng: CaseRng) -> Table:
    return {
        "agent": rng.some(0.2, queue_depth=(0, 3), elements_per_cycle=(1,), failure_rate=(0.3,)),
        "ms_monitor": rng.some(0.3, recheck=("45m",)),
        "ms_rule_cleaner": {"archive_delay": rng.one("0s", "1h")},
        "operator": rng.some(0.3, success_threshold=(0, 0.5), delay=("10m",)),
        "dagman": rng.some(0.3, prejob_delay=("5m",), change_site_after=([], [8021])),
        "post_job": rng.some(
            0.3,
            timeout=("15m", "1h"),
            defer=("5m",),
            defer_while_waiting=(True,),
            held_limit=("0s", "1h"),
            held_exit_code=(71306,),
            injection_failure_rate=_RATES,
            defer_failed_injection=(False,),
            recoverable_exit_codes=("any",),
            max_fail_time=("15m",),
            wall_time_budget=(1.5,),
            max_attempts_by_type=({"LogCollect": 1, "Cleanup": 5},),
            metadata_failure_rate=_RATES,
            retry_on_transfer_failure=(False,),
        ),
        "submitd": rng.some(0.2, q_empty=(10, 100), q_full=(50,), max_stage_requests=(1, 2)),
        "job_wrapper": rng.some(
            0.3,
            max_reschedules=(0, 1),
            reschedule_delays=(["3m", "10m"],),
            reschedule_after_watchdog=(False,),
            restage_after_miss=(False,),
            injection_failure_rate=(0.5, 1),
        ),
        "stalled_job_agent": rng.one({}, {"stalled_after": "35m", "failed_after": "1h"})
        | rng.some(0.15, stalled_after=("never",)),
        "asynch_transfer": rng.some(0.5, files_per_job=(1, 2)),
        "fts_monitor": rng.some(0.4, timeout=("12m", "1h"), cancel_on_timeout=_EITHER)
        | rng.some(0.3, timeout_restarts=(True,), job_timeout=("30m",)),
        "reporter": rng.some(0.5, retry_timeouts=(True,)),
        "dbs_publisher": {"max_wait": rng.one("0s", "20m", "1h")}
        | rng.some(0.5, files_per_block=(1, 3), flush_when_task_ends=(True,))
        | rng.some(0.3, flush_first_files=(True,)),
    }


def draw_workload(rng: CaseRng, scenario: Scenario) -> Table:
    """Work at the four levels at which it may enter, and operators' actions on it."""
    return _Workload(rng, scenario).draw()


class _Workload:
    def __init__(self, rng: CaseRng, scenario: Scenario) -> None:
        self._rng = rng
        self._retry = scenario.retry
        self._sites = tuple(site.name for site in scenario.sites)
        self._farm = tuple(site.name for site in scenario.sites if site.slots != 0)
        self._slot_is_free = True
        self._tables: dict[str, list[Table]] = {}

    def draw(self) -> Table:
        levels = (self._request, self._task, self._jobs, self._transfers)
        for number in range(1, self._rng.randint(1, 4) + 1):
            self._rng.choice(levels)(number)
        return dict(self._tables)

    def _add(self, kind: str, entry: Table) -> None:
        self._tables.setdefault(kind, []).append(entry)

    def _act(self, entry: Table, **action: object) -> None:
        arrival = parse_duration(entry.get("at", "0s"))
        delay = parse_duration(self._rng.moment(self._rng.one(600, 1800, 3600, SPAN)))
        at = spell_duration(arrival + delay)
        self._add("actions", {"at": at, **action})

    def _job_keys(self) -> Table:
        lists = tuple([site] for site in self._farm) or ([],)
        return self._rng.some(0.25, site_whitelist=lists, priority=(1, 90000), max_tries=(0, 1))

    def _transfer_keys(self) -> Table:
        return self._rng.some(0.25, destination=self._sites, user=("ada",), publish=(False,))

    def _arrival(self) -> Table:
        return self._rng.some(0.3, at=(self._rng.moment(3600),))

    def _starting_state(self, states: type[State], policy: RetryPolicy) -> Table:
        """A state to start in, and an attempt on which the policy allows it."""
        state = self._rng.choice(list(states))
        last = policy.max_attempts - 1 if state is state.machine.cooloff else policy.max_attempts
        if last < 1:
            return {}
        return {"state": state.label, "attempt": self._rng.randint(1, min(last, 3))}

    def _job_state(self, entry: Table, key: str, count: str) -> None:
        state = self._rng.one(*Job)
        if state in IN_A_SLOT or state is Job.SUBMITTED:  # one only, so that its slot is free
            if not (self._slot_is_free and self._farm):
                return
            self._slot_is_free, entry[count] = False, 1
            entry.pop("at", None)
        if state is Job.STAGING:
            entry["inputs"] = self._rng.choice(_TAPE)
        entry[key] = state.label

    def _transfers(self, number: int) -> None:
        rng = self._rng
        entry = {"name": f"files{number}", "count": rng.randint(1, 6), **self._transfer_keys()}
        entry |= self._arrival() | rng.some(0.3, rate=("6/h",))
        if rng.happens(_LATER_STATE):
            entry |= self._starting_state(Transfer, self._retry.transfer) | rng.some(
                0.5, age=("10m",)
            )
        elif rng.happens(0.2) and (
            later := self._starting_state(Publication, self._retry.publication)
        ):
            entry |= later | {"state": "DONE", "publication": later["state"], "publish": True}
        self._add("transfers", entry)

    def _jobs(self, number: int) -> None:
        rng, name = self._rng, f"jobs{number}"
        entry = {"name": name, "count": rng.randint(1, 4), "runtime": rng.choice(_DURATIONS)}
        entry |= self._job_keys() | self._arrival() | rng.some(0.6, inputs=(0, 2, *_TAPE))
        entry |= rng.some(0.2, outputs=(0, 2), local=(True,), auto_remove=(True,))
        if rng.happens(_LATER_STATE):
            self._job_state(entry, "state", "count")
        elif rng.happens(0.1):
            entry["submit"] = False
        self._add("jobs", entry)
        for _ in range(rng.one(0, 1, 3, 5)):
            job = name if entry["count"] == 1 else f"{name}/{rng.one(1, 2)}"
            self._act(entry, job=job, command=rng.one("kill", "kill", "reset", "reset", "submit"))

    def _task(self, number: int) -> None:
        rng, name = self._rng, f"task{number}"
        entry = {"name": name, "jobs": rng.randint(1, 4), "runtime": rng.choice(_DURATIONS)}
        entry |= self._job_keys() | self._transfer_keys() | self._arrival()
        entry |= rng.some(0.25, inputs=(1, *_TAPE), failure_limit=(0, 1))
        if rng.happens(_LATER_STATE):
            entry |= self._starting_state(Node, self._retry.node) | rng.some(0.5, age=("10m",))
        else:
            entry |= rng.some(0.4, outputs_per_job=(0, 2), release_every=("10m",))
        if entry.get("state") == Node.RUNNING.label:
            self._job_state(entry, "job_state", "jobs")
        if entry.get("state") == Node.TRANSFERRING.label and self._retry.transfer.max_attempts > 1:
            entry["transfer_state"] = rng.one(*Transfer).label
        self._add("tasks", entry)
        if rng.happens(0.4):
            self._act(entry, task=name, command="kill")
        if rng.happens(0.5):  # refused, unless a node has failed by then
            entry |= rng.some(0.6, failure_rate=(0.6, 1))
            for _ in range(rng.one(1, 2, 4)):
                lists = tuple([site] for site in self._sites)
                lists_given = rng.some(0.2, site_whitelist=lists, site_blacklist=lists)
                self._act(entry, task=name, command="resubmit", **lists_given)
        for _ in range(rng.one(0, 0, 0, 2)):
            self._act(entry, job=f"{name}/1.1", command=rng.one("kill", "reset"))

    def _request(self, number: int) -> None:
        rng, name = self._rng, f"request{number}"
        entry: Table = {"name": name, "events_per_job": 100, "time_per_event": rng.one("1s", "9s")}
        entry |= self._job_keys() | self._transfer_keys() | self._arrival()
        if rng.happens(0.5):
            entry |= self._input(number)
        else:
            entry |= {"events": rng.one(0, 100, 200, 300, 400), "jobs_per_element": rng.one(2, 9)}
        if rng.happens(0.3):
            steps = [{"name": f"Task{n}", "time_per_event": "1s"} for n in rng.one([2], [2, 3])]
            entry["chain"] = [
                step | rng.some(0.3, input=("Task1",), keep_output=(False,)) for step in steps
            ]
        if rng.happens(_LATER_STATE):
            entry["state"] = rng.one(*Request).label
        self._add("requests", entry)
        statuses = (*SET_BY_OPERATOR, Request.ABORTED, Request.FORCE_COMPLETE, Request.REJECTED)
        for _ in range(rng.one(0, 0, 1, 3)):
            self._act(entry, request=name, status=rng.choice(statuses).label)
        if rng.happens(0.3):  # refused, unless it has failed by then
            self._act(entry, request=name, status=Request.ASSIGNED.label)
        if rng.happens(0.2):
            self._act(entry, request=name, priority=200000)
        if rng.happens(0.1):
            self._act(entry, request=name, site_whitelist=[rng.choice(self._sites)])
        if rng.happens(0.15):
            again = {"name": f"again{number}", "resubmits": name, "at": entry.get("at", "0s")}
            self._add("requests", again | rng.some(0.3, costs=([{"time_per_event": "2s"}],)))

    def _input(self, number: int) -> Table:
        rng, name = self._rng, f"/Data{number}/RAW"
        if "datasets" in self._tables and rng.happens(0.6):
            return {"input_dataset": self._tables["datasets"][0]["name"]}
        dataset = {"name": name, "files": rng.randint(1, 4), "files_per_block": rng.one(2, 3)}
        dataset |= {"events_per_file": 100, "lumis_per_file": 4}
        self._add("datasets", dataset | rng.some(0.3, tape=(True,), sites=([self._sites[0]],)))
        entry = {"input_dataset": name} | rng.some(
            0.25,
            splitting=tuple(each.value for each in Algorithm),
            runs=(2, [1, 5, 2]),
            trust_sitelists=(True,),
            copies=(2,),
            keep_together=(True,),
            whole_dataset=(True,),
        )
        if rng.happens(0.4):
            entry["campaign"] = f"campaign{number}"
            self._add("campaigns", {"name": entry["campaign"], "partial_copy": rng.one(0, 0.5)})
        return entry


def draw_faults(rng: CaseRng, scenario: Scenario, span: int) -> list[Table]:
    """Of a few kinds only. They begin within `span` seconds, and no window is drawn longer."""
    needs = {FaultKind.LOST_FILE: scenario.datasets, FaultKind.DRAIN: scenario.farm}
    kinds = [kind for kind in FaultKind if needs.get(kind, True)]
    faults: list[Table] = []
    for kind in rng.sample(kinds, rng.randint(1, len(kinds) // 2)):
        for _ in range(rng.one(1, 1, 2, 3)):
            fault = {"name": f"chaos-{len(faults) + 1}", "kind": kind.value}
            fault["at"] = rng.moment(rng.one(0, span // 3, span))
            if kind is not FaultKind.LOST_FILE:
                fault["duration"] = f"{max(1, span // rng.one(1, 1, 3, 12))}s"
            faults.append(fault | _fault_keys(rng, scenario, kind))
    if rng.happens(0.4):
        # A race: one copy of a daemon is paused, and then acts on what the other has changed.
        race = {
            "target": rng.one("*", rng.choice(_busy_daemons(scenario))),
            "duration": f"{span}s",
        }
        pause = {"kind": FaultKind.PAUSE.value, "rate": 0.15, "delay": rng.choice(_DELAYS)}
        faults.append({"name": "chaos-twin", "kind": FaultKind.DUPLICATE.value} | race)
        faults.append({"name": "chaos-laggard"} | pause | race)
    passing = [fault for fault in faults if "duration" in fault]
    for fault in rng.sample(passing, min(len(passing), rng.one(0, 1, 2, 3))):
        _add_windows(rng, scenario, fault, span)
    return faults


def _add_windows(rng: CaseRng, scenario: Scenario, fault: Table, span: int) -> None:
    """Make a fault recur, or list its windows. Some gaps are long enough for any work to end."""
    sites = [site.name for site in scenario.sites]
    at_sites = FaultKind(fault["kind"]) in AT_SITES and fault["target"] in ("*", *sites)
    if at_sites and rng.happens(0.5):
        fault["target"] = f"{rng.choice(sites)[:2]}*"
    if at_sites and rng.happens(0.3):
        del fault["at"], fault["duration"]
        fault["windows"] = [
            {"at": rng.moment(span), "duration": rng.moment(span // 3)}
            for _ in range(rng.randint(1, 6))
        ]
        return
    every = max(span // 3, HORIZON // SECOND * (len(sites) if at_sites else 1) // _MOST_WINDOWS)
    short, long = (f"{max(1, min(span, every // each))}s" for each in (30, 3))
    fault["every"] = rng.one(f"{4 * every + 7}s", *[{"exponential": {"mean": f"{every}s"}}] * 2)
    fault["duration"] = rng.one(
        long,
        {"loguniform": {"min": short, "max": long}},
        {"quantiles": {"min": "0s", "p50": short, "max": long}},
        {"values": [short, long]},
    )
    if rng.happens(0.3):
        fault.pop("at", None)


def _busy_daemons(scenario: Scenario) -> list[str]:
    """Those that the work passes through, and any that a plugin adds."""
    needed: set[str] = set()
    if scenario.tasks:
        needed |= {"dagman", "post_job"}
    if scenario.tasks or scenario.jobs:
        needed |= {"submitd", "job_wrapper", "stalled_job_agent"}
    if scenario.tasks or scenario.transfers:
        needed |= {"asynch_transfer", "fts_monitor", "reporter", "retry_manager", "dbs_publisher"}
    busy = [name for name in DAEMONS if name in needed]
    added = [name for name in scenario.daemon_names if name not in DAEMONS]
    return [*(DAEMONS if scenario.requests or not busy else busy), *added]


def _fault_keys(rng: CaseRng, scenario: Scenario, kind: FaultKind) -> Table:
    sites = [site.name for site in scenario.sites]
    site, link = rng.one("*", *sites), f"{rng.one('*', *sites)}->{rng.one(*sites)}"
    daemon = rng.choice(_busy_daemons(scenario))
    traffic = rng.one(MESSAGES, REPORTS) if scenario.bus.enabled else REPORTS
    rate = {"rate": rng.one(0.1, 0.3, 0.7)}
    delay = {"delay": rng.choice(_DELAYS)}
    match kind:
        case FaultKind.OUTAGE:
            where = rng.one(
                {"target": rng.choice(_SERVICES)},
                {"target": link},
                {"target": site, "affects": rng.one("storage", "compute", "storage,compute")},
            )
            return where | {"effect": rng.one("fail", "hang")}
        case FaultKind.STORAGE_FULL:
            return {"target": site}
        case FaultKind.DRAIN:
            return {"target": rng.one("*", *scenario.farm)}
        case FaultKind.SLOW_LINK:
            return {"target": rng.one(site, link), "factor": rng.one(2, 10)} | rng.one({}, rate)
        case FaultKind.LOST_FILE:
            return {"target": rng.choice(scenario.datasets).name, "files": rng.one(1, 2)}
        case FaultKind.POISON:
            return {"entity": rng.one(*TargetEntity).value} | rate
        case FaultKind.FALSE_FAILURE:
            return {"target": rng.one(site, link)} | rate
        case FaultKind.LOST_REPLY:
            # A cycle ends at a lost reply, so a high rate would only hold the fleet up.
            return {"target": rng.one("*", *_SERVICES), "rate": rng.one(0.05, 0.3)}
        case FaultKind.FAILED_CANCEL:
            return {"target": rng.one("*", "fts", "condor")} | rate
        case FaultKind.CRASH | FaultKind.PAUSE:
            return delay | rng.one(
                {"target": "*", "rate": rng.one(0.02, 0.1)},
                {"target": daemon, "rate": rng.one(0.1, 0.3)},
                {"target": daemon} | _point(rng, scenario, daemon) | rate,
            )
        case FaultKind.DOWN:
            return {"target": rng.one("*", daemon, daemon)}
        case FaultKind.DUPLICATE:
            return rng.one({"target": "*"}, {"target": daemon}, {"target": traffic} | rate | delay)
        case FaultKind.DROP:
            return {"target": traffic} | rate
        case FaultKind.DELAY | FaultKind.REORDER:
            return {"target": traffic} | rate | delay


def _point(rng: CaseRng, scenario: Scenario, daemon: str) -> Table:
    """A plugin's daemon may declare no steps."""
    points = scenario.daemon(daemon).points()
    return {"point": rng.choice(points)} if points else {}
