"""The user's own daemons and backoffs. Only the command line or a caller can name their files."""

import hashlib
import inspect
import re
import sys
import traceback
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from pydantic import PydanticUserError, ValidationError

from gridfleet.common.bus import Event
from gridfleet.common.errors import BadInput
from gridfleet.common.retry import Backoff, Curve
from gridfleet.common.settings import Settings
from gridfleet.core.daemon import Daemon
from gridfleet.daemons import SERVICES
from gridfleet.settings.faults import MESSAGES, REPORTS

MAX_BYTES = 1_000_000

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


class _Definitions(NamedTuple):
    daemons: dict[str, type[Daemon[Any]]]
    backoffs: dict[str, Curve]


@dataclass(frozen=True)
class Plugin:
    """One file. It carries its source, so that another process or machine needs no copy."""

    name: str
    sha256: str
    daemons: tuple[str, ...]
    backoffs: tuple[str, ...]
    path: Path | None = field(default=None, compare=False)
    source: bytes | None = field(default=None, repr=False)
    """None for a plugin that is known only from its row in a database."""

    def daemon(self, name: str) -> type[Daemon[Any]]:
        return self.code().daemons[name]

    def code(self) -> _Definitions:
        if self.path is None or self.source is None:
            gives = [f"the daemon {name}" for name in self.daemons]
            gives += [f"the backoff {name}" for name in self.backoffs]
            raise BadInput(
                f"this run uses the plugin {self.name} (sha256 {self.sha256[:12]}) for "
                f"{' and '.join(gives)}, and would go on differently without it; "
                f"add --plugin {self.name}"
            )
        return _run(self.path, self.source)

    def _wait(self, backoff: str, *arguments: Any) -> float:
        return self.code().backoffs[backoff](*arguments)


def curves(plugins: Iterable[Plugin]) -> dict[str, Curve]:
    """Their backoffs by name. No code runs until one is called."""
    return {name: partial(each._wait, name) for each in plugins for name in each.backoffs}


def read_plugins(paths: Iterable[str | Path]) -> tuple[Plugin, ...]:
    """Run each file, to learn what it defines. One that is named twice counts once."""
    plugins = tuple(dict.fromkeys(_read(Path(path).expanduser()) for path in paths))
    require_distinct(plugins)
    return plugins


def require_distinct(plugins: Sequence[Plugin]) -> None:
    for i, plugin in enumerate(plugins):
        for earlier in plugins[:i]:
            if plugin.name == earlier.name:
                raise BadInput(f"two different plugins are called {plugin.name}; rename one")
            shared = set(plugin.daemons) & set(earlier.daemons)
            if shared := shared or set(plugin.backoffs) & set(earlier.backoffs):
                raise BadInput(f"{earlier.name} and {plugin.name} both define {min(shared)}")


def _read(path: Path) -> Plugin:
    try:
        with path.open("rb") as file:
            source = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise BadInput(f"{path}: {error.strerror}; a plugin is a Python file") from None
    if len(source) > MAX_BYTES:
        raise BadInput(f"{path}: is larger than the limit of {MAX_BYTES // 10**6} MB")
    daemons, backoffs = _run(path, source)
    return Plugin(path.name, _sha256(source), (*daemons,), (*backoffs,), path, source)


def _sha256(source: bytes) -> str:
    return hashlib.sha256(source).hexdigest()


@cache
def _run(path: Path, source: bytes) -> _Definitions:
    module = ModuleType(f"gridfleet_plugin_{_sha256(source)[:16]}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # where dataclasses and pydantic look up annotations
    try:
        exec(compile(source, path, "exec"), vars(module))
    except SyntaxError as error:
        raise BadInput(f"{path}, line {error.lineno}: is not valid Python: {error.msg}") from None
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f", line {frame.lineno}" for frame in frames if frame.filename == str(path)]
        raise BadInput(f"{path}{''.join(lines[-1:])}: {type(error).__name__}: {error}") from None
    try:
        code = _Definitions(_by_name(_daemons(module)), _by_name(_backoffs(module)))
    except ValueError as error:
        raise BadInput(f"{path}: {error}") from None
    if not any(code):
        raise BadInput(f"{path}: defines no Daemon with a name, and no function with @backoff")
    return code


def _by_name(found: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    named: dict[str, Any] = {}
    for name, thing in found:
        if named.setdefault(name, thing) is not thing:
            raise ValueError(f"defines {name} twice")
    return named


def _defined_in(module: ModuleType) -> list[Any]:
    """Only what the file defines, since what it imports is not covered by its hash."""
    things = vars(module).values()
    return [each for each in things if getattr(each, "__module__", None) == module.__name__]


def _daemons(module: ModuleType) -> Iterator[tuple[str, type[Daemon[Any]]]]:
    classes = [
        each for each in _defined_in(module) if inspect.isclass(each) and issubclass(each, Daemon)
    ]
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


def _backoffs(module: ModuleType) -> Iterator[tuple[str, Curve]]:
    for function in _defined_in(module):
        if name := getattr(function, BACKOFF_NAME, None):
            if name in list(Backoff):
                raise ValueError(f"the backoff {name} is built in; choose another name")
            try:
                inspect.signature(function).bind(1, 0, "", 0.5)
            except TypeError:
                problem = "must take (attempt, cooloff, reason, draw)"
                raise ValueError(f"the backoff {name} {problem}") from None
            yield name, function
