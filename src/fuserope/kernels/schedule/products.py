"""The schedule of a matrix product of few rows, with the work before and after it.

A program holds all rows and a few columns of the result. It computes the left factor itself, one
tile at a time, while it streams its part of the weight. All slices share one loop.
From Hopper on, plain weights go through `rings` instead.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import NamedTuple

import torch

from fuserope.ir import expr
from fuserope.ir.expr import Expr
from fuserope.ir.index import Affine, Index
from fuserope.ir.sizes import Hints, Size, ceil_divide, next_power_of_two, product
from fuserope.ir.values import Unsupported, Value, is_product, row_length
from fuserope.kernels.schedule.loops import WalkEvaluator, padded, position
from fuserope.kernels.schedule.tiles import TileShape
from fuserope.kernels.schedule.walks import ALONG, Walk

WEIGHT = "weight"
"""The role of the result's columns within a weight, where they are the rows of a tile."""
PREFETCHED = 2**23
"""Up to so many weights of one launch are bound by latency, and gain from being in the L2 cache."""
_MANY_COLUMNS = 6144
"""From here on, wide tiles still give every multiprocessor a program or more."""
_SHARED_BYTES = 96 * 1024
_RESIDENT = 4096
"""The elements of the tile for a statistic of the left factor."""


class Dot(NamedTuple):
    """The attributes of a `dot`: one slice's sum. It takes its place, and two factors."""

    walk: Walk
    columns: Walk
    prefetched: bool


def product_tile(products: Sequence[Value], launch: Sequence[Value], hints: Hints) -> TileShape:
    """For the `products` of one section, among those of its `launch`."""
    height, chains = height_of(products, hints), sum(x.attrs.order.count for x in products)
    streams = weight_count(launch, hints) > PREFETCHED
    width, looped, stages = 16, 256, 3 if streams or height >= 8 else 5
    if streams and chains <= 2 and hints.of(sum(map(column_count, launch))) >= _MANY_COLUMNS:
        width, looped, stages = 32, 128, 4
    while looped > 32 and 2 * chains * (stages - 1) * (width + height) * looped > _SHARED_BYTES:
        looped, stages = (looped, stages - 1) if stages > 3 else (looped // 2, stages)
    return TileShape(height, width, 2, looped, stages)


def height_of(products: Sequence[Value], hints: Hints) -> int:
    rows, height = products[0].shape[0], 1
    while not any(map(_is_batched, products)) and hints.less(height, rows):
        height *= 2
    return height


def _is_batched(value: Value) -> bool:
    """Whether each row has a weight of its own, so that a program holds only one."""
    return value.args[0].args[1].op != "expand"


def column_count(value: Value) -> Size:
    return value.shape[1] * (value.shape[0] if _is_batched(value) else 1)


def weight_count(products: Sequence[Value], hints: Hints) -> int:
    return hints.of(sum(column_count(x) * row_length(x) for x in products))


class ProductEvaluator(WalkEvaluator):
    """`columns` is the walk along the result's. Unless `tile` loops, a slice is one tile."""

    def __init__(
        self, hints: Hints, device: str, tile: TileShape, columns: Walk, launch: Sequence[Value]
    ) -> None:
        rows = TileShape(tile.height, _RESIDENT // tile.height, tile.warps)
        super().__init__(hints, device, partial(rows.width_for, hints))
        self.tile, self.columns = tile, columns
        self.prefetched = weight_count(launch, hints) <= PREFETCHED

    def reduction(self, value: Value, at: Index) -> Expr:
        if not is_product(value):
            return super().reduction(value, at)
        if not at[0].vars.isdisjoint(self.columns.vars) or at[1].vars - set(self.columns.vars):
            raise Unsupported("the result of a product is not used by rows and columns")
        row, order = self.row(value, at), value.attrs.order
        extents, columns = tuple(var.extent for var in row.vars), replace(self.columns, role=WEIGHT)
        row = row.renamed(dict(zip(self.columns.vars, columns.vars)))
        place = position(sum(map(Affine.of, at[0].vars | at[1].vars), Affine()))
        bounds = order.bounds(product(extents)) if order.count > 1 else [(0, product(extents))]
        tile = self.tile.looped or _whole(bounds[0][1])
        turns, sums = ceil_divide(bounds[0][1], tile), []
        for start, stop in bounds:
            walk = Walk(ALONG, extents, tile, turns, start, stop)
            index = row.renamed(dict(zip(row.vars, walk.vars))).index
            factors = (self._factor(x, index, walk, order.dtype) for x in value.args[0].args)
            about, binds = Dot(walk, columns, self.prefetched), (*walk.vars, *columns.vars)
            sums.append(expr.node("dot", (place, *factors), value.dtype, about, binds))
        return reduce(expr.add, sums)

    def _factor(self, value: Value, at: Index, walk: Walk, dtype: torch.dtype) -> Expr:
        """Zero past the slice's end. A load pads itself, and goes straight to shared memory."""
        term = expr.cast(self.element(value, at), dtype)
        plain = term.op == "load" and not term.vars.isdisjoint(walk.vars)
        return term if plain else padded(walk, term, expr.number(0, dtype))


def _whole(length: Size) -> int:
    if not isinstance(length, int):
        raise Unsupported("the length of its sum is dynamic")
    return max(next_power_of_two(length), 32)
