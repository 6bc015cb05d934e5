"""Spells out a row's statistic as arithmetic on lanes, in ATen's order."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from fuserope.ir import expr
from fuserope.ir.attributes import Combiner, Order
from fuserope.ir.elements import Evaluator
from fuserope.ir.expr import Expr
from fuserope.ir.index import Affine, Index, Split
from fuserope.ir.sizes import Hints, next_power_of_two
from fuserope.ir.values import Unsupported, Value
from fuserope.kernels.schedule.lanes import Lanes, lanes_of
from fuserope.kernels.schedule.threads import Padding, folds, lane_op, last_width
from fuserope.kernels.schedule.welford import Turn, welford

MAX_PARTS = 8
_SUMS = 4
"""Without vectors, a thread of ATen still keeps this many running sums."""


class TileEvaluator(Evaluator):
    """Evaluates at indices whose variables are already a tile's rows and lanes.

    `run` is how many neighbouring elements the tile's other loads cover. Statistics read the same
    runs where they can, so that they share those loads. In `wide` rows they share the arithmetic
    too, and end as one number, which the many runs of the row can all take.
    """

    def __init__(self, hints: Hints, device: str, run: int, wide: bool) -> None:
        super().__init__(hints, device)
        self.run, self.wide = run, wide

    def reduction(self, value: Value, at: Index) -> Expr:
        if value.attrs.axes != (len(at) - 1,) or value.attrs.order.head:
            raise Unsupported("it needs a loop, which this schedule does not have")
        if any(lanes_of(var) for coordinate in at for var in coordinate.vars):
            raise Unsupported("one statistic is taken across the rows of another")
        order = value.attrs.order
        if self.loads_at_once(value):
            return self._at_once(value, at)
        width = min(order.threads, max(self.run // order.vector, order.threads // MAX_PARTS, 1))
        contiguous = self.wide and order.vector > 1
        while True:
            try:
                return self.by_threads(value, at, width, contiguous)
            except Split as request:
                if not lanes_of(request.var) or order.threads // width >= MAX_PARTS:
                    raise Unsupported("the row is not cut where ATen's order is") from None
                width, contiguous = width if contiguous else width // 2, False

    def loads_at_once(self, value: Value) -> bool:
        """Whether the row is loaded at once. A load for each turn would be too many."""
        order = value.attrs.order
        return bool(order.vector == 1 and value.args[0].shape[-1] > _SUMS * order.threads)

    def _at_once(self, value: Value, at: Index) -> Expr:
        (x,) = value.args
        lanes = Lanes((x.shape[-1],), next_power_of_two(x.shape[-1]))
        try:
            term = self.element(x, (*at[:-1], Affine.of(lanes.vars[0])))
        except Split:
            raise Unsupported("the row is not cut where ATen's order is") from None
        return reduce_lanes(value, _padded_with_zeros(term, lanes), lanes.width)

    def by_threads(self, value: Value, at: Index, width: int, contiguous: bool) -> Expr:
        """Spell out the reduction with ATen's threads as groups of `width` lanes."""
        (x,), (_, combiner, order) = value.args, value.attrs
        firsts, steps = range(0, order.threads, width), list(folds(order, width, self.wide))
        groups = [self._turns(x, at, order, first, width, contiguous) for first in firsts]

        def picked(turn: Turn) -> Turn:
            if not contiguous:
                return turn
            lanes = width * order.vector, width
            return Turn(
                turn.live,
                [lane_op("pick", *turn.elements, *lanes, part=i) for i in range(order.vector)],
            )

        def thread_sum(turns: list[Turn]) -> Expr:
            if not turns:
                return expr.node("nothing", (), value.dtype)
            if order.chained:
                return _running(
                    combiner, [element for turn in turns for element in picked(turn).elements]
                )
            reads = [turn.elements for turn in turns]
            shares = zip(*reads) if order.vector > 1 else _dealt([x for (x,) in reads])
            sums = [_running(combiner, share) for share in shares]
            return reduce(expr.add, picked(Turn(width, sums)).elements)

        if combiner in (Combiner.MEAN, Combiner.SQUARED_DEVIATIONS):
            threads = [list(map(picked, turns)) for turns in groups]
            result = welford(threads, order, width, steps)[combiner is Combiner.SQUARED_DEVIATIONS]
        else:
            (result,) = reduce(
                lambda sums, step: step.sums(sums), steps, list(map(thread_sum, groups))
            )
        result = _from_zero(combiner, result)
        return lane_op("single", result, last_width(steps, width), 1) if self.wide else result

    def _turns(
        self, x: Value, at: Index, order: Order, first: int, width: int, contiguous: bool
    ) -> list[Turn]:
        """The loads of `width` threads from `first` on. If `contiguous`, one term for each turn."""
        vectors, turns = x.shape[-1] // order.vector, []
        lanes_each, step = (order.vector, 1) if contiguous else (1, order.vector)
        for start in range(first, vectors, order.threads):
            live = min(width, vectors - start)
            lanes = Lanes((live * lanes_each,), width * lanes_each)
            channel = Affine.of(lanes.vars[0]) * step + start * order.vector
            found = (self.element(x, (*at[:-1], channel + i)) for i in range(step))
            turns.append(Turn(live, [_padded_with_zeros(element, lanes) for element in found]))
        return turns


