"""Plans as JSON text, which reads back equal in any process. Nothing in it is run as code.

The text is a list of rows. A row names a type and lists its fields, and a field `{"row": n}` stands
for an earlier row, so that a value which is used twice is written once.
"""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, fields, is_dataclass
from functools import lru_cache
from typing import Any

import sympy
import torch

from fuserope.ir import plan, values
from fuserope.ir.plan import Plan
from fuserope.ir.primitives import PRIMITIVES
from fuserope.ir.sizes import size_of, size_parts
from fuserope.ir.values import Value

_RECORDS = {kind.__name__: kind for kind in (plan.Layout, plan.Output, plan.Write, Plan)}
_WORD = re.compile(r"[\w .+-]*", re.ASCII)
"""Some strings of a plan become part of a kernel's text, where none of these can call anything."""
VERSION = 1


def dumps(given: Plan) -> str:
    rows: list[list[Any]] = []
    places: dict[Value, dict[str, int]] = {}

    def row(kind: str, parts: Iterable[Any]) -> dict[str, int]:
        rows.append([kind, *map(encode, parts)])
        return {"row": len(rows) - 1}

    def encode(x: Any) -> Any:
        if isinstance(x, Value) and x in places:
            return places[x]
        if isinstance(x, torch.dtype):
            return row("torch", [str(x).removeprefix("torch.")])
        if isinstance(x, sympy.Basic):
            return row("size", size_parts(x))
        if is_dataclass(x):
            return row(type(x).__name__, (getattr(x, part.name) for part in fields(x)))
        if isinstance(x, tuple):
            return list(map(encode, x))
        return x

    for value in given.values:  # in order, to need no recursion
        places[value] = encode(value)
    encode(given)
    return json.dumps(rows)


def loads(text: str) -> Plan:
    """Raises `ValueError` for a text that `dumps` has not written."""
    made: list[Any] = []

    def decoded(x: Any) -> Any:
        if isinstance(x, list):
            return tuple(map(decoded, x))
        if isinstance(x, str) and not _WORD.fullmatch(x):
            raise ValueError(f"the text of a plan holds {x!r}, which is no name or number")
        return made[x["row"]] if isinstance(x, dict) else x

    makers: dict[str, Any] = {**_RECORDS, "Value": _value, "size": _size, "torch": _dtype}
    try:
        for kind, *parts in json.loads(text):
            made.append(makers[kind](*map(decoded, parts)))
        if isinstance(made[-1], Plan):
            return made[-1]
    except (LookupError, TypeError, AttributeError, json.JSONDecodeError) as error:
        raise ValueError(f"the text of a plan is damaged: {error!r}") from error
    raise ValueError(f"the text holds {made[-1]!r}, not a plan")


def _value(op: str, *rest: Any) -> Value:
    if op not in PRIMITIVES:
        raise ValueError(f"the plan has the unknown primitive {op!r}; a newer fuserope may know it")
    return values.make(op, *rest)


def _size(name: str, *args: Any) -> Any:
    if not all(
        isinstance(arg, (int, sympy.Basic)) for arg in args
    ):  # sympy would evaluate a string
        raise TypeError(f"a size is made of {args}")
    return size_of(name, *args)


def _dtype(name: str) -> torch.dtype:
    if not isinstance(dtype := getattr(torch, name), torch.dtype):
        raise TypeError(f"torch.{name} is no dtype")
    return dtype


@dataclass(frozen=True)
class StoredOp:
    """All that another process needs to define an op."""

    name: str
    plan: Plan
    exact: bool
    inductor: bool

    def dumps(self) -> str:
        head = {
            "version": VERSION,
            "name": self.name,
            "exact": self.exact,
            "inductor": self.inductor,
        }
        return json.dumps({**head, "plan": json.loads(dumps(self.plan))}, separators=(",", ":"))

    @classmethod
    def loads(cls, text: str) -> StoredOp:
        """Raises `ValueError`."""
        try:
            data = json.loads(text)
            if data["version"] != VERSION:
                found = f"a stored plan has version {data['version']!r}"
                raise ValueError(f"{found}, and this fuserope reads version {VERSION}")
            if not re.fullmatch(r"[a-z]\w*", data["name"], re.ASCII):
                raise TypeError(f"{data['name']!r} is no name of an op")
            found_plan = loads(json.dumps(data["plan"]))
            return cls(data["name"], found_plan, bool(data["exact"]), bool(data["inductor"]))
        except (LookupError, TypeError, json.JSONDecodeError) as error:
            raise ValueError(f"a stored plan is truncated or damaged: {error}") from error


@lru_cache(maxsize=256)
def digest(given: Plan) -> str:
    """Names the plan by content, equally in every process."""
    return hashlib.sha256(dumps(given).encode()).hexdigest()[:16]
