"""The evaluator: the scalar expression of a value's element at an affine index."""

from __future__ import annotations

from collections.abc import Callable

import torch

from fuserope.ir import expr, index
from fuserope.ir.expr import Expr
from fuserope.ir.index import Affine, Box, Index, Split, Var
from fuserope.ir.sizes import Hints, Shape, dense_strides, normal
from fuserope.ir.values import SCALARS, Unsupported, Value, resized, wide

_ARITHMETIC: dict[str, Callable[..., Expr]] = {
    "neg": expr.neg,
    "add": expr.add,
    "sub": expr.sub,
    "mul": expr.mul,
    "div": expr.div,
}


class Evaluator:
    """Has one method for each primitive. Library ops must have been expanded."""

    def __init__(self, hints: Hints, device: str) -> None:
        self.hints, self.device = hints, device
        self._known: dict[tuple[Value, Index], Expr] = {}

    def element(self, value: Value, at: Index) -> Expr:
        """Raises `Split` if no one expression serves all the elements that `at` ranges over."""
        try:
            while move := getattr(self, f"_{value.op}_source", None):  # a loop takes any depth
                value, at = move(value, at)
            if (value, at) not in self._known:
                self._known[value, at] = getattr(self, f"_{value.op}", self._pointwise)(value, at)
        except (Split, Unsupported) as problem:
            problem.value = getattr(problem, "value", None) or value  # type: ignore[union-attr]
            raise
        return self._known[value, at]

    def pieces(self, value: Value, box: Box) -> list[tuple[Box, Expr]]:
        return index.pieces(box, lambda part: self.element(value, part.index))

    def row_pieces(self, value: Value, at: Index) -> list[tuple[Box, Expr]]:
        """The pieces of the row that `value`, a statistic, reduces for its element `at`."""
        (operand,) = value.args
        channel = Var(("channel", id(value)), operand.shape[-1])
        return self.pieces(operand, Box((channel,), (*at[:-1], Affine.of(channel))))

    def _input(self, value: Value, at: Index) -> Expr:
        return expr.load(value.attrs[0], at, value.dtype)

    def _full(self, value: Value, at: Index) -> Expr:
        return expr.number(value.attrs[0], value.dtype)

    def _nothing(self, value: Value, at: Index) -> Expr:
        return expr.node("nothing", (), value.dtype)

    def _table(self, value: Value, at: Index) -> Expr:
        return expr.node("known", (), value.dtype, (index.look_up(value.attrs, at[0]),))

    def _permute_source(self, value: Value, at: Index) -> tuple[Value, Index]:
        source = tuple(at[value.attrs.index(dim)] for dim in range(len(at)))
        return value.args[0], source

    def _slice_source(self, value: Value, at: Index) -> tuple[Value, Index]:
        dim, start, step = value.attrs
        return value.args[0], resized(at, dim, at[dim] * step + start)

    def _flip_source(self, value: Value, at: Index) -> tuple[Value, Index]:
        (dim,) = value.attrs
        return value.args[0], resized(at, dim, at[dim] * -1 + (value.shape[dim] - 1))

    def _expand_source(self, value: Value, at: Index) -> tuple[Value, Index]:
        (x,) = value.args
        return x, tuple(Affine() if n == 1 else c for c, n in zip(at, x.shape))

    def _reshape_source(self, value: Value, at: Index) -> tuple[Value, Index]:
        first = value
        while first.args[0].op == "reshape":
            (first,) = first.args
        (x,) = first.args
        try:
            source = _reshaped(at, value.shape, x.shape, self.hints)
        except Unsupported as problem:
            problem.value = first  # the one that a region can do without
            raise
        return x, source

    def _take_source(self, value: Value, at: Index) -> tuple[Value, Index]:
        (x, positions), (dim, wraps) = value.args, value.attrs
        position = self.element(positions, at)
        if position.op == "known":
            coordinate = position.attrs[0]
        else:
            coordinate = Affine.of(Var(("read", wraps), x.shape[dim], position))
        return x, resized(at, dim, coordinate)

    def _choose_source(self, value: Value, at: Index) -> tuple[Value, Index]:
        mask, chosen, otherwise = value.args
        on = index.fixed(self.element(mask, at).attrs[0], self.hints)
        return chosen if on else otherwise, at

    def _cat_source(self, value: Value, at: Index) -> tuple[Value, Index]:
        (dim,) = value.attrs
        for part in value.args[:-1]:
            if index.less(at[dim], part.shape[dim], self.hints):
                return part, at
            at = resized(at, dim, at[dim] + -part.shape[dim])
        return value.args[-1], at

    def _put_source(self, value: Value, at: Index) -> tuple[Value, Index]:
        (base, part), (dim, start, step) = value.args, value.attrs
        place, phase = index.divide(at[dim] + normal(-start), step, self.hints)
        inside = (
            index.fixed(phase, self.hints) == 0
            and not index.less(place, 0, self.hints)
            and index.less(place, part.shape[dim], self.hints)
        )
        return (part, resized(at, dim, place)) if inside else (base, at)

    def _cast(self, value: Value, at: Index) -> Expr:
        return expr.cast(self.element(value.args[0], at), value.dtype)

    def _reduce(self, value: Value, at: Index) -> Expr:
        """Says only what the statistic depends on. The kernel generator spells out the sum."""
        found = self.row_pieces(value, at)
        channels = [var for box, _ in found for var in box.vars]
        return expr.node("statistic", [term for _, term in found], value.dtype, (), channels)

    def _total(self, value: Value, at: Index) -> Expr:
        (x,) = value.args
        summed = Box.whole(f"total{id(value)}", tuple(x.shape[dim] for dim in value.attrs))
        coordinates = dict(zip(value.attrs, summed.index))
        box = Box(summed.vars, tuple(coordinates.get(dim, c) for dim, c in enumerate(at)))
        result = expr.node("nothing", (), value.dtype)
        for part, term in self.pieces(x, box):
            if part.vars and term.op != "nothing":
                term = expr.node("total", (term,), value.dtype, part.vars, part.vars)
            result = expr.add(result, term)
        return result

    def _pointwise(self, value: Value, at: Index) -> Expr:
        op, dtype, math = value.op, value.dtype, wide(value.dtype)
        if op != "div" and op in _ARITHMETIC and not any(arg.op in SCALARS for arg in value.args):
            return _ARITHMETIC[op](*(self.element(arg, at) for arg in value.args))
        # CPU kernels round a Python addend to the tensor's dtype first; CUDA kernels do not.
        through = dtype if self.device == "cpu" and op in ("add", "sub") else math
        args = [
            expr.cast(_scalar(arg, through) if arg.op in SCALARS else self.element(arg, at), math)
            for arg in value.args
        ]
        result = _ARITHMETIC[op](*args) if op in _ARITHMETIC else expr.node(op, args, math)
        return expr.cast(result, dtype)


def _scalar(value: Value, dtype: torch.dtype) -> Expr:
    if value.op == "number":
        return expr.number(value.attrs[0], dtype)
    return expr.cast(expr.node("argument", (), torch.float64, value.attrs), dtype)


def _reshaped(at: Index, shape: Shape, source: Shape, hints: Hints) -> Index:
    """The index in `source` of the element that is at `at` in `shape`."""
    given = [(coordinate, size) for coordinate, size in zip(at, shape) if size != 1]
    wanted = [dim for dim, size in enumerate(source) if size != 1]
    result = [Affine()] * len(source)
    for end in (0, -1):  # dimensions that stay as they are need no arithmetic
        while given and wanted and given[end][1] == source[wanted[end]]:
            result[wanted.pop(end)] = given.pop(end)[0]
    flat = index.dot((c for c, _ in given), dense_strides(tuple(size for _, size in given)))
    for dim in reversed(wanted[1:]):
        flat, result[dim] = index.divide(flat, source[dim], hints)
    if wanted:
        result[wanted[0]] = flat
    return tuple(result)
