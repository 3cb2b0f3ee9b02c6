"""Each preset says where its values come from, and behaves as its system does."""

import re
import tomllib

import pytest
from support import DAY, HOUR, MINUTE, soak

from gridfleet.scenario.files import bundled

PRESETS = ("aso-2015", "crab-today", "wmagent", "dirac-9")
BROKEN_FTS = {"transfers": [{}], "grid": {"fts": {"failure_rate": 1}}}


async def under(preset, **tables):
    """A preset of None is gridfleet's defaults."""
    return await soak({"extends": preset or [], **tables})


def failing(code):
    return [{"name": str(code), "jobs": 1, "failure_rate": 1, "exit_codes": {str(code): 1}}]


def wrapper(step):
    return {f"grid.wrapper.failures.{step}": 1}


def exits(code, runtime="1h"):
    mix = {"grid.condor.exit_codes": {str(code): 1}}
    return {"grid.condor.failure_rate": 1, **mix, "runtime": runtime}


def hang(duration):
    return {"target": "condor", "effect": "hang", "duration": duration}


def runs(run):
    return len(run.rows("job", to="SUBMITTED"))


# The runs that one piece of work gets under each of PRESETS, if every run ends in this way.
# None is for an ending that the system does not have, or whose count its source does not give.
ENDINGS = {
    "directory exists": (wrapper("directory_exists"), 3, 3, 4, 1),
    "no directory": (wrapper("directory"), 3, 3, 4, 4),
    "initialization": (wrapper("initialization"), 3, 3, 4, 4),
    "input sandbox": (wrapper("input_sandbox"), 3, 3, 4, 4),
    "input sandbox LFN": (wrapper("input_sandbox_lfn"), 3, 3, 4, 4),
    "input data": (wrapper("input_data"), 3, 3, 4, 4),
    "cache miss": ({"grid.hpss.cache": "3GB", "inputs": [{"type": "HPSS"}] * 2}, 3, 3, 4, None),
    "no executable": (wrapper("missing_executable"), 1, 1, 4, 1),
    "thread incomplete": (wrapper("thread_incomplete"), 3, 3, 4, 1),
    "thread error": (wrapper("thread_error"), 3, 3, 4, 1),
    "watchdog": (wrapper("watchdog"), 3, 3, 4, 1),
    "no output": ({"grid.condor.missing_output_rate": 1}, 1, 1, 4, None),
    "output sandbox": (wrapper("output_sandbox"), 3, 3, 4, 1),
    "output data": (wrapper("output_data"), 3, 3, 4, 4),
    "both uploads": (wrapper("output_sandbox") | wrapper("output_data"), 3, 3, 4, 4),
    "failover requests": (wrapper("sending_requests"), 3, 3, 4, 1),
    "listed code": (exits(8021), 3, 3, 4, 1),
    "unlisted code": (exits(8002), 1, 1, 4, 1),
    "fatal code": (exits(50660), 1, 1, 1, 1),
    "asks for a reschedule": (exits(222), 1, 1, 4, 4),
    "fails after 16 hours": (exits(8021, "16h"), 2, 3, 4, 1),
    "fails after 33 hours": (exits(8021, "33h"), 1, 1, 4, 1),
    "fails after 34 hours": (exits(8021, "34h"), 1, 1, 1, 1),
    "needs ten days": ({"runtime": "10d"}, 1, 1, 1, 1),
    "held": ({"grid.condor.hold_rate": 1}, 3, 3, 4, None),
    "vanishes": ({"grid.condor.vanish_rate": 1}, 3, 3, 4, 1),
    "freezes": ({"grid.condor.stall_rate": 1}, 1, 1, 4, 1),
    "never starts": ({"faults": [hang("never")]}, 1, 1, 4, None),
    "injection": (
        {f"daemons.{each}.injection_failure_rate": 1 for each in ("job_wrapper", "post_job")},
        *(3, 3, None, None),
    ),
}


async def ending_under(preset, changes):
    """DIRAC has no nodes, so its work is a bare job."""
    changes = dict(changes)
    work = {key: changes.pop(key) for key in ("runtime", "inputs") if key in changes}
    tables = {"jobs": [work]} if preset == "dirac-9" else {"tasks": [work | {"jobs": 1}]}
    run = await soak({"extends": preset, **tables}, changes)
    assert run.summary.finished and not run.summary.violations
    return run


