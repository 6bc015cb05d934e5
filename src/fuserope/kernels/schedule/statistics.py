"""Spells out a row's statistic as arithmetic on lanes, in ATen's order or in any."""

from __future__ import annotations

from collections import defaultdict
from functools import reduce

from fuserope.ir import expr, index
from fuserope.ir.elements import Evaluator
from fuserope.ir.expr import Expr
from fuserope.ir.index import Affine, Box, Index, Split, Var
from fuserope.ir.order import Order
from fuserope.ir.sizes import Hints
from fuserope.ir.values import Unsupported, Value
from fuserope.kernels.schedule.lanes import Lanes, lanes_of, limit_run, on_lanes
from fuserope.kernels.schedule.threads import folds, lane_op, last_width
from fuserope.kernels.schedule.welford import Turn, welford

MAX_PARTS = 8


class TileEvaluator(Evaluator):
    """Evaluates at indices whose variables are already a tile's rows and lanes.

    `run` is how many neighbouring elements the tile's other loads cover. Statistics read the same
    runs where they can, so that they share those loads. In `wide` rows they share the arithmetic
    too, and end as one number, which the many runs of the row can all take.
    """

    def __init__(self, hints: Hints, device: str, run: int, wide: bool) -> None:
        super().__init__(hints, device)
        self.run, self.wide = run, wide

    def statistic(self, value: Value, at: Index) -> Expr:
        if any(lanes_of(var) for coordinate in at for var in coordinate.vars):
            raise Unsupported("one statistic is taken across the rows of another")
        if (order := value.attrs[1]) is None:
            return self._in_any_order(value.args[0], at)
        width = min(order.threads, max(self.run // order.vector, order.threads // MAX_PARTS, 1))
        contiguous = self.wide and order.vector > 1
        while True:
            try:
                return self._in_order(value, at, width, contiguous)
            except Split as request:
                if not lanes_of(request.var) or order.threads // width >= MAX_PARTS:
                    raise Unsupported("the row is not cut where ATen's order is") from None
                width, contiguous = width if contiguous else width // 2, False

    def _in_order(self, value: Value, at: Index, width: int, contiguous: bool) -> Expr:
        """ATen's threads are held as groups of `width` lanes."""
        (x,), (kind, order) = value.args, value.attrs
        firsts, steps = range(0, order.threads, width), list(folds(order, width, self.wide))
        groups = [self._turns(x, at, order, first, width, contiguous) for first in firsts]

        def picked(turn: Turn) -> Turn:
            if not contiguous:
                return turn
            lanes = width * order.vector, width
            return Turn(
                turn.live, [lane_op("pick", *turn.elements, *lanes, i) for i in range(order.vector)]
            )

        def running(terms: list[Expr]) -> Expr:
            if kind != "squares":
                return reduce(expr.add, terms)
            first, *rest = terms
            return reduce(lambda total, x: expr.fma(x, x, total), rest, expr.mul(first, first))

        def thread_sum(turns: list[Turn]) -> Expr:
            if not turns:
                return expr.node("nothing", (), value.dtype)
            if order.chained:
                return running([element for turn in turns for element in picked(turn).elements])
            # Without vectors ATen still keeps four running sums, and a row has at most four turns.
            reads = [turn.elements for turn in turns]
            sums = [
                running(list(column)) for column in (zip(*reads) if order.vector > 1 else reads)
            ]
            return reduce(expr.add, picked(Turn(width, sums)).elements)

        if kind in ("mean", "deviations"):
            threads = [list(map(picked, turns)) for turns in groups]
            result = welford(threads, order, width, steps)[kind == "deviations"]
        else:
            (result,) = reduce(
                lambda sums, step: step.sums(sums), steps, list(map(thread_sum, groups))
            )
        if kind == "sum":  # ATen starts from +0, which shows when every term is -0
            result = expr.add(result, expr.number(0, value.dtype))
        return lane_op("single", result, last_width(steps, width), 1) if self.wide else result

    def _turns(
        self, x: Value, at: Index, order: Order, first: int, width: int, contiguous: bool
    ) -> list[Turn]:
        """For the `width` threads from `first` on. If `contiguous`, one term holds all vectors."""
        vectors, turns = x.shape[-1] // order.vector, []
        lanes_each, step = (order.vector, 1) if contiguous else (1, order.vector)
        for start in range(first, vectors, order.threads):
            live = min(width, vectors - start)
            lanes = Lanes((live * lanes_each,), width * lanes_each)
            channel = Affine.of(lanes.vars[0]) * step + start * order.vector
            found = (self.element(x, (*at[:-1], channel + i)) for i in range(step))
            turns.append(Turn(live, [_padded_with_zeros(element, lanes) for element in found]))
        return turns

    def _in_any_order(self, x: Value, at: Index) -> Expr:
        def check(box: Box) -> None:
            self.element(x, box.index)
            step = abs(dict(box.index[-1].terms)[box.vars[-1]]) if box.vars else 1
            if box.vars and box.vars[-1].extent == 2 and step <= 2:
                raise Split(box.vars[-1], 1)
            limit_run(box.vars, step, max(self.run, x.shape[-1] // 16))

        channel = Var(("channel", id(x)), x.shape[-1])
        terms = defaultdict(list)
        for box, _ in index.pieces(Box((channel,), (*at[:-1], Affine.of(channel))), check):
            terms[Lanes.of(box.vars)].append(self.element(x, on_lanes(box, box.vars).index))
        sums = []
        for lanes, same in terms.items():
            term = _padded_with_zeros(reduce(expr.add, same), lanes)
            sums.append(expr.node("lane_sum", (term,), x.dtype, (lanes.width,), lanes.vars))
        return reduce(expr.add, sums)


def _padded_with_zeros(term: Expr, lanes: Lanes) -> Expr:
    if lanes == Lanes.of(lanes.vars) and all(n & (n - 1) == 0 for n in lanes.extents):
        return term
    return expr.node("live_lanes", (term,), term.dtype, (lanes,))
