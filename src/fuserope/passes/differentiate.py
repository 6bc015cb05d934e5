"""Gives a fused op the backward pass of the very nodes that it replaces."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Hashable
from dataclasses import replace

from torch import fx

from fuserope.graph.examples import example
from fuserope.graph.operands import concrete
from fuserope.ir.remarks import Reason
from fuserope.kernels.custom_ops.library import DEFINING
from fuserope.kernels.custom_ops.plan_op import PlanOp
from fuserope.kernels.custom_ops.prepare import Prepared
from fuserope.passes.exact_backward import ExactBackward
from fuserope.regions.accumulation import Accumulation
from fuserope.regions.derivative import Derivative
from fuserope.regions.extraction import Extraction
from fuserope.regions.gradients import GradientRules
from fuserope.regions.region import Refusal

_OPS: dict[Hashable, tuple[object, frozenset[int], frozenset[int]]] = {}
"""An op lives as long as the process."""


def differentiated(
    prepared: Prepared,
    found: Extraction,
    rules: GradientRules,
    fuse: Callable[[fx.GraphModule], fx.GraphModule],
) -> Prepared:
    """Raises `Refusal`."""
    groups, saveable = rules.backward_groups(found), rules.saveable(found)
    apart = Accumulation(rules.info, found).apart(groups)
    traits = found.needs_grad, groups, tuple(sorted(apart)), tuple(saveable), found.device
    key = prepared.op, found.outline, *traits
    with DEFINING:
        if key not in _OPS:
            original = found.original()
            scalars = *(concrete(example(x)) for x in found.numbers), *found.symbols.free.values()
            derivatives = (
                Derivative(original, found.needs_grad, g, apart, [n for n in saveable if n in g])
                for g in groups
            )
            try:
                nodes = [
                    ExactBackward(d, found.plan, found.device, scalars, fuse) for d in derivatives
                ]
            except RuntimeError as error:
                why = f"its backward pass cannot be traced: {error}"
                raise Refusal(Reason.GRADIENT_DIFFERS, why, found.region.first) from error
            suffix = "grad" + hashlib.sha256(repr(key).encode()).hexdigest()[:8]
            op = PlanOp.family(prepared.op)[0].with_history(
                suffix, [node.history for node in nodes]
            )
            count = len(found.inputs)
            saved = frozenset(slot for node in nodes for slot in node.saved if slot < count)
            _OPS[key] = op, saved, saved - nodes[0].saved_by_eager
    op, saved, extra = _OPS[key]
    return replace(prepared, op=op, saved=saved, extra_saved=extra)
