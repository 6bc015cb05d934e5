"""Plans as JSON text, which reads back equal in any process. Nothing in it is run as code.

The text is a list of rows. A row names a type and lists its fields, and a field `{"row": n}` stands
for an earlier row, so that a value which is used twice is written once.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable
from dataclasses import fields, is_dataclass
from functools import partial
from typing import Any

import sympy
import torch

from fuserope.ir import decode, plan, values
from fuserope.ir.decode import StepPlan
from fuserope.ir.plan import Plan
from fuserope.ir.sizes import size_of, size_parts
from fuserope.ir.values import Value

AnyPlan = Plan | StepPlan
_MODULES = (plan, values, decode)
_RECORDS = {
    name: kind for m in _MODULES for name, kind in vars(m).items() if isinstance(kind, type)
}
_CONSTANTS = (torch.dtype, torch.memory_format, torch.layout)


def dumps(given: AnyPlan) -> str:
    rows: list[list[Any]] = []
    places: dict[Value, dict[str, int]] = {}

    def row(kind: str, parts: Iterable[Any]) -> dict[str, int]:
        rows.append([kind, *map(encode, parts)])
        return {"row": len(rows) - 1}

    def encode(x: Any) -> Any:
        if isinstance(x, Value) and x in places:
            return places[x]
        if isinstance(x, _CONSTANTS):
            return row("torch", [str(x).removeprefix("torch.")])
        if isinstance(x, sympy.Basic):
            return row("size", size_parts(x))
        if is_dataclass(x):
            return row(type(x).__name__, (getattr(x, part.name) for part in fields(x)))
        if isinstance(x, tuple):
            return list(map(encode, x)) if type(x) is tuple else row(type(x).__name__, x)
        return x

    for value in given.values if isinstance(given, Plan) else ():  # in order, to need no recursion
        places[value] = encode(value)
    encode(given)
    return json.dumps(rows)


def loads(text: str) -> AnyPlan:
    """Raises `ValueError` for a text that `dumps` has not written."""
    made: list[Any] = []

    def decoded(x: Any) -> Any:
        if isinstance(x, list):
            return tuple(map(decoded, x))
        return made[x["row"]] if isinstance(x, dict) else x

    makers: dict[str, Any] = {
        **_RECORDS,
        "Value": values.make,
        "size": size_of,
        "torch": partial(getattr, torch),
    }
    try:
        for kind, *parts in json.loads(text):
            made.append(makers[kind](*map(decoded, parts)))
        if isinstance(made[-1], AnyPlan):
            return made[-1]
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"the text of a plan is damaged: {error!r}") from error
    raise ValueError(f"the text holds {made[-1]!r}, not a plan")


def digest(given: AnyPlan) -> str:
    """Names the plan by content, equally in every process."""
    return hashlib.sha256(dumps(given).encode()).hexdigest()[:16]
