"""Affine indices over boxes, and the splitting of a box until every index in it is affine.

A `cat`, a strided write or a reshape makes an element's source depend on where the element is.
Instead of emitting a condition, the evaluator raises `Split`, and `pieces` tries again on smaller
boxes. What comes out is straight-line code with strided loads: rotate-half becomes two boxes of
half a head, and a `cat` of two streams becomes two ranges of tokens.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from fuserope.ir.sizes import Hints, Shape, Size, normal, quotient
from fuserope.ir.values import Unsupported, Value

T = TypeVar("T")
MAX_PIECES = 64


@dataclass(frozen=True)
class Var:
    """Takes the values 0 to `extent - 1`."""

    name: Hashable
    extent: Size
    source: Any = None
    """For an index that is read from a tensor at run time, the expression that reads it."""


@dataclass(frozen=True)
class Affine:
    constant: Size = 0
    terms: frozenset[tuple[Var, Size]] = frozenset()

    @staticmethod
    def of(var: Var) -> Affine:
        return Affine() if var.extent == 1 and not var.source else Affine(0, frozenset({(var, 1)}))

    @property
    def vars(self) -> frozenset[Var]:
        """The variables that it depends on, also through a run-time index."""
        return frozenset().union(*(v.source.vars if v.source else {v} for v, _ in self.terms))

    def __add__(self, other: Affine | Size) -> Affine:
        if not isinstance(other, Affine):
            return Affine(normal(self.constant + other), self.terms)
        terms = dict(self.terms)
        for var, step in other.terms:
            terms[var] = normal(terms.get(var, 0) + step)
        kept = frozenset((var, step) for var, step in terms.items() if step != 0)
        return Affine(normal(self.constant + other.constant), kept)

    def __mul__(self, factor: Size) -> Affine:
        if factor == 0:
            return Affine()
        terms = frozenset((var, normal(step * factor)) for var, step in self.terms)
        return Affine(normal(self.constant * factor), terms)

    def substitute(self, replacements: Mapping[Var, Affine]) -> Affine:
        kept = frozenset((var, step) for var, step in self.terms if var not in replacements)
        new = (replacements[var] * step for var, step in self.terms if var in replacements)
        return sum(new, Affine(self.constant, kept))

    def bounds(self, hints: Hints) -> tuple[Size, Size]:
        """The least and the greatest value."""
        low = high = self.constant
        for var, step in self.terms:
            if hints.of(step) < 0:
                low = normal(low + step * (var.extent - 1))
            else:
                high = normal(high + step * (var.extent - 1))
        return low, high

    def at(self, point: Mapping[Var, int]) -> int:
        return int(self.constant + sum(step * point[var] for var, step in self.terms))


Index = tuple[Affine, ...]


def dot(index: Iterable[Affine], strides: Iterable[Size]) -> Affine:
    return sum((coordinate * stride for coordinate, stride in zip(index, strides)), Affine())


def points(variables: Iterable[Var]) -> list[dict[Var, int]]:
    """Every assignment of variables with static extents."""
    order = list(variables)
    return [dict(zip(order, at)) for at in itertools.product(*(range(v.extent) for v in order))]


class Split(Exception):
    """Asks for `var` to be cut in two at `amount`, or with `factor` to become two digits."""

    value: Value | None = None
    """The value whose element asks for it."""

    def __init__(self, var: Var, amount: Size, *, factor: bool = False) -> None:
        if var.source:
            raise Unsupported("an index known only at run time selects between sources")
        self.var, self.amount, self.factor = var, amount, factor


@dataclass(frozen=True)
class Box:
    """The elements `index`, for all values of `vars`, which are listed outermost first."""

    vars: tuple[Var, ...]
    index: Index

    @staticmethod
    def covering(name: str, shape: Shape, order: Sequence[int] | None = None) -> Box:
        variables = [Var((name, dim), size) for dim, size in enumerate(shape)]
        ordered = variables if order is None else [variables[dim] for dim in order]
        return Box(tuple(v for v in ordered if v.extent != 1), tuple(map(Affine.of, variables)))

    def split(self, request: Split) -> list[Box]:
        var, amount = request.var, request.amount
        if request.factor:
            outer = Var((var.name, "outer"), quotient(var.extent, amount))
            inner = Var((var.name, "inner"), amount)
            return [self._with(var, Affine.of(outer) * amount + Affine.of(inner), outer, inner)]
        first, rest = Var(var.name, amount), Var(var.name, normal(var.extent - amount))
        return [
            self._with(var, Affine.of(first), first),
            self._with(var, Affine.of(rest) + amount, rest),
        ]

    def renamed(self, new: Mapping[Var, Var]) -> Box:
        replacements = {old: Affine.of(var) for old, var in new.items()}
        index = tuple(coordinate.substitute(replacements) for coordinate in self.index)
        return Box(tuple(new.get(var, var) for var in self.vars), index)

    def _with(self, old: Var, replacement: Affine, *new: Var) -> Box:
        at = self.vars.index(old)
        variables = (*self.vars[:at], *(v for v in new if v.extent != 1), *self.vars[at + 1 :])
        return Box(variables, tuple(c.substitute({old: replacement}) for c in self.index))


def pieces(box: Box, evaluate: Callable[[Box], T]) -> list[tuple[Box, T]]:
    """Cover `box` with boxes on which `evaluate` succeeds. Splits of other variables propagate."""
    done: list[tuple[Box, T]] = []
    pending = [box]
    while pending:
        box = pending.pop()
        try:
            done.append((box, evaluate(box)))
        except Split as request:
            if request.var not in box.vars:
                raise
            pending += reversed(box.split(request))
            if len(done) + len(pending) > MAX_PIECES:
                why = f"it needs over {MAX_PIECES} strided pieces"
                raise Unsupported(why, request.value) from None
    return done


def _coarsest(x: Affine, hints: Hints) -> tuple[Var, Size]:
    return max(x.terms, key=lambda term: (abs(hints.of(term[1])), repr(term[0].name)))


def less(x: Affine, bound: Size, hints: Hints) -> bool:
    """Whether `x < bound` on the whole box. Raises `Split` if that varies."""
    low, high = x.bounds(hints)
    if hints.less(high, bound):
        return True
    if not hints.less(low, bound):
        return False
    var, step = _coarsest(x, hints)
    size = step if hints.of(step) > 0 else -step
    # How many values of `var` lie wholly below the bound.
    room = normal(bound - high + size * (var.extent - 1))
    if isinstance(room, int) and isinstance(size, int):
        below: Size | None = max(-(-room // size), 1)
    elif (below := quotient(normal(bound - low), size)) is None:
        raise Unsupported("a boundary does not fall between two rows")
    if not hints.less(below, var.extent):
        raise Unsupported("a boundary does not fall between two rows")
    raise Split(var, below if hints.of(step) > 0 else normal(var.extent - below))


def divide(x: Affine, divisor: Size, hints: Hints) -> tuple[Affine, Affine]:
    """`divmod` on the whole box. Raises `Split` until both results are affine."""
    ratios = {var: quotient(step, divisor) for var, step in x.terms}
    divided = Affine(0, frozenset((var, step) for var, step in ratios.items() if step is not None))
    rest = Affine(x.constant, frozenset(term for term in x.terms if ratios[term[0]] is None))
    low, high = rest.bounds(hints)
    carry = quotient(low, divisor)
    if carry is None:
        carry = hints.of(low) // hints.of(divisor)
    shift = normal(carry * divisor)
    if hints.less(low, shift) or not hints.less(low, shift + divisor):
        raise Unsupported("a reshape has sizes that do not divide each other")
    rest += -shift
    if not hints.less(high, shift + divisor):
        var, step = _coarsest(rest, hints)
        if isinstance(step, int) and isinstance(divisor, int):
            period: Size | None = divisor // math.gcd(divisor, step)
        elif (period := quotient(divisor, step if hints.of(step) > 0 else -step)) is None:
            raise Unsupported("a reshape has sizes that do not divide each other")
        if hints.less(period, var.extent):
            if quotient(var.extent, period) is not None:
                raise Split(var, period, factor=True)
            if not (isinstance(var.extent, int) and isinstance(period, int)):
                raise Unsupported("a reshape has sizes that do not divide each other")
            raise Split(var, var.extent - var.extent % period)
        less(rest, divisor, hints)
    return divided + carry, rest


def fixed(x: Affine, hints: Hints) -> Size:
    """The one value of `x`. Raises `Split` while it has several."""
    if not x.terms:
        return x.constant
    var, _ = _coarsest(x, hints)
    if not isinstance(var.extent, int):
        raise Unsupported("a choice depends on a position along a dynamic dimension")
    raise Split(var, 1)


def look_up(entries: Sequence[int], x: Affine) -> Affine:
    """`entries[x]` as an affine function. Raises `Split` where the entries are not one."""
    variables = sorted((var for var, _ in x.terms), key=lambda var: repr(var.name))
    if not all(isinstance(var.extent, int) and not var.source for var in variables):
        raise Unsupported("a constant is indexed by a dynamic position")
    origin = dict.fromkeys(variables, 0)
    line = Affine(entries[x.at(origin)])
    for var in variables:
        along = [entries[x.at(origin | {var: i})] for i in range(var.extent)]
        slope = along[1] - along[0]
        bend = next((i for i, entry in enumerate(along) if entry != along[0] + i * slope), None)
        if bend is not None:
            raise Split(var, bend, factor=var.extent % bend == 0)
        line += Affine.of(var) * slope
    if any(entries[x.at(point)] != line.at(point) for point in points(variables)):
        raise Split(min(variables, key=lambda var: var.extent), 1)
    return line
