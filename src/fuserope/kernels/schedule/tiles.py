"""Sections whose tile lies on walks: statistics that need loops, transpositions, dynamic rows."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from fuserope.ir import index
from fuserope.ir.attributes import WARP, WELFORD
from fuserope.ir.expr import Expr
from fuserope.ir.index import Affine, Box, Var
from fuserope.ir.plan import MAX_WIDTH, Layout
from fuserope.ir.sizes import Hints, Size, next_power_of_two, product
from fuserope.ir.values import Value, is_product, row_length
from fuserope.kernels.schedule.loops import needs_loops
from fuserope.kernels.schedule.walks import nested, with_indices
from fuserope.kernels.schedule.wide_rows import FEW_ROWS

MIN_ELEMENTS = 2**14
"""Of a pointwise piece that gets walks. A smaller one is bound by its launch."""
SQUARE = 64
"""The side of a tile that is transposed."""
STREAMING = 1024
"""The elements of any other pointwise tile."""
_SEVERAL = 3
"""So many operands for each channel are worth sharing, while no more tensors fill the registers."""


class Axes(NamedTuple):
    """How the variables of a piece lie in its tile."""

    outer: tuple[Var, ...]
    down: tuple[Var, ...]
    along: tuple[Var, ...]
    square: bool = False
    """Whether the tile needs many rows: to transpose, or to share what belongs to a channel."""
    repeats: tuple[Var, ...] = ()
    """Like `outer`, but the transposed load does not depend on them, so they change fastest."""
    products: frozenset[Value] = frozenset()
    """The matrix products whose rows go `down`, and whose columns go `along`."""

    @property
    def rows(self) -> tuple[Var, ...]:
        return *self.outer, *self.repeats, *self.down


def axes_of(
    term: Expr, store: Affine, box: Box, layouts: Sequence[Layout], hints: Hints
) -> Axes | None:
    """The axes of a piece's tile, or None if lanes serve it. `store` is the address it writes."""
    parts = with_indices([term])
    loads = [index.dot(x.attrs.at, layouts[x.attrs.slot].strides) for x in parts if x.op == "load"]
    statistics = [part for part in parts if part.op == "statistic"]
    if products := [x.attrs for x in statistics if is_product(x.attrs.reduction)]:
        tied = frozenset[Var]().union(*(x.at[0].vars for x in products))
        down, along = (tuple(v for v in box.vars if (v in tied) == side) for side in (True, False))
        return Axes((), down, along, products=frozenset(x.reduction for x in products))
    if any(needs_loops(x.attrs.reduction) for x in statistics):
        tied = frozenset[Var]().union(*(x.vars for x in statistics))
        rows = tuple(var for var in box.vars if var in tied)
        across = any(_is_across(x.attrs.reduction) for x in statistics)
        down = nested(rows, loads) if across else rows
        free = tuple(var for var in box.vars if var not in tied)
        tall = across and any(dict(x.terms).get(var) == 1 for x in loads for var in down)
        return Axes(rows[: len(rows) - len(down)], down, free, tall)
    if (
        statistics
        or _count(box.vars, hints) < MIN_ELEMENTS
        or dict(store.terms).get(box.vars[-1]) != 1
    ):
        return None
    along = nested(box.vars, [store, *loads])
    rows = box.vars[: len(box.vars) - len(along)]
    for load in sorted(loads, key=lambda x: -_count(x.vars & set(box.vars), hints)):
        steps = dict(load.terms)
        ranked = sorted(filter(steps.get, rows), key=lambda var: -abs(hints.of(steps[var])))
        if ranked and steps[ranked[-1]] == 1 and steps.get(along[-1]):
            down = nested(ranked, [load])
            repeats = tuple(var for var in rows if var not in steps)
            return Axes(
                tuple(v for v in rows if v not in down + repeats), down, along, True, repeats
            )
    parameters = sum(bool(x.vars) and x.vars <= set(along) for x in loads)
    if rows and len(loads) - parameters <= _SEVERAL <= parameters:
        return Axes((), rows, along, True)
    last = along[-1].extent
    awkward = not isinstance(last, int) or (last % 8 and len(along) > 1)
    return Axes((), rows, along) if awkward else None


def _is_across(reduction: Value) -> bool:
    return getattr(reduction.attrs.order, "across", False)


def _count(variables: Sequence[Var] | frozenset[Var], hints: Hints) -> int:
    return hints.of(product(var.extent for var in variables))


class TileShape(NamedTuple):
    height: int
    width: int
    """At most. A row that needs several tiles gets `looped` ones."""
    warps: int
    looped: int = 0
    stages: int = 1
    """How many turns of a loop are in flight."""

    def width_for(self, hints: Hints, length: Size) -> int:
        """A dynamic length keeps its tile within a factor of two, by an assumption."""
        wanted = next_power_of_two(hints.of(length))
        if hints.less(self.width, length):
            return self.looped or self.width
        if isinstance(length, int):
            return wanted
        return wanted if hints.less(max(wanted // 2, SQUARE), length) else min(SQUARE, self.width)


def tile_shape(axes: Axes, reductions: Sequence[Value], hints: Hints) -> TileShape:
    size = partial(_count, hints=hints)
    fixed = all(isinstance(var.extent, int) for var in axes.down)
    tallest = next_power_of_two(size(axes.down)) if fixed else STREAMING
    if not reductions:
        elements = SQUARE * SQUARE if axes.square else STREAMING
        widest = elements // min(tallest, SQUARE) if axes.square else elements
        width = _least_padding(size(axes.along), widest, SQUARE if axes.square else 256)
        return TileShape(min(elements // width, tallest), width, 4)
    length = max(hints.of(row_length(x)) for x in reductions)
    resident = next_power_of_two(length)
    if any(map(_is_across, reductions)):
        width = min(resident, 32 if axes.square else 128)
        looped = _least_padding(length, width, 32)
        return TileShape(
            min(4096 // (looped if length > width else width), tallest), width, 4, looped
        )
    if orders := [x.attrs.order for x in reductions if x.attrs.combiner in WELFORD]:
        # Each step waits for the last, so a thread does one of ATen's, and loads run ahead.
        threads, vector = max((order.threads, order.vector) for order in orders)
        return TileShape(1, threads * max(16, 8 * vector), max(threads // WARP, 1), stages=3)
    if length <= MAX_WIDTH:
        height = min(max(512 // resident, 1), tallest)
        return TileShape(height, MAX_WIDTH, max(resident // 1024, 1), 8192)
    few = size(axes.rows) <= FEW_ROWS // 4
    return TileShape(1, MAX_WIDTH, 16 if few else 8, 8192, stages=3)


def _least_padding(length: int, widest: int, narrowest: int) -> int:
    """The widest tile that wastes at most an eighth of its lanes on a row, or else a narrow one."""
    width = min(widest, next_power_of_two(length))
    while width > narrowest and -length % width > length // 8:
        width //= 2
    return width
