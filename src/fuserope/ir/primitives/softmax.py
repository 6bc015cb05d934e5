"""Softmax, its gradients, maxima and losses along the last axis, as ATen's CUDA kernels do them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fuserope.compat.versions import private
from fuserope.ir import values
from fuserope.ir.attributes import Combiner
from fuserope.ir.primitives.entry import Library
from fuserope.ir.values import Value, cast, opmath_dtype, pointwise, reduce, times, where

SOFTMAXES = "softmax", "log_softmax"
SLOPES = "softmax_slope", "log_softmax_slope"
MAX_LENGTH = 2**23
"""Of a row whose positions `argmax` ranks as float32 numbers."""


def _exponentials(order: Any, x: Value) -> tuple[Value, Value, Value]:
    """The row less its maximum, the exponentials of that, and their sum."""
    shifted = pointwise("sub", x, reduce(x, Combiner.MAX, None))
    powers = pointwise("exponential", shifted)
    return shifted, powers, reduce(powers, Combiner.SUM, order)


def _softmax(order: Any, x: Value) -> Value:
    """Softmax. It avoids dividing a masked score's 0, for which a GPU takes a slow path."""
    _, powers, total = _exponentials(order, x)
    quotient = pointwise("div", where("eq", powers, 0, 1, powers), total)
    return where("eq", powers, 0, times(total, 0.0), quotient)


def _log_softmax(order: Any, x: Value) -> Value:
    shifted, _, total = _exponentials(order, x)
    return pointwise("sub", shifted, pointwise("logarithm", total))


def _slope(order: Any, terms: Value, shares: Value) -> Value:
    return pointwise("fma", shares, pointwise("neg", reduce(terms, Combiner.SUM, order)), terms)


def _softmax_slope(order: Any, gradient: Value, y: Value) -> Value:
    math = opmath_dtype(y.dtype)
    return _slope(order, cast(times(gradient, y), math), cast(y, math))


def _log_softmax_slope(order: Any, gradient: Value, y: Value) -> Value:
    return _slope(order, gradient, pointwise("exponential", y))


def _logsumexp(order: Any, x: Value) -> Value:
    """`logsumexp` as ATen composes it of other ops, each of which rounds to the dtype of `x`."""

    def function(op: str, y: Value) -> Value:
        return cast(pointwise(op, cast(y, math)), x.dtype)

    math = opmath_dtype(x.dtype)
    top = cast(reduce(cast(x, math), Combiner.MAX, None), x.dtype)
    top = where("eq", pointwise("abs", top), float("inf"), 0, top)
    powers = function("exponential", pointwise("sub", x, top))
    total = cast(reduce(cast(powers, math), Combiner.SUM, order), x.dtype)
    return pointwise("add", function("logarithm", total), top)


def _argmax(_: Any, x: Value) -> Value:
    """The first NaN, or else the first of the largest numbers."""
    x, length = cast(x, opmath_dtype(x.dtype)), x.shape[-1]
    places = cast(values.along(x, len(x.shape) - 1, values.iota(length)), torch.float32)
    ranks = pointwise("sub", MAX_LENGTH, places)
    ranks = where("eq", x, reduce(x, Combiner.MAX, None), ranks, 0)
    best = reduce(
        where("ne", x, x, pointwise("sub", 2 * MAX_LENGTH, places), ranks), Combiner.MAX, None
    )
    return pointwise("sub", where("gt", best, MAX_LENGTH, 2 * MAX_LENGTH, MAX_LENGTH), best)


def _nll_loss(order: Any, picked: Value, counted: Value, mean: Value) -> Value:
    """The loss of the targets' log-probabilities. `counted` is positive where one counts."""
    total = reduce(where("gt", counted, 0, pointwise("neg", picked), 0), Combiner.SUM, order)
    count = reduce(where("gt", counted, 0, 1, 0), Combiner.SUM, order)
    return pointwise("div", total, count) if values.constant_of(mean) else total


def _nll_loss_by_torch(_: torch.dtype, picked: Tensor, counted: Tensor, mean: bool) -> Tensor:
    rows = zip(picked[..., None], torch.where(counted > 0, 0, -100))
    losses = [F.nll_loss(*row, reduction="mean" if mean else "sum") for row in rows]
    return torch.stack(losses)[:, None]


def _forward(name: str) -> Callable[..., Tensor]:
    op = private(f"torch._{name}")
    return lambda dtype, x: op(x, -1, dtype != x.dtype)


def _backward(name: str) -> Callable[..., Tensor]:
    op = private(f"torch._{name}_backward_data")
    return lambda dtype, gradient, y: op(gradient, y, -1, dtype)


ENTRIES = {
    "softmax": Library(_softmax, _forward("softmax")),
    "log_softmax": Library(_log_softmax, _forward("log_softmax")),
    "softmax_slope": Library(_softmax_slope, _backward("softmax"), widens=False),
    "log_softmax_slope": Library(_log_softmax_slope, _backward("log_softmax")),
    "logsumexp": Library(_logsumexp, lambda _, x: x.logsumexp(-1, True), widens=False),
    "amax": Library(
        formula=lambda order, x: reduce(x, Combiner.MAX_OR_NAN, order),
        reference=lambda _, x: x.amax(-1, True),
    ),
    "argmax": Library(_argmax, lambda _, x: x.argmax(-1, True), widens=False),
    "nll_loss": Library(_nll_loss, _nll_loss_by_torch),
}
