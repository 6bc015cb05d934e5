"""Gives each fake value the strides that eager's tensor has, by running each distinct call once.

Fake strides can be wrong: on axes of size 1, after `group_norm`, and after attention. A region
would store its results in that layout, and a later convolution or sum would run another kernel.
"""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, fx

from fuserope.compat.dispatch import real_execution
from fuserope.compat.symbols import unbacked_symbols
from fuserope.compat.tracing import set_strides, storage_key
from fuserope.compat.value_guards import is_capturing
from fuserope.graph.examples import (
    Untraceable,
    call,
    example,
    is_fractional,
    set_example,
    tensors_in,
    tensors_of,
)
from fuserope.graph.flow import Flow, Storage, picks_attention_kernel, storages
from fuserope.graph.operands import concrete, free_symbols, real_zeros
from fuserope.graph.trace import Mode, Trace, is_unpacking, tensor_arguments
from fuserope.ir.remarks import Reason
from fuserope.ir.sizes import match_strides, span
from fuserope.passes.context import Context
from fuserope.passes.editor import evaluate

_CALLS_BODY = "wrap", "tag_activation_checkpoint"
"""These higher-order ops call their body on their last arguments, and return its results."""
_Measured = dict[tuple[int, bool], list[Any]]


def correct_strides(flow: Flow, context: Context) -> None:
    """Correct the fake values, in place wherever that is possible. It edits no node.

    A checkpoint's body is corrected as a part of the graph around it, whose strides depend on it.
    """
    if not (is_capturing() or flow.owner.startswith(_CALLS_BODY)):
        _correct(flow, set(), {})


def _correct(flow: Flow, changed: set[fx.Node], measured: _Measured) -> None:
    """Adds the nodes whose fake values have changed to `changed`."""
    for node in flow.graph.nodes:
        if body := _body(flow, node):
            if stale := _correct_body(node, body, changed, measured):
                set_example(node, fx.map_arg(body.graph.output_node().args[0], example))
            flow.refresh(node)
        elif stale := not changed.isdisjoint(node.all_input_nodes):
            stale = _follow_arguments(flow, node)
            flow.refresh(node)
        if (trace := flow.facts[node].trace) and _is_safe_to_run(flow, node, trace):
            if (key := (id(trace), flow.is_tracked(node))) not in measured:
                measured[key] = _real_strides(node, flow.facts[node].mode, key[1])
            for fake, strides in zip(tensors_of(node), measured[key]):
                stale |= _adopt(fake, strides, node)
        if stale and tensors_of(node):
            changed.add(node)


def _body(flow: Flow, node: fx.Node) -> Flow | None:
    nested = (flow.children.get(str(x.target)) for x in node.all_input_nodes if x.op == "get_attr")
    return next((x for x in nested if x and x.owner.startswith(_CALLS_BODY)), None)


def _correct_body(caller: fx.Node, body: Flow, changed: set[fx.Node], measured: _Measured) -> bool:
    """Returns whether one of its results has changed."""
    for inner, outer in zip(body.graph.find_nodes(op="placeholder")[::-1], caller.args[::-1]):
        if isinstance(outer, fx.Node) and outer in changed:
            changed.add(set_example(inner, example(outer)))
            body.refresh(inner)
    _correct(body, changed, measured)
    return not changed.isdisjoint(body.graph.output_node().all_input_nodes)


def _follow_arguments(flow: Flow, node: fx.Node) -> bool:
    """Runs it again on fake values, and returns whether its own may have changed.

    A `reshape` or a `contiguous` may now copy, or no longer do.
    """
    facts, old = flow.facts[node], tensors_of(node)
    reads = frozenset[Storage]().union(*map(storages, node.all_input_nodes))
    if is_unpacking(node):
        set_example(node, call(node, *fx.map_arg((node.args, node.kwargs), example)))
    elif facts.trace and facts.writes and storages(node) <= facts.reads:
        target = tensor_arguments(node)[min(facts.trace.writes)]
        set_example(node, example(target) if isinstance(example(node), Tensor) else example(node))
    elif facts.trace and not node.meta.get("unbacked_bindings"):
        new = evaluate(node, facts.mode)
        if storages(node) & facts.reads or any(storage_key(x) in reads for x in tensors_in(new)):
            set_example(node, new)
        else:
            pairs = [(x, like.stride()) for x, like in zip(old, tensors_in(new))]
            moved = [(x, strides) for x, strides in pairs if repr(x.stride()) != repr(strides)]
            for fake, strides in moved:
                set_strides(fake, strides)
            return bool(moved)
    elif storages(node) & facts.reads - reads:
        why = "fake tensors have other strides than real ones here, and may alias otherwise"
        raise Untraceable(node, Reason.UNSUPPORTED_TENSOR, why, "Make its argument contiguous.")
    return True


def _is_safe_to_run(flow: Flow, node: fx.Node, trace: Trace) -> bool:
    """Whether to run it on zeros: not if they may be invalid indices, nor a plain product."""
    names, given = flow.facts[node].ops, tensors_of(*tensor_arguments(node))
    product = any(x.endswith("mm") for x in names) and "permute" not in names  # `einsum` permutes
    if not (flow.facts[node].pure and names) or product:
        return False
    if any("_scaled_dot" in name for name in names) and picks_attention_kernel(flow):
        return False
    indexes = any(not is_fractional(x) and x.dtype != torch.bool for x in given)
    simple = all(step.op.is_view or torch.Tag.pointwise in step.op.tags for step in trace.steps)
    devices = {x.device.type for x in trace.tensors}
    return (
        (simple or not indexes)
        and devices <= {"cpu", "cuda"}
        and not unbacked_symbols(trace.tensors)
    )


def _real_strides(node: fx.Node, mode: Mode, tracked: bool) -> list[Any]:
    """The strides of each result, for zeros in the arguments' layouts. Empty if the call fails."""

    def real(source: fx.Node) -> Any:
        if not isinstance(x := example(source), Tensor):
            return concrete(x)
        return real_zeros(x).requires_grad_(tracked and x.requires_grad)

    with suppress(RuntimeError, ValueError, IndexError), real_execution(), mode.without_autograd():
        hooks = torch.autograd.graph.saved_tensors_hooks(id, torch.as_tensor)  # they keep nothing
        with torch.set_grad_enabled(tracked), hooks:
            results = call(node, *fx.map_arg((node.args, node.kwargs), real))
        if isinstance(results, Tensor) and results.dtype != example(node).dtype:
            why = f"it gives {results.dtype}, but {example(node).dtype} on fake tensors"
            raise Untraceable(node, Reason.UNSUPPORTED_TENSOR, why, "Cast its argument yourself.")
        return [x.stride() for x in tensors_in(results)]
    return []


def _adopt(fake: Tensor, real: tuple[int, ...], node: fx.Node) -> bool:
    """Returns whether `fake` has changed. With dynamic sizes, each stride must follow from them."""
    if concrete(fake.stride()) == real or not concrete(fake.numel()):
        return False
    given = [fake, *map(example, tensor_arguments(node))]
    known = {concrete(stride): stride for x in reversed(given) for stride in x.stride()}
    static = not free_symbols(*fake.shape, *known.values())
    derived = real if static else match_strides(fake.shape, real, concrete)
    strides = [known.get(n) if found is None else found for n, found in zip(real, derived)]
    fits = span(concrete(fake.shape), real) <= span(*concrete((fake.shape, fake.stride())))
    if not fits or any(stride is None for stride in strides) or any(x is fake for x in given[1:]):
        return False
    set_strides(fake, strides)
    return True
