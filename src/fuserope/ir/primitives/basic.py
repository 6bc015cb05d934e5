"""Leaves, the cast, and the reduction."""

from __future__ import annotations

import torch
from torch import Tensor

from fuserope.ir import expr, index
from fuserope.ir.attributes import Combiner, Constant, Entries, Parameter, Reduction
from fuserope.ir.expr import Expr, Position
from fuserope.ir.index import Index
from fuserope.ir.primitives.entry import Basic, Elements, Invocation
from fuserope.ir.values import Value


def _input(call: Invocation, value: Value) -> Tensor:
    tensor = call.tensors[value.attrs.slot]
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _filled(call: Invocation, value: Value) -> Tensor:
    number = value.attrs.number if value.attrs else 0
    return torch.full((), number, dtype=value.dtype, device=call.device).expand(call.shape(value))


def _lookup(elements: Elements, value: Value, at: Index) -> Expr:
    """The entry of an input with 65,536 of them that the bits of a 16-bit element point to."""
    return expr.node("lookup", (elements.element(value.args[0], at),), value.dtype, value.attrs)


def _reduced(_: Invocation, value: Value, x: Tensor) -> Tensor:
    """The reference of a `reduce`, in whatever order ATen takes."""
    axes, combiner, _order = value.attrs
    if combiner in (Combiner.MAX, Combiner.MAX_OR_NAN):
        return x.amax(axes, keepdim=True)
    if combiner is Combiner.COUNT:
        return torch.ones_like(x).sum(axes, keepdim=True)
    if combiner is Combiner.MEAN:
        return x.mean(axes, keepdim=True)
    if combiner is Combiner.SQUARED_DEVIATIONS:
        x = x - x.mean(axes, keepdim=True)
    return (x if combiner is Combiner.SUM else x * x).sum(axes, keepdim=True)


def _bits(x: Tensor) -> Tensor:
    return x.view(torch.uint16).long()


def _constant(_: Elements, value: Value, at: Index) -> Expr:
    return expr.number(value.attrs.number, value.dtype)


ENTRIES = {
    "input": Basic(lambda _, v, at: expr.load(v.attrs.slot, at, v.dtype), _input, Parameter),
    "argument": Basic(
        element=lambda _, v, at: expr.node("argument", (), v.dtype, v.attrs),
        reference=lambda call, v: call.numbers[v.attrs.slot],
        attributes=Parameter,
    ),
    "number": Basic(_constant, lambda _, v: v.attrs.number, Constant),
    "table": Basic(
        element=lambda _, v, at: expr.node(
            "known", (), v.dtype, Position(index.look_up(v.attrs, at[0]))
        ),
        reference=lambda call, v: torch.tensor(v.attrs, device=call.device),
        attributes=Entries,
    ),
    "iota": Basic(
        element=lambda _, v, at: expr.node("position", (), v.dtype, Position(*at)),
        reference=lambda call, v: torch.arange(*call.shape(v), device=call.device),
    ),
    "lookup": Basic(_lookup, lambda call, v, x: call.tensors[v.attrs.slot][_bits(x)], Parameter),
    "full": Basic(_constant, _filled, Constant),
    "nothing": Basic(lambda _, v, at: expr.node("nothing", (), v.dtype), _filled),
    "cast": Basic(
        element=lambda elements, v, at: expr.cast(elements.element(v.args[0], at), v.dtype),
        reference=lambda _, v, x: x.to(v.dtype),
    ),
    "reduce": Basic(lambda elements, v, at: elements.reduction(v, at), _reduced, Reduction),
}
