"""The evaluator: the scalar expression of a value's element at an affine index.

For `cat([-x[..., 4:], x[..., :4]], -1)` it finds two boxes, `-x[..., c + 4]` and `x[..., c]`.
"""

from __future__ import annotations

from typing import NamedTuple

from fuserope.ir import expr, index
from fuserope.ir.expr import Expr
from fuserope.ir.index import Affine, Box, Index, Split, Var
from fuserope.ir.primitives import PRIMITIVES
from fuserope.ir.primitives.entry import Arithmetic, Basic, Library, Logic, Movement
from fuserope.ir.sizes import Hints
from fuserope.ir.values import SCALARS, Unsupported, Value, opmath_dtype


class Statistic(NamedTuple):
    """The attributes of a `statistic`."""

    reduction: Value
    at: Index


def row_of(reduction: Value, at: Index) -> Box:
    """The elements of the operand that one result of a `reduce` combines."""
    shape, axes = reduction.args[0].shape, reduction.attrs.axes
    channels = {axis: Var(("channel", id(reduction), axis), shape[axis]) for axis in axes}
    index = tuple(Affine.of(channels[dim]) if dim in axes else x for dim, x in enumerate(at))
    return Box(tuple(var for var in channels.values() if var.extent != 1), index)


class Evaluator:
    """Library ops must have been expanded."""

    def __init__(self, hints: Hints, device: str) -> None:
        self.hints, self.device = hints, device
        self._known: dict[tuple[Value, Index], Expr] = {}

    def element(self, value: Value, at: Index) -> Expr:
        """The expression of `value` at `at`. Raises `Split` if no one expression serves all."""
        try:
            while isinstance(entry := PRIMITIVES[value.op], Movement):  # a loop takes any depth
                value, at = entry.source(self, value, at)
            if (value, at) not in self._known:
                assert not isinstance(entry, Library)
                if isinstance(entry, Basic):
                    self._known[value, at] = entry.element(self, value, at)
                elif isinstance(entry, Logic):
                    self._known[value, at] = self._logic(value, at)
                else:
                    self._known[value, at] = self._arithmetic(entry, value, at)
        except (Split, Unsupported) as problem:
            problem.value = problem.value or value
            raise
        return self._known[value, at]

    def pieces(self, value: Value, box: Box) -> list[tuple[Box, Expr]]:
        return index.pieces(box, lambda part: self.element(value, part.index))

    def reduction(self, value: Value, at: Index) -> Expr:
        """A term that only says what the result depends on. Subclasses spell the sum out."""
        found = self.pieces(value.args[0], row_of(value, at))
        channels = [var for box, _ in found for var in box.vars]
        terms = [term for _, term in found]
        return expr.node("statistic", terms, value.dtype, Statistic(value, at), channels)

    def _logic(self, value: Value, at: Index) -> Expr:
        args = [self.element(arg, at) for arg in value.args]
        if value.op == "select":
            return expr.select(*args)
        return expr.node(value.op, [expr.cast(x, opmath_dtype(x.dtype)) for x in args], value.dtype)

    def _arithmetic(self, entry: Arithmetic, value: Value, at: Index) -> Expr:
        """Widen the operands and round the result, as ATen does. `+`, `-` and `*` are one step."""
        op, dtype, math = value.op, value.dtype, opmath_dtype(value.dtype)
        args = [self.element(arg, at) for arg in value.args]
        if entry.simplified and op != "div" and not any(arg.op in SCALARS for arg in value.args):
            return entry.simplified(*args)
        if self.device == "cpu" and op in ("add", "sub"):  # it rounds a Python addend first
            args = [expr.cast(arg, dtype) for arg in args]
        args = [expr.cast(arg, math) for arg in args]
        return expr.cast(
            entry.simplified(*args) if entry.simplified else expr.node(op, args, math), dtype
        )
