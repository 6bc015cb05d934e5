"""Gives a fused op the backward pass of the very nodes that it replaces."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable
from typing import Any

from fuserope.autograd.accumulation import Accumulation
from fuserope.autograd.backward import Backward, Fuse
from fuserope.autograd.derivative import Derivative
from fuserope.autograd.history import History
from fuserope.autograd.rules import GradientRules
from fuserope.compat.autograd import register_autograd_kernel
from fuserope.graph.examples import example
from fuserope.graph.operands import concrete
from fuserope.ir.remarks import Reason
from fuserope.kernels.custom_ops.library import DEFINING, LIBRARY, short_name
from fuserope.kernels.custom_ops.plan_op import define_plan_op
from fuserope.kernels.custom_ops.runner import packed
from fuserope.regions.extraction import Extraction
from fuserope.regions.region import Refusal

_NODES: dict[Hashable, Backward] = {}
_OPS: dict[Hashable, Any] = {}
"""An op lives as long as the process."""


def differentiated(op: Any, found: Extraction, rules: GradientRules, fuse: Fuse) -> Any:
    """Return an op with the kernels of `op` and with autograd nodes. Raises `Refusal`."""
    groups, saveable = rules.backward_groups(found), rules.saveable(found)
    shared = Accumulation(rules.info, found).shared_inputs(groups)
    scalars = *(concrete(example(x)) for x in found.numbers), *found.symbols.free.values()
    keys: list[Hashable] = []
    with DEFINING:
        for group in groups:
            traits = found.needs_grad, group, shared, tuple(n for n in saveable if n in group)
            together = rules.go_back_together(found, group)
            keys.append(key := (op, found.outline, found.device, *traits, together))
            if key not in _NODES:
                derivative = Derivative(found.original(), *traits)
                try:
                    made = Backward(derivative, found.plan, found.device, scalars, fuse, together)
                except RuntimeError as error:
                    why = f"its backward pass cannot be traced: {error}"
                    raise Refusal(Reason.GRADIENT_DIFFERS, why, found.region.first) from error
                _NODES[key] = made
        nodes = [_NODES[key] for key in keys]
        if any(node.survey.overwrites for node in nodes):
            why = "it overwrites a tensor that autograd has saved"
            raise Refusal(Reason.GRADIENT_DIFFERS, why, found.region.first)
        copied = tuple(n for n in rules.overwritable(found) if any(n in x.extra for x in nodes))
        if (op_key := (*keys, copied)) not in _OPS:
            suffix = hashlib.sha256(repr(op_key).encode()).hexdigest()[:8]
            history = History(found.plan, nodes, copied)
            _OPS[op_key] = _define(f"{short_name(op)}_grad{suffix}", op, history)
        return _OPS[op_key]


def _define(name: str, op: Any, history: History) -> Any:
    tracked = define_plan_op(name, op.runner)
    register_autograd_kernel(LIBRARY, tracked, lambda run, args: packed(history(run, args)))
    tracked.history = history
    return tracked
