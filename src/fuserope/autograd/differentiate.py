"""Gives a fused op the backward pass of the very nodes that it replaces."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Hashable
from typing import Any

from torch import fx

from fuserope.autograd.accumulation import Accumulation
from fuserope.autograd.backward import ExactBackward
from fuserope.autograd.derivative import Derivative
from fuserope.autograd.history import with_history
from fuserope.autograd.rules import GradientRules
from fuserope.graph.examples import example
from fuserope.graph.operands import concrete
from fuserope.ir.remarks import Reason
from fuserope.kernels.custom_ops.library import DEFINING
from fuserope.regions.extraction import Extraction
from fuserope.regions.region import Refusal

_NODES: dict[Hashable, list[ExactBackward]] = {}
_OPS: dict[Hashable, Any] = {}
"""An op lives as long as the process."""

Fuse = Callable[[fx.GraphModule], fx.GraphModule]


def differentiated(op: Any, found: Extraction, rules: GradientRules, fuse: Fuse) -> Any:
    """Raises `Refusal`."""
    groups, saveable = rules.backward_groups(found), rules.saveable(found)
    apart = Accumulation(rules.info, found).apart(groups)
    traits = found.needs_grad, groups, tuple(sorted(apart)), tuple(saveable), found.device
    with DEFINING:
        if (key := (op, found.outline, *traits)) not in _NODES:
            original = found.original()
            derivatives = (
                Derivative(original, found.needs_grad, g, apart, [n for n in saveable if n in g])
                for g in groups
            )
            _NODES[key] = [_backward(derivative, found, fuse) for derivative in derivatives]
        nodes = _NODES[key]
        saved = {slot for node in nodes for slot in node.saved if slot < len(found.inputs)}
        needed = nodes[0].saved_by_eager if rules.go_back_together(found, groups) else set()
        at_risk = rules.inputs_to_copy(found, saved, saved - needed)
        copied = tuple(slot for slot, x in enumerate(found.inputs) if x in at_risk)
        if (key, copied) not in _OPS:
            suffix = "grad" + hashlib.sha256(repr((key, copied)).encode()).hexdigest()[:8]
            histories = [node.history._replace(copied=copied) for node in nodes]
            _OPS[key, copied] = with_history(op, suffix, histories)
        return _OPS[key, copied]


def _backward(derivative: Derivative, found: Extraction, fuse: Fuse) -> ExactBackward:
    scalars = *(concrete(example(x)) for x in found.numbers), *found.symbols.free.values()
    try:
        return ExactBackward(derivative, found.plan, found.device, scalars, fuse)
    except RuntimeError as error:
        why = f"its backward pass cannot be traced: {error}"
        raise Refusal(Reason.GRADIENT_DIFFERS, why, found.region.first) from error
