"""Draws a small grid and the fleet's settings. Every safeguard stays on."""

from gridfleet.chaos.rng import CaseRng
from gridfleet.common.retry import Backoff
from gridfleet.daemons import DAEMONS
from gridfleet.scenario.tables import Table
from gridfleet.settings.grid import WrapperFailures

_RATES = (0.1, 0.3, 0.6)
_EITHER = (True, False)
_POLLS = ("0s", "20m", "30m", "1h")

DURATIONS = (
    *("0s", "1m", "10m", "25m"),
    {"uniform": {"min": "0s", "max": "30m"}},
    {"exponential": {"mean": "10m"}},
    {"lognormal": {"median": "10m", "sigma": 0.7}},
)


def draw_settings(rng: CaseRng) -> Table:
    sites = [{"name": name, "slots": rng.one(1, 2, 4, 20)} for name in ("T1_A", "T2_B")]
    sites += [{"name": "T2_C", "slots": rng.one(0, 3)}] * rng.happens(0.5)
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
    trouble = rng.one(0.0, 0.25, 0.5)
    condor = rng.some(
        trouble,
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
        import_time=DURATIONS,
        export_time=DURATIONS,
        heartbeat=("5m", "15m"),
        wall_limit=("20m",),
        sandbox_lfns=(True,),
        enters_existing_directory=(True,),
        sandbox_as_output_data=(True,),
        pending_requests_rate=_RATES,
    )
    steps = dict.fromkeys(WrapperFailures.model_fields, _RATES[:2])
    if failures := rng.some(trouble / 2, **steps):
        wrapper["failures"] = failures
    errors = ({"connection reset by peer": 3, "permission denied": 1},)
    return {
        "condor": condor,
        "wrapper": wrapper,
        "rucio": rng.some(0.5, duration=DURATIONS, slots_per_site=(1, 3)),
        "hpss": rng.some(0.5, drives=(1, 2), mount=DURATIONS, cache=("2GB", "5GB"))
        | rng.some(trouble, failure_rate=_RATES, loss_rate=_RATES),
        "fts": rng.some(0.5, duration=DURATIONS, slots_per_link=(1, 3))
        | rng.some(trouble * 1.5, failure_rate=_RATES)
        | rng.some(trouble, errors=errors, queue_timeout=("15m",)),
        "dbs": rng.some(trouble, failure_rate=_RATES),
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
