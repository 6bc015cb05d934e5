"""Decides whether a value is a rotation of a tensor x, and says how in words.

Roundings aside, each element must be `a * x[i] + b * x[j]`, where `a` and `b` do not read x, and
the pairs `(i, j)` must be disjoint. This only decides whether to fuse: what the kernel computes is
the model's own expression either way.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

from fuserope.ir import index
from fuserope.ir.elements import Evaluator
from fuserope.ir.expr import Expr
from fuserope.ir.index import Box, Index
from fuserope.ir.primitives import formulas
from fuserope.ir.printer import dtype_name
from fuserope.ir.sizes import Hints
from fuserope.ir.values import Unsupported, Value, toposort


@dataclass(frozen=True)
class Proof:
    dim: int
    """The dimension of x along which channels are paired."""
    pairs: frozenset[tuple[int, int]] | None
    """None if the partners are read from a tensor at run time."""
    gives_both: bool
    """Whether it gives both results of each pair. One line of a two-line form does not."""
    formula: str


@dataclass(frozen=True)
class Refutation:
    why: str
    crosses_channels: bool = False
    """Whether it is shaped like a rotation, and mixes different channels of the last dimension."""


@functools.lru_cache(maxsize=256)
def prove(value: Value, x: Value) -> Proof | Refutation | None:
    """Prove that `value` rotates `x`, at static shapes. None if it is no sum of two products."""
    expanded = formulas.expand_all(value)
    try:
        pieces = Evaluator(Hints(()), "cuda").pieces(expanded, Box.covering("at", value.shape))
    except Unsupported as problem:
        return Refutation(str(problem))
    reads = [_partners(element, x.attrs.slot) for _, element in pieces]
    if not all(reads):
        return None
    partners = [read for read in reads if read]
    dims = {d for i, j in partners for d in range(len(x.shape)) if i[d] != j[d]}
    last = dims == {len(x.shape) - 1}
    if any(i == j for i, j in partners):
        return Refutation("both products read the same channel", last)
    if len(dims) > 1:
        return Refutation("the two products differ in more than the channel that they read")
    (dim,) = dims
    formula = _written(pieces[0][1], x.attrs.slot, partners[0])
    if any(var.source for pair in partners for at in pair for var, _ in at[dim].terms):
        return Proof(dim, None, True, formula) if last else None
    pairs = {
        (min(both), max(both))
        for i, j in partners
        for point in index.points(i[dim].vars | j[dim].vars)
        for both in [(i[dim].at(point), j[dim].at(point))]
    }
    seen: dict[int, int] = {}
    for low, high in sorted(pairs):
        for channel, partner in ((low, high), (high, low)):
            if channel == partner:
                return Refutation(f"both products read channel {channel}", last)
            if seen.setdefault(channel, partner) != partner:
                paired = f"channel {channel} is paired with both {seen[channel]} and {partner}"
                return Refutation(f"{paired}, along dimension {dim - len(x.shape)}", last)
    others = [{v for d, c in enumerate(i) if d != dim for v in c.vars} for i, _ in partners]
    rows = max(math.prod(var.extent for var in variables) for variables in others)
    results, read = math.prod(value.shape), 2 * len(pairs) * rows
    if len(pairs) == 1 and results > read:
        return None  # x holds the two weights of a sum, as in `x[0] * a + x[1] * b`
    return Proof(dim, frozenset(pairs), results >= read, formula)


def _is_zero(term: Expr) -> bool:
    """Whether `term` is zero for finite inputs."""
    if term.op in ("cast", "neg", "add", "sub", "mul"):
        return (any if term.op == "mul" else all)(map(_is_zero, term.args))
    return term.op == "number" and term.attrs.number == 0


def _bare(term: Expr) -> Expr:
    """`term` without its signs, roundings and added zeros."""
    while term.op in ("cast", "neg", "add", "sub"):
        if len(parts := [arg for arg in term.args if not _is_zero(arg)]) != 1:
            break
        (term,) = parts
    return term


def _factors(term: Expr) -> list[Expr]:
    term = _bare(term)
    return [f for arg in term.args for f in _factors(arg)] if term.op == "mul" else [term]


def _products(term: Expr) -> list[list[Expr]]:
    term = _bare(term)
    if term.op in ("add", "sub"):
        return [product for arg in term.args for product in _products(arg)]
    if term.op == "fma":
        return [_factors(term.args[0]) + _factors(term.args[1]), *_products(term.args[2])]
    return [] if _is_zero(term) else [_factors(term)]


def _is_short(element: Expr) -> bool:
    """Whether `element` is small even as a tree: repeated `x = x * x` has few nodes, many paths."""
    lengths: dict[Expr, int] = {}
    for term in toposort([element]):
        lengths[term] = 1 + sum(lengths[arg] for arg in term.args)
    return len(lengths) <= 64 and lengths[element] <= 4096


def _partners(element: Expr, slot: int) -> tuple[Index, Index] | None:
    """Where the two products read x."""

    def is_x(term: Expr) -> bool:
        return term.op == "load" and term.attrs.slot == slot

    if not _is_short(element) or len(products := _products(element)) != 2:
        return None
    found = []
    for factors in products:
        reads = [factor for factor in factors if is_x(factor)]
        rest = toposort(factor for factor in factors if not is_x(factor))
        if len(reads) != 1 or any(map(is_x, rest)):
            return None
        found.append((reads[0].attrs.at, any(term.op == "load" for term in rest)))
    return (found[0][0], found[1][0]) if found[0][1] and found[1][1] else None


def _written(element: Expr, slot: int, partners: tuple[Index, Index]) -> str:
    """The formula of one result, with each rounding's dtype. Letters from `a` on are the tables."""
    names: dict[Expr, str] = {}

    def text(term: Expr) -> str:
        if term.op == "load" and term.attrs.slot == slot:
            return "x[i]" if term.attrs.at == partners[0] else "x[j]"
        if term.op == "load":
            return names.setdefault(term, chr(ord("a") + len(names)))
        if term.op == "number":
            return f"{term.attrs.number:g}"
        args = [text(arg) for arg in term.args]
        if term.op == "neg":
            return f"-{args[0]}"
        if term.op == "cast" and term.dtype.itemsize > term.args[0].dtype.itemsize:
            return args[0]
        shapes = {"add": "{} + {}", "sub": "{} - {}", "mul": "{} * {}", "fma": "{} * {} + {}"}
        return f"{dtype_name(term.dtype)}({shapes.get(term.op, '{}').format(*args or ['s'])})"

    return text(element)
