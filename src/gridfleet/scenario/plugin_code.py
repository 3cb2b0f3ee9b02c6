"""A plugin's code, in a form that can be hashed, sent to another process, and run there."""

import ast
import builtins
import hashlib
import pickle
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from gridfleet.common.errors import BadInput, describe, is_users

MAX_BYTES = 1_000_000
_NEVER_BESIDE = {*sys.stdlib_module_names, "gridfleet"}
_USE_A_FILE = "put it in a file, and give that as the plugin"


@dataclass(frozen=True)
class Files:
    """A plugin's file, and the modules beside it that it imports, as they were when read."""

    path: Path
    source: bytes
    neighbours: tuple[tuple[str, bytes], ...]
    """Each one's path from the plugin's folder, and its source."""

    @classmethod
    def read(cls, path: Path) -> "Files":
        source, found = _read(path), dict[str, bytes]()
        unscanned = [(Path(path.name), source)]
        while unscanned:
            importer, text = unscanned.pop()
            for module in _imported(text, importer.parent.parts):
                file = _file_of(module, path.resolve().parent)
                if file and file != importer and (name := file.as_posix()) not in found:
                    found[name] = _read(path.resolve().parent / file)
                    unscanned.append((file, found[name]))
        return cls(path, source, tuple(sorted(found.items())))

    @cached_property
    def sha256(self) -> str:
        """That of the file itself, if it has no neighbours."""
        others = "".join(f"\0{name}\0{_sha256(source)}" for name, source in self.neighbours)
        return _sha256(self.source + others.encode())

    def definitions(self) -> list[Any]:
        """Run the file, once for each version, and give what it defines itself."""
        package = f"gridfleet_plugin_{_sha256(f'{self.path} {self.sha256}'.encode())[:16]}"
        if package not in sys.modules:
            sys.meta_path.insert(0, _Importer(package, self))
        try:
            module = import_module(f"{package}.{_module_name(self.path)}")
        except SyntaxError as error:
            where = f"{error.filename}, line {error.lineno}"
            raise BadInput(f"{where}: is not valid Python: {error.msg}") from None
        except (Exception, SystemExit) as error:
            raise BadInput(f"{self.path}: {describe(error)}".replace(f"{package}.", "")) from None
        things = vars(module).values()
        return [each for each in things if getattr(each, "__module__", None) == module.__name__]


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            source = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise BadInput(f"{path}: {error.strerror}; a plugin is a Python file") from None
    if len(source) > MAX_BYTES:
        raise BadInput(f"{path}: is larger than the limit of {MAX_BYTES // 10**6} MB")
    return source


def _sha256(source: bytes) -> str:
    return hashlib.sha256(source).hexdigest()


def _module_name(path: Path) -> str:
    return re.sub(r"\W", "_", path.resolve().stem)


