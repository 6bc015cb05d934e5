"""Turns a sum on the CPU into one term, which C++ loops add up in ATen's order."""

from __future__ import annotations

from typing import NamedTuple

from fuserope.ir import expr
from fuserope.ir.attributes import Cascade, Combiner
from fuserope.ir.elements import Evaluator
from fuserope.ir.expr import Expr
from fuserope.ir.index import Affine, Box, Index, Var, pieces
from fuserope.ir.sizes import Hints
from fuserope.ir.values import Unsupported, Value
from fuserope.kernels.schedule.lanes import lanes_of, on_lanes


class Summation(NamedTuple):
    """The attributes of a `row_sum` or a `column_sum`."""

    width: int
    order: Cascade
    boxes: tuple[Box, ...]
    """For each argument, the places in the row that it fills."""


class LoopEvaluator(Evaluator):
    """With a `column`, a norm may also run along that variable, over the results of other sums."""

    def __init__(self, hints: Hints, device: str, column: Var | None = None) -> None:
        super().__init__(hints, device)
        self.column = column

    def reduction(self, value: Value, at: Index) -> Expr:
        x, order = value.args[0], value.attrs.order
        if not isinstance(order, Cascade) or value.attrs != ((len(at) - 1,), Combiner.SUM, order):
            raise Unsupported("C++ loops have no reduction but a sum in ATen's order", value)
        known, width = {var for coordinate in at for var in coordinate.vars}, x.shape[-1]
        if any(map(lanes_of, known)):
            raise Unsupported("one statistic is taken across the rows of another")

        def element(box: Box) -> Expr:
            return self.element(x, (*at[:-1], *box.index))

        try:
            row = Box.covering(f"channel of {id(value)}", (width,))
            boxes = [on_lanes(box, box.vars) for box, _ in pieces(row, element)]
            terms = list(map(element, boxes))
        except Unsupported:
            if not self.column or self.column in known or width != self.column.extent:
                raise
            boxes = [Box((self.column,), (Affine.of(self.column),))]
            terms = list(map(element, boxes))
        if not order.lanes and (len(boxes) > 1 or self.column in boxes[0].vars):
            raise Unsupported("a column that is summed is not one piece")
        op, summed = "row_sum" if order.lanes else "column_sum", [v for b in boxes for v in b.vars]
        return expr.node(op, terms, value.dtype, Summation(width, order, tuple(boxes)), summed)
