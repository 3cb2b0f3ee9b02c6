"""A log that was written under one retry policy predicts the files lost under another."""

from dataclasses import replace
from pathlib import Path

import pytest
from support import quick_slice, soak
from support.fts_logs import HOUR, Model, write_log

from gridfleet.importers import import_files

WORLDS = {
    "quick failures": Model(),
    "slow failures": Model(outages=(("MIT", 5, 12), ("DESY", 20, 29)), time_to_fail=1800, seed=2),
    "bad files": Model(files=3000, bad_files=0.05, failure_rate=0.15, seed=3),
}
POLICIES = {
    "longer": {"cooloff": 2 * HOUR},
    "shorter": {"cooloff": HOUR // 4},
    "more attempts": {"attempts": 5},
}


@pytest.mark.parametrize("case", quick_slice((w, p) for w in WORLDS for p in POLICIES), ids=str)
async def test_files_lost_are_within_15_percent_of_the_models(case):
    model = WORLDS[case[0]]
    import_files([Path(write_log(model.log()))], Path("s.toml"))
    changed = replace(model, **POLICIES[case[1]])
    policy = {"cooloff": f"{changed.cooloff}s", "max_attempts": changed.attempts}
    result = await soak("s.toml", {f"retry.transfer.{key}": policy[key] for key in policy})
    assert result.metrics["file.lost"] == pytest.approx(changed.lost(), rel=0.15)
    assert result.summary.violations == []
    # Repeating the log's own figure would not pass.
    assert model.lost() != pytest.approx(changed.lost(), rel=0.15)
