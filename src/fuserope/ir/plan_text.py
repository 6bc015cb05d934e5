"""Plans as JSON text, which reads back equal in any process. Nothing in it is run as code.

The text is a list of rows. A row names a type and lists its fields, and a field `{"row": n}` stands
for an earlier row, so that a value which is used twice is written once. An op's text also has a
version, and a name that is a checksum of the rest.
"""

from __future__ import annotations

import hashlib
import json
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from functools import lru_cache
from typing import Any

import sympy
import torch

from fuserope.compat.tracing import pytree
from fuserope.ir.plan import Layout, Output, Plan, Write
from fuserope.ir.primitives import PRIMITIVES
from fuserope.ir.sizes import size_of, size_parts
from fuserope.ir.values import Value, intern
from fuserope.ir.verifier import verify_plan

_SIZES = [(int, sympy.Expr)]
_FIELDS: dict[type, dict[str, Any]] = {
    Value: {"args": [Value], "shape": _SIZES, "dtype": torch.dtype},
    Layout: {"shape": _SIZES, "strides": _SIZES, "dtype": torch.dtype, "complex": bool},
    Output: {"value": Value, "layout": Layout},
    Write: {"target": Value, "value": Value},
    Plan: {
        "device": str,
        "inputs": [Layout],
        "numbers": int,
        "symbols": int,
        "outputs": [Output],
        "writes": [Write],
        "kind": str,
    },
}
"""A list stands for a tuple of that type."""
_RECORDS = {kind.__name__: kind for kind in _FIELDS}
_WORD = re.compile(r"[\w .+-]*", re.ASCII)
"""Some strings of a plan become part of a kernel's text, where none of these can call anything."""
VERSION = 1
MAX_BYTES = 2**23
MAX_ROWS = 2**16
MAX_NESTING = 4
"""Of the lists in a row."""
MAX_SIZE_TERMS = 1024
"""Of one size, once it is multiplied out."""
MAX_MAGNITUDE = 2**64
MAX_EXPONENT = 8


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
    """The plan that `dumps` has written. Raises `ValueError` for other text, or past a limit."""
    with _reading(text) as rows:
        return _plan(rows)


def dump_op(given: Plan, nodes: Any = None) -> str:
    """The text of a stored op. `nodes` is further JSON data, which the checksum covers too."""
    head = {
        "version": VERSION,
        "name": _name(given.kind, digest(given) + _digest_of_nodes(nodes)),
        "exact": True,
        "inductor": False,
        **({"nodes": nodes} if nodes else {}),
    }
    return json.dumps({**head, "plan": json.loads(dumps(given))}, separators=(",", ":"))


def load_op(text: str) -> tuple[str, Plan]:
    """The name and the plan that `dump_op` has written. Raises `ValueError`."""
    with _reading(text) as data:
        if data["version"] != VERSION:
            found = f"a stored plan has version {data['version']!r}"
            raise ValueError(f"{found}, and this fuserope reads version {VERSION}")
        found_plan, flags = _plan(data["plan"]), (data["exact"], data["inductor"])
        # Version 1 also hashes which attempt at a kernel gave the op.
        hashed = _digest(json.dumps(data["plan"])) + _digest_of_nodes(data.get("nodes"))
        names = (_name(found_plan.kind, hashed, *flags, *x) for x in ([], ["cautious"], [True]))
        if data["name"] not in names:
            raise ValueError(f"a stored plan is damaged: it is not the one of {data['name']!r}")
        return data["name"], found_plan


def _name(kind: str, hashed: str, exact: bool = True, inductor: bool = False, *attempt: Any) -> str:
    return f"{kind}_{_digest(repr([hashed, False, (), exact, inductor, *attempt]))[:12]}"


def _digest_of_nodes(nodes: Any) -> str:
    return "" if nodes is None else _digest(json.dumps(nodes))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


@contextmanager
def _reading(text: str) -> Iterator[Any]:
    """Gives the JSON data, and turns any sign of damage into a `ValueError`."""
    _limit("length", len(text), MAX_BYTES)
    try:
        yield json.loads(text)
    except (
        LookupError,
        TypeError,
        AttributeError,
        ArithmeticError,
        AssertionError,
        RecursionError,
        json.JSONDecodeError,
    ) as error:
        raise ValueError(f"a stored plan is truncated or damaged: {error!r}") from error


