"""Carries the functions of `fuserope.define` to a spawned process, lambdas and closures too."""

from __future__ import annotations

import importlib
import io
import logging
import marshal
import pickle
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import CellType, FunctionType, ModuleType
from typing import Any

from fuserope.passes.definitions import DEFINITIONS

log = logging.getLogger("fuserope")


def dump_definitions() -> dict[str, bytes]:
    """Each definition that can be pickled, by its op's name."""
    dumped = {}
    for name, function in DEFINITIONS.items():
        with _left_out_on_error(name):
            _Pickler(buffer := io.BytesIO()).dump(function)
            dumped[name] = buffer.getvalue()
    return dumped


def load_definitions(dumped: Mapping[str, bytes]) -> None:
    """Add the definitions of the ops for which this process has none."""
    for name in dumped.keys() - DEFINITIONS.keys():
        with _left_out_on_error(name):
            DEFINITIONS[name] = pickle.loads(dumped[name])


@contextmanager
def _left_out_on_error(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        log.warning("`%s` has no definition in the other process, because of %r", name, error)


class _Pickler(pickle.Pickler):
    """Stores the code of a function that cannot be imported by its name."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, ModuleType):
            return importlib.import_module, (value.__name__,)
        if not isinstance(value, FunctionType):
            return NotImplemented
        if getattr(sys.modules.get(value.__module__), value.__qualname__, None) is value:
            return NotImplemented
        code, home = marshal.dumps(value.__code__), value.__globals__["__name__"]
        closure = [cell.cell_contents for cell in value.__closure__ or ()]
        return _function, (code, home, value.__defaults__, value.__kwdefaults__, closure)


def _function(code: bytes, home: str, defaults: Any, named: Any, closure: Sequence[Any]) -> Any:
    scope, cells = vars(importlib.import_module(home)), tuple(map(CellType, closure))
    function = FunctionType(marshal.loads(code), scope, None, defaults, cells)
    function.__kwdefaults__ = named
    return function
