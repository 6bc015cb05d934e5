"""Rules for masks and positions: comparisons, selection, counting and integer arithmetic."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from fuserope.graph.operands import Operand, Site, concrete
from fuserope.graph.rules.movement import constant
from fuserope.graph.rules.table import Kind, rule
from fuserope.ir import values
from fuserope.ir.primitives.logic import BITWISE, COMPARISONS
from fuserope.ir.values import Unsupported, Value, cast, pointwise

_EXACT_IN_FLOAT32 = 2**24


def _operand(out: Site, x: Any, dtype: torch.dtype) -> Value:
    """A tensor or a scalar, in `dtype` and in the shape of the result."""
    if dtype.is_complex or out.fake.is_complex():
        raise Unsupported("it has complex operands")
    if isinstance(x, Operand):
        return values.expand(cast(x.value, dtype), out.shape)
    return constant(out, x, out.shape, dtype)


def _common(out: Site, *operands: Any) -> list[Value]:
    dtype = torch.result_type(
        *(x.fake if isinstance(x, Operand) else concrete(x) for x in operands)
    )
    return [_operand(out, x, dtype) for x in operands]


def _compare(op: str, out: Site, self: Operand, other: Any) -> Value:
    a, b = (cast(x, torch.int32) if x.dtype == torch.bool else x for x in _common(out, self, other))
    return cast(values.compare(op, a, b), out.dtype)


def _bitwise(op: str, out: Site, self: Any, other: Any) -> Value:
    return cast(pointwise(op, *_common(out, self, other)), out.dtype)


def _logical(op: str, out: Site, self: Operand, other: Any = True) -> Value:
    return cast(pointwise(op, *(_operand(out, x, torch.bool) for x in (self, other))), out.dtype)


for _op in COMPARISONS:
    rule(Kind.LOGIC, _op)(partial(_compare, _op))
for _op in BITWISE:
    rule(Kind.LOGIC, _op)(partial(_bitwise, _op))
    rule(Kind.LOGIC, _op.replace("bitwise", "logical"))(partial(_logical, _op))
rule(Kind.LOGIC, "logical_not")(partial(_logical, "bitwise_xor"))


@rule(Kind.LOGIC, "bitwise_not")
def _not(out: Site, self: Operand) -> Value:
    return _bitwise("bitwise_xor", out, self, True if out.dtype == torch.bool else -1)


def by_divisor(op: str, out: Site, self: Any, other: Any) -> Value:
    if out.dtype.is_floating_point or type(other) is not int or other <= 0:
        raise Unsupported("it does not divide integers by a fixed positive number")
    return pointwise(op, *(_operand(out, x, out.dtype) for x in (self, other)))


for _op in ("floor_divide", "remainder"):
    rule(Kind.LOGIC, _op)(partial(by_divisor, _op))


@rule(Kind.JOIN, "where")
def _where(out: Site, condition: Operand, self: Operand, other: Operand) -> Value:
    """A selection. With a constant mask it only joins two tensors, and costs no code."""
    mask = condition.read_constant() if self.fake.dim() and other.fake.dim() else None
    branches = [_operand(out, x, out.dtype) for x in (self, other)]
    if mask is None:
        return values.select(_operand(out, condition, torch.bool), *branches)
    return values.choose(values.expand(mask, out.shape), *branches)


@rule(Kind.LOGIC, "masked_fill")
def _masked_fill(out: Site, self: Operand, mask: Operand, value: Any) -> Value:
    branches = (_operand(out, x, out.dtype) for x in (value, self))
    return values.select(_operand(out, mask, torch.bool), *branches)


def _triangle(op: str, out: Site, self: Operand, diagonal: Any) -> Value:
    rows, columns = map(values.iota, out.shape[-2:])
    rows = pointwise("add", values.reshape(rows, (*rows.shape, 1)), out.number(diagonal))
    kept = values.compare(op, *(values.expand(x, out.shape) for x in (columns, rows)))
    return values.select(kept, *(_operand(out, x, out.dtype) for x in (self, 0)))


rule(Kind.LOGIC, "tril")(partial(_triangle, "le"))
rule(Kind.LOGIC, "triu")(partial(_triangle, "ge"))


@rule(Kind.LOGIC, "arange")
def _arange(out: Site, end: Any, start: Any = 0, step: Any = 1, **_: Any) -> Value:
    if not all(isinstance(x, (int, torch.SymInt)) for x in (start, step)):
        raise Unsupported("its start or its step is not an integer")
    if out.dtype.is_floating_point:
        fixed = all(isinstance(x, (int, float)) for x in (start, end))
        if not fixed or out.dtype.itemsize < 4 or abs(start) + abs(end) >= _EXACT_IN_FLOAT32:
            raise Unsupported("it counts in floats that may have to be rounded")
    steps = values.times(values.iota(*out.shape), out.number(step))
    return cast(pointwise("add", steps, out.number(start)), out.dtype)
