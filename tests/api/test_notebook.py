"""The example notebook, and an interrupt, in a real Jupyter kernel."""

import re
import shutil

import nbformat
import psutil
import pytest
from jupyter_client.manager import run_kernel
from nbclient import NotebookClient
from support import PATIENCE, ROOT, query, value
from support.fleets import wait_for

NOTEBOOK = ROOT / "examples" / "explore.ipynb"


@pytest.fixture(autouse=True)
def _own_settings(tmp_path, monkeypatch):
    """So the kernel is this Python's, and leaves the user's history alone."""
    for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "jupyter"))


def test_the_notebook_is_stored_without_outputs():
    cells = nbformat.read(NOTEBOOK, as_version=4).cells
    assert not [cell for cell in cells if cell.get("outputs") or cell.get("execution_count")]


@pytest.mark.campaign
def test_the_notebook_finds_the_sites_that_lost_files_and_a_policy_that_loses_fewer():
    shutil.copy(NOTEBOOK.with_name("last-week.jsonl.gz"), ".")
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    NotebookClient(notebook, timeout=PATIENCE).execute()
    outputs = [each for cell in notebook.cells for each in cell.get("outputs", [])]
    shown = "\n".join(each.get("text") or each.data["text/plain"] for each in outputs)
    assert re.search("T2_US_MIT +Error: connection to <name> refused", shown)
    before, after = map(int, re.findall(r"Lost: (\d+) files before, and (\d+) after", shown)[0])
    assert after < 10 < before  # 1% of the log's 1,000 files


@pytest.mark.campaign
def test_an_interrupt_keeps_what_has_run_and_leaves_the_kernel_ready():
    with run_kernel() as kernel:

        def run(code):
            reply = kernel.execute(code, reply=True, timeout=PATIENCE)["content"]
            assert reply["status"] == "ok", reply

        def interrupt(code, once):
            kernel.execute(code, stop_on_error=False)
            wait_for(once, "the cell to be under way")
            kernel.parent.interrupt_kernel()
            assert kernel.get_shell_msg(timeout=PATIENCE)["content"]["ename"] == "CancelledError"

        run("""import gridfleet
endless = {"transfers": [{"rate": "60/h", "for": "3000d"}]}
fleet = await gridfleet.load(endless, db="a.db")
await gridfleet.run_sweep("new-or-retry", seeds=1, jobs=1, db="s.db")""")
        interrupt("await fleet.soak()", lambda: value("a.db", "SELECT seen FROM clock"))
        run("""assert (await fleet.summary()).end == "stopped"
assert not (await fleet.soak(f"{fleet.now + 3600}s")).violations""")
        interrupt(
            'await gridfleet.run_sweep("new-or-retry", seeds=10_000, jobs=1, db="s.db")',
            lambda: len(query("s.db", "SELECT 1 FROM run")) > 1,
        )
        run('assert 1 < len(gridfleet.open_results("s.db").frame("runs")) < 10_000')
        children = psutil.Process(kernel.parent.provisioner.pid).children()
        assert not [each for each in children if "spawn_main" in " ".join(each.cmdline())]
