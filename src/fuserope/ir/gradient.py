"""The backward of a plan, as another plan.

It recomputes what it needs from the inputs, in float32 or float64 and with none of the forward's
intermediate roundings. So nothing but the inputs is saved, and its error is below eager's.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from fuserope.ir import formulas, values
from fuserope.ir.plan import Layout, Output, Plan
from fuserope.ir.sizes import Hints, dense_strides, normal
from fuserope.ir.values import SCALARS, Unsupported, Value, cast, pointwise, wide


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
    return Plan(plan.device, layouts, plan.numbers, plan.symbols, tuple(stores))


def differentiable(plan: Plan, needed: Sequence[bool]) -> list[bool]:
    """For each output, whether it depends on a `needed` input."""
    varying = _varying(plan, needed)
    return [output.value in varying for output in plan.outputs]


def _varying(plan: Plan, needed: Sequence[bool]) -> set[Value]:
    found: set[Value] = set()
    for value in plan.values:
        if needed[value.attrs[0]] if value.op == "input" else found.intersection(value.args):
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
    if value.op not in _RULES:
        raise Unsupported(f"{value.op} has no gradient", value)
    return _RULES[value.op](value, gradient, position)


def _mul(a: Value, b: Value | float) -> Value:
    return pointwise("mul", a, b)


def _zeros(like: Value, gradient: Value) -> Value:
    return values.nothing(like.shape, gradient.dtype)


def _expand(value: Value, gradient: Value, _: int) -> Value:
    """Sizes other than 1 are not broadcast: they differ in spelling, and a guard equates them."""
    shape = value.args[0].shape
    dims = [dim for dim, size in enumerate(shape) if size == 1 != value.shape[dim]]
    last = len(value.shape) - 1
    if dims and dims[-1] >= last - 2 and value.shape[dims[-1]] == 2:  # within a pair of channels
        gradient = pointwise("add", *values.components(gradient, dims.pop()))
    if last in dims and isinstance(value.shape[last], int):
        gradient = values.reduce(gradient)
        dims.remove(last)
    return values.expand(values.total(gradient, dims) if dims else gradient, shape)


def _cat(value: Value, gradient: Value, position: int) -> Value:
    (dim,) = value.attrs
    start = normal(sum(part.shape[dim] for part in value.args[:position]))
    return values.narrow(gradient, dim, start, value.args[position].shape[dim])


def _put(value: Value, gradient: Value, position: int) -> Value:
    part, (dim, start, step) = value.args[1], value.attrs
    if position == 0:
        return values.put(gradient, _zeros(part, gradient), dim, start, step)
    return values.narrow(gradient, dim, start, part.shape[dim], step)


def _take(value: Value, gradient: Value, _: int) -> Value:
    (x, positions), (dim, _wraps) = value.args, value.attrs
    entries = next((v.attrs for v in values.in_order([positions]) if v.op == "table"), None)
    if entries is None or x.shape != value.shape or sorted(entries) != list(range(x.shape[dim])):
        raise Unsupported("only a constant permutation of channels has a gradient here", value)
    inverse = sorted(range(len(entries)), key=entries.__getitem__)
    shape = [size if d == dim else 1 for d, size in enumerate(x.shape)]
    positions = values.expand(values.table(inverse, tuple(shape)), x.shape)
    return values.take(gradient, dim, positions, wraps=False)


def _choose(value: Value, gradient: Value, position: int) -> Value:
    branches = (gradient, _zeros(value, gradient))
    return values.choose(value.args[0], *(branches if position == 1 else branches[::-1]))


def _div(value: Value, gradient: Value, position: int) -> Value:
    share = pointwise("div", gradient, value.args[1])
    return share if position == 0 else pointwise("neg", _mul(share, value))


def _sqrt(value: Value, gradient: Value, _: int) -> Value:
    """No gradient at the root of 0, as for `vector_norm`."""
    slope = pointwise("div", _mul(gradient, 0.5), value)
    return pointwise("keep_if_at_least", slope, value, torch.finfo(value.dtype).tiny)


_RULES: dict[str, Callable[[Value, Value, int], Value]] = {
    "permute": lambda v, g, _: values.written(v, v.args[0], g),
    "reshape": lambda v, g, _: values.reshape(g, v.args[0].shape),
    "slice": lambda v, g, _: values.put(_zeros(v.args[0], g), g, *v.attrs),
    "flip": lambda v, g, _: values.flip(g, *v.attrs),
    "expand": _expand,
    "cat": _cat,
    "put": _put,
    "take": _take,
    "choose": _choose,
    "cast": lambda v, g, _: cast(g, wide(v.args[0].dtype)),
    "neg": lambda v, g, _: pointwise("neg", g),
    "add": lambda v, g, _: g,
    "sub": lambda v, g, i: pointwise("neg", g) if i else g,
    "mul": lambda v, g, i: _mul(g, v.args[1 - i]),
    "fma": lambda v, g, i: g if i == 2 else _mul(g, v.args[1 - i]),
    "div": _div,
    "sqrt": _sqrt,
    "rsqrt": lambda v, g, _: _mul(_mul(_mul(_mul(g, v), v), v), -0.5),
    "clamp_min": lambda v, g, _: pointwise("keep_if_at_least", g, *v.args),
    "reduce": lambda v, g, _: values.expand(g, v.args[0].shape),
}