def reduce_lanes(value: Value, term: Expr, width: int) -> Expr:
    """The statistic `value` of a row that `term` holds in `width` lanes, padded with zeros."""
    _, combiner, order = value.attrs
    if combiner not in (Combiner.SUM, Combiner.SUM_OF_SQUARES):
        raise Unsupported("a variance cannot be taken in ATen's order here")
    threads = order.threads
    turn = min(threads * (order.vector if order.vector > 1 else _SUMS), width)
    turns = blocks(term, width, turn)[: -(-value.args[0].shape[-1] // turn)]

    def places(vectors: Expr) -> list[Expr]:
        if order.vector == 1:
            return blocks(vectors, turn, threads)
        return [lane_op("pick", vectors, turn, threads, part=i) for i in range(order.vector)]

    if order.chained:
        total = _running(combiner, [place for vectors in turns for place in places(vectors)])
    else:
        total = reduce(expr.add, places(_running(combiner, turns)))
    return _from_zero(combiner, joined(total, order.folds))


def joined(total: Expr, distances: Sequence[int]) -> Expr:
    """The sum of all lanes, in one. Each fold halves them."""
    left = sorted(distances)
    for distance in distances:
        lanes = 1 << len(left)
        total = lane_op("joined", total, lanes, lanes // 2, 1 << left.index(distance))
        left.remove(distance)
    return total


def blocks(term: Expr, width: int, size: int) -> list[Expr]:
    if width <= size:
        return [term]
    halves = (lane_op("half", term, width, width // 2, part=upper) for upper in (False, True))
    return [block for half in halves for block in blocks(half, width // 2, size)]


def _dealt(terms: list[Expr]) -> list[list[Expr]]:
    return [terms[first::_SUMS] for first in range(min(_SUMS, len(terms)))]


def _running(combiner: Combiner, terms: Sequence[Expr]) -> Expr:
    if combiner is Combiner.SUM:
        return reduce(expr.add, terms)
    first, *rest = terms
    return reduce(lambda total, x: expr.fma(x, x, total), rest, expr.mul(first, first))


def _from_zero(combiner: Combiner, total: Expr) -> Expr:
    """Add the +0 that ATen starts a sum from, which shows when every term is -0."""
    return expr.add(total, expr.number(0, total.dtype)) if combiner is Combiner.SUM else total


def _padded_with_zeros(term: Expr, lanes: Lanes) -> Expr:
    if lanes == Lanes.of(lanes.vars) and all(n & (n - 1) == 0 for n in lanes.extents):
        return term
    return expr.node("live_lanes", (term,), term.dtype, Padding(lanes))
