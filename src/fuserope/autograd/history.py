"""What autograd records of a fused call."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fuserope.compat.autograd import register_history
from fuserope.kernels.custom_ops.library import LIBRARY, short_name
from fuserope.kernels.custom_ops.plan_op import define_plan_op
from fuserope.kernels.custom_ops.runner import packed, unpacked

Gradients = Sequence[Tensor | None]


class History(NamedTuple):
    """One autograd node. Slots count the call's tensors, and then its outputs."""

    outputs: Sequence[int]
    targets: Sequence[int]
    """The input that each gradient goes to. Autograd adds those of one input in this order."""
    saved: Sequence[int]
    pull: Callable[[Sequence[Tensor], Gradients, Sequence[Any]], Gradients]
    """From the saved tensors, the gradients of `outputs` and the call's scalars."""
    copied: Collection[int] = ()
    """The `saved` slots that may be overwritten before the backward pass."""


def recorder(
    inputs: int, nodes: Sequence[History]
) -> Callable[[Sequence[Tensor], Sequence[Any]], list[Tensor]]:
    """Gives the results of a call that takes so many tensors their history."""
    functions = [(node, _function(inputs, node)) for node in nodes]

    def record(results: Sequence[Tensor], args: Sequence[Any]) -> list[Tensor]:
        recorded = list(results)
        for node, function in functions:
            # Inside a tuple, autograd does not take a tensor for an input of the node.
            kept = [x.clone() if slot in node.copied else x for slot, x in enumerate(args)]
            tracked = function.apply((results, kept), *(args[slot] for slot in node.targets))
            for number, result in zip(node.outputs, tracked):
                recorded[number] = result
        return recorded

    return record


def _function(inputs: int, node: History) -> Any:
    class FusedRegion(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, call: Any, *_: Tensor) -> Any:
            results, args = call
            tensors = *args[:inputs], *results
            ctx.save_for_backward(*(tensors[slot] for slot in node.saved))
            ctx.scalars = args[inputs:]
            ctx.set_materialize_grads(False)
            return tuple(results[number] for number in node.outputs)

        @staticmethod
        def backward(ctx: Any, *incoming: Tensor | None) -> Any:
            if all(gradient is None for gradient in incoming):
                return (None,) * (1 + len(node.targets))
            # A node that saves nothing can be passed twice, as eager's can.
            kept = ctx.saved_tensors if node.saved else ()
            return None, *node.pull(kept, incoming, ctx.scalars)

    return FusedRegion


def with_history(op: Any, suffix: str, nodes: Sequence[History]) -> Any:
    """Define another op with the kernels of `op`, whose results get these autograd nodes."""
    tracked = define_plan_op(f"{short_name(op)}_{suffix}", op.runner)
    record = recorder(len(op.runner.plan.inputs), nodes)
    register_history(LIBRARY, tracked, lambda result, args: packed(record(unpacked(result), args)))
    tracked.has_history = True
    return tracked