def _imported(source: bytes, package: Sequence[str]) -> Iterator[Sequence[str]]:
    """The parts of each name that may be a module which this source imports, in a function too."""
    with suppress(SyntaxError, ValueError):  # it is reported when the source is run
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                names = [alias.name.split(".") for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                base = package[: len(package) + 1 - node.level] if node.level else ()
                parts = node.module.split(".") if node.module else []
                names = [[*base, *parts, alias.name] for alias in node.names]
            else:
                continue
            for name in (each for each in names if each[0] not in _NEVER_BESIDE):
                yield from (name[:length] for length in range(1, len(name) + 1))


def _file_of(module: Sequence[str], folder: Path) -> Path | None:
    files = (Path(*module, "__init__.py"), Path(*module[:-1], f"{module[-1]}.py"))
    return next((file for file in files if (folder / file).is_file()), None)


class _Importer(MetaPathFinder, Loader):
    """Makes one version of a plugin a package of its own, which it compiles from the sources.

    So its neighbours are never those of another plugin or version, and no bytecode is kept.
    """

    def __init__(self, package: str, files: Files) -> None:
        self._package = package
        self._folders = {package}
        self._modules: dict[str, tuple[Path, bytes]] = {}
        self._beside = {Path(name).with_suffix("").parts[0] for name, _ in files.neighbours}
        for name, source in files.neighbours:
            file = Path(package, name)
            module = file.parent if file.stem == "__init__" else file.with_suffix("")
            self._modules[".".join(module.parts)] = files.path.resolve().parent / name, source
            self._folders.update(".".join(folder.parts) for folder in file.parents[:-1])
        self._modules[f"{package}.{_module_name(files.path)}"] = files.path, files.source

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name in self._modules or name in self._folders:
            return ModuleSpec(name, self, is_package=name in self._folders)
        return None

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ in self._modules:
            path, source = self._modules[module.__name__]
            module.__file__ = str(path)
            vars(module)["__builtins__"] = vars(builtins) | {"__import__": self._import}
            exec(compile(source, path, "exec"), vars(module))

    def _import(
        self,
        name: str,
        globals: Mapping[str, object] | None = None,
        locals: Mapping[str, object] | None = None,
        fromlist: Sequence[str] = (),
        level: int = 0,
    ) -> ModuleType:
        """Reads `import helper` as if it were relative to the plugin's package."""
        if not level and name.partition(".")[0] in self._beside:
            globals, level = {"__package__": self._package}, 1
        return __import__(name, globals, locals, fromlist, level)


@dataclass(frozen=True)
class Definition:
    """A class or a function that the caller has passed, in place of a file."""

    thing: type | FunctionType

    @cached_property
    def sha256(self) -> str:
        return _sha256("\0".join(_contents(self.thing, {})).encode())

    def definitions(self) -> list[Any]:
        return [self.thing]

    def __reduce__(self) -> tuple[Any, ...]:
        """It is sent by value, since a worker may lack its module, or have another version."""
        import cloudpickle  # type: ignore[import-untyped]

        module = sys.modules.get(self.thing.__module__)
        try:
            if module:
                cloudpickle.register_pickle_by_value(module)
            return _unpickle, (cloudpickle.dumps(self.thing),)
        except (pickle.PicklingError, TypeError) as error:
            problem = f"{self.thing.__name__} cannot be sent to a worker: {error}"
            raise BadInput(f"{problem}; {_USE_A_FILE}") from None
        finally:
            if module:
                cloudpickle.unregister_pickle_by_value(module)


def _unpickle(pickled: bytes) -> Definition:
    try:
        return Definition(pickle.loads(pickled))
    except (AttributeError, ImportError) as error:
        raise BadInput(f"a plugin cannot be sent to a worker: {error}; {_USE_A_FILE}") from None


def _contents(thing: object, seen: dict[int, object]) -> Iterator[str]:
    """The text of a class or a function, and of the user's code and values that it refers to.

    A notebook's classes have no source to read, and their pickles differ in every process.
    """
    if isinstance(thing, str | bytes | int | float | ModuleType | None):
        yield repr(thing)
        return
    if id(thing) in seen and not isinstance(thing, tuple | CodeType):  # Python may share those
        yield "again"
        return
    seen[id(thing)] = thing  # which keeps another object from getting its id
    parts: Iterable[object] = ()
    match thing:
        case type() | FunctionType():
            yield thing.__qualname__
            if _is_users(sys.modules.get(thing.__module__)):
                parts = _attributes(thing) if isinstance(thing, type) else _references(thing)
        case CodeType():
            parts = thing.co_code, thing.co_names, thing.co_consts
        case property():
            parts = [thing.fget]
        case _ if hasattr(thing, "__wrapped__"):  # such as a static method, or one with a cache
            parts = [thing.__wrapped__]
        case dict():
            parts = thing.items()
        case list() | tuple():
            parts = thing
        case set() | frozenset():
            parts = sorted(map(repr, thing))
        case _:
            yield type(thing).__qualname__
            with suppress(TypeError, pickle.PicklingError):  # a lock, say, has no state to read
                parts = [thing.__reduce_ex__(4)]
    for part in parts:
        yield from _contents(part, seen)


def _is_users(module: ModuleType | None) -> bool:
    """A notebook's module has no file."""
    if module and module.__name__ in sys.builtin_module_names:
        return False
    file = getattr(module, "__file__", None)
    return file is None or is_users(file)


def _attributes(cls: type) -> list[object]:
    own = {k: v for k, v in vars(cls).items() if not k.startswith(("__", "_abc_"))}
    fields = getattr(cls, "model_fields", {})  # pydantic keeps a table's defaults there
    defaults = {key: field.default for key, field in fields.items()}
    return [cls.__bases__, own, vars(cls).get("__init__"), defaults]


def _references(function: FunctionType) -> list[object]:
    codes = [function.__code__]
    for code in codes:
        codes += [each for each in code.co_consts if isinstance(each, CodeType)]
    names = [name for code in codes for name in code.co_names]
    used = [function.__globals__.get(name) for name in names]
    used += [cell.cell_contents for cell in function.__closure__ or ()]
    modules = [each for each in used if isinstance(each, ModuleType) and _is_users(each)]
    used += [vars(module).get(name) for module in modules for name in names]
    return [function.__code__, function.__defaults__, function.__kwdefaults__, used]
