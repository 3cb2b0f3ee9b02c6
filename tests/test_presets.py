"""Each preset says where its values come from, and behaves as its system does."""

import re
import tomllib

import pytest
from support import HOUR, MINUTE, soak

from gridfleet.scenario.files import bundled

PRESETS = ("aso-2015", "crab-today", "wmagent", "dirac-9")
BROKEN_FTS = {"transfers": [{}], "grid": {"fts": {"failure_rate": 1}}}


async def under(preset, **tables):
    """A preset of None is gridfleet's defaults."""
    return await soak({"extends": preset or [], **tables})


def failing(code):
    return [{"name": str(code), "jobs": 1, "failure_rate": 1, "exit_codes": {str(code): 1}}]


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
    ("preset", "expected"), [("aso-2015", [7200] * 2), ("crab-today", [600] * 3)]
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
        ("wmagent", {8021: 4, 8022: 4, 50662: 4, 8001: 1, 50660: 1, 71104: 1}),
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
