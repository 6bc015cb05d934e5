"""The backward of a plan, as another plan.

It recomputes what it needs from the inputs, in float32 or float64 and with none of the forward's
intermediate roundings. So nothing but the inputs is saved, and its error is below eager's.
"""

from __future__ import annotations

from collections.abc import Sequence

from fuserope.ir import values
from fuserope.ir.plan import Layout, Output, Plan
from fuserope.ir.primitives import PRIMITIVES, formulas
from fuserope.ir.primitives.entry import Library
from fuserope.ir.sizes import Hints, dense_strides
from fuserope.ir.values import SCALARS, Value, cast, pointwise, wide


def backward_plan(plan: Plan, needed: Sequence[bool], hints: Hints) -> Plan:
    """Takes the inputs of `plan`, then the gradient of each of its `differentiable` outputs.

    Returns the gradient of each `needed` input.
    """
    live = differentiable(plan, needed)
    outputs = [output for output, on in zip(plan.outputs, live) if on]
    layouts = (*plan.inputs, *(output.layout for output in outputs))
    exact = plan.rewritten(lambda _, new: formulas.expand(new)).rewritten(_unrounded)
    results = [output.value for output, on in zip(exact.outputs, live) if on]
    varying = _varying(exact, needed)
    gradients: dict[Value, Value] = {}

    def contribute(value: Value, part: Value) -> None:
        gradients[value] = pointwise("add", gradients[value], part) if value in gradients else part

    for slot, result in enumerate(results, len(plan.inputs)):
        incoming = values.tensor_input(slot, layouts[slot].shape, layouts[slot].dtype)
        contribute(result, cast(incoming, result.dtype))
    for value in reversed(values.in_order(results)):
        for position, arg in enumerate(value.args):
            if value in gradients and arg in varying:
                contribute(arg, _pull_back(value, gradients[value], position))

    stores = []
    for slot in (slot for slot, on in enumerate(needed) if on):
        x, layout = plan.input(slot), plan.inputs[slot]
        gradient = gradients.get(x) or values.nothing(x.shape, x.dtype)
        stores.append(Output(cast(gradient, x.dtype), _packed(layout, hints)))
    return Plan(plan.device, layouts, plan.numbers, plan.symbols, tuple(stores), (), plan.kind)


def differentiable(plan: Plan, needed: Sequence[bool]) -> list[bool]:
    """For each output, whether it depends on a `needed` input."""
    varying = _varying(plan, needed)
    return [output.value in varying for output in plan.outputs]


def _varying(plan: Plan, needed: Sequence[bool]) -> set[Value]:
    found: set[Value] = set()
    for value in plan.values:
        varies = needed[value.attrs[0]] if value.op == "input" else found.intersection(value.args)
        if varies and value.dtype.is_floating_point:
            found.add(value)
    return found


def _packed(layout: Layout, hints: Hints) -> Layout:
    """The same order of dimensions without gaps, so that the views before it need no copy."""
    strides = [hints.of(stride) or float("inf") for stride in layout.strides]
    order = sorted(range(len(strides)), key=lambda dim: -strides[dim])
    return Layout(layout.shape, dense_strides(layout.shape, order), layout.dtype, layout.complex)


def _unrounded(_: Value, value: Value) -> Value:
    if value.op in SCALARS or not value.dtype.is_floating_point:
        return value
    if value.op in ("input", "cast"):
        return cast(value if value.op == "input" else value.args[0], wide(value.dtype))
    return values.make(value.op, value.args, value.attrs, value.shape, wide(value.dtype))


def _pull_back(value: Value, gradient: Value, position: int) -> Value:
    """The part of the gradient of `value.args[position]` that flows through `value`."""
    entry = PRIMITIVES[value.op]
    assert not isinstance(entry, Library) and entry.derivative
    return entry.derivative(value, gradient, position)
