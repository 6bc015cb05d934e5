"""Spells out a row's statistic as arithmetic on lanes, in ATen's order or in any."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from functools import reduce

from fuserope.ir import expr, index
from fuserope.ir.elements import Evaluator
from fuserope.ir.expr import Expr
from fuserope.ir.index import Affine, Box, Index, Split, Var
from fuserope.ir.order import WARP, Order
from fuserope.ir.sizes import Hints
from fuserope.ir.values import Unsupported, Value
from fuserope.kernels.schedule.lanes import Lanes, lanes_of, limit_run, on_lanes

MAX_PARTS = 8
Reads = list[list[Expr]]
"""What a group of threads reads: for each turn, the elements of one vector."""
Pair = Callable[[list[Expr], int], list[Expr]]


class TileEvaluator(Evaluator):
    """Evaluates at indices whose variables are already a tile's rows and lanes.

    `run` is how many neighbouring elements the tile's other loads cover. Statistics read the same
    runs where they can, so that they share those loads.
    """

    def __init__(self, hints: Hints, device: str, run: int) -> None:
        super().__init__(hints, device)
        self.run = run

    def statistic(self, value: Value, at: Index) -> Expr:
        if any(lanes_of(var) for coordinate in at for var in coordinate.vars):
            raise Unsupported("one statistic is taken across the rows of another")
        kind, order = value.attrs
        if order is None:
            return self._in_any_order(value.args[0], at)
        width = min(order.threads, max(self.run // order.vector, order.threads // MAX_PARTS, 1))
        while True:
            try:
                groups = [
                    self._reads(value.args[0], at, order, first, width)
                    for first in range(0, order.threads, width)
                ]
                break
            except Split as request:
                if not lanes_of(request.var) or order.threads // width >= MAX_PARTS:
                    raise Unsupported("the row is not cut where ATen's order is") from None
                width //= 2
        if kind in ("mean", "deviations"):
            return _welford(groups, order, width)[kind == "deviations"]
        zero = expr.node("nothing", (), value.dtype)
        sums = [_thread_sum(reads, order, kind == "squares") if reads else zero for reads in groups]
        for pair in _pairings(order, width):
            sums = pair(sums, 1)
        # ATen starts from +0, which shows when every term is -0.
        return expr.add(sums[0], expr.number(0, value.dtype)) if kind == "sum" else sums[0]

    def _reads(self, x: Value, at: Index, order: Order, first: int, width: int) -> Reads:
        """For the `width` threads from `first` on."""
        vectors, turns = x.shape[-1] // order.vector, []
        for start in range(first, vectors, order.threads):
            lanes = Lanes((min(width, vectors - start),), width)
            channel = (Affine.of(lanes.vars[0]) + start) * order.vector
            found = (self.element(x, (*at[:-1], channel + i)) for i in range(order.vector))
            turns.append([_padded_with_zeros(element, lanes) for element in found])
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


def _thread_sum(reads: Reads, order: Order, squares: bool) -> Expr:
    def running(terms: list[Expr]) -> Expr:
        if not squares:
            return reduce(expr.add, terms)
        return reduce(
            lambda total, x: expr.fma(x, x, total), terms[1:], expr.mul(terms[0], terms[0])
        )

    if order.chained:
        return running([element for turn in reads for element in turn])
    # Without vectors ATen still keeps four running sums, and such a row has at most four turns.
    columns = zip(*reads) if order.vector > 1 else reads
    return reduce(expr.add, (running(list(column)) for column in columns))


def _pairings(order: Order, width: int) -> list[Pair]:
    """For each fold, a function that adds the partners' terms; with sign -1 it subtracts them.

    The threads are held as groups of `width` lanes. Partners lie in one group or in two.
    """
    remaining = sorted(distance for distance in order.folds if distance >= width)
    steps = []
    for distance in order.folds:
        if distance < width:
            steps.append(_within_groups(distance, width))
        else:
            steps.append(_between_groups(1 << remaining.index(distance)))
            remaining.remove(distance)
    return steps


def _within_groups(distance: int, width: int) -> Pair:
    def fold(term: Expr, sign: int) -> Expr:
        bound = [var for var in term.vars if lanes_of(var)]
        return expr.node("fold", (term,), term.dtype, (distance, width, sign), bound)

    return lambda terms, sign: [t if t.op == "nothing" else fold(t, sign) for t in terms]


def _between_groups(distance: int) -> Pair:
    def pair(terms: list[Expr], sign: int) -> list[Expr]:
        combine = expr.add if sign > 0 else expr.sub
        return [combine(t, terms[i + distance]) for i, t in enumerate(terms) if not i & distance]

    return pair


def _welford(groups: list[Reads], order: Order, width: int) -> tuple[Expr, Expr]:
    """The mean, and the sum of squared deviations from it. Every thread has equally many terms."""
    dtype = groups[0][0][0].dtype
    zero, half = expr.number(0, dtype), expr.number(0.5, dtype)

    def merged_with_idle(means: list[Expr], sums: list[Expr]) -> list[Expr]:
        """ATen also merges threads that read nothing. That is `inf * 0` if a mean is huge."""
        return [expr.fma(expr.mul(m, m), zero, s) for m, s in zip(means, sums)]

    means, sums, count = [], [], 0
    for reads in groups:
        mean = total = zero
        for count, x in enumerate((element for turn in reads for element in turn), 1):
            delta = expr.sub(x, mean)
            mean = expr.fma(delta, expr.number(1 / count, dtype), mean)
            total = expr.fma(delta, expr.sub(x, mean), total)
        means.append(mean)
        sums.append(total)
    if order.threads < WARP:
        sums = merged_with_idle(means, sums)
    for distance, pair in zip(order.folds, _pairings(order, width)):
        if distance == WARP and order.threads == 2 * WARP:
            sums = merged_with_idle(means, sums)
        spread = [expr.mul(expr.mul(d, d), expr.number(count, dtype)) for d in pair(means, -1)]
        sums = [expr.fma(s, half, total) for s, total in zip(spread, pair(sums, 1))]
        means = pair([expr.mul(mean, half) for mean in means], 1)
        count *= 2
    return means[0], (merged_with_idle(means, sums) if order.threads <= WARP else sums)[0]
