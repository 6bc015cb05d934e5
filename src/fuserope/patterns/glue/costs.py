"""What a node costs as an op of its own, and what it would cost inside a kernel."""

from __future__ import annotations

import math
from collections.abc import Hashable

import torch
from torch import Tensor, fx

from fuserope.graph.examples import tensors_of
from fuserope.graph.node_info import GraphInfo, numel
from fuserope.graph.operands import concrete
from fuserope.graph.rules import Kind, op_name, rule_for

FEW = 16
SMALL = 2**16
"""Up to this many elements, a launch costs more than any work that is repeated in it."""
LARGE = 2**18
"""From this many elements on, a kernel that reads whole vectors beats one that does not."""

_COSTLY = Kind.FUNCTION | Kind.ANGLE | Kind.REDUCE
_NORMS = {"native_layer_norm", "_fused_rms_norm", "var_mean"}
GROUPED = {"native_group_norm", "native_batch_norm", "_native_batch_norm_legit"}


def is_small(node: fx.Node) -> bool:
    fixed = all(isinstance(x.numel(), int) for x in tensors_of(node))
    return fixed and numel(node) <= SMALL


def is_counter(node: fx.Node) -> bool:
    """A few integers, such as a cache's length or the positions of a decode step."""
    dtypes = {x.dtype for x in tensors_of(node)}
    return dtypes == {torch.int64} and is_small(node) and numel(node) <= FEW


def distinct_elements(x: Tensor) -> int:
    return math.prod(size for size, stride in zip(*concrete((x.shape, x.stride()))) if stride)


def byte_count(node: fx.Node) -> int:
    return sum(distinct_elements(x) * x.itemsize for x in tensors_of(node))


def launches(info: GraphInfo, node: fx.Node) -> int:
    """How many kernels eager launches for `node`."""
    ops = (step.op for step in info.flow.facts[node].steps)
    working = (rule_for(op) for op in ops if not op.is_view and "empty" not in op_name(op))
    return sum(not rule or rule.kind != Kind.VIEW for rule in working)


def repeats(info: GraphInfo, node: fx.Node, source: fx.Node) -> float:
    """How often `node` reads each element of `source`."""
    if info.of(node).kind & Kind.JOIN and numel(source) < numel(node):
        node = source
    distinct = sum(map(distinct_elements, tensors_of(source)))
    return max(max(numel(node), numel(source)) / max(distinct, 1), 1)


def free_repeats(info: GraphInfo, node: fx.Node, inherited: float) -> float:
    """How often a kernel may use each element of `node` before it redoes costly work.

    A kernel computes a value anew for each element that needs it, but a statistic once for a row.
    """
    kind = info.of(node).kind
    if not kind & _COSTLY or "nll_loss_forward" in info.of(node).ops:  # its count is cheap
        return inherited
    results = tensors_of(node)
    rows = numel(node) / len(results)
    return min(inherited, 1) * (
        max(numel(info.sources(node)[0]) / rows, 1) if kind & Kind.REDUCE else 1
    )


def is_transposed(x: Tensor) -> bool:
    """Whether it is large, and its last dimension is far from contiguous."""
    strided = x.dim() and concrete(x.shape[-1]) > 1 and concrete(x.stride(-1)) > 2
    return bool(strided) and distinct_elements(x) >= LARGE


def touches_transposed(info: GraphInfo, node: fx.Node) -> bool:
    return any(map(is_transposed, tensors_of(node, *info.sources(node))))


def large_layouts(info: GraphInfo, node: fx.Node) -> set[Hashable]:
    tensors = tensors_of(node, *info.sources(node))
    return {_layout(x) for x in tensors if distinct_elements(x) >= LARGE}


def reduces_rows(info: GraphInfo, node: fx.Node) -> bool:
    """Whether it takes a statistic along the last dimension, which must then be contiguous."""
    return info.of(node).kind & (Kind.REDUCE | Kind.IMAGE) == Kind.REDUCE


def is_slow_alone(info: GraphInfo, node: fx.Node) -> bool:
    """Whether a kernel would beat ATen, which is fast only if all operands are laid out alike."""
    about = info.of(node)
    if about.kind & Kind.PRODUCT:  # cuBLAS cannot start before the kernel ahead has ended
        return True
    if about.ops & _NORMS or (
        about.ops & {*GROUPED, "_softmax", "_log_softmax", "logsumexp"}
        and numel(info.sources(node)[0]) >= LARGE
    ):
        return True
    if numel(node) < LARGE or about.kind & (Kind.REDUCE | Kind.BLANK):
        return False
    tensors = tensors_of(node, *info.sources(node))
    layouts = {_layout(x) for x in tensors if x.dim()}
    return len(layouts) > 1 or bool(about.kind & Kind.JOIN)


def _layout(x: Tensor) -> Hashable:
    shape, strides = concrete((x.shape, x.stride()))
    return shape, tuple(stride for size, stride in zip(shape, strides) if size > 1)
