"""Rules for softmax, maxima and losses. Their rows may be of any length, and a dynamic one."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import torch

from fuserope.graph.operands import Operand, Site, concrete
from fuserope.graph.rules.statistics import check_alignment, statistic
from fuserope.graph.rules.table import Kind, rule
from fuserope.ir import values
from fuserope.ir.primitives.softmax import MAX_LENGTH
from fuserope.ir.sizes import dense_strides
from fuserope.ir.values import Unsupported, Value, pointwise, where

_ALONG_ROWS = Kind.REDUCE | Kind.GLUE
_NONE, _MEAN = 0, 1
"""ATen's numbers for the `reduction` of a loss."""


def _check_rows(x: Operand, dim: Any) -> None:
    dims = dim if isinstance(dim, list) else [dim]
    if None in dims or list(map(x.axis, dims)) != [x.fake.dim() - 1]:
        raise Unsupported("it does not run along the last dimension")
    if not x.fake.is_floating_point() or not 1 < concrete(x.fake.shape[-1]) <= MAX_LENGTH:
        raise Unsupported(f"its rows are not 2 to {MAX_LENGTH} floats")


def _along_rows(op: str, out: Site, dim: int, *operands: Operand) -> Value:
    """The library op `op` along the last dimension. ATen first makes the operands contiguous."""
    for x in operands:
        _check_rows(x, dim)
        if x.offset != 0:
            check_alignment(x)
    return values.library(op, [x.value for x in operands], (), out.shape, out.dtype)


def _forward(op: str, out: Site, self: Operand, dim: int, **_: Any) -> Value:
    return _along_rows(op, out, dim, self)


def _backward(
    op: str, out: Site, grad_output: Operand, output: Operand, dim: int, **_: Any
) -> Value:
    if out.dtype != output.fake.dtype:
        raise Unsupported("it casts while it reduces")
    return _along_rows(f"{op}_slope", out, dim, grad_output, output)


for _op in ("softmax", "log_softmax"):
    rule(_ALONG_ROWS, f"_{_op}")(partial(_forward, _op))
    rule(_ALONG_ROWS, f"_{_op}_backward_data")(partial(_backward, _op))


def _of_rows(op: str, out: Site, self: Operand, dim: Any = None, **_: Any) -> Value:
    _check_rows(self, dim)
    return statistic(out, op, self, [-1], fixed=False)


for _op in ("logsumexp", "amax", "argmax"):
    rule(_ALONG_ROWS, _op)(partial(_of_rows, _op))


@rule(_ALONG_ROWS, "max")
def _max(out: Site, self: Operand, dim: int | None = None, **_: Any) -> list[Value]:
    places = _of_rows("argmax", replace(out, results=out.results[1:]), self, dim)
    column = values.reshape(places, (*self.value.shape[:-1], 1))
    largest = values.take(self.value, self.axis(-1), column, wraps=False)
    return [values.reshape(largest, out.shape), places]


def _targets(out: Site, self: Operand, target: Operand, weight: Any, ignored: Any) -> list[Value]:
    """Two columns: each target's class, or 0 if it is ignored, and whether it counts."""
    if self.fake.dim() != 2 or weight or target.fake.dtype != torch.int64:
        raise Unsupported("it is not a loss of a matrix without class weights")
    column = values.reshape(target.value, (*target.value.shape, 1))
    ignored = values.filled(out.number(ignored), (), torch.int64)
    counted = where("eq", column, ignored, values.full(0, (), out.dtype), 1)
    return [where("eq", column, ignored, 0, column), counted]


@rule(_ALONG_ROWS, "nll_loss_forward")
def _nll_loss(
    out: Site, self: Operand, target: Operand, weight: Any, reduction: int, ignore_index: Any
) -> list[Value]:
    """The loss, and the number of targets that count, which the backward pass divides by."""
    classes, counted = _targets(out, self, target, weight, ignore_index)
    picked = values.take(self.value, 1, classes, wraps=False)
    if reduction == _NONE:
        losses = where("gt", counted, 0, pointwise("neg", picked), 0)
        return [values.reshape(losses, out.shape), values.full(0, (), out.dtype)]
    if (count := picked.shape[0]) == 1:
        raise Unsupported("it has one target")
    row, strides = (1, count), dense_strides((1, count))
    picked, counted = values.reshape(picked, row), values.reshape(counted, row)
    results = (
        values.library("nll_loss", args, [strides] * 2, (1, 1), out.dtype)
        for args in (
            (picked, counted, values.number(reduction == _MEAN)),
            (values.full(-1, row, out.dtype), counted, values.number(False)),
        )
    )
    return [values.reshape(result, ()) for result in results]


@rule(Kind.GLUE | Kind.LOGIC, "nll_loss_backward")
def _nll_loss_backward(out: Site, self: Operand, target: Operand, **given: Any) -> Value:
    classes, counted = _targets(out, self, target, given["weight"], given["ignore_index"])
    gradient = given["grad_output"].value
    if given["reduction"] == _MEAN:
        gradient = pointwise("div", gradient, given["total_weight"].value)
    column = values.reshape(gradient, (*gradient.shape, 1))
    column = where("gt", counted, 0, pointwise("neg", column), 0)
    return _replaced(values.full(0.0, out.shape, out.dtype), 1, classes, column)


def _replaced(x: Value, dim: int, index: Value, new: Value) -> Value:
    """`x` with `new` at one place of each row. Taking that place checks that it is in range."""
    places = values.along(x, dim, values.iota(x.shape[dim]))
    return where("eq", places, values.take(places, dim, index, wraps=False), new, x)


@rule(Kind.GLUE | Kind.LOGIC, "scatter_add")
def _scatter_add(out: Site, self: Operand, dim: int, index: Operand, src: Operand) -> Value:
    """`scatter_add` to one element of each row, as in the gradient of a gather."""
    x, dim = self.value, self.axis(dim)
    column = values.resized(x.shape, dim, 1)
    if not (index.value.shape == src.value.shape == column and out.fake.is_floating_point()):
        raise Unsupported("it adds to more than one element of a row")
    return _replaced(x, dim, index.value, pointwise("add", x, src.value))
