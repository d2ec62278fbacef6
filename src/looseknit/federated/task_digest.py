"""Checksums of a user's own task, by which a site can tell that its copy is not the server's."""

import ast
import dataclasses
import enum
import hashlib
import inspect
import math
import sys
import sysconfig
import textwrap
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

from looseknit.tasks.own import OwnTask
from looseknit.tasks.task import FullTask

_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_MOST_NUMBERS = 4096  # a larger array is data


def digest_of(task: FullTask) -> dict[str, str]:
    """By name: its methods and attributes, and the user's own code and constants that they use.

    Comments, docstrings, layout and the rest of the file make no difference.
    """
    found: dict[str, set[str]] = {}
    if not isinstance(task, OwnTask):
        return {}
    home = type(task.task).__module__.partition(".")[0]
    waiting, seen = [("task", type(task.task)), *vars(task.task).items()], set[int]()
    while waiting:
        name, value = waiting.pop()
        value = _unwrapped(value)
        if (text := _constant(value)) is not None:
            found.setdefault(name, set()).add(text)
        elif id(value) in seen:
            continue
        elif dataclasses.is_dataclass(value) and not isinstance(value, type):
            seen.add(id(value))
            waiting += [
                (f"{name}.{f.name}", getattr(value, f.name)) for f in dataclasses.fields(value)
            ]
        elif isinstance(value, type | FunctionType) and _is_users(value, home):
            seen.add(id(value))
            if isinstance(value, type):
                waiting += [(base.__name__, base) for base in value.__bases__]
                waiting += _members(value)
            else:
                found.setdefault(value.__name__, set()).add(_source(value))
                waiting += _used_by(value, home)
    texts = {name: "\n".join(sorted(parts)) for name, parts in found.items()}
    return {name: hashlib.sha256(text.encode()).hexdigest()[:16] for name, text in texts.items()}


def differences(ours: dict[str, str], theirs: dict[str, str]) -> list[str]:
    """Code that was typed at a prompt has no source, and so cannot be compared."""
    unknown = hashlib.sha256(b"").hexdigest()[:16]
    pairs = {name: (ours.get(name), theirs.get(name)) for name in sorted(ours | theirs)}
    return [name for name, (a, b) in pairs.items() if a != b and unknown not in (a, b)]


def _unwrapped(value: Any) -> Any:
    if isinstance(value, property):
        return value.fget
    is_wrapper = inspect.isroutine(value) or isinstance(value, staticmethod | classmethod)
    return inspect.unwrap(value) if is_wrapper else value


def _members(kind: type) -> list[tuple[str, Any]]:
    if issubclass(kind, enum.Enum):
        return [(kind.__name__, [(member.name, member.value) for member in kind])]
    return [(n, v) for n, v in vars(kind).items() if n[:2] != "__" or inspect.isfunction(v)]


def _constant(value: Any) -> str | None:
    """None unless it is made of numbers and texts alone."""
    if value is None or isinstance(value, int | float | str | bytes):
        return repr(value)
    if hasattr(value, "tolist") and not isinstance(value, type | ModuleType):
        is_small = math.prod(getattr(value, "shape", ())) <= _MOST_NUMBERS
        return _constant(value.tolist()) if is_small else None
    if not isinstance(value, list | tuple | set | frozenset | dict) or len(value) > _MOST_NUMBERS:
        return None
    parts = [_constant(item) for item in (value.items() if isinstance(value, dict) else value)]
    if None in parts:
        return None
    return repr(sorted(map(str, parts)) if isinstance(value, set | frozenset) else parts)


def _is_users(value: Any, home: str) -> bool:
    """`home` is the task's package, which may be installed as a library is."""
    module = value if isinstance(value, ModuleType) else sys.modules.get(value.__module__)
    name = getattr(module, "__name__", "").partition(".")[0]
    if name == "looseknit" or name in sys.stdlib_module_names:
        return False
    path = getattr(module, "__file__", None) or ""
    return name == home or not (path.startswith(_LIBRARIES) or "site-packages" in path)


def _source(function: FunctionType) -> str:
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, SyntaxError):
        return ""
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef) and ast.get_docstring(node) is not None:
            node.body = node.body[1:] or [ast.Pass()]
    return ast.unparse(tree)


def _used_by(function: FunctionType, home: str) -> Iterator[tuple[str, Any]]:
    names = set(_names_in(function.__code__))
    for name in names & function.__globals__.keys() - {"__file__", "__name__"}:
        yield name, (value := function.__globals__[name])
        if isinstance(value, ModuleType) and _is_users(value, home):
            yield from ((inner, vars(value)[inner]) for inner in names & vars(value).keys())
    yield from inspect.getclosurevars(function).nonlocals.items()
    yield f"{function.__name__}'s defaults", function.__defaults__ or function


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
