"""Finds the Python state that one call depends on, by watching which functions it runs.

`python_state` reads all code that a function could reach. For a tensor subclass, with its tables of
handlers, that is the whole library.
"""

from __future__ import annotations

import copyreg
import operator
import sys
import traceback
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from types import CodeType, FrameType, FunctionType, MappingProxyType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from fuserope.runtime.python_state import CONSTANTS, read_code

_PURE = {
    *("torch", "fuserope", "sympy", "mpmath", "builtins", "math", "operator", "_operator", "abc"),
    *("_abc", "collections", "_collections", "contextlib", "copy", "dataclasses", "enum", "typing"),
    *("functools", "_functools", "itertools", "importlib", "_frozen_importlib", "inspect", "types"),
    *("triton", "re", "_sre", "textwrap", "string", "numbers", "copyreg"),
}
"""What these packages return follows from their arguments, or from settings that are guarded."""
_LIBRARIES = _PURE | sys.stdlib_module_names
_IMPURE = "print", "input", "open", "eval", "exec", "globals"
_CONTAINERS = dict, MappingProxyType, list, set, tuple


class Watch:
    """The variables and containers that the watched code reads, and what they first held."""

    def __init__(self) -> None:
        self.problem: str | None = None
        """What the code does that no guard could stand for."""
        self._sources: dict[Any, tuple[Callable[[], Collection[Any]], list[Any]]] = {}
        self._nested: set[CodeType] = set()
        """Functions that a watched call defines. A frame does not give the cells of any other."""
        self._depth = 0
        """Of the calls inside an import, which runs once."""

    @contextmanager
    def watching(self, given: Iterable[Tensor]) -> Iterator[None]:
        """Watch the calls inside the block, which must not set attributes of the `given`."""
        previous, random = sys.getprofile(), torch.get_rng_state()
        attributes = [(vars(x), list(vars(x).values())) for x in given]
        sys.setprofile(self._on_event)
        try:
            yield
        finally:
            sys.setprofile(previous if callable(previous) else None)
            getattr(previous, "enable", bool)()  # cProfile's
        same = all(_are_same(list(now.values()), before) for now, before in attributes)
        if not (same and self.check()()):
            self._refuse("changes Python state")
        if not torch.equal(random, torch.get_rng_state()):
            self._refuse("draws random numbers on the CPU")

    def update(self, other: Watch) -> None:
        self._sources |= other._sources

    def check(self) -> Callable[[], bool]:
        """A function that tells whether all still hold the same objects."""
        readers = [read for read, _ in self._sources.values()]
        first = [x for _, held in self._sources.values() for x in held]
        return lambda: _are_same(list(chain.from_iterable([read() for read in readers])), first)

    def _refuse(self, problem: str) -> None:
        self.problem = self.problem or problem

    def _on_event(self, frame: FrameType, event: str, function: Any) -> None:
        package = _package_of(frame)
        if self._depth or (event == "call" and package in ("importlib", "_frozen_importlib")):
            self._depth += {"call": 1, "return": -1}.get(event, 0)
        elif package in _LIBRARIES:
            if (
                event == "call"
                and package not in _PURE
                and _package_of(frame.f_back) not in _LIBRARIES
            ):
                self._refuse(f"calls into `{package}`")
        elif event == "call":
            self._enter(frame)
        elif event == "c_call":
            owner = function.__module__ or type(function.__self__).__module__
            pure = _package(owner) in _PURE or isinstance(function.__self__, Tensor | type)
            if not pure or function.__name__ in _IMPURE:
                self._refuse(f"calls `{function.__qualname__}`")

    def _enter(self, frame: FrameType) -> None:
        code, variables = frame.f_code, frame.f_locals
        self._nested.update(x for x in code.co_consts if isinstance(x, CodeType))
        _, paths, stored = read_code(code, code.co_freevars)
        for name, *attributes in (*paths, *((name,) for name in stored)):
            if name not in code.co_freevars:
                self._follow(frame.f_globals, name, attributes)
            elif isinstance(variables.get(name), Tensor) and self._is_local(frame, name):
                continue
            elif isinstance(variables.get(name), CONSTANTS) and code not in self._nested:
                self._refuse(f"reads `{name}` from a closure")
            else:
                self._follow({name: variables.get(name)}, name, attributes)
        for given in map(variables.get, code.co_varnames[: code.co_argcount]):
            if isinstance(given, Tensor | type):
                self._add(given if isinstance(given, type) else type(given))

    def _is_local(self, frame: FrameType, name: str) -> bool:
        """Whether a watched call, which still runs, has made the cell `name`, as for a grid."""
        for caller, _ in traceback.walk_stack(frame) if frame.f_code in self._nested else ():
            if any(frame.f_code is x for x in caller.f_code.co_consts):
                own = name in caller.f_code.co_cellvars
                return own and caller.f_locals.get(name) is frame.f_locals[name]
        return False

    def _follow(self, scope: Mapping[str, Any], name: str, attributes: list[str]) -> None:
        self._note((id(scope), name), lambda: [scope.get(name)])
        self._add(value := scope.get(name))
        if attributes and not _is_library(value) and hasattr(value, "__dict__"):
            self._follow(vars(value), attributes[0], attributes[1:])

    def _add(self, value: Any, objects: bool = True) -> None:
        """Watch what `value` holds, but of the objects inside it only their identity."""
        if isinstance(value, Tensor):
            self._refuse("uses a tensor that is not among its arguments")
        elif isinstance(value, _CONTAINERS):
            read = value.values if isinstance(value, Mapping) else lambda: value
            for item in self._note(id(value), read):
                self._add(item, objects=False)
        elif objects and not (_is_library(value) or isinstance(value, _OPAQUE)):
            owners = value.__mro__ if isinstance(value, type) else (value, *type(value).__mro__)
            for owner in owners:
                if not _is_library(owner) and hasattr(owner, "__dict__"):
                    if isinstance(owner, type):
                        copyreg._slotnames(owner)  # type: ignore[attr-defined]  # or `copy` adds them
                    for item in self._note(id(owner), vars(owner).values):
                        self._add(item, objects=False)

    def _note(self, key: Any, read: Callable[[], Collection[Any]]) -> list[Any]:
        """Returns the objects that are newly watched."""
        if key in self._sources:
            return []
        self._sources[key] = read, list(read())
        return self._sources[key][1]


_OPAQUE = (*CONSTANTS, ModuleType)


def _are_same(now: list[Any], before: list[Any]) -> bool:
    return len(now) == len(before) and all(map(operator.is_, now, before))


def _package_of(frame: FrameType | None) -> str:
    return _package(frame and frame.f_globals.get("__name__"))


def _package(module: Any) -> str:
    return str(module).partition(".")[0]


def _is_library(value: Any) -> bool:
    """Whether it is torch's or Python's own. What those run is judged by its name."""
    if isinstance(value, SimpleNamespace | FunctionType):
        return False
    kind = value if isinstance(value, type) else type(value)
    package = _package(value.__name__ if isinstance(value, ModuleType) else kind.__module__)
    return package in _LIBRARIES
