"""The autograd nodes of a fused call."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fuserope.autograd.backward import Backward
from fuserope.autograd.derivative import Gradients
from fuserope.autograd.higher_order import HigherOrder
from fuserope.compat.autograd import (
    has_user_hooks,
    is_transformed,
    keeps_graph,
    pin_graphs_in_checkpoint,
    wants_gradient,
)
from fuserope.kernels.custom_ops.runner import unpacked


class History(NamedTuple):
    """Gives the results of a fused op their autograd nodes."""

    nodes: Sequence[Backward]
    overwritable: Collection[int]
    """The inputs that may be written before the backward pass."""

    def __call__(self, run: Callable[[], Any], args: Sequence[Any]) -> list[Tensor]:
        """`run` calls the op. Hooks and transforms get the original nodes, as in eager."""
        if has_user_hooks() or is_transformed():
            return self.nodes[0].derivative.original(args, {})
        pin_graphs_in_checkpoint()
        results = [y.data for y in unpacked(run())]  # a view could not be written in place
        for node in self.nodes:
            slots = *args[: node.count], *results
            saved = [
                slots[n].clone() if n in node.extra and n in self.overwritable else slots[n]
                for n in node.saved
            ]
            # Inside a tuple, autograd does not take a tensor for an input of the node.
            call = node, [results[n] for n in node.derivative.outputs], saved, args[node.count :]
            tracked = FusedRegion.apply(call, *(args[slot] for slot in node.survey.targets))
            for number, result in zip(node.derivative.outputs, tracked):
                results[number] = result
        return results


class FusedRegion(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Any, *_: Tensor) -> Any:
        ctx.node, results, saved, ctx.scalars = call
        ctx.higher_order, ctx.freed, ctx.spare = None, None, ()
        handle = [results[0].new_empty(0)] if ctx.node.survey.saves_intermediates else []
        ctx.save_for_backward(*saved, *handle)
        ctx.set_materialize_grads(False)
        return *results, *handle

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> Any:
        return None, *_backward(ctx, incoming[: len(ctx.node.derivative.outputs)])


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _backward(ctx: Any, incoming: Gradients) -> Gradients:
    node: Backward = ctx.node
    if all(x is None for x in incoming) and not (ctx.higher_order and ctx.higher_order.of_saved):
        return [None] * len(node.survey.targets)
    tensors = _saved_tensors(ctx) if node.saved or node.survey.saves_intermediates else ()
    saved = node.restored(tensors, ctx.scalars)
    if not (ctx.higher_order or torch.is_grad_enabled()):
        return node(saved, incoming)
    ctx.higher_order = ctx.higher_order or HigherOrder(node)
    handle = tensors[-1] if len(tensors) > len(node.saved) else None
    return ctx.higher_order(saved, incoming, handle)  # type: ignore[no-any-return]


def _saved_tensors(ctx: Any) -> Sequence[Tensor]:
    """Unpack the saved tensors, and keep a copy if eager would still have some for a later pass.

    A pass that asks for the gradients of only some inputs frees all that this node has saved. In
    eager it frees only what lies on the way to those inputs.
    """
    survey, following, read = ctx.node.survey, ctx.next_functions, frozenset[int]()
    for slot, path in survey.paths.items():
        if read.isdisjoint(path) and wants_gradient(following[survey.targets.index(slot)][0]):
            read |= path
    spared = ctx.freed is not None and not (read and (read & ctx.freed or torch.is_grad_enabled()))
    tensors = ctx.spare if spared else ctx.saved_tensors  # which raises once they are freed
    if not keeps_graph():
        ctx.freed = read.union(ctx.freed or ())
        unread = any(map(ctx.freed.isdisjoint, survey.paths.values()))
        ctx.spare = [x.detach().clone() for x in tensors[: len(ctx.node.saved)] if unread]
    return tensors  # type: ignore[no-any-return]
