"""The changes a transaction can make. Every change of state goes through here."""

import sqlite3
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from functools import cache, lru_cache
from itertools import repeat
from operator import itemgetter
from sqlite3 import Row
from typing import Any, TypeVar

import structlog
from pydantic_core import to_json

from gridfleet.common.bus import Event
from gridfleet.common.errors import MissingPlugin, describe, place_of
from gridfleet.common.states import State, StateMachine
from gridfleet.common.store.connection import Connection, Parameters

IDS = "(SELECT value FROM json_each(:ids))"
"""The list parameter `ids`, as the right-hand side of IN."""

# Whoever catches an error rolls back, so SQLite need not keep a journal for each statement too.
_INSERT, _UPDATE = "INSERT OR FAIL", "UPDATE OR FAIL"

_RECORD = f"""
    {_INSERT} INTO move
    VALUES (coalesce((SELECT max(id) FROM move), 0) + ?6, ?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8)
"""

T = TypeVar("T")
Sources = State | tuple[State, ...]
Columns = Mapping[str, Any]
Handler = Callable[["Transaction", list[Row]], Awaitable[None]]


class IllegalTransition(Exception):
    """A daemon asked for a move that is not in the entity's table."""


def ids(rows: Iterable[Row], column: str = "id") -> list[int]:
    return [row[column] for row in rows]


def as_dicts(rows: Sequence[Row]) -> list[dict[str, Any]]:
    """Of the rows of one query. `dict(row)` is slow, since it searches for each column by name."""
    names = rows[0].keys() if rows else []
    return [dict(zip(names, row, strict=True)) for row in rows]


def change(row: Row, **columns: Any) -> dict[str, Any]:
    """New column values for `move_each`, valid only while the row is on the attempt read."""
    return {"id": row["id"], "expected": row["attempt"], **columns}


def bind(statement: str, parameters: dict[str, Any], now: int) -> tuple[str, dict[str, Any]]:
    """Every statement may use :now, and a list or a dict is passed as JSON."""
    for name, value in parameters.items():
        if type(value) is int or not isinstance(value, (list, dict)):
            continue
        if name == "ids" and len(value) == 1 and (simpler := _for_one_id(statement)):
            statement, (parameters[name],) = simpler, value
        else:
            parameters[name] = to_json(value).decode()
    parameters["now"] = now
    return statement, parameters


@lru_cache(maxsize=1024)
def _for_one_id(statement: str) -> str | None:
    """SQLite builds a temporary table for IDS, which costs more than the work on a single row."""
    only_as_ids = statement.count(":ids") == statement.count(IDS)
    return statement.replace(IDS, "(:ids)") if only_as_ids else None


def _positional(rows: Sequence[Columns], defaults: Columns) -> tuple[tuple[str, ...], list[Any]]:
    """The columns of these rows, and each row's values for them. A later one overrides a default.

    sqlite3 binds by position much faster than by name.
    """
    own, shared = tuple(rows[0]), tuple(defaults.values())
    pick = itemgetter(*own) if len(own) > 1 else lambda row: (row[own[0]],)
    return (*defaults, *own), [shared + pick(row) for row in rows]


def _placeholders(columns: tuple[str, ...]) -> dict[str, str]:
    return {name: f"?{number}" for number, name in enumerate(columns, start=1)}


@lru_cache(maxsize=1024)
def _insert_statement(table: str, columns: tuple[str, ...], *, if_new: bool) -> str:
    marks = _placeholders(columns)
    statement = f"{_INSERT} INTO {table} ({', '.join(marks)}) VALUES ({', '.join(marks.values())})"
    return f"{statement} ON CONFLICT DO NOTHING" if if_new else statement


@lru_cache(maxsize=1024)
def _move_each_statement(target: State, columns: tuple[str, ...]) -> str:
    marks = _placeholders(columns)
    where = f"id = {marks.pop('id')} AND attempt = {marks.pop('expected')}"
    assignments = ", ".join(f"{name} = {mark}" for name, mark in marks.items())
    return f"{_UPDATE} {target.machine.entity} SET state = {target}, {assignments} WHERE {where}"


@lru_cache(maxsize=1024)
def _move_statement(target: State, columns: tuple[str, ...]) -> str:
    assignments = ", ".join(f"{name} = :{name}" for name in columns)
    return (
        f"{_UPDATE} {target.machine.entity} SET state = {target}, {assignments} WHERE id IN {IDS}"
    )


