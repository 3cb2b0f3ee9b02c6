"""The base class of every daemon, built in or in a plugin. See docs/guides/plugins.md."""

from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager
from sqlite3 import Row
from typing import Any, ClassVar, Generic, TypeVar, get_args

from pydantic import ConfigDict

from gridfleet.common.loop import Component
from gridfleet.common.session import Session
from gridfleet.common.settings import Duration, Settings, setting
from gridfleet.common.states import State
from gridfleet.common.store.transaction import Handler, Transaction
from gridfleet.core import transfers
from gridfleet.services import SERVICES, Grid
from gridfleet.services.service import REPLY
from gridfleet.settings.shared import SharedSettings

_SERVICES = {service.name for service in SERVICES}


def every(default: str) -> Any:
    """Declare a daemon's interval."""
    return setting(default, 'It cycles at multiples of this; `"0s"` is at once.')


class DaemonSettings(Settings):
    # A plugin's own keys are kept as text, to be read without it. The loader refuses any others.
    model_config = ConfigDict(extra="allow")

    interval: Duration = every("1m")
    enabled: bool = setting(True, "A disabled daemon is not started.")


S = TypeVar("S", bound=Settings)
T = TypeVar("T")


class Daemon(Component, Generic[S]):
    """Subclass `Daemon` or `Daemon[ItsSettings]`, and give `name`, `listens` and `cycle`."""

    settings_type: ClassVar[type[Settings]] = Settings
    owns: ClassVar[Mapping[State, str]] = {}
    """The live states out of which it moves rows in the ordinary course. Each comes with the words
    that complete "it has yet to ...", which `why` says unless it knows more."""
    steps: ClassVar[tuple[str, ...] | None] = None
    """Its transactions, and its calls as `service.call`. A plugin need not declare them."""
    unsafe_steps: ClassVar[tuple[str, ...]] = ()
    """Those that it takes only with a setting that brings a known bug back."""
    ends_cooloffs_early: ClassVar[bool] = False
    """For a plugin: the checker counts the cooloffs that its moves cut short, and allows them."""

    @classmethod
    def points(cls) -> tuple[str, ...]:
        """Where a fault can strike it: before each of its steps, and after each call."""
        points: list[str] = []
        for step in cls.steps or ():
            points += [step, step + REPLY] if step.partition(".")[0] in _SERVICES else [step]
        return tuple(points)

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for base in vars(cls).get("__orig_bases__", ()):
            for argument in get_args(base):
                if not isinstance(argument, TypeVar):
                    cls.settings_type = argument

    def __init__(self, session: Session, scenario: SharedSettings, settings: S) -> None:
        self.session = session
        self.scenario = scenario
        self.settings = settings
        self.grid = Grid(session, scenario)

    def transaction(self, step: str) -> AbstractAsyncContextManager[Transaction]:
        """Commits whole or not at all. A fault can crash the daemon just before it, at `step`."""
        return self.session.transaction(step)

    async def batch(
        self, step: str, entity: type[State], query: str, handle: Handler, **parameters: Any
    ) -> int:
        """In one transaction, select rows and handle them together. Returns their number.

        A row that makes `handle` raise is set aside, and the others are handled without it.
        """
        async with self.transaction(step) as tx:
            rows = await tx.rows(query, **parameters)
            await tx.batch(next(iter(entity)).machine, rows, handle)
        return len(rows)

    async def select(
        self, step: str, entity: type[State], query: str, convert: Callable[[Row], T]
    ) -> list[T]:
        """Turn rows into values. A row that makes `convert` raise is set aside."""
        values: list[T] = []

        async def collect(_: Transaction, rows: list[Row]) -> None:
            values.extend([convert(row) for row in rows])

        await self.batch(step, entity, query, collect)
        return values

    async def read(self, query: str, **parameters: Any) -> list[Row]:
        """Query outside a transaction. Another daemon may change the rows at once."""
        return await self.session.read(query, **parameters)

    async def next_due(self, *states: State) -> int:
        """The earliest due time of the rows in these states, or NEVER."""
        return await self.session.next_due(*states)

    def current_time(self) -> int:
        """The time of the latest transaction or read."""
        return self.session.now

    async def take_results(self, tx: Transaction) -> list[Row]:
        """Empty the output dropbox. Each row is an `ACQUIRED` transfer, with its `failure`."""
        return await transfers.take_results(tx)

    async def succeed(self, tx: Transaction, transfer: Row) -> None:
        """`ACQUIRED` to `DONE`, and tell its node and the publisher."""
        await transfers.succeed(tx, [transfer])

    async def fail(self, tx: Transaction, transfer: Row, reason: str) -> None:
        """`ACQUIRED` to `FAILED`, and tell its node."""
        await transfers.retry_or_fail(tx, self.scenario, [(transfer, reason)], lambda _: False)

    async def retry(self, tx: Transaction, transfer: Row, reason: str) -> None:
        """`ACQUIRED` to `RETRY` for as long as `retry.transfer` says, or fail a last attempt."""
        await transfers.retry_or_fail(tx, self.scenario, [(transfer, reason)], lambda _: True)
