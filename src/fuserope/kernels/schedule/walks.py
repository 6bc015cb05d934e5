"""Walks: variables that a tile runs through as one flat range, of any length and a dynamic one."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from fuserope.ir.expr import Expr
from fuserope.ir.index import Affine, Var
from fuserope.ir.sizes import Shape, Size, normal, product
from fuserope.ir.values import toposort

OUTER, REPEATS, DOWN, ALONG = "outer", "repeats", "down", "along"
"""The first two give each program one position. The others are a tile's rows and its columns."""


@dataclass(frozen=True)
class Walk:
    """Its variables are the digits of a position. They are named by it, so equal loads are one."""

    role: str
    extents: Shape
    tile: int
    """How many positions a tile covers."""
    tiles: Size
    start: Any = 0
    stop: Any = None
    """Sizes, or terms that depend on the row. None stands for the end of the variables."""

    @property
    def vars(self) -> tuple[Var, ...]:
        return tuple(Var((self, i), extent) for i, extent in enumerate(self.extents))

    @property
    def end(self) -> Any:
        return product(self.extents) if self.stop is None else self.stop

    @property
    def is_ragged(self) -> bool:
        """Whether a tile may reach outside the range."""
        if isinstance(self.start, Expr) or isinstance(self.end, Expr):
            return True
        return bool(normal(self.end - self.start - self.tile * self.tiles))


def walks_of(variables: Iterable[Var]) -> set[Walk]:
    owners = (var.name[0] for var in variables if isinstance(var.name, tuple))
    return {owner for owner in owners if isinstance(owner, Walk)}


def index_terms(term: Expr) -> list[Expr]:
    """The terms that give a load or a position its run-time indices."""
    return [var.source for coordinate in term.index for var, _ in coordinate.terms if var.source]


def with_indices(terms: Iterable[Expr]) -> list[Expr]:
    """`terms` and all that they need, also for the indices that they read at run time."""
    return toposort(terms, lambda term: [*term.args, *index_terms(term)])


def nested(variables: Sequence[Var], addresses: Iterable[Affine]) -> tuple[Var, ...]:
    """The longest end of `variables` that each of the `addresses` runs through at an even pace."""
    steps, count = [dict(address.terms) for address in addresses], min(len(variables), 1)
    for inner, outer in zip(variables[::-1], variables[-2::-1]):
        if any(normal(x.get(inner, 0) * inner.extent - x.get(outer, 0)) != 0 for x in steps):
            break
        count += 1
    return tuple(variables[len(variables) - count :])
