"""Makes a traced `autograd.Function` behave as the one that the program wrote.

Dynamo's own op expects AOTAutograd to follow. Run as it is, it hides its saved tensors from version
checks and hooks, and its backward pass cannot be differentiated.
"""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import torch
from torch import fx
from torch.autograd.function import once_differentiable

from fuserope.compat.hooks import PathObserver, break_graph, higher_order_op, variables

_DYNAMO_OP = "autograd_function_apply"


@higher_order_op
def wrap_function(forward: fx.GraphModule, backward: fx.GraphModule, *args: Any, **how: Any) -> Any:
    """Run a traced `Function`. `forward` returns its results, and what `backward` takes too."""
    return _Traced.apply(forward, backward, how, *args)


class _Traced(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, forward: Any, backward: Any, how: Any, *args: Any) -> Any:
        results, kept = forward(*args)
        ctx.body, ctx.how, saved = backward, how, how["saved_for_backward_idx"]
        ctx.save_for_backward(*(x if at in saved else None for at, x in enumerate(kept)))
        ctx.others = [None if at in saved else x for at, x in enumerate(kept)]
        if dirty := how.get("dirty_idx"):
            ctx.mark_dirty(*(results[at] for at in dirty))
        ctx.mark_non_differentiable(*(results[at] for at in how["non_differentiable_idx"]))
        if dtypes := how.get("output_grad_dtypes"):
            ctx.set_output_grad_dtype(*dtypes)
        return results

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        def run(ctx: Any, *gradients: Any) -> Any:
            kept = (x if x is not None else y for x, y in zip(ctx.saved_tensors, ctx.others))
            return None, None, None, *ctx.body(*gradients, *kept)

        return (once_differentiable(run) if ctx.how["once"] else run)(ctx, *gradients)


def _call_apply(
    original: Any, paths: PathObserver, self: Any, tx: Any, args: Any, kwargs: Any
) -> Any:
    graph = tx.output.current_tracer.graph
    known = len(graph.nodes)
    result = original(self, tx, args, kwargs)
    for node in list(graph.nodes)[known:]:
        if getattr(node.target, "__name__", "") == _DYNAMO_OP:
            backward = tx.output.nn_modules[node.args[1].target]
            _leave_grad_mode_alone(backward)
            if not torch._C._are_functorch_transforms_active():
                node.target = wrap_function
                node.update_kwarg("once", _checks_grad_mode(self.fn_cls.backward))
            return result
    if torch.is_grad_enabled() and _needs_gradient(result) and not _needs_gradient((args, kwargs)):
        break_graph(paths, "Dynamo would record the `forward` of this `autograd.Function`")
    return result


def _needs_gradient(value: Any) -> bool:
    found: list[Any] = []
    variables.VariableTracker.visit(found.append, value)
    return any(isinstance(x, variables.TensorVariable) and x.requires_grad for x in found)


def _leave_grad_mode_alone(backward: fx.GraphModule) -> None:
    """Remove the switches with which Dynamo turns gradients off around the body."""
    switches = backward.graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled)
    if len(switches) == 2:
        for node in switches:
            backward.graph.erase_node(node)
        backward.recompile()


def _checks_grad_mode(function: Any) -> bool:
    """Whether it reads or sets the grad mode, like `once_differentiable`. The trace cannot tell."""
    names = {"no_grad", "is_grad_enabled", "ctx_factory"}
    code, inner = function.__code__, getattr(function, "__wrapped__", None)
    minds = not names.isdisjoint(code.co_names + code.co_freevars)
    return minds or bool(inner and _checks_grad_mode(inner))


def _trace_backward(original: Any, paths: PathObserver, *args: Any, **kwargs: Any) -> Any:
    """Trace the backward pass with autocast off, or it would get the forward pass's dtypes."""
    with ExitStack() as stack:
        for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(torch.autocast(device, enabled=False))
        return original(*args, **kwargs)


_VARIABLES = "torch._dynamo.variables"
HOOKS = {
    f"{_VARIABLES}:AutogradFunctionVariable.call_apply(self, tx, args, kwargs)": _call_apply,
    f"{_VARIABLES}.higher_order_ops:AutogradFunctionApplyVariable.trace_backward_graph"
    "(self, tx)": _trace_backward,
}
