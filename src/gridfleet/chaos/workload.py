"""Draws a little work at the four levels at which it may enter, and what people do to it."""

from gridfleet.chaos.rng import CaseRng
from gridfleet.chaos.settings import DURATIONS
from gridfleet.common.retry import RetryPolicy
from gridfleet.common.states import Job, Node, Publication, Request, State, Transfer
from gridfleet.common.units import parse_duration, spell_duration
from gridfleet.core.loading import IN_A_SLOT
from gridfleet.core.requests import BY_A_PERSON
from gridfleet.scenario.schema import Scenario
from gridfleet.scenario.tables import Table
from gridfleet.settings.work import Algorithm

SPAN = 3 * 3600
"""The seconds within which most of the work is done."""

_LATER_STATE = 0.3
_TAPE = ([{"type": "HPSS"}], [{"type": "HPSS"}, {"type": "HPSS", "path": "/shared"}, {}])


def draw_workload(rng: CaseRng, scenario: Scenario) -> Table:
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

    def _computing(self) -> Table:
        lists = tuple([site] for site in self._farm) or ([],)
        return self._rng.some(0.25, site_whitelist=lists, priority=(1, 90000), max_tries=(0, 1))

    def _delivering(self) -> Table:
        return self._rng.some(0.25, destination=self._sites, user=("ada",), publish=(False,))

    def _arrival(self) -> Table:
        return self._rng.some(0.3, at=(self._rng.moment(3600),))

    def _later(self, states: type[State], policy: RetryPolicy) -> Table:
        """A state to start in, and an attempt on which the policy allows it."""
        state = self._rng.choice(list(states))
        last = policy.max_attempts - (state is state.machine.cooloff)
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
        entry = {"name": f"files{number}", "count": rng.randint(1, 6), **self._delivering()}
        entry |= self._arrival() | rng.some(0.3, rate=("6/h",))
        if rng.happens(_LATER_STATE):
            entry |= self._later(Transfer, self._retry.transfer) | rng.some(0.5, age=("10m",))
        elif rng.happens(0.2) and (later := self._later(Publication, self._retry.publication)):
            entry |= later | {"state": "DONE", "publication": later["state"], "publish": True}
        self._add("transfers", entry)

    def _jobs(self, number: int) -> None:
        rng, name = self._rng, f"jobs{number}"
        entry = {"name": name, "count": rng.randint(1, 4), "runtime": rng.choice(DURATIONS)}
        entry |= self._computing() | self._arrival() | rng.some(0.6, inputs=(0, 2, *_TAPE))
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
        entry = {"name": name, "jobs": rng.randint(1, 4), "runtime": rng.choice(DURATIONS)}
        entry |= self._computing() | self._delivering() | self._arrival()
        entry |= rng.some(0.25, inputs=(1, *_TAPE), failure_limit=(0, 1))
        if rng.happens(_LATER_STATE):
            entry |= self._later(Node, self._retry.node) | rng.some(0.5, age=("10m",))
        else:
            entry |= rng.some(0.4, outputs_per_job=(0, 2), release_every=("10m",))
        if entry.get("state") == Node.RUNNING.label:
            self._job_state(entry, "job_state", "jobs")
        if entry.get("state") == Node.TRANSFERRING.label and self._retry.transfer.max_attempts > 1:
            entry["transfer_state"] = rng.one(*Transfer).label
        self._add("tasks", entry)
        if rng.happens(0.4):
            self._act(entry, task=name, command="kill")
        for _ in range(rng.one(0, 0, 0, 2)):
            self._act(entry, job=f"{name}/1.1", command=rng.one("kill", "reset"))

    def _request(self, number: int) -> None:
        rng, name = self._rng, f"request{number}"
        entry: Table = {"name": name, "events_per_job": 100, "time_per_event": rng.one("1s", "9s")}
        entry |= self._computing() | self._delivering() | self._arrival()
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
        statuses = (*BY_A_PERSON, Request.ABORTED, Request.FORCE_COMPLETE, Request.REJECTED)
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
