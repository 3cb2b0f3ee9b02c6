import pytest

pytest.register_assert_rewrite("support")


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    """Every test works in an empty folder, so that runs/ is its own."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("GRIDFLEET_DB", raising=False)
