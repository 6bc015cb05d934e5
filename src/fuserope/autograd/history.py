"""The autograd nodes of a fused call."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from fuserope.autograd.backward import Backward
from fuserope.autograd.derivative import Gradients
from fuserope.autograd.higher_order import HigherOrder
from fuserope.compat.autograd import (
    bare_apply,
    has_hooks,
    has_user_hooks,
    is_transformed,
    keeps_graph,
    pin_graphs_in_checkpoint,
    wants_gradient,
    write_detector,
)
from fuserope.ir.plan import Plan
from fuserope.kernels.custom_ops.runner import packed, unpacked

Run = Callable[..., Any]


class History:
    """Gives the results of a fused op their autograd nodes."""

    def __init__(self, plan: Plan, nodes: Sequence[Backward], overwritable: Collection[int]):
        """`overwritable` are the inputs that may be written before the backward pass."""
        scope: dict[str, Any] = {f"node{n}": node for n, node in enumerate(nodes)}
        scope |= {"apply": bare_apply(FusedRegion), "watch": _watch, "__name__": __name__}
        exec(_source(plan, nodes, overwritable), scope)
        self.nodes, self._track = nodes, scope["track"]

    def __call__(self, run: Callable[[], Any], args: Sequence[Any]) -> Sequence[Tensor]:
        """`run` calls the op. Hooks and transforms get the original nodes, as in eager."""
        if has_user_hooks() or is_transformed():
            return self.nodes[0].derivative.original(args, {})
        pin_graphs_in_checkpoint()
        return unpacked(self._track(lambda *_: packed(unpacked(run())), None, *args))

    def around(self, site: Run, op: Run, donor: int | None) -> Run:
        """What `op` does, by its call `site`. Nothing else holds the input `donor`."""
        track, donor = self._track, donor if len(self.nodes) == 1 else None

        def tracked(*args: Any) -> Any:
            return op(*args) if has_hooks() else track(site, donor, *args)

        return tracked


def _source(plan: Plan, nodes: Sequence[Backward], overwritable: Collection[int]) -> str:
    inputs = [f"x{n}" for n in range(len(plan.inputs))]
    results = [f"y{n}" for n in range(len(plan.outputs))]
    slots, given, made = [*inputs, *results], ", ".join([*inputs, "*scalars"]), ", ".join(results)
    lines = [f"def track(run, donor, {given}):", f"{made or '_'} = run({given})"]
    lines += (f"{y} = {y}.data" for y in results)  # a view could not be written in place
    for number, node in enumerate(nodes):
        outputs = [results[n] for n in node.derivative.outputs]
        copied = [n for n in node.saved if n in node.extra and n in overwritable]
        saved = [slots[n] + ".clone()" * (n in copied) for n in node.saved]
        unseen = sorted(n for n in node.survey.saved if n in copied or n not in node.saved)
        watched = "".join(f"watch({n}, {slots[n]}), " for n in unseen)
        if node.survey.saves_intermediates:
            lines.append(f"handle = {outputs[0]}.new_empty(0)")
            outputs, saved = [*outputs, "handle"], [*saved, "handle"]
        # Inside a tuple, autograd does not take a tensor for an input of the node.
        call = f"node{number}, scalars, donor, ({watched}), "
        call += f"({', '.join(outputs)},), [{', '.join(saved)}]"
        targets = ", ".join(slots[n] for n in node.survey.targets)
        lines.append(f"{', '.join(outputs)}, = apply(({call}), {targets})")
    return "\n    ".join([*lines, f"return {made}"])


def _watch(slot: int, x: Tensor) -> tuple[int, Callable[[], bool]]:
    """Autograd notices no write to a tensor that went through hooks."""
    return slot, (lambda: False) if has_hooks() else write_detector(x)


class FusedRegion(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Any, *_: Tensor) -> Any:
        ctx.node, ctx.scalars, ctx.donor, ctx.watched, results, saved = call
        ctx.higher_order = ctx.freed = None
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, *incoming: Tensor | None) -> Any:
        return None, *_backward(ctx, incoming[: len(ctx.node.derivative.outputs)])


def _backward(ctx: Any, incoming: Gradients) -> Gradients:
    node: Backward = ctx.node
    idle = incoming[0] is None and all(x is None for x in incoming)
    if idle and not (ctx.higher_order and ctx.higher_order.of_saved):
        return [None] * len(node.survey.targets)
    for slot, is_written in ctx.watched:
        if is_written() and _eager_reads(ctx, slot, incoming):
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                "inplace operation: it is an input or a result of a fused region"
            )
    tensors: Sequence[Tensor] = ()
    count = len(node.saved)
    if count or node.survey.saves_intermediates:
        tensors = _saved_tensors(ctx) if node.frees_in_parts else ctx.saved_tensors
    if not (ctx.higher_order or torch.is_grad_enabled()):
        found = node(tensors[:count], ctx.scalars, incoming, None if keeps_graph() else ctx.donor)
        if copied := node.survey.copied:  # a leaf copies a gradient that is held elsewhere
            following = ctx.next_functions
            ctx.held = [found[n] for n in copied if hasattr(following[n][0], "variable")]
        return found
    ctx.higher_order = ctx.higher_order or HigherOrder(node)
    handle = tensors[-1] if len(tensors) > count else None
    return ctx.higher_order(node.restored(tensors, ctx.scalars), incoming, handle)  # type: ignore[no-any-return]


def _eager_reads(ctx: Any, slot: int, incoming: Gradients) -> bool:
    """Whether this pass would unpack `slot` in eager. The node has a copy, or computes it again."""
    survey, following = ctx.node.survey, ctx.next_functions
    return any(
        incoming[start] is not None and wants_gradient(following[survey.targets.index(end)][0])
        for start, end in survey.ways[slot]
    )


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
        ctx.spare = [x.detach().clone() for x in tensors[: len(ctx.node.saved)]] if unread else ()
    return tensors  # type: ignore[no-any-return]
