"""Keeps `torch.utils.checkpoint` in Dynamo's graph as the call that the program made.

Dynamo's own op ignores `use_reentrant` and `preserve_rng_state`, and leaves the random generators
to AOTAutograd. Run as it is, it recomputes a dropout with another mask.
"""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils.checkpoint import checkpoint, noop_context_fn

from fuserope.compat.hooks import (
    FUNCTION_CALL,
    SIDE_EFFECT,
    PathObserver,
    break_graph,
    exc,
    higher_order_op,
    last_call,
    setting,
    variables,
)

_in_reentrant: ContextVar[bool] = ContextVar("in_reentrant_checkpoint", default=False)
_GRAD_MODE = "a reentrant checkpoint runs first without gradients, and this one uses the grad mode"


@higher_order_op
def wrap_checkpoint(body: fx.GraphModule, *args: Any, inputs: Any, **options: Any) -> Any:
    """Checkpoint `body`, which reads `args`. `inputs` are the tensors that the program passed."""
    numbers = {id(tensor): number for number, tensor in enumerate(inputs)}
    places = [numbers.get(id(x)) for x in args]

    def run(others: list[Any], *tensors: Tensor) -> Any:
        return body(*(x if at is None else tensors[at] for x, at in zip(others, places)))

    others = [x if at is None else None for x, at in zip(args, places)]
    context_fn = body.meta.get("_checkpoint_context_fn", noop_context_fn)
    return checkpoint(run, others, *inputs, context_fn=context_fn, **options)


def _call_checkpoint(
    original: Any, paths: PathObserver, self: Any, tx: Any, args: Any, kwargs: Any
) -> Any:
    tracer = tx.output.current_tracer
    tensors = [x.realize() for x in args[1:] if isinstance(x, variables.TensorVariable)]
    inputs = [x.as_proxy() for x in tensors]
    reentrant = "use_reentrant" not in kwargs or kwargs["use_reentrant"].as_python_constant()
    is_function = reentrant is not False
    reentrant = is_function and torch.is_grad_enabled()
    if reentrant and not any(x.node.meta["example_value"].requires_grad for x in inputs):
        break_graph(paths, "no input of this reentrant checkpoint needs a gradient")
    if "context_fn" in kwargs and not _only_selects(kwargs["context_fn"]):
        break_graph(paths, "the `context_fn` of this checkpoint may change what its body computes")
    try:
        with setting(_in_reentrant, reentrant or _in_reentrant.get()):
            result = original(self, tx, args, kwargs)
    except (exc.TorchRuntimeError, exc.ObservedException):
        if reentrant:  # without gradients, it may write to a parameter
            break_graph(paths, _GRAD_MODE)
        raise
    node: Any = last_call(tracer, self.value)
    if is_function and any(x.realize() is y for x in _parts(result) for y in tensors):
        break_graph(paths, "this reentrant checkpoint returns its input, which gets a new history")
    if reentrant:
        _check_reentrant(paths, tx.output.nn_modules[node.args[0].target], result)
    if tracer.parent:
        inputs = list(map(tracer.maybe_lift_tracked_freevar_to_input, inputs))
    node.target = wrap_checkpoint
    node.update_kwarg("inputs", [x.node for x in inputs])
    return result


def _only_selects(context_fn: Any) -> bool:
    """Whether it is for selective checkpointing, which chooses what to save and nothing else."""
    function = getattr(context_fn, "func", context_fn).realize()
    code = (
        getattr(function.as_python_constant(), "__code__", None)
        if function.is_python_constant()
        else None
    )
    return bool(code and "create_selective_checkpoint_contexts" in (code.co_name, *code.co_names))


def _parts(result: Any) -> list[Any]:
    return list(result.items) if isinstance(result, variables.TupleVariable) else [result]


def _check_reentrant(paths: PathObserver, body: fx.GraphModule, result: Any) -> None:
    parts = _parts(result)
    if not all(isinstance(x, variables.TensorVariable) or x.is_python_constant() for x in parts):
        break_graph(paths, "this reentrant checkpoint returns tensors that autograd does not see")
    if any(node.target is torch._C._set_grad_enabled for node in body.graph.nodes):
        break_graph(paths, _GRAD_MODE)


def _call_function(original: Any, paths: PathObserver, self: Any, *args: Any) -> Any:
    if self.value is torch.is_grad_enabled and _in_reentrant.get():
        break_graph(paths, _GRAD_MODE)
    return original(self, *args)


def _check_side_effect(original: Any, paths: PathObserver, self: Any, item: Any) -> Any:
    """Allow a layer to set and reset the stand-in for a `ContextVar` of transformers or kernels."""
    kind = item.value_type if isinstance(item, variables.UserDefinedObjectVariable) else object
    return kind.__name__ == "CompileableContextVar" or original(self, item)


HOOKS = {
    "torch._dynamo.variables.higher_order_ops:CheckpointHigherOrderVariable._call_function"
    "(self, tx, args, kwargs)": _call_checkpoint,
    FUNCTION_CALL: _call_function,
    SIDE_EFFECT: _check_side_effect,
}