def _group_by(
    rows: Sequence[Columns], items: list[T], defaults: dict[str, Any], *names: str
) -> Iterable[tuple[tuple[Any, ...], list[T]]]:
    """The values that rows have in these columns, each with those rows' items."""
    if len(rows) == 1 or rows[0].keys().isdisjoint(names):
        return [(itemgetter(*names)({**defaults, **rows[0]}), items)]
    columns = [
        map(itemgetter(name), rows) if name in rows[0] else repeat(defaults[name], len(rows))
        for name in names
    ]
    groups = defaultdict(list)
    for item, values in zip(items, zip(*columns, strict=True), strict=True):
        groups[values].append(item)
    return groups.items()


@cache
def _movable_query(sources: Sources, target: State, by: str, where: str) -> str:
    """A query for the rows that can make a move, in no order."""
    sources = sources if isinstance(sources, tuple) else (sources,)
    for source in sources:
        if target not in source.machine.targets(source):
            raise IllegalTransition(f"{source.topic} -> {target.label}")
    in_a_source = " OR ".join(f"+state = {source}" for source in sources)  # IN would build a table
    return f"""
        SELECT state, attempt, id FROM {target.machine.entity}
        WHERE {by} IN {IDS} AND {where} AND ({in_a_source}) AND error IS NULL
    """