def attempts(run, entity):
    return {row.id: row.attempt for row in run.rows(entity)}


def waits(run, entity, state):
    rows = run.rows(entity)
    return [rows[n + 1].time - row.time for n, row in enumerate(rows) if row.to_state == state]


@pytest.mark.parametrize("preset", PRESETS)
async def test_a_preset_is_sourced_and_can_be_laid_under_any_work(preset):
    text = bundled()[preset].read_text(encoding="utf-8")
    assert tomllib.loads(text)["description"] and "# Not modelled:" in text
    sources = re.findall(r"^#   (\w+) +https://github.com/", text, re.MULTILINE)
    for line in re.findall(r"^(?!description)\w+ = .*", text, re.MULTILINE):
        assert line.partition("# ")[2].split()[0] in sources, line
    run = await under(preset, requests=[{"events": 5000}], tasks=[{"jobs": 2}])
    assert run.summary.exit_status == 0
    assert run.states["publication"] == {"PUBLISHED": 4}


@pytest.mark.parametrize(
    ("preset", "expected"),
    [("aso-2015", [7200] * 2), ("crab-today", [600] * 3), ("wmagent", [300] * 3)],
)
async def test_transfer_attempts_and_their_cooloff(preset, expected):
    run = await under(preset, **BROKEN_FTS)
    assert waits(run, "transfer", "RETRY") == pytest.approx(expected, abs=300)


@pytest.mark.parametrize(
    ("preset", "after", "outcome"),
    [(None, 6, "FAILED"), ("aso-2015", 5, "RETRY"), ("crab-today", 9, "DONE")],
)
async def test_a_slow_transfer_meets_the_monitors_timeout(preset, after, outcome):
    run = await under(preset, transfers=[{}], grid={"fts": {"duration": "9h"}})
    _, acquired, ended = run.rows("transfer")[:3]
    assert ended.to_state == outcome
    assert ended.time - acquired.time == pytest.approx(after * HOUR, abs=5 * MINUTE)


@pytest.mark.parametrize(("preset", "wait"), [(None, 6 * HOUR), ("aso-2015", 0), ("crab-today", 0)])
async def test_crab_publishes_as_soon_as_the_task_has_ended(preset, wait):
    run = await under(preset, tasks=[{"jobs": 1}])
    assert 0 <= waits(run, "publication", "NEW")[0] - wait <= 30 * MINUTE


@pytest.mark.parametrize("preset", ["aso-2015", "crab-today"])
async def test_crabs_post_job_looks_at_transfers_every_half_hour(preset):
    run = await under(preset, tasks=[{"jobs": 1}])
    assert waits(run, "node", "TRANSFERRING") == [30 * MINUTE]


async def test_today_only_post_job_injects_transfers():
    run = await under("crab-today", tasks=[{"jobs": 3}])
    assert {row.actor for row in run.rows("transfer") if row.from_state is None} == {"post_job"}


@pytest.mark.parametrize(
    ("preset", "tries"),
    [
        ("aso-2015", {8021: 3, 8022: 1, 10040: 1, 50660: 1}),
        ("crab-today", {8021: 3, 8022: 3, 10040: 3, 8001: 3, 50660: 1}),
        ("wmagent", {8021: 4, 8002: 4, 50662: 4, 8001: 1, 50660: 1, 71104: 1}),
    ],
)
async def test_exit_codes_are_retried_as_in_each_system(preset, tries):
    run = await under(preset, tasks=[task for code in tries for task in failing(code)])
    assert attempts(run, "node") == {f"{code}/1": count for code, count in tries.items()}


@pytest.mark.parametrize(
    ("preset", "error", "tries"),
    [
        ("aso-2015", "connection refused", 1),
        ("crab-today", "connection refused", 3),
        ("aso-2015", "HTTP 507", 3),
        ("crab-today", "HTTP 507", 1),
        ("wmagent", "permission denied", 4),
    ],
)
async def test_the_transfer_errors_that_end_a_node_have_changed(preset, error, tries):
    grid = {"fts": {"failure_rate": 1, "errors": {error: 1}}}
    run = await under(preset, tasks=[{"name": "t", "jobs": 1}], grid=grid)
    assert attempts(run, "node") == {"t/1": tries}


