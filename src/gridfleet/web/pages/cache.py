"""Keeps the latest result of each study, and renews it behind the pages' backs."""

import pickle
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterable
from pathlib import Path

import structlog

from gridfleet.web.pages.analyses import STUDIES, Result, RunVersion, study

PATIENCE = 0.4
"""Wall seconds that a page waits for fresh results, before it shows those that there are."""
SMALL = 50_000
"""Up to so many transitions, a study takes less time than a process needs to start."""
_REST = 4
"""While a run goes on, a study rests so many times as long as it took."""


class AnalysisCache:
    def __init__(self, database: Path) -> None:
        self._slots = {name: _Slot(database, name) for name in STUDIES}

    def fetch(self, moment: RunVersion, names: Iterable[str]) -> dict[str, Result | None]:
        """Each is None until its first result has come."""
        slots = {name: self._slots[name] for name in names}
        for slot in slots.values():
            slot.renew(moment)
        deadline = time.monotonic() + PATIENCE
        return {name: slot.latest(moment, deadline) for name, slot in slots.items()}


class _Slot:
    def __init__(self, database: Path, name: str) -> None:
        self._database = database
        self._name = name
        self._lock = threading.Lock()
        self._idle = threading.Event()
        self._idle.set()
        self._result: Result | None = None
        self._began = self._took = 0.0

    def renew(self, moment: RunVersion) -> None:
        with self._lock:
            resting = moment.live and time.monotonic() < self._began + (1 + _REST) * self._took
            current = self._result and self._result.moment == moment
            if self._idle.is_set() and not current and not resting:
                self._idle.clear()
                self._began = time.monotonic()
                threading.Thread(target=self._work, args=[moment], daemon=True).start()

    def latest(self, moment: RunVersion, deadline: float) -> Result | None:
        if self._took < PATIENCE:  # else waiting is known to be in vain
            self._idle.wait(min(deadline, self._began + 2 * PATIENCE) - time.monotonic())
        result = self._result
        return result if result and result.moment.identity == moment.identity else None

    def _work(self, moment: RunVersion) -> None:
        # Python code in a thread would keep the interpreter from the requests. Counting is all SQL.
        here = moment.transitions <= SMALL or self._name == "counts"
        try:
            self._result = study(self._database, self._name) if here else self._elsewhere()
        except Exception as error:
            structlog.get_logger().exception("a study failed", study=self._name)
            self._result = Result(moment, error=str(error) or type(error).__name__)
        finally:
            self._took = time.monotonic() - self._began
            self._idle.set()

    def _elsewhere(self) -> Result:
        # -P: a module that someone has left in the current folder must not replace one of ours.
        command = [sys.executable, "-P", "-m", f"{__package__}.worker"]
        command += [str(self._database), self._name]
        with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as errors:
            with subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=out, stderr=errors, start_new_session=True
            ) as child:
                status = child.wait()  # with its stdin open: it leaves when that closes
            out.seek(0)
            errors.seek(0)
            if status:
                said = errors.read().decode(errors="replace").splitlines()
                raise RuntimeError(said[-1] if said else f"its process ended with status {status}")
            result: Result = pickle.load(out)
            return result
