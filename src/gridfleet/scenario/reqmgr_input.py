"""The size of a request's input. Only DBS knows it, so the file's hints and defaults stand in."""

from collections.abc import Callable

from gridfleet.scenario.reqmgr_json import Fields
from gridfleet.settings.work import Dataset

MAX_FILES = 5_000_000

_LISTS = ("RunWhitelist", "RunBlacklist", "BlockWhitelist", "BlockBlacklist")


class Selection:
    """A request's run, block and lumi lists. `source` gives the table that holds a key."""

    def __init__(self, source: Callable[[str], Fields]) -> None:
        lists = {key: set(source(key).items(key)) for key in _LISTS}
        for key in ("RunWhitelist", "RunBlacklist"):
            lists[key] = {_run_number(source(key), key, run) for run in lists[key]}
        self._fields = source("LumiList")
        lumis = _count_lumis(self._fields)
        self.masks = [key for key, value in (lists | {"LumiList": lumis}).items() if value]
        runs = lists["RunWhitelist"] or set(lumis)
        self.runs = (runs.intersection(lumis) if lumis else runs) - lists["RunBlacklist"]
        self._blocks = len(lists["BlockWhitelist"] - lists["BlockBlacklist"])
        self._lumis_by_run = [lumis[run] for run in sorted(lumis, key=int) if run in self.runs]
        self._lumis = sum(self._lumis_by_run)
        if runs and not self.runs:
            raise source("RunWhitelist").refuse("RunWhitelist", "its run lists leave no run")
        if lists["BlockWhitelist"] and not self._blocks:
            raise source("BlockBlacklist").refuse("BlockBlacklist", "leaves no block")

    @property
    def run_sizes(self) -> int | list[int] | None:
        """The value of `runs`, if the lists name several."""
        if len(self.runs) < 2:
            return None
        return self._lumis_by_run or len(self.runs)

    def stand_in(self, name: str, top: Fields, least_files: int) -> tuple[Dataset, str]:
        """The dataset, and what its size comes from."""
        usual = Dataset()
        files, lumis, events = usual.files, usual.lumis_per_file, usual.events_per_file
        if counted := top.integer("TotalInputFiles", 0, MAX_FILES):
            files, basis = counted, "the recorded totals"
            lumis = max(1, round((top.integer("TotalInputLumis", 0) or lumis * files) / files))
            total = top.integer("TotalInputEvents", 0)
            events = events if total is None else max(1, round(total / files))
        elif self._lumis:
            # Files are all alike, so only a divisor keeps the count exact.
            sizes = [*range(lumis, 100), *range(lumis - 1, 1, -1), self._lumis]
            fitting = (n for n in sizes if self._lumis % n == 0 and self._lumis >= n * least_files)
            size = next(fitting, 1)
            files, basis = self._lumis // size, f"the {self._lumis:,} lumis of LumiList"
            lumis, events = size, events // lumis * size
            if files > MAX_FILES:
                raise self._fields.refuse("LumiList", f"needs over {MAX_FILES:,} files, the limit")
        elif self._blocks:
            files, basis = self._blocks * usual.files_per_block, "BlockWhitelist"
        else:
            basis = "the default"
        sized = {"lumis_per_file": lumis, "events_per_file": events}
        return usual.replace(name=name, files=max(files, least_files), **sized), basis


def _run_number(fields: Fields, key: str, written: str) -> str:
    if not (written.strip().isdecimal() and len(written) < 20):
        raise fields.refuse(key, f"expected the numbers of runs, not {written!r:.80}")
    return str(int(written))


def _count_lumis(fields: Fields) -> dict[str, int]:
    """By run. Ranges include both ends, and may overlap."""
    runs = fields.get("LumiList") or {}
    bad = fields.refuse("LumiList", 'expected runs with ranges, like {"356164": [[1, 10]]}')
    if not isinstance(runs, dict):
        raise bad
    counts = {}
    for run, written in runs.items():
        try:
            ranges = sorted((int(first), int(last)) for first, last in written)
        except (TypeError, ValueError, OverflowError):
            raise bad from None
        count = reached = 0
        for first, last in ranges:
            if not 0 < first <= last < 2**32:
                raise bad
            count += max(0, last - max(first - 1, reached))
            reached = max(reached, last)
        if count:
            counts[_run_number(fields, "LumiList", run)] = count
    if runs and not counts:
        raise fields.refuse("LumiList", "selects no luminosity section")
    return counts
