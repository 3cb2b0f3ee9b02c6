"""Works out the settings in a WMCore-style configuration, which is Python, without running it.

It follows assignments of literals, earlier names, arithmetic and simple formatting, and an `if`
whose condition it can work out. Any other statement is skipped, and whatever that statement might
have changed becomes `Unknown`: an earlier value is never passed off as the final one.
"""

import ast
import operator
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from string import Formatter
from typing import Any, NamedTuple

from gridfleet.common.errors import BadInput
from gridfleet.common.formatting import listed, plural
from gridfleet.importers.source import Source

MAX_CHARACTERS = 1_000_000
MAX_DEPTH = 100
MAX_NUMBER = 10**18
MAX_LENGTH = 100_000
"""Of a text or a list that the file computes."""
MAX_STEPS = 5_000_000
"""Expressions that are evaluated, plus the lengths of their results."""

_CONSTRUCTORS = ("Configuration", "config")
_CRAB_SECTIONS = ("General", "JobType", "Data", "Site", "User", "Debug")
"""CRAB's `config()` makes these."""
_READERS = (
    "print",
    "len",
    "str",
    "repr",
    "hasattr",
    "getattr",
    "deepcopy",
    "crabCommand",
    "submit",
)
"""Functions that are known to leave their arguments as they are."""
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    each.__name__: each for each in (int, float, str, bool, len, min, max, abs, list, tuple)
}
_TEXT_METHODS = ("lower", "upper", "strip", "split")
_MUTATORS = ("append", "extend", "update")
_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Not: operator.not_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
    ast.In: lambda item, among: item in among,
    ast.NotIn: lambda item, among: item not in among,
}
_STATEMENTS: dict[type[ast.AST], str] = {
    ast.For: "a loop",
    ast.While: "a loop",
    ast.FunctionDef: "a function",
    ast.ClassDef: "a class",
    ast.With: "a `with` block",
    ast.Try: "a `try` block",
}


@dataclass(frozen=True)
class Unknown:
    """Stands for a value that the statement at `line` may set."""

    line: int


class Assigned(NamedTuple):
    value: Any
    line: int


@dataclass(eq=False)
class Section:
    """A `Configuration`, or one of its sections."""

    entries: dict[str, Assigned] = field(default_factory=dict)
    rest: Unknown | None = None
    """Set if code that was not followed may have added entries."""


def evaluate(source: Source) -> tuple[Section, list[str]]:
    """The configuration, and a line about each statement that was skipped."""
    text = source.text()
    if len(text) > MAX_CHARACTERS:
        raise source.error(None, f"is larger than the limit of {MAX_CHARACTERS // 10**6} MB")
    try:
        with warnings.catch_warnings(action="ignore"):
            module = ast.parse(text)
    except SyntaxError as error:
        raise source.error(error.lineno, f"is not Python 3: {error.msg}") from None
    except (RecursionError, MemoryError):
        raise source.error(None, "is nested too deeply") from None
    except ValueError as error:
        raise source.error(None, f"is not Python 3: {error}") from None
    evaluator = _Evaluator(source)
    evaluator.follow(module.body)
    if lines := evaluator.imports:
        evaluator.skipped.insert(0, f"{plural('line', len(lines))} {listed(lines)}: imports")
    roots = [each for each in evaluator.roots if each.entries]
    made = [each for each in roots if not each.rest] or roots
    if (named := evaluator.names.get("config")) in roots:
        return named, evaluator.skipped
    if len(made) != 1:
        raise source.error(
            None,
            "makes no single `config` outside functions and loops, and nothing is executed; "
            "save what print(config) shows, and import that",
        )
    return made[0], evaluator.skipped


class _NotFollowed(Exception):
    """Why an expression or a statement was not worked out."""


@dataclass(frozen=True)
class _Imported:
    name: str
    line: int


