"""Rules for ops that read or write at positions which a tensor lists."""

from __future__ import annotations

from typing import Any

import torch

from fuserope.graph.operands import Operand, Site
from fuserope.graph.rules.movement import converted
from fuserope.graph.rules.table import Kind, rule
from fuserope.ir import values
from fuserope.ir.sizes import Size, product
from fuserope.ir.values import Unsupported, Value, viewed


def _positions(index: Operand, size: Size) -> Value:
    if index.fake.dtype not in (torch.int32, torch.int64):
        raise Unsupported("its index is a mask")
    constant = index.read_constant() if isinstance(size, int) else None
    inside = constant and all(0 <= entry < size for entry in viewed(constant).attrs)
    return constant if constant and inside else index.value


def _taken(x: Operand, indices: list[Operand | None], *, wraps: bool) -> Value:
    """`x[indices]`. The first vector makes a dimension; each later one picks from what is left."""
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    if any(index.fake.dim() != 1 for _, index in given):
        raise Unsupported("its index is not a vector of integers")
    vectors = [_positions(index, x.value.shape[dim]) for dim, index in given]
    if len({vector.shape for vector in vectors}) > 1:
        raise Unsupported("it broadcasts one index against another")
    (first, *later), value = (dim for dim, _ in given), x.value
    value = values.take(value, first, values.along(value, first, vectors[0]), wraps=wraps)
    for dim, vector in zip(later, vectors[1:]):
        positions = values.narrow(values.along(value, first, vector), dim, 0, 1)
        value = values.take(value, dim, positions, wraps=wraps)
    value = values.reshape(value, [n for dim, n in enumerate(value.shape) if dim not in later])
    if later and later[-1] - first > len(later):  # indices that are apart come first
        return values.permute(value, sorted(range(len(value.shape)), key=lambda dim: dim != first))
    return value


def _at(x: Operand, dim: int, index: Operand) -> list[Operand | None]:
    return [*[None] * x.axis(dim), index]


@rule(Kind.COPY, "index")
def _index(out: Site, self: Operand, indices: list[Operand | None]) -> Value:
    """Besides vectors, it takes the axes of a grid, as in `x[rows[:, None], columns[None]]`."""
    given = [index for index in indices if index is not None]
    if len(given) < len(indices) or all(index.fake.dim() == 1 for index in given):
        return _taken(self, indices, wraps=True)
    spans = [[d for d in range(-x.fake.dim(), 0) if x.value.shape[d] != 1] for x in given]
    axes, value = [axis for span in spans for axis in span], self.value
    if axes != sorted(set(axes)) or max(map(len, spans)) > 1 or out.fake.is_complex():
        raise Unsupported("its indices are neither vectors nor the axes of a grid")
    for dim, index in enumerate(given):
        vector = values.reshape(_positions(index, value.shape[dim]), [product(index.value.shape)])
        value = values.take(value, dim, values.along(value, dim, vector), wraps=True)
    return values.reshape(value, out.shape)


@rule(Kind.COPY, "index_select")
def _index_select(out: Site, self: Operand, dim: int, index: Operand) -> Value:
    return _taken(self, _at(self, dim, index), wraps=False)


@rule(Kind.COPY, "gather")
def _gather(out: Site, self: Operand, dim: int, index: Operand, **_: Any) -> Value:
    if out.fake.is_complex():
        raise Unsupported("it gathers complex numbers")
    dim = self.axis(dim)
    return values.take(self.value, dim, _positions(index, self.value.shape[dim]), wraps=False)


def _scattered(target: Value, source: Value) -> Any:
    """Where to write and what, which only a tensor outside the region can take.

    Constant channels give the tensor's new content instead, which any can.
    """
    while target.op != "take":
        source, target = values.written(target, target.args[0], source), target.args[0]
    (old, positions), dim = target.args, target.attrs.dim
    listed = viewed(positions)
    if listed.op != "table" or dim != len(old.shape) - 1 or old.op == "take":
        return target, source
    origins = {channel: place for place, channel in enumerate(listed.attrs)}
    if len(origins) < len(listed.attrs):
        raise Unsupported("it writes a channel twice")
    channels = range(old.shape[dim])
    inverse, hit = [origins.get(c, 0) for c in channels], [int(c in origins) for c in channels]
    inverse_table, mask = (
        values.along(old, dim, values.table(x, (len(x),))) for x in (inverse, hit)
    )
    new = values.take(source, dim, inverse_table, wraps=False)
    return new if all(hit) else values.choose(mask, new, old)


@rule(Kind.COPY, "index_copy")
def _index_copy(out: Site, self: Operand, dim: int, index: Operand, source: Operand) -> Any:
    return _scattered(_index_select(out, self, dim, index), source.value)


@rule(Kind.COPY, "index_put")
def _index_put(out: Site, self: Operand, indices: Any, accumulate: bool, **given: Operand) -> Any:
    if accumulate:
        raise Unsupported("it accumulates")
    target = _taken(self, indices, wraps=True)
    return _scattered(target, values.expand(converted(given["values"], out.fake), target.shape))
