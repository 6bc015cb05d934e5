"""Adds our backends to the names that accelerate, and so transformers' `Trainer`, accepts.

accelerate checks a backend's name against a closed enum before it reaches `torch.compile`.
Importing accelerate is slow, so if it is not loaded yet, the enum is extended when it is.
"""

from __future__ import annotations

import enum
from collections.abc import Collection
from types import ModuleType
from typing import Any

from fuserope.compat.imports import when_imported

_MODULE = "accelerate.utils.dataclasses"


def install(names: Collection[str]) -> None:
    when_imported(_MODULE, lambda module: _extend(module, names))


def _extend(module: ModuleType, names: Collection[str]) -> None:
    backends: Any = getattr(module, "DynamoBackend", None)
    if not (isinstance(backends, enum.EnumMeta) and str in backends.__mro__):
        return
    for name in map(str.upper, names):
        member: Any = str.__new__(backends, name)  # type: ignore[arg-type]
        member._name_ = member._value_ = name
        backends._value2member_map_.setdefault(name, member)
