import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import pytest

from gridfleet.run.subprocesses import process_pool


def test_a_spawned_worker_ignores_the_current_folder_and_an_early_ctrl_c(tmp_path, monkeypatch):
    (tmp_path / "pickle.py").write_text("raise SystemExit(1)")
    monkeypatch.chdir(tmp_path)
    with process_pool(1) as pool:
        answer = pool.submit(os.getpid)
        [worker] = pool._processes
        os.kill(worker, signal.SIGINT)
        assert answer.result() == worker
        os.kill(worker, signal.SIGINT)
        assert pool.submit(os.getpid).result() == worker


def test_leaving_a_pool_stops_a_call_in_progress_and_deletes_temporary_files():
    with process_pool(1, fork=True) as pool:
        worker = pool.submit(os.getpid).result()
        left = pool.submit(tempfile.mkdtemp).result()
        endless = pool.submit(time.sleep, 3600)
    assert isinstance(endless.exception(), BrokenProcessPool)
    assert not Path(left).exists()
    with pytest.raises(ProcessLookupError):
        os.kill(worker, 0)


def test_workers_do_not_outlive_a_killed_parent():
    program = """
import os, time
from gridfleet.run.subprocesses import process_pool
with process_pool(2, fork=True) as pool:
    pool.submit(time.sleep, 100)
    pool.submit(os.getpid).result()
    os.kill(os.getpid(), 9)
"""
    # The workers share the pipes, so this returns only when they are gone too.
    parent = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=60)
    assert parent.returncode == -signal.SIGKILL