class Transaction:
    def __init__(self, connection: Connection, now: int, actor: int, *, strict: bool) -> None:
        self._connection = connection
        self._strict = strict
        self.now = now
        self.actor = actor
        self.changed = False
        self.topics: dict[str, int] = {}

    def rows(self, query: str, **parameters: Any) -> Awaitable[list[Row]]:
        query, bound = bind(query, parameters, self.now)
        return self._connection.fetch(query, bound)

    async def value(self, query: str, **parameters: Any) -> Any:
        """The first column of the first row, or None."""
        query, bound = bind(query, parameters, self.now)
        rows = await self._connection.fetch(query, bound)
        return rows[0][0] if rows else None

    async def execute(self, statement: str, **parameters: Any) -> int:
        statement, bound = bind(statement, parameters, self.now)
        count = await self._connection.execute(statement, bound)
        self.changed |= count > 0
        return count

    async def execute_many(self, statement: str, rows: Sequence[Parameters]) -> int:
        count = await self._connection.execute_many(statement, rows) if rows else 0
        self.changed |= count > 0
        return count

    def announce(self, event: Event, count: int = 1) -> None:
        """Wake the event's listeners once this transaction has committed."""
        if count:
            self.topics[event.topic] = self.topics.get(event.topic, 0) + count

    async def insert(
        self, table: str, rows: Sequence[Columns], *, if_new: bool = False, **defaults: Any
    ) -> int:
        """Insert rows that all have the same columns; `if_new` skips those whose key exists."""
        if not rows:
            return 0
        columns, values = _positional(rows, defaults)
        return await self.execute_many(_insert_statement(table, columns, if_new=if_new), values)

    async def create(self, state: State, rows: Sequence[Columns], **defaults: Any) -> list[int]:
        """Create entities, and return their ids."""
        if not rows:
            return []
        table = state.machine.entity
        if "id" in rows[0]:
            made = [row["id"] for row in rows]
        else:
            first = await self.value(f"SELECT coalesce(max(id), 0) + 1 FROM {table}")
            made = list(range(first, first + len(rows)))
        entry = self._entry(state, state=int(state), attempt=1, created=self.now) | defaults
        await self.insert(table, rows, **entry)
        for (attempt, reason), subjects in _group_by(rows, made, entry, "attempt", "reason"):
            await self.record(None, state, attempt, reason, subjects)
        return made

    async def move(
        self,
        sources: Sources,
        target: State,
        ids: list[int],
        *,
        by: str = "id",
        where: str = "TRUE",
        next_attempt: bool = False,
        **columns: Any,
    ) -> int:
        """Move together the rows in a source state whose `by` is in `ids`. Counts them."""
        if not ids:
            return 0
        query, moved = _movable_query(sources, target, by, where), 0
        for source, attempt, subjects in await self._groups(query, ids=ids):
            values = self._entry(target, attempt=attempt + next_attempt) | columns
            await self.execute(_move_statement(target, tuple(values)), ids=subjects, **values)
            await self.record(source, target, values["attempt"], values["reason"], subjects)
            moved += len(subjects)
        return moved

    async def move_each(
        self, sources: Sources, target: State, changes: Sequence[Columns], **defaults: Any
    ) -> int:
        """Move rows with values of their own, made by `change`. Counts them."""
        if not changes:
            return 0
        query, moved = _movable_query(sources, target, "id", "attempt = :expected"), 0
        values = self._entry(target, attempt=None) | defaults
        for kind, group in _group_by(changes, [*changes], values, "expected", "attempt", "reason"):
            expected, attempt, reason = kind[0], kind[1] or kind[0], kind[2]
            wanted = {each["id"]: each for each in group}
            for source, _, subjects in await self._groups(
                query, ids=list(wanted), expected=expected
            ):
                rows = [wanted[id_] for id_ in subjects]
                columns, each = _positional(rows, values | {"attempt": attempt})
                await self.execute_many(_move_each_statement(target, columns), each)
                await self.record(source, target, attempt, reason, subjects)
                moved += len(subjects)
        return moved

    async def _groups(self, query: str, **parameters: Any) -> list[tuple[int, int, list[int]]]:
        """The rows in groups that leave one state on one attempt: each one's, with its ids."""
        rows = await self.rows(query, **parameters)
        if len(rows) == 1:
            ((state, attempt, id_),) = rows
            return [(state, attempt, [id_])]
        groups = defaultdict(list)
        for state, attempt, id_ in rows:
            groups[state, attempt].append(id_)
        return sorted([(*kind, sorted(subjects)) for kind, subjects in groups.items()])

    async def record(
        self,
        source: int | None,
        target: State,
        attempt: int,
        reason: str | None,
        subjects: list[int],
    ) -> None:
        """Write the history of a move that these rows have made."""
        count, listed = len(subjects), to_json(subjects).decode()
        row = self.now, attempt, source, int(target), self.actor, count, reason, listed
        await self._connection.execute(_RECORD, row)
        self.changed = True
        self.announce(target, count)

    async def set_due(self, machine: StateMachine, ids: list[int], due: int | None) -> None:
        if ids:
            statement = f"UPDATE {machine.entity} SET due = :due WHERE id IN {IDS}"
            await self.execute(statement, ids=ids, due=due)

    async def batch(self, machine: StateMachine, rows: list[Row], handle: Handler) -> None:
        """Handle rows together. If that fails, handle each alone and set the bad ones aside."""
        if not rows or await self._try(handle, rows) is None:
            return
        for row in rows:
            if error := await self._try(handle, [row]):
                await self._set_aside(machine.entity, row["id"], error)

    async def _set_aside(self, entity: str, id_: int, error: Exception) -> None:
        """The log has the traceback of the first row that fails at each line."""
        message, place = describe(error), place_of(error)
        seen = await self.value("SELECT 1 FROM set_aside WHERE place = :place LIMIT 1", place=place)
        await self.execute(
            f"""INSERT OR IGNORE INTO set_aside
                SELECT '{entity}', id, due, :place FROM {entity} WHERE id = :id""",
            place=place,
            id=id_,
        )
        await self.execute(
            f"UPDATE {entity} SET error = :error, actor = :actor, due = NULL WHERE id = :id",
            error=message,
            actor=self.actor,
            id=id_,
        )
        structlog.get_logger().error(
            "row set aside", entity=entity, row=id_, error=message, exc_info=None if seen else error
        )

    async def _try(self, handle: Handler, rows: list[Row]) -> Exception | None:
        topics = self.topics.copy()
        await self._connection.execute("SAVEPOINT batch")
        failure = None
        try:
            await handle(self, rows)
        except (sqlite3.OperationalError, sqlite3.ProgrammingError, IllegalTransition, MemoryError):
            raise  # the fault is in the machine or the program, not in a row
        except Exception as error:
            if self._strict or isinstance(error, MissingPlugin):
                raise
            await self._connection.execute("ROLLBACK TO batch")
            self.topics, failure = topics, error
        await self._connection.execute("RELEASE batch")
        return failure

    def _entry(self, target: State, **others: Any) -> dict[str, Any]:
        due = target.machine.due(target, self.now)
        return {"since": self.now, "actor": self.actor, "reason": None, "due": due, **others}
