"""The retry policy: as a value, and as nodes, transfers and publication apply it."""

from statistics import mean

import pytest
from support import HOUR, MINUTE, soak

from gridfleet.common.retry import LONGEST_WAIT, Backoff, RetryPolicy
from gridfleet.common.rng import KeyedRng
from gridfleet.common.units import SECOND

B = 5000
CURVES = {
    "fixed": [B, B, B, B],
    "linear": [B, 2 * B, 3 * B, 4 * B],
    "squared": [B, 4 * B, 9 * B, 16 * B],
    "exponential": [B, 2 * B, 4 * B, 8 * B],
    "wmagent-linear": [0, 5000, 10000, 15000],
    "wmagent-squared": [0, 5000, 20000, 45000],
    "wmagent-exponential": [1, 5000, 2.5e7, 1.25e11],
}


def waits(reason="", key=1, exit_code=None, **keys):
    """Every wait of something that always fails, in seconds."""
    policy = RetryPolicy(**{"max_attempts": 5} | keys)
    drawn = [policy.wait(KeyedRng(1, key, attempt), reason, exit_code) for attempt in range(1, 10)]
    return [wait / SECOND for wait in drawn[: drawn.index(None)]]


@pytest.mark.parametrize("backoff", Backoff)
def test_each_curve_gives_its_waits(backoff):
    assert waits(cooloff=f"{B}s", backoff=backoff) == CURVES[backoff]


@pytest.mark.parametrize("backoff", Backoff)
def test_no_curve_overflows_with_unlimited_attempts(backoff):
    policy = RetryPolicy(backoff=backoff, max_attempts="unlimited")
    assert 2 * HOUR * SECOND <= policy.wait(KeyedRng(1, 1, 10**6), "") <= LONGEST_WAIT


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"max_attempts": 1}, []),
        ({"max_attempts": 3}, [7200, 7200]),
        ({"waits": ["1s", "0s", "5s"]}, [1, 0, 5, 5]),
        ({"waits": ["1s", "9s"], "cap": "4s"}, [1, 4, 4, 4]),
        ({"cooloff": "10s", "backoff": "exponential", "cap": "30s"}, [10, 20, 30, 30]),
        ({"cooloff": "10s", "jitter": 1, "cap": "10s"}, [10] * 4),
    ],
)
def test_attempts_lists_and_caps(keys, expected):
    assert waits(**keys) == expected


def test_jitter_lengthens_each_wait_evenly_and_repeatably():
    drawn = [wait for key in range(250) for wait in waits(key=key, cooloff="100s", jitter=0.2)]
    assert 100 <= min(drawn) < 101 and 119 < max(drawn) <= 120
    assert mean(drawn) == pytest.approx(110, abs=0.75)  # four standard errors
    assert waits(key=0, cooloff="100s", jitter=0.2) == drawn[:4]
    assert len(set(drawn[:4])) == 4


@pytest.mark.parametrize(
    ("reason", "expected"),
    [
        ("something else", [1, 2]),
        ("Disk FULL at the destination", [60, 60]),
        ("disk full, exit code 8021", [60, 60]),
        ("exit code 8021", [1, 2, 2, 2]),
        ("exit code 80210", [1, 2]),
        ("HTTP 1: refused", []),
        ("timeout", [1, 1]),
    ],
)
def test_the_first_override_that_matches_changes_only_its_own_keys(reason, expected):
    overrides = [
        {"error": "disk full", "cooloff": "1m"},
        {"error": 8021, "max_attempts": 5},
        {"error": "1", "max_attempts": 1},
        {"error": "timeout", "cap": "1s"},
    ]
    assert waits(reason, waits=["1s", "2s"], max_attempts=3, overrides=overrides) == expected


def test_a_number_is_compared_with_a_jobs_exit_code_however_the_error_is_worded():
    keys = {"cooloff": "1s", "max_attempts": 2, "overrides": [{"error": 1, "max_attempts": 1}]}
    assert waits("the payload failed", exit_code=1, **keys) == []
    assert waits("the payload failed after 1 hour", exit_code=8028, **keys) == [1]


# By entity: a scenario in which it always fails, its error, and the state in which it waits.
ALWAYS_FAILING = {
    "node": (
        {"tasks": [{"jobs": 1, "failure_rate": 1, "exit_codes": {"8021": 1}}]},
        8021,
        "COOLOFF",
    ),
    "transfer": (
        {"transfers": [{}], "grid": {"fts": {"failure_rate": 1, "errors": {"no route": 1}}}},
        "No Route",
        "RETRY",
    ),
    "publication": (
        {"transfers": [{}], "grid": {"dbs": {"failure_rate": 1, "errors": {"too busy": 1}}}},
        "busy",
        "RETRY",
    ),
}


async def waited(entity, policy):
    scenario, _, state = ALWAYS_FAILING[entity]
    run = await soak(scenario | {"retry": {entity: policy}})
    assert run.states[entity] == {"FAILED": 1}
    rows = run.rows(entity)
    return [(rows[n + 1].time - r.time) / MINUTE for n, r in enumerate(rows) if r.to_state == state]


@pytest.mark.parametrize("entity", ALWAYS_FAILING)
async def test_the_daemons_wait_as_the_policy_says(entity):
    """A wait ends at the daemon's next cycle, at most ten minutes on."""
    policy = {"cooloff": "1h", "backoff": "wmagent-squared", "cap": "5h", "max_attempts": 5}
    patient = {"error": ALWAYS_FAILING[entity][1], "waits": ["30m"], "max_attempts": 7}
    for keys, expected in [(policy, [0, 60, 240, 300]), ({"overrides": [patient]}, [30] * 6)]:
        actual = await waited(entity, keys)
        assert all(0 <= a - e <= 10 for a, e in zip(actual, expected, strict=True)), actual
    jittered = await waited(entity, {"waits": ["10h"], "jitter": 1, "max_attempts": 5})
    assert min(jittered) >= 600 and min(jittered) + 10 < max(jittered) <= 1210


async def test_the_summary_does_not_take_post_jobs_exit_for_the_jobs():
    policy = {"cooloff": "1h", "backoff": "fixed", "overrides": [{"error": 1, "cooloff": "9h"}]}
    run = await soak(ALWAYS_FAILING["node"][0] | {"retry": {"node": policy}})
    assert run.summary.cooloffs["node"]["configured"]["max"] == HOUR
