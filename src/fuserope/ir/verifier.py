"""Checks that a plan is well formed: legal ops, typed attributes, and shapes that fit."""

from __future__ import annotations

from collections.abc import Iterator

from fuserope.ir.plan import Plan
from fuserope.ir.primitives import PRIMITIVES
from fuserope.ir.primitives.entry import Arithmetic, Library, Logic
from fuserope.ir.sizes import Shape, product
from fuserope.ir.values import SCALARS, Value

_AFTER_LOWERING = "reduce", "lookup"
_ARITY = {
    **dict.fromkeys(("input", "argument", "number", "table", "iota", "full", "nothing"), 0),
    **dict.fromkeys(("cast", "permute", "slice", "reshape", "flip", "expand"), 1),
    **{"take": 2, "put": 2, "choose": 3, "select": 3},
}


def verify_plan(plan: Plan) -> None:
    """Check `plan`, and raise a `ValueError` that names the first value at fault."""
    for value in plan.values:
        if problem := next(_problems(plan, value), None):
            raise ValueError(f"the plan is malformed: {value} {problem}")
    stores = [(x.value, x.layout) for x in plan.outputs] + [
        (x.value, x.target) for x in plan.writes
    ]
    for value, place in stores:
        if value.dtype != place.dtype or not _agree(value.shape, place.shape):
            raise ValueError(f"the plan is malformed: {value} does not fit where it is stored")
    for layout in (*plan.inputs, *(output.layout for output in plan.outputs)):
        if len(layout.shape) != len(layout.strides):
            raise ValueError(f"the plan is malformed: {layout} lacks a stride or a size")


def _problems(plan: Plan, value: Value) -> Iterator[str]:
    op, attrs, entry = value.op, value.attrs, PRIMITIVES.get(value.op)
    if not entry or op in _AFTER_LOWERING:
        yield "is no primitive of a plan"
    elif type(value.attrs) is not entry.attributes:
        yield f"needs {entry.attributes.__name__} for its attributes"
    elif len(value.args) != _ARITY.get(op, len(value.args) or 1):
        yield f"has {len(value.args)} arguments"
    elif op == "argument" and attrs.slot not in range(plan.numbers):
        yield "is no number of the call"
    elif op == "input" and (
        attrs.slot not in range(len(plan.inputs)) or value is not plan.input(attrs.slot)
    ):
        yield "is no tensor of the call"
    elif hasattr(attrs, "dim") and attrs.dim not in range(len(value.shape)):
        yield "names a dimension that it lacks"
    elif op == "permute" and sorted(attrs) != list(range(len(value.args[0].shape))):
        yield "is no permutation"
    elif not isinstance(entry, Library):
        yield from _shape_problems(value, pointwise=isinstance(entry, Arithmetic | Logic))


def _shape_problems(value: Value, pointwise: bool) -> Iterator[str]:
    for shape in (x.shape for x in value.args if x.op not in SCALARS):
        if value.op == "reshape":
            fits = _agree((product(shape),), (product(value.shape),))
        elif pointwise or value.op in ("cast", "flip", "choose"):
            fits = _agree(shape, value.shape)
        else:
            fits = len(shape) == len(value.shape)
        if not fits:
            yield f"cannot come from an argument of shape {list(shape)}"


def _agree(a: Shape, b: Shape) -> bool:
    """Whether two shapes may be equal. Dynamic sizes can differ in spelling, and be guarded."""
    return len(a) == len(b) and all(x == y or {type(x), type(y)} != {int} for x, y in zip(a, b))
