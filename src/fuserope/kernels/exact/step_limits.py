"""Where fusing a decode step, taking in its norm, or keeping ATen's order does not pay."""

from __future__ import annotations

from fuserope.ir.plan import GATED_DELTA, Plan
from fuserope.ir.primitives.formulas import REDUCTIONS, SUMS
from fuserope.ir.sizes import Hints, product
from fuserope.ir.values import Value, in_order

MAX_SUMS = 16
LARGE_CONVOLUTION = 2**12
"""Channels times rows. Below this, a step's time on the CPU is mostly that of calling ATen."""


def has_many_tokens(plan: Plan) -> bool:
    """Triton's time to compile sums in ATen's order grows faster than their number."""
    return plan.kind == GATED_DELTA and sum(value.op in SUMS for value in plan.values) > MAX_SUMS


def why_inductor_keeps(step: Plan, hints: Hints) -> str | None:
    """On the CPU."""
    if step.kind == GATED_DELTA and (recall := _recall(step, hints)):
        second = hints.of(product(recall.args[0].shape)) < _size(recall, hints)
        adjacent = recall.attrs[second][-1 - second] == 1
        return "its state's keys are adjacent" if adjacent else None
    rows = (product(value.shape[:2]) for value in step.values if value.op == "depthwise")
    large = any(hints.of(count) >= LARGE_CONVOLUTION for count in rows)
    return "ATen's convolution runs either way" if large else None


def after_the_state(plan: Plan, hints: Hints, steps: list[Value]) -> list[Value]:
    """The norms of a step's output. For ATen to take one, it would have to run all of the step."""
    if plan.kind != GATED_DELTA or not (recall := _recall(plan, hints)):
        return []
    norms = (value for value in steps if value.op in REDUCTIONS)
    smaller = (value for value in norms if _size(value, hints) < _size(recall, hints))
    return [value for value in smaller if recall in in_order(value.args)]


def _recall(step: Plan, hints: Hints) -> Value | None:
    """The first sum over the state."""
    sums = (value for value in step.values if value.op in (*SUMS, "matmul"))
    return max(sums, key=lambda value: _size(value, hints), default=None)


def _size(value: Value, hints: Hints) -> int:
    """Of its largest operand."""
    return max(hints.of(product(arg.shape)) for arg in value.args)
