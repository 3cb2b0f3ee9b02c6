"""The user's own daemons and backoffs. Only the command line or a caller can supply one."""

import inspect
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import combinations
from pathlib import Path
from types import FunctionType
from typing import Any, NamedTuple

from pydantic import PydanticUserError, ValidationError

from gridfleet.common.bus import Event
from gridfleet.common.errors import BadInput, MissingPlugin
from gridfleet.common.retry import Backoff, Curve
from gridfleet.common.settings import Settings
from gridfleet.core.daemon import Daemon
from gridfleet.daemons import SERVICES
from gridfleet.scenario.plugin_code import Definition, Files
from gridfleet.settings.faults import MESSAGES, REPORTS

BACKOFF_NAME = "gridfleet_backoff"
"""The attribute that marks a function as a backoff, and holds its name."""

_TAKEN = {
    *SERVICES,
    MESSAGES,
    REPORTS,
    "broker",
    "diracx_forwarder",
    "grid",
    "person",
    "supervisor",
    "web",
}
"""The names of other components, processes, actors and targets of faults."""


PluginSource = str | Path | type[Daemon[Any]] | Curve
"""A file, a daemon's class, or a function with `@backoff`."""
Plugins = PluginSource | Iterable[PluginSource]


class _Definitions(NamedTuple):
    daemons: dict[str, type[Daemon[Any]]]
    backoffs: dict[str, Curve]


@dataclass(frozen=True)
class Plugin:
    """One version of one plugin. It carries its code, so that another machine needs no copy."""

    name: str
    sha256: str
    daemons: tuple[str, ...]
    backoffs: tuple[str, ...]
    code: Files | Definition | None = field(default=None, repr=False)
    """None for a plugin that is known only from its row in a database."""

    @property
    def path(self) -> str:
        """As the user gave it. A class or a function has only its name."""
        return str(self.code.path) if isinstance(self.code, Files) else self.name

    def daemon(self, name: str) -> type[Daemon[Any]]:
        if not self.code:
            raise self._missing(f"the daemon {name}", f"go on without it with --unplug {name}")
        return _define(self.code).daemons[name]

    def backoff(self, name: str) -> Curve:
        if not self.code:
            raise self._missing(f"the backoff {name}", "choose another with `gridfleet set`")
        return _define(self.code).backoffs[name]

    def _missing(self, what: str, way_back: str) -> MissingPlugin:
        give = "pass it in plugins=" if self.name.isidentifier() else f"add --plugin {self.name}"
        return MissingPlugin(
            f"this run has {what} from {self.name}, and no plugin that is given defines it; "
            f"{give} if that still does, or {way_back}"
        )

    def _wait(self, backoff: str, *arguments: Any) -> float:
        return self.backoff(backoff)(*arguments)


def curves(plugins: Iterable[Plugin]) -> dict[str, Curve]:
    """Their backoffs by name. No code runs until one is called."""
    return {name: partial(each._wait, name) for each in plugins for name in each.backoffs}


def read_plugins(sources: Plugins) -> tuple[Plugin, ...]:
    """Run each file, to learn what it defines. A plugin that is given twice counts once."""
    listed = (
        sources if isinstance(sources, Iterable) and not isinstance(sources, str) else [sources]
    )
    plugins = tuple({(each.name, each.sha256): each for each in map(_read, listed)}.values())
    for earlier, plugin in combinations(plugins, 2):
        if plugin.name == earlier.name:
            raise BadInput(f"two different plugins are called {plugin.name}; rename one")
        shared = set(plugin.daemons) & set(earlier.daemons)
        if shared := shared or set(plugin.backoffs) & set(earlier.backoffs):
            raise BadInput(f"{earlier.name} and {plugin.name} both define {min(shared)}")
    return plugins


def _read(source: object) -> Plugin:
    code: Files | Definition
    if isinstance(source, str | Path):
        code = Files.read(Path(source).expanduser())
        name, where = code.path.name, str(code.path)
    elif isinstance(source, type | FunctionType):
        code = Definition(source)
        name = where = source.__name__
    else:
        raise BadInput(f"{source!r:.80} is no plugin; give a file, a class or a function")
    try:
        daemons, backoffs = _define(code)
    except ValueError as error:
        raise BadInput(f"{where}: {error}") from None
    return Plugin(name, code.sha256, (*daemons,), (*backoffs,), code)


@cache
def _define(code: Files | Definition) -> _Definitions:
    things = code.definitions()
    found = _Definitions(_by_name(_daemons(things)), _by_name(_backoffs(things)))
    if not any(found):
        raise ValueError("defines no Daemon with a name, and no function with @backoff")
    return found


def _by_name(found: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    named: dict[str, Any] = {}
    for name, thing in found:
        if named.setdefault(name, thing) is not thing:
            raise ValueError(f"defines {name} twice")
    return named


def _daemons(things: list[Any]) -> Iterator[tuple[str, type[Daemon[Any]]]]:
    classes = [each for each in things if inspect.isclass(each) and issubclass(each, Daemon)]
    for daemon in classes:
        name, listens, where = getattr(daemon, "name", None), daemon.listens, daemon.__name__
        if name is None and daemon.__subclasses__():
            continue  # a base of the others
        if not isinstance(name, str) or not re.fullmatch(r"[a-z][a-z0-9_]*", name):
            raise ValueError(f'{where} needs a name in small letters, such as name = "my_daemon"')
        if name in _TAKEN or hasattr(Daemon.settings_type, name):
            raise ValueError(f"{where}.name: {name!r} is taken by something that is no daemon")
        if not isinstance(listens, tuple | list) or not all(isinstance(e, Event) for e in listens):
            raise ValueError(f"{where}.listens: expected a tuple, such as (Transfer.RETRY,)")
        steps: object = daemon.steps or ()
        if not isinstance(steps, tuple | list) or not all(isinstance(s, str) for s in steps):
            raise ValueError(f'{where}.steps: expected a tuple of names, such as ("hold",)')
        if inspect.isabstract(daemon) or not inspect.iscoroutinefunction(daemon.cycle):
            raise ValueError(f"{where} needs an `async def cycle(self)`")
        _check_settings(daemon.settings_type, where)
        yield name, daemon


def _check_settings(table: object, daemon: str) -> None:
    if not (inspect.isclass(table) and issubclass(table, Settings)):
        raise ValueError(f"{daemon}: Daemon[...] takes a subclass of Settings")
    try:
        table()
    except ValidationError as failure:
        error = failure.errors()[0]
        key = ".".join(map(str, (table.__name__, *error["loc"])))
        raise ValueError(f"{key} needs a valid default: {error['msg']}") from None
    except PydanticUserError as error:
        raise ValueError(f"{table.__name__}: {error.message.splitlines()[0]}") from None


def _backoffs(things: list[Any]) -> Iterator[tuple[str, Curve]]:
    for function in things:
        if name := getattr(function, BACKOFF_NAME, None):
            if name in list(Backoff):
                raise ValueError(f"the backoff {name} is built in; choose another name")
            try:
                inspect.signature(function).bind(1, 0, "", 0.5)
            except TypeError:
                problem = "must take (attempt, cooloff, reason, draw)"
                raise ValueError(f"the backoff {name} {problem}") from None
            yield name, function
