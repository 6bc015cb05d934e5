"""Leaves, the cast, and sums."""

from __future__ import annotations

import torch
from torch import Tensor

from fuserope.ir import expr, index, values
from fuserope.ir.expr import Expr
from fuserope.ir.index import Box, Index
from fuserope.ir.primitives.entry import Basic, Elements, Invocation
from fuserope.ir.values import Value, wide


def _input(call: Invocation, value: Value) -> Tensor:
    tensor = call.tensors[value.attrs[0]]
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _filled(call: Invocation, value: Value) -> Tensor:
    number = value.attrs[0] if value.attrs else 0
    return torch.full((), number, dtype=value.dtype, device=call.device).expand(call.shape(value))


def _total(elements: Elements, value: Value, at: Index) -> Expr:
    (x,) = value.args
    summed = Box.whole(f"total{id(value)}", tuple(x.shape[dim] for dim in value.attrs))
    coordinates = dict(zip(value.attrs, summed.index))
    box = Box(summed.vars, tuple(coordinates.get(dim, c) for dim, c in enumerate(at)))
    result = expr.node("nothing", (), value.dtype)
    for part, term in elements.pieces(x, box):
        if part.vars and term.op != "nothing":
            term = expr.node("total", (term,), value.dtype, part.vars, part.vars)
        result = expr.add(result, term)
    return result


def _lookup(elements: Elements, value: Value, at: Index) -> Expr:
    """The entry of an input with 65,536 of them that the bits of a 16-bit element point to."""
    return expr.node("lookup", (elements.element(value.args[0], at),), value.dtype, value.attrs)


def _bits(x: Tensor) -> Tensor:
    return x.view(torch.uint16).long()


def _spread(value: Value, gradient: Value, _: int) -> Value:
    return values.expand(gradient, value.args[0].shape)


ENTRIES = {
    "input": Basic(lambda _, v, at: expr.load(v.attrs[0], at, v.dtype), _input, None),
    "argument": Basic(
        element=lambda _, v, at: expr.node("argument", (), v.dtype, v.attrs),
        reference=lambda call, v: call.numbers[v.attrs[0]],
        derivative=None,
    ),
    "number": Basic(
        element=lambda _, v, at: expr.number(v.attrs[0], v.dtype),
        reference=lambda _, v: v.attrs[0],
        derivative=None,
    ),
    "table": Basic(
        element=lambda _, v, at: expr.node("known", (), v.dtype, (index.look_up(v.attrs, at[0]),)),
        reference=lambda call, v: torch.tensor(v.attrs, device=call.device),
        derivative=None,
    ),
    "iota": Basic(
        element=lambda _, v, at: expr.node("position", (), v.dtype, (at,)),
        reference=lambda call, v: torch.arange(*call.shape(v), device=call.device),
        derivative=None,
    ),
    "lookup": Basic(_lookup, lambda call, v, x: call.tensors[v.attrs[0]][_bits(x)], None),
    "full": Basic(lambda _, v, at: expr.number(v.attrs[0], v.dtype), _filled, None),
    "nothing": Basic(lambda _, v, at: expr.node("nothing", (), v.dtype), _filled, None),
    "cast": Basic(
        element=lambda elements, v, at: expr.cast(elements.element(v.args[0], at), v.dtype),
        reference=lambda _, v, x: x.to(v.dtype),
        derivative=lambda v, g, _: values.cast(g, wide(v.args[0].dtype)),
    ),
    "reduce": Basic(
        element=lambda elements, v, at: elements.statistic(v, at),
        reference=lambda _, v, x: x.sum(-1, keepdim=True),
        derivative=_spread,
    ),
    "total": Basic(_total, lambda _, v, x: x.sum(v.attrs, keepdim=True), _spread),
}
