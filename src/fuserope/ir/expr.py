"""Scalar expressions: what one element of a value is.

The only simplifications are those that keep every bit, signed zeros included.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from fuserope.ir.attributes import Constant
from fuserope.ir.index import Affine, Index, Var
from fuserope.ir.values import intern


class Access(NamedTuple):
    """The attributes of a `load`."""

    slot: int
    at: Index


class Position(NamedTuple):
    """The attributes of a term that is an index: a `position`, or an entry that is `known`."""

    at: Affine


@dataclass(frozen=True, eq=False, repr=False)
class Expr:
    """Arithmetic rounds to `dtype`, which its operands have too."""

    op: str
    args: tuple[Expr, ...]
    attrs: Any
    dtype: torch.dtype
    binds: frozenset[Var]
    """The variables that this node sums over."""

    vars: frozenset[Var] = field(init=False)

    def __post_init__(self) -> None:
        free = frozenset[Var]().union(*(part.vars for part in self.index or self.args))
        object.__setattr__(self, "vars", free - self.binds)

    @property
    def index(self) -> Index:
        """The coordinates of a `load` or a `position`. Other terms have none."""
        return self.attrs.at if self.op == "load" else self.attrs if self.op == "position" else ()

    def __repr__(self) -> str:
        return f"{self.op}{list(self.attrs) or ''}"


def node(
    op: str,
    args: Sequence[Expr],
    dtype: torch.dtype,
    attrs: tuple = (),
    binds: Iterable[Var] = (),
) -> Expr:
    return intern(Expr, op, tuple(args), attrs, dtype, frozenset(binds))


def load(slot: int, index: Index, dtype: torch.dtype) -> Expr:
    return node("load", (), dtype, Access(slot, index))


def number(value: float, dtype: torch.dtype) -> Expr:
    return node("number", (), dtype, Constant(_rounded(value, repr(value), dtype)))


@functools.lru_cache(maxsize=4096)
def _rounded(value: float, text: str, dtype: torch.dtype) -> float:
    """`value` rounded to `dtype`. `text` keeps 0.0 and -0.0 apart in the cache."""
    return torch.tensor(value, dtype=dtype, device="cpu").item()


def cast(x: Expr, dtype: torch.dtype) -> Expr:
    if x.dtype == dtype:
        return x
    if x.op == "nothing":
        return node("nothing", (), dtype)
    if x.op == "number":
        return number(x.attrs.number, dtype)
    if x.op == "neg" and x.dtype.is_floating_point and dtype.is_floating_point:
        return neg(cast(x.args[0], dtype))
    if x.op == "cast" and _is_lossless(x.args[0].dtype, x.dtype):
        return cast(x.args[0], dtype)
    if dtype.itemsize == 2 and x.dtype != torch.float32:
        x = cast(x, torch.float32)  # ATen converts to and between 16-bit types through float
    return node("cast", (x,), dtype)


def neg(x: Expr) -> Expr:
    if x.op == "number":
        return number(-x.attrs.number, x.dtype)
    return x if x.op == "nothing" else x.args[0] if x.op == "neg" else node("neg", (x,), x.dtype)


def add(a: Expr, b: Expr) -> Expr:
    if a.op == "nothing" or b.op == "nothing":
        return b if a.op == "nothing" else a
    if b.op == "neg":
        return node("sub", (a, b.args[0]), a.dtype)
    return node("sub", (b, a.args[0]), a.dtype) if a.op == "neg" else node("add", (a, b), a.dtype)


def sub(a: Expr, b: Expr) -> Expr:
    return add(a, neg(b))


def mul(a: Expr, b: Expr) -> Expr:
    for x, other in ((a, b), (b, a)):
        if x.op == "nothing":
            return x
        if x.op == "neg":
            return neg(mul(x.args[0], other))
        if x.op == "number" and abs(x.attrs.number) == 1:
            return other if x.attrs.number == 1 else neg(other)
    return node("mul", (a, b), a.dtype)


def div(a: Expr, b: Expr) -> Expr:
    if a.op == b.op == "number" and b.attrs.number:
        return number(a.attrs.number / b.attrs.number, a.dtype)
    return a if a.op == "nothing" else node("div", (a, b), a.dtype)


def fma(a: Expr, b: Expr, c: Expr) -> Expr:
    return node("fma", (a, b, c), a.dtype)


def select(condition: Expr, chosen: Expr, otherwise: Expr) -> Expr:
    if condition.op == "number":
        return chosen if condition.attrs.number else otherwise
    return node("select", (condition, chosen, otherwise), chosen.dtype)


def _is_lossless(source: torch.dtype, target: torch.dtype) -> bool:
    floats = source.is_floating_point and target.is_floating_point
    return floats and source.itemsize < target.itemsize