def _limit(what: str, amount: float, most: int) -> None:
    if amount > most:
        raise ValueError(f"a stored plan is past the limit of {most} on its {what}")


def _plan(rows: Sequence[Any]) -> Plan:
    made: list[Any] = []

    def decoded(x: Any, depth: int = 0) -> Any:
        _limit("nesting", depth, MAX_NESTING)
        if isinstance(x, list):
            return tuple(decoded(item, depth + 1) for item in x)
        if isinstance(x, str) and not _WORD.fullmatch(x):
            raise ValueError(f"the text of a plan holds {x!r}, which is no name or number")
        if isinstance(x, int):
            _limit("integers", abs(x), MAX_MAGNITUDE)
        return made[x["row"]] if isinstance(x, dict) else x

    _limit("rows", len(rows), MAX_ROWS)
    makers: dict[str, Any] = {**_RECORDS, "Value": _value, "size": _size, "torch": _dtype}
    for kind, *parts in rows:
        made.append(record := makers[kind](*map(decoded, parts)))
        if is_dataclass(record):
            _check_fields(record)
    if not isinstance(made[-1], Plan):
        raise ValueError("the text of a plan does not end with one")
    verify_plan(made[-1])
    return made[-1]


def _check_fields(record: Any) -> None:
    """Check that each field has its declared type, so that no record can nest itself."""
    for name, kind in _FIELDS[type(record)].items():
        item = getattr(record, name)
        parts, kinds = (item, kind[0]) if isinstance(kind, list) else ([item], kind)
        if isinstance(kind, list) != isinstance(item, tuple) or not all(
            isinstance(x, kinds) for x in parts
        ):
            raise TypeError(f"the {name} of a {type(record).__name__} has another type")
    if isinstance(record, Plan):
        _limit("scalars", max(record.numbers, record.symbols), MAX_ROWS)


def _value(op: str, args: Any, attrs: Any, shape: Any, dtype: Any) -> Value:
    if op not in PRIMITIVES:
        raise ValueError(f"the plan has the unknown primitive {op!r}; a newer fuserope may know it")
    if not all(isinstance(x, int | float | sympy.Expr) for x in pytree.tree_leaves(attrs)):
        raise TypeError(f"an attribute of {op} is no number")
    kind = PRIMITIVES[op].attributes
    typed = kind(*attrs) if hasattr(kind, "_fields") else kind(attrs)
    return intern(Value, op, args, typed, shape, dtype)


def _size(name: str, *args: Any) -> Any:
    """Build a size from its parts. They are checked first, since sympy evaluates as it builds."""
    if not all(isinstance(arg, float if name == "Float" else int | sympy.Basic) for arg in args):
        raise TypeError(f"a size is made of {name} and something that is no number")
    if "Pow" in name or "Shift" in name:
        exponent = args[-1] if isinstance(args[-1], int | sympy.Rational) else math.inf
        _limit("exponents", abs(exponent), MAX_EXPONENT)
    size = size_of(name, *args)
    _limit("terms in a size", _terms(size), MAX_SIZE_TERMS)
    for number in sympy.sympify(size).atoms(sympy.Rational):
        _limit("integers", max(abs(number.p), number.q), MAX_MAGNITUDE)
    return size


def _terms(size: Any) -> int:
    """How many terms `size` has at most, once it is multiplied out."""
    if not getattr(size, "args", ()):
        return 1
    parts = list(map(_terms, size.args))
    if size.is_Pow or "Pow" in type(size).__name__:
        return int((parts[0] + 1) ** abs(size.args[1]))
    return 1 + (math.prod(parts) if size.is_Mul else sum(parts))


def _dtype(name: str) -> torch.dtype:
    if not isinstance(dtype := getattr(torch, name), torch.dtype):
        raise TypeError(f"torch.{name} is no dtype")
    return dtype


@lru_cache(maxsize=256)
def digest(given: Plan) -> str:
    """Names the plan by content, equally in every process."""
    return _digest(dumps(given))
