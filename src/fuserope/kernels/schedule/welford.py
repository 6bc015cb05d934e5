"""A row's mean and sum of squared deviations, updated and merged as ATen's CUDA kernels do.

LayerNorm's kernel and the general reduction differ in both steps. How many elements each thread
has seen is known at compile time, so all that depends on the counts alone is a constant.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import torch

from fuserope.ir import expr
from fuserope.ir.attributes import WARP, Order
from fuserope.ir.expr import Expr
from fuserope.ir.values import converted_number
from fuserope.kernels.schedule.threads import Fold, by_lane

LAYER_NORM_FOLDS = 16, 8, 4, 2, 1, 2 * WARP, WARP


class Turn(NamedTuple):
    """One vector for each of the first `live` threads of a group."""

    live: int
    elements: list[Expr]


class _Moments(NamedTuple):
    mean: Expr
    squares: Expr
    counts: list[int]
    """For each lane. They never grow from one lane to its upper partner."""


def welford(
    groups: list[list[Turn]], order: Order, width: int, steps: Sequence[Fold]
) -> tuple[Expr, Expr]:
    run = _Welford(order.chained, groups[0][0].elements[0].dtype)
    states = [run.of_threads(turns, order.vector, width) for turns in groups]
    by_distance = {step.distance: step for step in steps}
    for distance in LAYER_NORM_FOLDS if order.chained else order.folds:
        if distance in by_distance:
            states = run.folded(states, by_distance[distance])
        else:  # LayerNorm also merges the threads that have read nothing
            states = [run.merged(state, run.empty(len(state.counts))) for state in states]
    return states[0].mean, states[0].squares


class _Welford:
    def __init__(self, layer_norm: bool, dtype: torch.dtype) -> None:
        self.layer_norm, self.dtype, self.zero = layer_norm, dtype, expr.number(0, dtype)

    def empty(self, width: int) -> _Moments:
        return _Moments(self.zero, self.zero, [0] * width)

    def of_threads(self, turns: list[Turn], vector: int, width: int) -> _Moments:
        if self.layer_norm:
            shares = [turns]
        elif vector > 1:  # a thread has two running results
            shares = [[Turn(t.live, t.elements[i::2]) for t in turns] for i in range(2)]
        else:
            shares = [turns[::2], turns[1::2]]
        return reduce(self.merged, (reduce(self._updated, s, self.empty(width)) for s in shares))

    def _updated(self, old: _Moments, turn: Turn) -> _Moments:
        mean, squares, count = old.mean, old.squares, old.counts[0]
        for count, x in enumerate(turn.elements, old.counts[0] + 1):
            delta = expr.sub(x, mean)
            if self.layer_norm:
                mean = expr.fma(delta, self._number(1 / count), mean)
            elif count & (count - 1):
                mean = expr.add(mean, expr.div(delta, self._number(count)))
            else:
                mean = expr.add(mean, expr.mul(delta, self._number(1 / count)))
            squares = expr.fma(delta, expr.sub(x, mean), squares)
        counts = [count] * turn.live + old.counts[turn.live :]
        return _newer(_Moments(mean, squares, counts), old)

    def folded(self, states: list[_Moments], step: Fold) -> list[_Moments]:
        means, squares = [s.mean for s in states], [s.squares for s in states]
        counts = step.counts([state.counts for state in states])
        columns = zip(counts, step.sides(means), step.sides(squares), step.sums(squares))
        halved = step.sums([expr.mul(mean, self._number(0.5)) for mean in means])
        merged = []
        for (sizes, *pairs, total), delta, middle in zip(columns, step.sums(means, -1), halved):
            lower, upper = map(_Moments, *pairs, sizes)
            if self.layer_norm and {w for side in self._weights(*sizes) for w in side} == {0.5}:
                merged.append(self.merged(lower, upper, total, delta)._replace(mean=middle))
            else:
                merged.append(self.merged(lower, upper, total))
        return merged

    def merged(
        self, lower: _Moments, upper: _Moments, total: Expr | None = None, delta: Expr | None = None
    ) -> _Moments:
        """Merge two states. `total` and `delta`: the squares' sum and the means' difference."""
        counts = [a + b for a, b in zip(lower.counts, upper.counts)]
        total = total or expr.add(lower.squares, upper.squares)
        weights = [by_lane(side, self.dtype) for side in self._weights(lower.counts, upper.counts)]
        if self.layer_norm:
            delta, count, weight = (
                delta or expr.sub(lower.mean, upper.mean),
                upper.counts,
                weights[0],
            )
            mean = expr.fma(weights[1], upper.mean, expr.mul(weight, lower.mean))
        else:
            delta, count, weight = expr.sub(upper.mean, lower.mean), lower.counts, weights[1]
            mean = expr.fma(delta, weight, lower.mean)
        spread = expr.mul(expr.mul(delta, delta), by_lane(count, self.dtype))
        new = _Moments(mean, expr.fma(spread, weight, total), counts)
        return new if self.layer_norm else _newer(new, lower)

    def _weights(self, *sides: list[int]) -> list[list[float]]:
        """The share of each side in the elements of both."""

        def share(count: int, both: int) -> float:
            if self.layer_norm:
                return self._rounded(count * self._rounded(1 / both))
            return self._rounded(count / both)

        totals = [max(a + b, 1) for a, b in zip(*sides)]
        known = {pair: share(*pair) for pair in {p for side in sides for p in zip(side, totals)}}
        return [[known[pair] for pair in zip(side, totals)] for side in sides]

    def _rounded(self, number: float) -> float:
        return converted_number(number, self.dtype)

    def _number(self, number: float) -> Expr:
        return expr.number(number, self.dtype)


def _newer(new: _Moments, old: _Moments) -> _Moments:
    """`new`, but `old` in the lanes that have gained no element."""
    gained = by_lane([a > b for a, b in zip(new.counts, old.counts)], torch.bool)
    mean, squares = (expr.select(gained, a, b) for a, b in zip(new[:2], old[:2]))
    return _Moments(mean, squares, new.counts)
