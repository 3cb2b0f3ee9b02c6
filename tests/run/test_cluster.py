"""`sweep`, `tune` and `chaos` on a real Dask cluster, which cannot see the client's files."""

import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
from support.commands import ask, run, scenario_file
from support.fleets import Live, wait_for
from support.sweeps import COOLOFF, ONE_FILE, swept

from gridfleet.common.errors import BadInput
from gridfleet.run.workers import execute, open_pool, pack, unpack

pytestmark = pytest.mark.xdist_group("dask")

LOOPBACK = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")
FILES = {
    "base.toml": ONE_FILE.replace("[daemons]", 'samples = "fts.csv"\n[daemons]')
    .replace("duration = {", "# {")
    .replace("publish", 'source = "T1_US_FNAL"\npublish'),
    "s.toml": """
        extends = "base.toml"
        retry.transfer.backoff = "longer"
        requests = [{ file = "request.json" }]
    """,
    "request.json": json.dumps(
        {
            "RequestType": "TaskChain",
            "TaskChain": 1,
            "Task1": {"TaskName": "Gen", "RequestNumEvents": 1},
        }
    ),
    "fts.csv": "source,destination,duration,error\n"
    + "".join(f"T1_US_FNAL,T2_US_MIT,{60 * n},\n" for n in range(1, 30)),
    "p.py": """
import os, signal
from gridfleet.plugin import backoff

@backoff("longer")
def longer(attempt, cooloff, reason, draw):
    if "DOOMED" in os.environ:
        os.kill(os.getpid(), signal.SIGKILL)
    return cooloff * (1 + draw)
""",
}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """The scheduler's address, and the one of its two workers that dies in its first run."""
    folder = tmp_path_factory.mktemp("cluster")
    card = folder / "scheduler.json"
    with ExitStack() as stack:

        def start(role, *arguments, **environment):
            command = [sys.executable, "-m", f"distributed.cli.dask_{role}", *LOOPBACK, *arguments]
            process = subprocess.Popen(
                [*command, "--scheduler-file", card], cwd=folder, env=os.environ | environment
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        worker = ("worker", "--no-nanny", "--nthreads", "2", "--local-directory", folder)
        started = [start("scheduler", "--port", "0"), start(*worker), start(*worker, DOOMED="1")]
        while not (card.exists() and card.read_text().endswith("}")):
            assert all(process.poll() is None for process in started)
            time.sleep(0.05)
        import distributed

        address = json.loads(card.read_text())["address"]
        with distributed.Client(address, set_as_default=False) as client:
            client.wait_for_workers(2, timeout=120)
        yield address, started[-1]


@pytest.fixture(autouse=True)
def _files_that_go_once_they_are_loaded(monkeypatch):
    def opening(jobs, scheduler, runs, **options):
        if scheduler:
            shutil.rmtree("in")
        return open_pool(jobs, scheduler, runs, **options)

    Path("in").mkdir()
    for name, text in FILES.items():
        Path("in", name).write_text(text)
    for module in ("sweep.runner", "cli.chaos"):
        monkeypatch.setattr(f"gridfleet.{module}.open_pool", opening)


@pytest.mark.campaign
def test_a_sweep_that_loses_a_worker_gives_the_same_results_as_at_home(cluster):
    address, doomed = cluster
    asked = ("in/s.toml", "--plugin", "in/p.py", "--vary", f"{COOLOFF}=5h,9h", "--seeds", 2)
    home, away = swept(*asked), swept(*asked, "--scheduler", address)
    assert doomed.wait(timeout=60) == -signal.SIGKILL
    assert away == home | {"db": away["db"]}
    assert len({run["digest"] for run in away["runs"]}) == 4


@pytest.mark.campaign
def test_chaos_gives_the_same_report_as_at_home(cluster):
    asked = ("chaos", "in/s.toml", "--plugin", "in/p.py", "--seeds", 2, "--json")
    home = json.loads(run(*asked, db=None).stdout)
    away = json.loads(run(*asked, "--scheduler", cluster[0], db=None).stdout)
    assert away == home | {"wall_seconds": away["wall_seconds"], "seeds": 2}


@pytest.mark.campaign
def test_a_tuning_gives_the_same_answer_as_at_home(cluster):
    asked = ("tune", scenario_file(ONE_FILE), "--vary", f"{COOLOFF}=1h,5h", "--force")
    asked += ("--seeds", 2, "--confirm", 2)
    assert ask(*asked, "--scheduler", cluster[0]) == ask(*asked)


@pytest.mark.campaign
def test_a_lost_scheduler_is_explained_without_a_traceback():
    card = Path("scheduler.json")
    command = [sys.executable, "-m", "distributed.cli.dask_scheduler", *LOOPBACK, "--port", "0"]
    with subprocess.Popen([*command, "--scheduler-file", card]) as scheduler, ExitStack() as stack:
        stack.callback(scheduler.kill)
        wait_for(lambda: card.exists() and card.read_text().endswith("}"), "the scheduler")
        address = json.loads(card.read_text())["address"]
        with Live("sweep", "demo", "--vary", f"{COOLOFF}=1h,4h", "--scheduler", address) as live:
            live.says("no workers")
            scheduler.kill()
            live.ends(1)
    assert f"lost the Dask scheduler at {address}" in live.log
    assert "Traceback" not in live.log


def test_a_worker_of_another_version_does_no_run():
    _, call = pickle.loads(pack(abs, -1))
    with pytest.raises(BadInput, match=r"this is 0\.0\.1"):
        unpack(execute(pickle.dumps(("0.0.1", call))))
