"""Ops that take their plan as an argument, and so exist in any process that imports fuserope.

rope_<digest>(q, cos, cache, s0)     is     rope_stored_writing1(text, [q, cos], [cache], [s0])
"""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from fuserope.autograd.backward import Backward, blank
from fuserope.autograd.derivative import Derivative
from fuserope.autograd.history import History
from fuserope.compat.autograd import is_transformed, register_autograd_kernel
from fuserope.compat.retracing import Retracer, isolated
from fuserope.deploy.stored_nodes import dump_nodes, load_nodes
from fuserope.graph.operands import concrete
from fuserope.ir.plan import GLUE, STEPS
from fuserope.ir.plan_text import dump_op, load_op
from fuserope.kernels.cache import LruCache
from fuserope.kernels.custom_ops.library import LIBRARY, define
from fuserope.kernels.custom_ops.runner import Runner, packed, unpacked
from fuserope.kernels.reference import Reference
from fuserope.passes.fuse import fused_flow

KINDS = "rope", GLUE, *STEPS
MAX_RESULTS = 4
"""Of an op that writes. torch lets no such op return a list, so each number has its own."""
_histories: LruCache[Callable[..., Sequence[Tensor]]] = LruCache(1024)


@lru_cache(1024)
def _loaded(text: str) -> Runner:
    return Runner(*load_op(text))


def _arguments(text: str, *lists: Sequence[Any]) -> tuple[Runner, list[Any]]:
    op, (read, *written, scalars) = _loaded(text), lists
    args = list(read)
    for slot, tensor in zip(op.plan.written, written[0] if written else ()):
        args.insert(slot, tensor)
    return op, [*args, *scalars]


def _call(method: str, count: int | None, text: str, *lists: Sequence[Any]) -> Any:
    op, args = _arguments(text, *lists)
    result = getattr(op, method)(*args)
    return list(unpacked(result)) if count is None else result


@lru_cache(1024)
def _original(text: str) -> Callable[..., list[Tensor]]:
    """The nodes that the call replaced. A text without them has the plan's PyTorch ops."""
    reference, nodes = Reference(_loaded(text).plan), json.loads(text).get("nodes")
    return load_nodes(nodes) if nodes else lambda args, _: reference(*args)


def _with_history(run: Callable[[], Any], given: Sequence[Any]) -> Sequence[Tensor]:
    op, args = _arguments(*given)
    tensors, scalars = args[: len(op.plan.inputs)], args[len(op.plan.inputs) :]
    needs_grad = tuple(x.requires_grad for x in tensors)
    if not (any(needs_grad) or is_transformed()):
        return unpacked(run())
    if op.plan.written or is_transformed():
        return _original(given[0])(args, {})
    hints = concrete(tuple(scalars))
    # Sizes of 0 and 1 can change what autograd saves.
    key = given[0], needs_grad, tensors[0].device, tuple(x if x < 2 else 2 for x in hints)
    return _histories.get_or_make(key, lambda: _history(*key[:3], hints))(run, args)


def _history(
    text: str, needs_grad: Sequence[bool], device: torch.device, scalars: Sequence[int]
) -> Any:
    """Build the autograd nodes of a stored call, whose inputs may be shared or overwritten."""
    plan, inputs = _loaded(text).plan, range(len(needs_grad))
    derivative = Derivative(_original(text), needs_grad, (), inputs, ())
    with isolated(), Retracer().mode:
        fakes = [blank(x, scalars[plan.numbers :], device) for x in plan.inputs]
        results = derivative.forward([*fakes, *scalars]).results
    if not (outputs := [number for number, y in enumerate(results) if y.requires_grad]):
        return lambda run, _: unpacked(run())
    derivative = replace(derivative, outputs=outputs)
    node = Backward(derivative, plan, device, scalars, fused_flow, all_outputs=True)
    if node.survey.overwrites:  # autograd raises, or inside a checkpoint reads the new values
        return lambda _, args: derivative.original(args, {})
    return History(plan, [node], inputs)


def _define(kind: str, count: int | None) -> Any:
    """Define a stored op. One that writes has a fixed `count` of results."""
    name = f"{kind}_stored" if count is None else f"{kind}_stored_writing{count}"
    written = "" if count is None else "Tensor(a!)[] written, "
    results = "Tensor[]" if count is None else f"({', '.join(['Tensor'] * count)})"
    schema = f"(str plan, Tensor[] tensors, {written}SymInt[] sizes) -> {results}"
    op = define(name, schema, partial(_call, "__call__", count), partial(_call, "fake", count))
    pack: Any = list if count is None else packed
    register_autograd_kernel(LIBRARY, op, lambda run, given: pack(_with_history(run, given)))
    return op


OPS = {(kind, n): _define(kind, n) for kind in KINDS for n in (None, *range(MAX_RESULTS + 1))}


def portable_call(
    op: Runner, args: Sequence[Any], with_nodes: bool = False
) -> tuple[Any, tuple[Any, ...]]:
    """The target and the arguments of a call that does what `op(*args)` does."""
    plan, count = op.plan, len(op.plan.inputs)
    read = [x for slot, x in enumerate(args[:count]) if slot not in plan.written]
    written = [[args[slot] for slot in plan.written]] if plan.written else []
    target = OPS[plan.kind, len(plan.outputs) if written else None]
    original = getattr(op.original, "__self__", None)
    nodes = dump_nodes(original) if with_nodes and original else None
    return target, (dump_op(plan, nodes), read, *written, list(args[count:]))
