"""The service that adds the scenario's work to the store, each item at its time of arrival."""

import math
from collections.abc import Awaitable, Callable, Iterator
from functools import cached_property, lru_cache, partial
from sqlite3 import Row
from typing import Any

from gridfleet.common.rng import key_of
from gridfleet.common.store.transaction import Transaction
from gridfleet.common.units import NEVER, parse_rate
from gridfleet.core.loading import WorkLoader
from gridfleet.core.plans import RequestPlan
from gridfleet.services import Grid
from gridfleet.services.service import Service
from gridfleet.settings.shared import SharedSettings
from gridfleet.settings.work import JobSpec, Spacing, TaskSpec, TraceableWork, TransferSpec, Work

Entry = RequestPlan | TaskSpec | JobSpec | TransferSpec

_KINDS: dict[str, type[Entry]] = {
    "request": RequestPlan,
    "task": TaskSpec,
    "job": JobSpec,
    "transfer": TransferSpec,
}
_CHUNK = 10_000


_ADDERS: dict[type, Callable[[WorkLoader, Any, range], Awaitable[None]]] = {
    RequestPlan: WorkLoader.add_requests,
    TaskSpec: WorkLoader.add_tasks,
    JobSpec: WorkLoader.add_jobs,
    TransferSpec: WorkLoader.add_transfers,
}


class Arrivals(Service):
    name = "arrivals"
    NEXT_EVENT = "SELECT min(due) FROM stream WHERE due IS NOT NULL"

    async def expect(self, tx: Transaction, entry: Entry) -> None:
        """Store an entry of the scenario, to be added when it is due."""
        work = _work(entry)
        kind = next(kind for kind, model in _KINDS.items() if isinstance(entry, model))
        if _is_traced(entry):
            first = await _time_in_trace(tx, kind, work.name, 1)
        else:
            first = next(arrival_times(self.scenario, work, 0, work.at), None)
        row = {"kind": kind, "name": work.name, "spec": entry.model_dump_json(), "due": first}
        await tx.insert("stream", [row])

    async def advance(self, tx: Transaction) -> None:
        for stream in await tx.rows("SELECT * FROM stream WHERE due <= :now ORDER BY due, id"):
            await self._admit(tx, stream)

    def use(self, scenario: SharedSettings) -> None:
        super().use(scenario)
        self._grid.use(scenario)

    @cached_property
    def _grid(self) -> Grid:
        return Grid(self.session, self.scenario)

    async def _admit(self, tx: Transaction, stream: Row) -> None:
        entry, work, traced = _read(stream["kind"], stream["spec"])
        before = stream["made"]
        made, due = before + 1, None
        if traced:
            time_of = partial(_time_in_trace, tx, stream["kind"], stream["name"])
            while (due := await time_of(made + 1)) is not None and due <= tx.now:
                made += 1
        else:
            for time in arrival_times(self.scenario, work, made, stream["due"]):
                if time > tx.now:
                    due = time
                    break
                made += 1
        loader = WorkLoader(tx, self.scenario, self._grid)
        for first in range(before + 1, made + 1, _CHUNK):
            await _ADDERS[type(entry)](loader, entry, range(first, min(first + _CHUNK, made + 1)))
        update = "UPDATE stream SET made = ?, due = ? WHERE id = ?"
        await tx.execute_many(update, [(made, due, stream["id"])])


def arrival_times(scenario: SharedSettings, work: Work, made: int, last: int) -> Iterator[int]:
    """When the items arrive that follow the first `made`, the last of which came at `last`."""
    start, count, lasts = work.at, work.count, work.lasts
    if work.rate is None:
        yield from (last for _ in range(made, 1 if count is None else count))
        return
    rate, even = parse_rate(work.rate), work.arrivals is Spacing.EVEN
    if lasts is not None:
        closes = start + lasts
    else:
        closes = scenario.until or NEVER if count is None else NEVER
    for number in range(made, NEVER if count is None else count):
        if even:
            last = start + number * rate.denominator // rate.numerator
        else:
            rng = scenario.rng(key_of(f"stream {work.name}"), number)
            last += round(-math.log(rng.uniform("gap")) / rate)
        if last >= closes:
            return
        yield last


@lru_cache(maxsize=1024)
def _read(kind: str, text: str) -> tuple[Entry, Work, bool]:
    """The entry, its work, and whether that comes from a trace."""
    entry = _KINDS[kind].model_validate_json(text)
    return entry, _work(entry), _is_traced(entry)


def _is_traced(entry: Entry) -> bool:
    return isinstance(entry, TraceableWork) and bool(entry.trace)


async def _time_in_trace(tx: Transaction, kind: str, name: str, number: int) -> int | None:
    query = f"SELECT time FROM trace_{kind} WHERE entry = :name AND number = :number"
    time: int | None = await tx.value(query, name=name, number=number)
    return time


def _work(entry: Entry) -> Work:
    return entry.spec if isinstance(entry, RequestPlan) else entry