class _Evaluator:
    """Its list of skipped statements quotes no value, since these files hold passwords."""

    def __init__(self, source: Source) -> None:
        self.names: dict[str, Any] = {}
        self.roots: list[Section] = []
        self.skipped: list[str] = []
        self.imports: list[int] = []
        self._sections: list[Section] = []
        self._source = source
        self._line = self._steps = self._depth = 0

    def follow(self, statements: list[ast.stmt]) -> None:
        for statement in statements:
            self._line, self._depth = statement.lineno, 0
            try:
                self._statement(statement)
                continue
            except _NotFollowed as reason:
                why = str(reason)
            except (ArithmeticError, LookupError, TypeError, ValueError) as error:
                why = f"it would raise {type(error).__name__}"
            except RecursionError:
                raise self._refusal("is nested too deeply") from None
            self.skipped.append(f"line {statement.lineno}: {_subject(statement)}{why}")
            if isinstance(statement, ast.FunctionDef):
                self.names[statement.name] = statement  # it has its effects where it is used
            else:
                self._forget(statement)

    def _refusal(self, problem: str) -> BadInput:
        return self._source.error(self._line, problem)

    def _spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > MAX_STEPS:
            raise self._refusal(f"takes more than the limit of {MAX_STEPS:,} steps to work out")

    def _statement(self, statement: ast.stmt) -> None:
        match statement:
            case ast.Import(names=aliases) | ast.ImportFrom(names=aliases):
                self.imports.append(self._line)
                for alias in aliases:
                    name = alias.asname or alias.name.partition(".")[0]
                    self.names[name] = _Imported(alias.name, self._line)
            case ast.Assign(targets=targets, value=source):
                value = self._value(source)
                for target in targets:
                    self._assign(target, value)
            case ast.AnnAssign(target=target, value=ast.expr() as source):
                self._assign(target, self._value(source))
            case ast.AugAssign(target=target, op=op, value=source):
                old = self._value(target)
                new = self._arithmetic(op, old, self._value(source))
                if isinstance(old, list):
                    old[:] = new
                else:
                    self._assign(target, new)
            case ast.If(test=test, body=body, orelse=otherwise):
                self.follow(body if self._plain(test) else otherwise)
            case ast.Delete(targets=[ast.Attribute(value=owner, attr=key)]):
                self._section(owner).entries.pop(key, None)
            case ast.Expr(value=source):
                self._value(source)
            case ast.Pass():
                pass
            case _:
                raise _NotFollowed(_STATEMENTS.get(type(statement), "not an assignment"))

    def _assign(self, target: ast.expr, value: Any) -> None:
        match target:
            case ast.Name(id=name):
                self.names[name] = value
            case ast.Attribute(value=owner, attr=key):
                self._section(owner).entries[key] = Assigned(value, self._line)
            case ast.Subscript(value=owner, slice=key):
                self._value(owner)[self._scalar(key)] = value
            case ast.Tuple(elts=targets) | ast.List(elts=targets) if type(value) in (list, tuple):
                for each, item in zip(targets, value, strict=True):
                    self._assign(each, item)
            case _:
                raise _NotFollowed("this kind of assignment is not followed")

    def _section(self, node: ast.expr) -> Section:
        """The section that is assigned to. It is made if it is new."""
        match node:
            case ast.Attribute(value=owner, attr=key):
                return self._subsection(self._section(owner), key)
            case ast.Name(id=name) if not isinstance(self.names.get(name), Section):
                # Made by other code, which may have set anything.
                line = getattr(self.names.get(name), "line", self._line)
                self.names[name] = Section(rest=Unknown(line))
                self.roots.append(self.names[name])
        if not isinstance(section := self._value(node), Section):
            raise _NotFollowed("it is not part of a configuration")
        return section

    def _subsection(self, section: Section, key: str) -> Section:
        old = section.entries.get(key, Assigned(section.rest, 0)).value
        if isinstance(old, Section):
            return old
        new = Section(rest=old if isinstance(old, Unknown) else None)
        section.entries[key] = Assigned(new, self._line)
        self._sections.append(new)
        return new

    def _value(self, node: ast.expr) -> Any:
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise self._refusal(f"is nested more deeply than the limit of {MAX_DEPTH}")
        value = self._evaluate(node)
        self._depth -= 1
        if isinstance(value, Unknown):
            raise _NotFollowed(f"it depends on line {value.line}")
        return self._within_limits(value)

    def _within_limits(self, value: Any) -> Any:
        if isinstance(value, complex) or (
            isinstance(value, int | float) and not abs(value) <= MAX_NUMBER
        ):
            raise _NotFollowed("a number is past the limit of 10^18")
        length = len(value) if isinstance(value, str | list | tuple | dict) else 0
        self._spend(1 + length)
        _require_short(length)
        return value

    def _plain(self, node: ast.expr) -> Any:
        value = self._value(node)
        self._require_flat(value)
        return value

    def _require_flat(self, value: Any) -> None:
        """Nested lists can take far longer to compare or to print than they took to make."""
        if type(value) in (list, tuple, dict):
            items = [*value, *value.values()] if isinstance(value, dict) else value
            self._spend(sum(len(each) for each in items if isinstance(each, str)))
        else:
            items = [value]
        if not all(each is None or isinstance(each, str | int | float) for each in items):
            raise _NotFollowed("it needs a value that is not a number, a text or a list of them")

    def _scalar(self, node: ast.expr) -> Any:
        if isinstance(value := self._plain(node), list | tuple | dict):
            raise _NotFollowed("it needs a number or a text")
        return value

    def _evaluate(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value=None | str() | int() | float() as value):
                return value
            case ast.Name(id=name) if name in self.names:
                if isinstance(self.names[name], _Imported | ast.FunctionDef):
                    raise _NotFollowed(f"`{name}` comes from code that is not run")
                return self.names[name]
            case ast.Name(id=name):
                raise _NotFollowed(f"the value of `{name}` is not in the file")
            case ast.Attribute(value=owner, attr=key):
                section = self._value(owner)
                if isinstance(section, Section) and key in section.entries:
                    return section.entries[key].value
                if isinstance(section, Section) and key in _CRAB_SECTIONS:
                    return self._subsection(section, key)
                raise _NotFollowed(f"the value of `{key}` is not in the file")
            case ast.List(elts=items):
                return [self._value(each) for each in items]
            case ast.Tuple(elts=items):
                return tuple(self._value(each) for each in items)
            case ast.Dict(keys=keys, values=values) if all(keys):
                pairs = zip(keys, values, strict=True)
                return {self._scalar(key): self._value(value) for key, value in pairs if key}
            case ast.Subscript(value=owner, slice=ast.Slice(lower=low, upper=high, step=step)):
                bounds = [each and self._scalar(each) for each in (low, high, step)]
                return self._value(owner)[slice(*bounds)]
            case ast.Subscript(value=owner, slice=key):
                return self._value(owner)[self._scalar(key)]
            case ast.BinOp(left=left, op=op, right=right):
                return self._arithmetic(op, self._value(left), self._value(right))
            case ast.UnaryOp(op=op, operand=operand) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](self._plain(operand))
            case ast.Compare(left=left, ops=[op], comparators=[right]):
                return _OPERATORS[type(op)](self._plain(left), self._plain(right))
            case ast.BoolOp(op=op, values=operands):
                for operand in operands:
                    if bool(value := self._plain(operand)) == isinstance(op, ast.Or):
                        break
                return value
            case ast.IfExp(test=test, body=body, orelse=otherwise):
                return self._value(body if self._plain(test) else otherwise)
            case ast.JoinedStr(values=parts):
                return "".join(self._value(part) for part in parts)
            case ast.FormattedValue(value=source, conversion=-1, format_spec=spec):
                return _formatted(self._scalar(source), self._value(spec) if spec else "")
            case ast.Call():
                return self._call(node)
        raise _NotFollowed("this kind of expression is not followed")

    def _arithmetic(self, op: ast.operator, left: Any, right: Any) -> Any:
        match op, left, right:
            case ast.Pow(), _, int() | float() if abs(right) > 64:
                raise _NotFollowed("a power is past the limit of 64")
            case (ast.Mult(), int() as times, str() | list() | tuple() as items) | (
                ast.Mult(),
                str() | list() | tuple() as items,
                int() as times,
            ):
                _require_short(times * len(items))
            case ast.Mod(), str(), _:
                if re.search(r"%(?:\([^)]{0,99}\))?[-+ #\d.]{0,20}(?:\*|\d{3})", left):
                    raise _NotFollowed("a format is wider than the limit of 99")
                self._require_flat(right)
                if isinstance(right, dict):  # each value can be used many times
                    self._spend(left.count("%") * len(str(right)))
        if type(op) not in _OPERATORS:
            raise _NotFollowed("this operator is not followed")
        result = _OPERATORS[type(op)](left, right)
        return self._within_limits(result)

    def _call(self, call: ast.Call) -> Any:
        name = _called(call)
        first = call.func
        while isinstance(first, ast.Attribute):
            first = first.value
        origin = self.names.get(first.id) if isinstance(first, ast.Name) else Unknown(self._line)
        if isinstance(origin, _Imported) and first is call.func:
            name = origin.name
        if isinstance(origin, _Imported | None):
            if name in _CONSTRUCTORS and not call.args and not call.keywords:
                self.roots.append(Section())
                return self.roots[-1]
            if not origin and first is call.func and name in _FUNCTIONS and not call.keywords:
                return _FUNCTIONS[name](*map(self._plain, call.args))
        elif isinstance(call.func, ast.Attribute):
            return self._method(self._value(call.func.value), name, call)
        raise _NotFollowed(f"it calls {name}()")

    def _method(self, owner: Any, name: str, call: ast.Call) -> Any:
        match owner, name, call.args:
            case Section(), "section_" | "component_" | "webapp_", [key]:
                return self._subsection(owner, str(self._scalar(key)))
            case str(), "format", args:
                values = {str(i): self._scalar(each) for i, each in enumerate(args)}
                values |= {str(each.arg): self._scalar(each.value) for each in call.keywords}
                return self._format(owner, values)
            case _ if call.keywords:
                pass
            case str(), "join", [source]:
                items = self._plain(source)
                _require_short(len(owner) * len(items))
                return owner.join(items)
            case str(), "replace", [old, new]:
                old_text, new_text = self._scalar(old), self._scalar(new)
                _require_short(owner.count(old_text) * len(new_text))
                return owner.replace(old_text, new_text)
            case str(), _, args if name in _TEXT_METHODS:
                return getattr(owner, name)(*map(self._scalar, args))
            case list() | dict(), _, [item] if name in _MUTATORS and hasattr(owner, name):
                return getattr(owner, name)(self._plain(item))
        raise _NotFollowed(f"it calls {name}()")

    def _format(self, template: str, values: dict[str, Any]) -> str:
        """As `str.format`, but a field can only name an argument, and not reach into it."""
        parts, place = [], 0
        for text, name, spec, conversion in Formatter().parse(template):
            parts.append(text)
            if name is None:
                continue
            if conversion or (name or str(place)) not in values:
                raise _NotFollowed("this format is not followed")
            parts.append(_formatted(values[name or str(place)], spec or ""))
            self._spend(len(parts[-1]))
            if not name:
                place += 1
        return "".join(parts)

    def _forget(self, statement: ast.stmt) -> None:
        """Make unknown whatever a skipped statement, or a function that it uses, may change."""
        self._line = statement.lineno
        waiting: list[ast.AST] = [statement]
        for code in waiting:
            nodes = list(ast.walk(code))
            self._spend(len(nodes))
            for node in nodes:
                self._forget_effect(node)
            rebound = [node for node in nodes if isinstance(node, ast.Name) and _is_set(node)]
            for node in nodes:
                if isinstance(node, ast.FunctionDef) and code is statement:
                    self.names[node.name] = node
                elif isinstance(node, ast.Name):
                    used = self.names.get(node.id)
                    if isinstance(used, ast.FunctionDef) and used not in waiting:
                        self._spend(len(waiting))
                        waiting.append(used)
            shared = {name for n in nodes if isinstance(n, ast.Global) for name in n.names}
            for node in rebound:
                if code is statement or node.id in shared:
                    self.names[node.id] = Unknown(node.lineno)

    def _forget_effect(self, node: ast.AST) -> None:
        match node:
            case ast.Attribute() | ast.Subscript() if _is_set(node):
                self._forget_target(node)
            case ast.AugAssign(target=ast.Name() as target):
                self._forget_content(target)
            case ast.Call(func=function, args=args, keywords=keywords):
                name = _called(node)
                if isinstance(function, ast.Attribute) and not name.endswith("_"):
                    self._forget_content(function.value)
                if name in ("exec", "execfile", "eval"):
                    for root in self.roots:
                        self._forget_value(root, Unknown(node.lineno))
                is_own = isinstance(self.names.get(name), ast.FunctionDef)
                if not is_own and name not in (*_READERS, *_FUNCTIONS, "join", "format"):
                    for argument in (*args, *(each.value for each in keywords)):
                        self._forget_content(argument)

    def _forget_target(self, target: ast.Attribute | ast.Subscript) -> None:
        unknown = Unknown(target.lineno)
        if isinstance(target, ast.Subscript):
            for owner in self._candidates(target.value):
                if isinstance(owner, dict) and isinstance(target.slice, ast.Constant):
                    owner[target.slice.value] = unknown
                else:
                    self._forget_value(owner, unknown)
            return
        first, *keys = _dotted(target)
        known = self.names.get(first)
        # A name that is not known, such as a function's argument, may stand for any section.
        if isinstance(known, Section):
            owners = [known]
        elif len(keys) > 1:
            owners = self.roots
            keys = keys[1:] if keys[0] == "config" else keys  # as in `self.config.Data`
        else:
            owners = self._sections
        self._spend(len(keys) * len(owners))
        for section in owners:
            for key in keys[:-1]:
                section = self._subsection(section, key)
            section.entries[keys[-1]] = Assigned(unknown, unknown.line)

    def _forget_content(self, node: ast.expr) -> None:
        """Other code was given this list, dictionary or section, and may have changed it."""
        for value in self._candidates(node):
            self._forget_value(value, Unknown(node.lineno))

    def _forget_value(self, value: object, unknown: Unknown) -> None:
        self._spend(len(value) if isinstance(value, dict) else 1)
        if isinstance(value, Section):
            value.rest = unknown
            self._spend(len(value.entries))
            value.entries = {key: Assigned(unknown, unknown.line) for key in value.entries}
        elif isinstance(value, list):
            value[:] = [unknown]
        elif isinstance(value, dict):
            value.update(dict.fromkeys(value, unknown))

    def _candidates(self, node: ast.expr) -> list[object]:
        """What a dotted name may stand for."""
        first, *keys = _dotted(node)
        known = self.names.get(first)
        values: list[object] = [known] if isinstance(known, Section) or not keys else [*self.roots]
        self._spend(len(values) * len(keys))
        for key in keys:
            sections = (each for each in values if isinstance(each, Section))
            values = [each.entries[key].value for each in sections if key in each.entries]
        return values


def _is_set(node: ast.Name | ast.Attribute | ast.Subscript) -> bool:
    return not isinstance(node.ctx, ast.Load)


def _dotted(node: ast.expr) -> list[str]:
    """The parts of `a.b.c`. The first is empty if that is no plain name."""
    parts = []
    while isinstance(node, ast.Attribute):
        parts.append(node.attr)
        node = node.value
    return [node.id if isinstance(node, ast.Name) else "", *reversed(parts)]


def _called(call: ast.Call) -> str:
    return _dotted(call.func)[-1]


def _subject(statement: ast.stmt) -> str:
    match statement:
        case ast.Assign(targets=[target, *_]) | ast.AugAssign(target=target):
            name = ".".join(_dotted(target.value if isinstance(target, ast.Subscript) else target))
            return f"{name[:100]}: " if name else ""
        case ast.If():
            return "an `if`: "
    return ""


def _require_short(length: int) -> None:
    if length > MAX_LENGTH:
        raise _NotFollowed(f"a text or a list is longer than the limit of {MAX_LENGTH:,}")


def _formatted(value: object, spec: str) -> str:
    if re.search(r"\d{3}", spec):
        raise _NotFollowed("a format is wider than the limit of 99")
    return format(value, spec)
