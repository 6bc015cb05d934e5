"""The running results of ATen's threads for each combiner, with counts kept at run time."""

from __future__ import annotations

import torch

from fuserope.ir import expr
from fuserope.ir.attributes import WELFORD, Combiner, Order
from fuserope.ir.expr import Expr

State = tuple[Expr, ...]
"""One term, or Welford's mean, squared deviations and count."""


class Accumulator:
    """For a sum. `identity` is both the first state and what stands for a missing element."""

    identity, size = 0.0, 1
    interleaved = 4
    """How many running results a thread of ATen's general kernel keeps, without vectors."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.empty: State = (self.number(self.identity),) * self.size

    def number(self, number: float) -> Expr:
        return expr.number(number, self.dtype)

    def updated(self, state: State, x: Expr) -> State:
        return self.merged(state, (x,))

    def merged(self, lower: State, upper: State) -> State:
        return (expr.add(*lower, *upper),)


class _Squares(Accumulator):
    def updated(self, state: State, x: Expr) -> State:
        return (expr.fma(x, x, *state),)


class _Maximum(Accumulator):
    identity = float("-inf")

    def merged(self, lower: State, upper: State) -> State:
        (a,), (b,) = lower, upper
        larger = expr.select(_compare("gt", a, b), a, b)
        return (expr.select(_compare("ne", a, a), a, larger),)


class _Welford(Accumulator):
    size, interleaved = 3, 2

    def updated(self, state: State, x: Expr) -> State:
        mean, squares, count = state
        delta, count = expr.sub(x, mean), expr.add(count, self.number(1))
        mean = self._moved(mean, delta, count)
        return mean, expr.fma(delta, expr.sub(x, mean), squares), count

    def _moved(self, mean: Expr, delta: Expr, count: Expr) -> Expr:
        return expr.add(mean, expr.div(delta, count))

    def merged(self, lower: State, upper: State) -> State:
        """Merge two states, of which `lower` has at least as many elements as `upper`."""
        delta, count = expr.sub(upper[0], lower[0]), expr.add(lower[2], upper[2])
        share, spread = expr.div(upper[2], count), expr.mul(expr.mul(delta, delta), lower[2])
        squares = expr.fma(spread, share, expr.add(lower[1], upper[1]))
        new = expr.fma(delta, share, lower[0]), squares, count
        return selected(_compare("gt", upper[2], self.number(0)), new, lower)


class _WeightedWelford(_Welford):
    def merged(self, lower: State, upper: State) -> State:
        delta, count, one = (
            expr.sub(lower[0], upper[0]),
            expr.add(lower[2], upper[2]),
            self.number(1),
        )
        factor = expr.div(one, expr.select(_compare("gt", count, one), count, one))
        spread = expr.mul(expr.mul(expr.mul(delta, delta), lower[2]), upper[2])
        mean = expr.mul(expr.fma(lower[2], lower[0], expr.mul(upper[2], upper[0])), factor)
        return mean, expr.add(lower[1], expr.fma(spread, factor, upper[1])), count


class _LayerNormWelford(_Welford):
    def _moved(self, mean: Expr, delta: Expr, count: Expr) -> Expr:
        return expr.fma(delta, expr.div(self.number(1), count), mean)

    def merged(self, lower: State, upper: State) -> State:
        delta, count = expr.sub(lower[0], upper[0]), expr.add(lower[2], upper[2])
        weights = [expr.mul(x[2], expr.div(self.number(1), count)) for x in (lower, upper)]
        mean = expr.fma(weights[1], upper[0], expr.mul(weights[0], lower[0]))
        spread = expr.mul(expr.mul(delta, delta), upper[2])
        new = mean, expr.fma(spread, weights[0], expr.add(lower[1], upper[1])), count
        return selected(_compare("gt", count, self.number(0)), new, self.empty)


def accumulator(combiner: Combiner, order: Order, dtype: torch.dtype) -> Accumulator:
    if combiner in WELFORD:
        if order.chained and order.vector > 1:
            return _LayerNormWelford(dtype)
        return (_WeightedWelford if order.weighted else _Welford)(dtype)
    kinds = {Combiner.SUM_OF_SQUARES: _Squares, Combiner.MAX_OR_NAN: _Maximum}
    return kinds.get(combiner, Accumulator)(dtype)


def selected(condition: Expr, chosen: State, otherwise: State) -> State:
    return tuple(expr.select(condition, a, b) for a, b in zip(chosen, otherwise))


def _compare(op: str, a: Expr, b: Expr) -> Expr:
    return expr.node(op, (a, b), torch.bool)