async def test_wmagent_retries_at_once_and_then_waits_25000_seconds_in_all():
    run = await under("wmagent", tasks=failing(8021))
    assert waits(run, "node", "COOLOFF") == pytest.approx([0, 5000, 20000], abs=240)


async def test_dirac_holds_a_rescheduled_job_for_longer_each_time():
    grid = {"wrapper": {"failures": {"input_data": 1}}}
    run = await under("dirac-9", jobs=[{}], grid=grid)
    assert waits(run, "job", "RETRY") == pytest.approx([60, 180, 300], abs=60)
    assert run.states["report"] == {"Failed": 1}


@pytest.mark.parametrize(("preset", "runs"), [(None, 4), ("dirac-9", 1)])
async def test_dirac_does_not_reschedule_what_its_watchdog_killed(preset, runs):
    run = await under(preset, jobs=[{}], grid={"wrapper": {"failures": {"watchdog": 1}}})
    assert attempts(run, "job") == {"job": runs}


async def test_diracs_watchdog_ends_a_payload_after_three_days():
    run = await under("dirac-9", jobs=[{"runtime": "4d"}])
    assert run.times("job", to="ERROR") == pytest.approx([72 * HOUR], abs=10 * MINUTE)


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.mostly_campaign
async def test_each_ending_gives_the_runs_that_the_real_system_gives(ending):
    changes, *counts = ENDINGS[ending]
    expected = {preset: count for preset, count in zip(PRESETS, counts, strict=True) if count}
    assert {preset: runs(await ending_under(preset, changes)) for preset in expected} == expected


@pytest.mark.parametrize(
    ("preset", "ending", "after", "code"),
    [
        ("aso-2015", "needs ten days", 1250 * MINUTE, 50664),
        ("crab-today", "needs ten days", 1250 * MINUTE, 50664),
        ("crab-today", "freezes", 1250 * MINUTE, 50664),
        ("crab-today", "never starts", 7 * DAY, 50665),
        ("wmagent", "needs ten days", 36 * HOUR, 50664),
        ("wmagent", "freezes", 47 * HOUR, 71304),
        ("wmagent", "never starts", 5 * DAY, 71305),
    ],
)
async def test_each_limit_ends_a_job_at_its_time_and_with_its_code(preset, ending, after, code):
    run = await ending_under(preset, ENDINGS[ending][0])
    took = run.times("job", to="ERROR")[0] - run.times("job", to="SUBMITTED")[0]
    assert took == pytest.approx(after, abs=2 * MINUTE)
    assert run.reasons("node", "FAILED") == {f"exit 2: exit code {code}": 1}


async def test_wmagent_kills_a_held_job_after_five_minutes():
    run = await ending_under("wmagent", ENDINGS["held"][0] | {"daemons.post_job.interval": "1m"})
    assert waits(run, "job", "HELD") == [5 * MINUTE] * 4
    assert run.reasons("node", "FAILED") == {"exit 2: its job was held: exit code 71306": 1}


async def test_one_key_raises_crabs_wall_limit():
    run = await ending_under("crab-today", {"runtime": "30h", "grid.wrapper.wall_limit": "31h"})
    assert run.states["node"] == {"DONE": 1}


async def test_only_the_jobs_still_idle_at_the_timeout_are_removed():
    jobs = [{"count": 4, "runtime": "58m"}]
    run = await soak({"jobs": jobs, "sites": [{"slots": 1}]}, {"grid.condor.idle_timeout": "90m"})
    assert run.states["job"] == {"DONE": 4}  # each waits an hour in Condor, and the rest in CRS
    run = await soak({"jobs": jobs, "sites": [{"slots": 1}]}, {"grid.condor.idle_timeout": "45m"})
    assert run.times("job", to="ERROR") == pytest.approx([46 * MINUTE, 106 * MINUTE], abs=120)


