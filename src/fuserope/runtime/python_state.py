"""Finds the Python state that a function reads besides its arguments, from its bytecode."""

from __future__ import annotations

import builtins
import dis
import functools
import inspect
from collections.abc import Hashable
from enum import Enum
from types import BuiltinMethodType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import torch

from fuserope.compat.tracing import OpOverload, OpOverloadPacket

_LIBRARIES = (
    "torch",
    "math",
    "operator",
    "_operator",
    "builtins",
    "einops",
    "functools",
    "itertools",
)
_STATEFUL = "globals", "eval", "exec", "open", "__import__", "is_compiling", "is_exporting"
"""The functions of those libraries whose result depends on more than Dynamo's guards cover."""
_UNREADABLE = "STORE_GLOBAL", "IMPORT_NAME", "LOAD_NAME"
CONSTANTS = (
    *(type(None), int, float, complex, str, bytes, range, Enum),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)


class Unreadable(Exception):
    """The function uses an object whose state cannot be compared. The argument is its name."""


class State(NamedTuple):
    content: Hashable
    """The code and all values. Its `repr` is equal in every process."""
    variables: tuple[str, ...]
    """The names that hold data, as opposed to functions and a library's constants."""


def state_of(function: Any) -> State:
    """Follows globals, closures, defaults and the functions that they hold. Raises `Unreadable`."""
    seen: set[FunctionType] = set()
    variables: list[str] = []

    def describe(value: Any, name: str, variable: bool) -> Hashable:
        value = getattr(value, "_opoverload", value) if callable(value) else value
        if isinstance(value, (*CONSTANTS, list, dict)) and variable:
            variables.append(name)
        if isinstance(value, (*CONSTANTS, OpOverload, OpOverloadPacket)):
            return type(value).__name__, str(value)
        if type(value) in (tuple, list, dict, torch.Size):
            items = value.items() if isinstance(value, dict) else value
            return tuple(describe(x, name, variable or isinstance(x, list | dict)) for x in items)
        if _is_library(value):
            return value.__name__
        if isinstance(value, functools.partial):
            return describe((value.func, value.args, *value.keywords.items()), name, variable)
        if isinstance(value, BuiltinMethodType) and not inspect.ismodule(value.__self__):
            return value.__name__, describe(value.__self__, name, variable)
        if not isinstance(value, FunctionType) or value.__name__ in _STATEFUL:
            raise Unreadable(name)
        if value in seen:
            return value.__qualname__
        seen.add(value)
        defaults = *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).items()
        code, paths, unreadable = read_code(value.__code__, value.__code__.co_freevars)
        if unreadable:
            raise Unreadable(unreadable[0])
        return code, describe(defaults, name, False), *(follow(value, path) for path in paths)

    def follow(owner: FunctionType, path: tuple[str, ...]) -> Hashable:
        name = ".".join(path)
        try:
            value = functools.reduce(getattr, path[1:], root := _lookup(owner, path[0]))
        except Exception:
            raise Unreadable(name) from None
        return describe(value, name, not _is_library(root) or isinstance(value, bool | str))

    return State(describe(function, type(function).__name__, False), tuple(variables))


def _is_library(value: Any) -> bool:
    if isinstance(value, ModuleType):
        return value.__name__.partition(".")[0] in _LIBRARIES
    if inspect.ismethod(value) or not (inspect.isroutine(value) or inspect.isclass(value)):
        return False
    module = getattr(value, "__objclass__", value).__module__ or ""
    return module.partition(".")[0] in _LIBRARIES and value.__name__ not in _STATEFUL


def _lookup(function: FunctionType, name: str) -> Any:
    if name in (free := function.__code__.co_freevars) and function.__closure__:
        return function.__closure__[free.index(name)].cell_contents
    return function.__globals__[name] if name in function.__globals__ else getattr(builtins, name)


@functools.lru_cache(1024)
def read_code(
    code: CodeType, free: tuple[str, ...]
) -> tuple[str, list[tuple[str, ...]], list[str]]:
    """The code as text; each global or `free` name that it loads, with its attributes; and the
    names that it stores or imports."""
    text, paths, others, chained = [], list[tuple[str, ...]](), [], False
    for step in dis.get_instructions(code):
        op, argument = step.opname, step.argval
        if op in _UNREADABLE or (op == "STORE_DEREF" and argument in free):
            others.append(argument)
        if op == "LOAD_GLOBAL" or (op == "LOAD_DEREF" and argument in free):
            paths.append((argument,))
            chained = True
        elif chained := chained and op in ("LOAD_ATTR", "LOAD_METHOD"):
            paths[-1] += (argument,)
        if isinstance(argument, CodeType):
            argument, inner, stored = read_code(argument, free)
            paths, others = paths + inner, others + stored
        text.append((op, sorted(map(repr, argument)) if type(argument) is frozenset else argument))
    return repr(text), list(dict.fromkeys(paths)), others
