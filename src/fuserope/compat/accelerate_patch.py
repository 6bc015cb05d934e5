"""Adds our backends to the names that accelerate, and so transformers' `Trainer`, accepts.

accelerate checks a backend's name against a closed enum before it reaches `torch.compile`.
Importing accelerate is slow, so if it is not loaded yet, the enum is extended when it is.
"""

from __future__ import annotations

import enum
import importlib.util
import sys
from collections.abc import Collection
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_MODULE = "accelerate.utils.dataclasses"


def install(names: Collection[str]) -> None:
    if module := sys.modules.get(_MODULE):
        _extend(module, names)
    else:
        sys.meta_path.insert(0, _Finder(names))


def _extend(module: ModuleType, names: Collection[str]) -> None:
    backends: Any = getattr(module, "DynamoBackend", None)
    if not (isinstance(backends, enum.EnumMeta) and str in backends.__mro__):
        return
    for name in map(str.upper, names):
        member: Any = str.__new__(backends, name)  # type: ignore[arg-type]
        member._name_ = member._value_ = name
        backends._value2member_map_.setdefault(name, member)


class _Finder:
    """Lets the other finders find the module, and extends it once it has run."""

    def __init__(self, names: Collection[str]) -> None:
        self.names, self.searching = names, False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != _MODULE or self.searching:
            return None
        self.searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.searching = False
        if spec and spec.loader:
            spec.loader = _Loader(spec.loader, self.names)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any, names: Collection[str]) -> None:
        self.loader, self.names = loader, names

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self.loader.exec_module(module)
        _extend(module, self.names)
