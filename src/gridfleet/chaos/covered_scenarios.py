"""Draws a seed's scenario from those that the fast engine covers, with the files that it names."""

from gridfleet.chaos.random_scenarios import SPAN, CaseRng, draw_settings
from gridfleet.daemons import DAEMONS
from gridfleet.scenario.tables import Table

_PRESETS = ("aso-2015", "crab-today", "dirac-9", "wmagent")
_INTERVALS = (("1m", "5m"), ("7s", "1m", "3m", "10m"), ("30s", "90s", "4m", "30m"))
_ERRORS = ("", "", "", "connection reset by peer", "Permission denied")
_LENGTHS = (
    *("0s", "5m", "20m", "90m"),
    {"exponential": {"mean": "20m"}},
    {"loguniform": {"min": "1m", "max": "2h"}},
)


def draw_covered(seed: int) -> tuple[Table, dict[str, str]]:
    """The scenario's tables, and the text of each file beside it by its name."""
    return _Scenario(CaseRng(f"engines {seed}")).draw()


class _Scenario:
    def __init__(self, rng: CaseRng) -> None:
        self._rng = rng
        self._table = draw_settings(rng)
        self._sites = [site["name"] for site in self._table["sites"]]
        self._files: dict[str, str] = {}

    def draw(self) -> tuple[Table, dict[str, str]]:
        rng, table = self._rng, self._table
        self._settings()
        tasks, streams = rng.one((0, 1), (0, 2), (1, 0), (2, 0), (3, 0), (1, 1), (2, 1))
        table["tasks"] = [self._task(f"task{n}") for n in range(tasks)]
        table["transfers"] = [self._stream(f"stream{n}") for n in range(streams)]
        table["queues"] = [{"name": "default"}, {"name": "express", "priority": 3}]
        table["links"] = [self._link() for _ in range(rng.one(0, 0, 1, 2))]
        table["faults"] = [self._fault(f"fault{n}") for n in range(rng.one(0, 1, 2, 4))]
        table["until"] = rng.moment(2 * SPAN) if rng.happens(0.3) else "5d"
        self._samples()
        if rng.happens(0.3):
            self._set_apart()
        return table, self._files

    def _settings(self) -> None:
        """Those of any chaos run, without what needs the daemons; or else a preset's."""
        rng, table = self._rng, self._table
        del table["bus"]
        daemons, grid, intervals = table["daemons"], table["grid"], rng.choice(_INTERVALS)
        for name in [name for name in DAEMONS if name != "stalled_job_agent"]:
            daemons[name]["interval"] = rng.choice(intervals)
        if rng.happens(0.2):
            table["extends"] = rng.choice(_PRESETS)
            daemons = table["daemons"] = {"stalled_job_agent": {}}
            del table["retry"]
        if "stall_rate" in grid.get("condor", {}):
            daemons["stalled_job_agent"]["stalled_after"] = "never"
        table["safeguards"] = rng.some(0.15, cancel_in_flight=(False,))

    def _work(self, name: str, counts: tuple[int, ...]) -> Table:
        rng = self._rng
        work = {"name": name, "count": rng.choice(counts), "destination": rng.choice(self._sites)}
        work |= rng.some(0.5, at=(rng.moment(SPAN // 3),), user=("ann", "bob"), publish=(False,))
        if rng.happens(0.6):
            work |= {"rate": rng.one("2/h", "13/h", "100/h")} | rng.some(0.5, arrivals=("poisson",))
        return work

    def _task(self, name: str) -> Table:
        rng = self._rng
        task = self._work(name, (1, 1, 2)) | {
            "jobs": rng.one(1, 3, 7),
            "runtime": rng.choice(_LENGTHS),
        }
        return task | rng.some(
            0.25,
            site_whitelist=(["T1_A"], ["T1_A", "T2_B"]),
            priority=(1, 9000),
            queue=("express",),
            failure_rate=(0.5,),
            cores=(4,),
            inputs=(1,),
            outputs_per_job=(0, 2, 3),
            output_size=("0B", "3GB"),
            release_every=("45s", "10m"),
            failure_limit=(0, 2),
        )

    def _stream(self, name: str) -> Table:
        rng = self._rng
        stream = self._work(name, (1, 8, 25)) | rng.some(0.4, size=("0B", "5GB"))
        stream["source"] = rng.choice(
            [site for site in self._sites if site != stream["destination"]]
        )
        if rng.happens(0.2):
            for key in ("count", "rate", "arrivals"):
                stream.pop(key, None)
            rows = [
                f"{rng.uniform(0, SPAN):.2f},{self._ends(',')},{size}"
                for size in rng.choices((0, 10**8, 4 * 10**9), k=15)
            ]
            stream["trace"] = self._file(name, "time,source,destination,size", rows)
        return stream

    def _link(self) -> Table:
        rng = self._rng
        link = rng.some(0.4, source=tuple(self._sites), destination=tuple(self._sites))
        link |= rng.some(0.6, bandwidth=("1MB", "7MB", "100MB"))
        return link | rng.some(
            0.3, duration=_LENGTHS, throughput=("2MB",), failure_rate=(0.4,), slots_per_link=(2,)
        )

    def _fault(self, name: str) -> Table:
        rng, site = self._rng, self._rng.choice(self._sites)
        place = rng.one(site, site, "T2_*", self._ends("->"))
        effect = {"effect": rng.one("fail", "hang")}
        at_site = {
            "target": rng.one(site, "*"),
            "affects": rng.one(["compute"], ["storage", "compute"]),
        }
        kinds: list[Table] = [
            {"target": place} | effect,
            {"target": place} | effect,
            {"target": self._ends("->"), "delay": rng.one("40s", "25m")},
            {"target": rng.one("fts", "condor")} | effect,
            at_site | effect,
            {"kind": "storage-full", "target": site},
            {"kind": "slow-link", "target": place, "factor": rng.one(1.5, 10)},
            {"kind": "false-failure", "target": place, "rate": 0.5},
            {"kind": "drain", "target": site},
            {"kind": "poison", "entity": rng.one("transfer", "job"), "rate": 0.3},
        ]
        fault = {"name": name} | rng.choice(kinds)
        if fault.get("target") == site and rng.happens(0.3):
            del fault["target"]
            windows = [{"site": site, "at": rng.moment(SPAN), "duration": "25m"} for _ in range(3)]
            return fault | {"windows": windows}
        if rng.happens(0.4):
            every = rng.one("100m", {"exponential": {"mean": "3h"}})
            return fault | {"every": every, "duration": rng.choice(_LENGTHS[1:])}
        return fault | {
            "at": rng.moment(SPAN),
            "duration": rng.one("10m", "1h", "8h", "30h", "never"),
        }

    def _samples(self) -> None:
        rng, grid = self._rng, self._table["grid"]
        if rng.happens(0.12):
            rows = [
                f"{self._ends(',')},{rng.randint(1, 1500)},{rng.choice(_ERRORS)}" for _ in range(12)
            ]
            header = "source,destination,duration,error"
            grid["fts"] = rng.some(0.5, slots_per_link=(2,))
            grid["fts"]["samples"] = self._file("copies", header, rows)
        if self._table["tasks"] and rng.happens(0.12):
            rows = [
                f"{rng.choice(self._sites[:2])},{rng.randint(1, 3000)},{rng.one(0, 0, 8021, 50660)}"
                for _ in range(6)
            ]
            grid["condor"] = {"samples": self._file("jobs", "site,runtime,exit_code", rows)}

    def _set_apart(self) -> None:
        """The engine takes shorter ways where work can meet only when a site or a link is full."""
        rng, table = self._rng, self._table
        for task in table["tasks"]:
            task["site_whitelist"] = [rng.choice(self._sites[:2])]
            task.pop("failure_limit", None)
        for site in table["sites"][:2]:
            site["slots"] = rng.one(8, 20, 100)
        for link in table["links"]:
            link.pop("bandwidth", None)
        table["grid"].setdefault("fts", {})["slots_per_link"] = rng.one(4, 10, 130)
        table["daemons"].get("fts_monitor", {}).pop("timeout_restarts", None)

    def _ends(self, separator: str) -> str:
        return separator.join(self._rng.sample(self._sites, 2))

    def _file(self, stem: str, header: str, rows: list[str]) -> str:
        self._files[f"{stem}.csv"] = "\n".join([header, *rows, ""])
        return f"{stem}.csv"