@pytest.mark.parametrize(
    ("preset", "code", "avoided"),
    [
        ("crab-today", 8020, True),
        ("crab-today", 8021 & 255, True),
        ("crab-today", 8028, False),
        ("aso-2015", 8021, False),
        ("wmagent", 8021, False),
    ],
)
async def test_a_broken_site_is_avoided_only_after_certain_codes(preset, code, avoided):
    sites = [{"name": "GOOD", "slots": 100}, {"name": "BAD", "slots": 1000, "failure_rate": 1}]
    tasks = [{"jobs": 20, "exit_codes": {str(code): 1}, "outputs_per_job": 0}]
    run = await under(preset, sites=sites, tasks=tasks)
    assert ("FAILED" not in run.states["node"]) == avoided


async def test_wmagent_limits_retries_by_the_type_of_job():
    requests = [
        {"name": "gen", "events": 10, "time_per_event": "1s"},
        {"name": "dqm", "input_dataset": "d", "splitting": "Harvest", "time_per_event": "1s"},
    ]
    datasets = [{"name": "d", "files": 1, "events_per_file": 10}]
    grid = {"condor": {"failure_rate": 1}}
    run = await under("wmagent", requests=requests, datasets=datasets, grid=grid)
    assert not run.summary.violations
    assert attempts(run, "node") == {
        "gen/1/1": 4,
        "gen/1/LogCollect": 2,
        "gen/1/Cleanup": 3,
        "dqm/1/1": 5,
        "dqm/1/LogCollect": 2,
        "dqm/1/Cleanup": 3,
    }


@pytest.mark.parametrize(("copy", "hours"), [("1h", 6), ("7h", 12)])
async def test_ms_monitor_looks_again_only_every_six_hours(copy, hours):
    work = {"requests": [{"input_dataset": "d"}], "datasets": [{"name": "d", "files": 1}]}
    run = await under("wmagent", **work, grid={"rucio": {"duration": copy}})
    assert waits(run, "request", "staging") == [hours * HOUR]


@pytest.mark.parametrize(("files", "first_timeout"), [(3, []), (8, [20 * HOUR])])
async def test_asos_monitor_waits_while_a_job_makes_progress_and_for_20_hours(files, first_timeout):
    grid = {"fts": {"duration": "3h", "slots_per_link": 1, "queue_timeout": "never"}}
    run = await under("aso-2015", transfers=[{"count": files}], grid=grid)
    assert run.times("transfer", to="RETRY")[:1] == pytest.approx(first_timeout, abs=MINUTE)


@pytest.mark.parametrize(("preset", "second"), [("aso-2015", 18800 - 2 * HOUR), ("crab-today", 0)])
async def test_a_running_tasks_first_file_is_published_at_once(preset, second):
    run = await under(preset, tasks=[{"jobs": 5, "release_every": "2h"}])
    ready, taken = (run.times("publication", to=state) for state in ("NEW", "ACQUIRED"))
    took = [taken[0] - ready[0], taken[1] - ready[1]]
    assert took == pytest.approx([0, second], abs=30 * MINUTE)


@pytest.mark.parametrize(("preset", "tries"), [("aso-2015", 4), ("crab-today", 1)])
async def test_a_block_that_dbs_refuses_is_no_longer_retried(preset, tries):
    run = await under(preset, transfers=[{}], grid={"dbs": {"failure_rate": 1}})
    assert list(attempts(run, "publication").values()) == [tries]


@pytest.mark.parametrize(
    ("preset", "changes", "verdict", "words"),
    [
        ("crab-today", {"faults": [hang("never")]}, "blocked", "idle for 7d is removed"),
        ("crab-today", {"faults": [hang("never") | {"at": "30m"}]}, "blocked", "out for good"),
        ("wmagent", {"grid.condor.stall_rate": 1}, "blocked", "Condor removes it"),
        (
            "wmagent",
            {"grid.condor.stall_rate": 1, "grid.condor.running_timeout": "never"},
            "impossible",
            "stalled_after is never",
        ),
    ],
)
async def test_why_knows_which_limit_will_end_a_job(preset, changes, verdict, words):
    run = await soak({"extends": preset, "tasks": [{"jobs": 1}], "until": "10h"}, changes)
    (cause,) = [group["cause"] for group in run.summary.why]
    assert (cause["verdict"], words in cause["reason"]) == (verdict, True)
    assert not run.summary.violations
