"""Keeps a compiled `flex_attention` or `create_block_mask` in the graph, and compiled by Inductor.

Only Inductor has their kernels: run as traced, they store a value for each pair of tokens. A graph
break would keep the kernels too, but leaves a model's layers in pieces.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import fx
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

from fuserope.compat.frames import stack_of
from fuserope.compat.hooks import SIDE_EFFECT, PathObserver, higher_order_op, last_call, variables

FUNCTIONS = flex_attention, create_block_mask
COMPILES_UNLESS_TRACED = (
    "transformers.integrations.flex_attention",
    "compile_friendly_flex_attention",
)
"""Uncompiled, this function calls `torch.compile(flex_attention)`, in a way that has no trace."""

_compiled: dict[Hashable, Callable[..., Any]] = {}


@higher_order_op
def call_inductor(body: fx.GraphModule, *args: Any, **settings: Any) -> Any:
    """Bodies of one structure share a compile, as the calls of one compiled function do."""
    if torch._guards.detect_fake_mode(args):
        return body(*args)
    if "compiled" not in body.meta:
        if (key := (_structure(body), repr(settings))) not in _compiled:
            settings["options"] = dict(settings.get("options", {}))
            _compiled[key] = torch.compile(_retraceable(body).forward, **settings)
        body.meta["compiled"] = _compiled[key]
    return body.meta["compiled"](*args)


def _structure(module: fx.GraphModule) -> Hashable:
    """What a graph computes, without the names of its nodes."""
    numbers = {node: f"%{number}" for number, node in enumerate(module.graph.nodes)}

    def target(node: fx.Node) -> Hashable:
        if node.op == "get_attr":
            return _structure(getattr(module, str(node.target)))
        return None if node.op == "placeholder" else node.target

    return tuple((target(x), repr(fx.map_arg((x.args, x.kwargs), numbers.get))) for x in numbers)


def _retraceable(body: fx.GraphModule) -> fx.GraphModule:
    """Dynamo takes the op only with closures for its two functions, and no `sym_sum` of ints."""
    graph = copy.deepcopy(body.graph)
    targets = {torch.ops.higher_order.flex_attention: _attend, torch.sym_sum: sum}
    for node in graph.nodes:
        node.target = targets.get(node.target, node.target)
    return fx.GraphModule(body, graph)


def _attend(*args: Any) -> Any:
    *tensors, score_mod, (*blocks, mask_mod), scale, options, for_scores, for_mask = args
    for tensor in tensors:
        torch._dynamo.mark_static(tensor, -3)
        torch._dynamo.mark_static(tensor, -1)
    return torch.ops.higher_order.flex_attention(
        *tensors,
        lambda *xs: score_mod(*xs, *for_scores),
        (*blocks, lambda *xs: mask_mod(*xs, *for_mask)),
        scale,
        options,
    )


def trace_compiled(tx: Any, function: Any, args: Any, kwargs: Any, **settings: Any) -> Any:
    """Traces `torch.compile(function, **settings)(*args, **kwargs)` as one node."""
    wrap, tracer = torch._higher_order_ops.wrap.wrap, tx.output.current_tracer
    variable = variables.TorchHigherOrderOperatorVariable.make(wrap)
    call = variables.UserFunctionVariable(_call)
    result = variable.call_function(tx, [call, function, *args], kwargs).items[0]
    node = last_call(tracer, wrap)
    node.target, node.kwargs = call_inductor, settings
    return result


def _call(function: Any, *args: Any, **kwargs: Any) -> Any:
    """Dynamo would not look into a `BlockMask` for the results of the body."""
    result = function(*args, **kwargs)
    return result, result.as_tuple() if isinstance(result, BlockMask) else None


def _call_function(
    original: Any, paths: PathObserver, self: Any, tx: Any, args: Any, kwargs: Any
) -> Any:
    caller = tx.f_globals.get("__name__"), tx.f_code.co_name
    if self.fn is create_block_mask and "_compile" in kwargs:
        if (kwargs := dict(kwargs)).pop("_compile").as_python_constant():
            return trace_compiled(tx, self, args, kwargs)
    elif self.fn is flex_attention and caller == COMPILES_UNLESS_TRACED:
        return trace_compiled(tx, self, args, kwargs)
    return original(self, tx, args, kwargs)


def _check_side_effect(original: Any, paths: PathObserver, self: Any, item: Any) -> Any:
    """`create_block_mask` enters and leaves a torch function mode."""
    if isinstance(item, variables.torch_function.TorchFunctionModeStackVariable):
        stack = stack_of(self.output_graph_weakref().current_tx)
        if any(frame.code is _call.__code__ for frame in stack):
            return True
    return original(self, item)


HOOKS = {
    SIDE_EFFECT: _check_side_effect,
    "torch._dynamo.variables:UserFunctionVariable.call_function"
    "(self, tx, args, kwargs)": _call_function,
}
