import gc
from collections import Counter

import pytest

from gridfleet.common.logs import Logging

pytest.register_assert_rewrite("support")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Of the quick cases of a `mostly_campaign` test, all but every fourth join the campaign."""
    cases = Counter()
    for item in items:
        if item.get_closest_marker("mostly_campaign") and not item.get_closest_marker("campaign"):
            if cases[item.function] % 4:
                item.add_marker("campaign")
            cases[item.function] += 1


def pytest_collection_finish():
    """Keeps the garbage collector from walking every imported module again and again."""
    gc.freeze()


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    """A test has an empty folder, and nothing from the user's shell or an earlier command."""
    monkeypatch.chdir(tmp_path)
    for name in ("GRIDFLEET_DB", "GRIDFLEET_TOKEN", "GRIDFLEET_BROKER_PASSWORD"):
        monkeypatch.delenv(name, raising=False)
    Logging().install()


@pytest.fixture(params=["bus", pytest.param("polled", marks=pytest.mark.campaign)])
def polled_in_campaign(request, monkeypatch):
    """Leaves the second soak of `soak_jobs` and `soak_requests`, the slower, to the campaign."""
    monkeypatch.setattr("support.also_polled", request.param == "polled")
