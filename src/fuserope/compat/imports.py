"""Patches a module that is slow to import only once someone does."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Patch = Callable[[ModuleType], None]


def when_imported(name: str, patch: Patch) -> None:
    if module := sys.modules.get(name):
        patch(module)
    else:
        sys.meta_path.insert(0, _Finder(name, patch))


class _Finder:
    """Lets the other finders find the module, and patches it once it has run."""

    def __init__(self, name: str, patch: Patch) -> None:
        self.name, self.patch, self.searching = name, patch, False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self.name or self.searching:
            return None
        self.searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.searching = False
        if spec and spec.loader:
            spec.loader = _Loader(spec.loader, self.patch)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any, patch: Patch) -> None:
        self.loader, self.patch = loader, patch

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self.loader.exec_module(module)
        self.patch(module)
