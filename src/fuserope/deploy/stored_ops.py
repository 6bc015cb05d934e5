"""Ops that take their plan as an argument, and so exist in any process that imports fuserope.

rope_<digest>(q, cos, cache, s0)     is     rope_stored_writing1(text, [q, cos], [cache], [s0])
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fuserope.autograd.history import Gradients, History, recorder
from fuserope.compat.autograd import register_history
from fuserope.ir.plan import GLUE, STEPS
from fuserope.ir.plan_text import dump_op, load_op
from fuserope.kernels.custom_ops.library import LIBRARY, define
from fuserope.kernels.custom_ops.runner import Runner, packed, unpacked
from fuserope.kernels.reference import Reference

KINDS = "rope", GLUE, *STEPS
MAX_RESULTS = 4
"""Of an op that writes. torch lets no such op return a list, so each number has its own."""


@functools.lru_cache(1024)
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


def _with_history(results: list[Tensor], given: Sequence[Any]) -> list[Tensor]:
    """The backward pass runs the plan as PyTorch ops."""
    op, args = _arguments(*given)
    count = len(op.plan.inputs)
    targets = [slot for slot in range(count) if args[slot].requires_grad]
    outputs = [n for n, y in enumerate(results) if y.is_floating_point() or y.is_complex()]

    def pull(kept: Sequence[Tensor], incoming: Gradients, scalars: Sequence[Any]) -> Gradients:
        with torch.enable_grad():
            leaves = [x.detach().requires_grad_(slot in targets) for slot, x in enumerate(kept)]
            made = Reference(op.plan)(*leaves, *scalars)
        pairs = ((made[number], gradient) for number, gradient in zip(outputs, incoming))
        live = [(y, gradient) for y, gradient in pairs if y.requires_grad and gradient is not None]
        if not live:
            return [None] * len(targets)
        ends, gradients = zip(*live)
        return torch.autograd.grad(ends, [leaves[n] for n in targets], gradients, allow_unused=True)

    if not (targets and outputs):
        return results
    return recorder(count, [History(outputs, targets, range(count), pull)])(results, args)


def _define(kind: str, count: int | None) -> Any:
    """With a `count` of results, it writes."""
    name = f"{kind}_stored" if count is None else f"{kind}_stored_writing{count}"
    written = "" if count is None else "Tensor(a!)[] written, "
    results = "Tensor[]" if count is None else f"({', '.join(['Tensor'] * count)})"
    schema = f"(str plan, Tensor[] tensors, {written}SymInt[] sizes) -> {results}"
    op = define(name, schema, *(functools.partial(_call, x, count) for x in ("__call__", "fake")))

    def record(result: Any, given: Sequence[Any]) -> Any:
        tracked = _with_history(list(unpacked(result)), given)
        return tracked if count is None else packed(tracked)

    register_history(LIBRARY, op, record)
    return op


OPS = {(kind, n): _define(kind, n) for kind in KINDS for n in (None, *range(MAX_RESULTS + 1))}


def portable_call(op: Runner, args: Sequence[Any]) -> tuple[Any, tuple[Any, ...]]:
    """The target and the arguments of a call that does what `op(*args)` does."""
    plan, count = op.plan, len(op.plan.inputs)
    read = [x for slot, x in enumerate(args[:count]) if slot not in plan.written]
    written = [[args[slot] for slot in plan.written]] if plan.written else []
    target = OPS[plan.kind, len(plan.outputs) if written else None]
    return target, (dump_op(plan), read, *written, list(args[count:]))
