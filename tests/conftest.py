import gc

import pytest

from gridfleet.common.logs import Logging

pytest.register_assert_rewrite("support")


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
