"""Rules for the norms and the pooling of convolutional nets."""

from __future__ import annotations

from typing import Any

from fuserope.graph.operands import Operand, Site, concrete
from fuserope.graph.rules.table import Kind, rule
from fuserope.ir import values
from fuserope.ir.sizes import dense_strides, product
from fuserope.ir.values import Unsupported, Value

MAX_WINDOW = 3
"""The side of a pooling window, whose elements are written out."""


def _on_image(out: Site, op: str, x: Operand, *others: Any) -> Value:
    """The library op `op` on the images `x`, with `others` that are tensors or numbers."""
    shape = x.value.shape
    if len(shape) < 3 or not isinstance(shape[1], int) or product(shape[2:]) == 1:
        raise Unsupported("it is not over images with a fixed number of channels")
    if x.fake.dtype != out.dtype or not x.fake.is_floating_point():
        raise Unsupported("it casts its images")
    args = [y.value if isinstance(y, Operand) else out.number(y) for y in (x, *others)]
    return values.library(op, args, [x.strides_in(shape)], out.shape, out.dtype)


@rule(Kind.REDUCE | Kind.GLUE, "native_group_norm")
def _group_norm(
    out: Site, input: Operand, weight: Any, bias: Any, group: int, eps: Any, **_: Any
) -> Value:
    return _on_image(out, "group_norm", input, weight or 1, bias or 0, group, eps)


@rule(Kind.GLUE, "native_batch_norm", "cudnn_batch_norm")
@rule(Kind.GLUE, "_native_batch_norm_legit", "_native_batch_norm_legit_no_training")
def _batch_norm(out: Site, input: Operand, weight: Any, bias: Any, **given: Any) -> Value:
    """BatchNorm in eval mode, or InstanceNorm: training on one image without running statistics."""
    eps, affine = given.get("eps", given.get("epsilon")), (weight or 1, bias or 0)
    running = [x for x in map(given.get, ("running_mean", "running_var")) if x]
    if not given.get("training"):
        return _on_image(out, "batch_norm", input, *running, *affine, eps)
    if running or concrete(input.fake.shape[0]) > 1 or "epsilon" in given:
        raise Unsupported("it takes the statistics of a batch, or cuDNN does")
    shape = input.value.shape
    if any(
        n != 1 and a != b for n, a, b in zip(shape, input.strides_in(shape), dense_strides(shape))
    ):
        raise Unsupported("it takes the statistics of an image that is not contiguous")
    return _on_image(out, "instance_norm", input, *affine, eps)


@rule(Kind.GLUE | Kind.OTHER, "max_pool2d_with_indices")
def _max_pool(out: Site, self: Operand, ceil_mode: bool, **given: list[Any]) -> Value:
    given["stride"] = given["stride"] or given["kernel_size"]
    sides = [set(map(out.symbols.size, given[x])) for x in ("kernel_size", "stride", "padding")]
    fixed = all(isinstance(n, int) for side in (*sides, self.value.shape[2:]) for n in side)
    square = all(len(side) == 1 for side in sides) and set(concrete(given["dilation"])) == {1}
    if ceil_mode or self.fake.dim() != 4 or not (fixed and square) or max(sides[0]) > MAX_WINDOW:
        raise Unsupported("it is not a small square window over images of a fixed size")
    return _on_image(out, "max_pool", self, *map(max, sides))
