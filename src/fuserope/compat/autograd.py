"""The state of autograd and of its engine, and ops that record their own autograd nodes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fuserope.compat.versions import private

keeps_graph = private("torch._C._autograd._get_current_graph_task_keep_graph")
"""Whether the running backward pass has `retain_graph`."""
running_node = private("torch._C._current_autograd_node")
without_transforms = private("torch._functorch.pyfunctorch.temporarily_clear_interpreter_stack")
_top_hooks = private("torch._C._autograd._top_saved_tensors_default_hooks")
_TensorGuards = private("torch._C._dynamo.guards.TensorGuards", False)
_set_lru_cache = private("torch._C._dynamo.eval_frame._set_lru_cache", bool)


def in_dual_level() -> bool:
    """Whether forward-mode AD is on."""
    return forward_ad._current_level >= 0


def is_transformed() -> bool:
    """Whether forward-mode AD or a transform of `torch.func` is on."""
    return in_dual_level() or torch._C._are_functorch_transforms_active()


def is_plain(x: Tensor) -> bool:
    """Whether a kernel can read it: it is no subclass, and not batched or sparse."""
    ordinary = type(x) in (Tensor, torch.nn.Parameter)
    return ordinary and torch._C._has_storage(x) and not x._is_zerotensor()


has_hooks = functools.partial(_top_hooks, False)
"""Gives the saved-tensor hooks that are on, or None."""


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its Python wrapper, which only transforms need."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc,no-any-return]


def same_kind_as(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A quick test that its arguments differ from `tensors` only in their memory and values.

    It fails for a tensor that is given twice, and under other dispatch modes.
    """
    if not _TensorGuards:
        return lambda *_: False
    return _TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check  # type: ignore[no-any-return]


def has_user_hooks() -> bool:
    """Whether saved tensors go through hooks other than a checkpoint's, which keep each value."""
    hooks = _top_hooks(False)
    return bool(hooks) and getattr(hooks[1], "__module__", "") != "torch.utils.checkpoint"


def pin_graphs_in_checkpoint() -> None:
    """Inside a checkpoint, make Dynamo try the versions of a frame in a fixed order from now on.

    By default it tries the latest first. The recomputation could then run another graph than the
    forward pass did, and save other tensors.
    """
    if _top_hooks(False):
        _set_lru_cache(False)


@contextmanager
def plain_recording() -> Iterator[None]:
    """Let autograd record ops as if no transform and no saved-tensor hook were on."""
    with ExitStack() as stack:
        stack.enter_context(without_transforms())
        stack.enter_context(torch.enable_grad())
        if _top_hooks(False):
            stack.enter_context(
                torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x)
            )
        yield


def wants_gradient(node: Any) -> bool:
    """Whether the running backward pass needs the gradient that goes to `node`."""
    try:
        return bool(torch._C._will_engine_execute_node(node))  # type: ignore[attr-defined]
    except RuntimeError:  # for a leaf among the inputs of `autograd.grad`
        return True


def after_backward(callback: Callable[[], None]) -> None:
    """Call `callback` when the running backward pass ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def version(x: Tensor) -> int:
    """The number of writes to `x` and its views."""
    return x._version


def write_detector(x: Tensor) -> Callable[[], bool]:
    """Tells whether `x` has been written since, without keeping its memory alive."""
    alias, before = x.detach(), version(x)
    alias.data = x.new_empty(0)
    return lambda: version(alias) != before


def saves_tensors(node: Any) -> bool:
    """Whether an autograd node is of a kind that saves tensors."""
    return any(name.startswith("_raw_saved_") for name in dir(node))


def edges_into(roots: Sequence[Any], leaves: Sequence[Tensor]) -> list[tuple[Any, int, int]]:
    """The edges into `leaves` behind the nodes `roots`, in the order in which autograd adds them.

    Each is a node, the position among its gradients, and the position of the leaf.
    """
    nodes, seen = list(dict.fromkeys(filter(None, roots))), set(roots)
    edges, places = [], {id(leaf): place for place, leaf in enumerate(leaves)}
    for node in nodes:
        for position, (following, _) in enumerate(node.next_functions):
            if (place := places.get(id(getattr(following, "variable", None)))) is not None:
                edges.append((node, position, place))
            elif following and following not in seen:
                seen.add(following)
                nodes.append(following)
    return sorted(edges, key=lambda edge: (-edge[0]._sequence_nr(), edge[1]))


def register_autograd_kernel(
    library: torch.library.Library, op: Any, kernel: Callable[[Callable[[], Any], Any], Any]
) -> None:
    """`kernel` gets a function that runs the op below autograd, and the op's arguments.

    Unlike `register_autograd`, this lets each result have an autograd node of its own.
    """

    def dispatch(keys: Any, *args: Any) -> Any:
        def run() -> Any:
            with torch._C._AutoDispatchBelowAutograd():
                return op.redispatch(keys & torch._C._after_autograd_keyset, *args)

        return kernel(run, args) if torch.is_grad_enabled() or in_dual_level() else run()

    library.impl(op, dispatch, "Autograd", with_keyset=True)
