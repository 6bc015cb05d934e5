"""ATen's threads as the lanes of a few tiles, and the folds that join their partial results."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from fuserope.ir import expr
from fuserope.ir.attributes import WARP, Order
from fuserope.ir.expr import Expr
from fuserope.kernels.schedule.lanes import Lanes, lanes_of

LANE_OPS = ("fold", "side", "joined", "half", "pick", "single", "largest", "by_lane", "transpose")
"""`fold` gives two lanes their sum or difference, `side` gives both the number of one, and `joined`
makes one lane of their sum. `half` is one half of the lanes, `pick` every n-th lane, and `single`
the number that all lanes hold, and `largest` their maximum. `by_lane` is a constant for each lane.
`transpose` lays the rows of a tile along the lanes.
"""


class Shuffle(NamedTuple):
    """The attributes of a lane op."""

    width: int
    """The lanes of its operand."""
    result_width: int
    distance: int = 0
    """Between the two lanes that it pairs."""
    part: int = 0
    """Which side, half or n-th lane it takes."""
    subtracts: bool = False


class LaneConstants(NamedTuple):
    """The attributes of `by_lane`."""

    width: int
    result_width: int
    mask: int
    """The bits of a lane's number on which the constant depends."""
    numbers: tuple[float, ...]


class Padding(NamedTuple):
    """The attributes of `live_lanes`, which has zeros in the padding of these."""

    lanes: Lanes


def lane_op(op: str, term: Expr, *attrs: Any, **named: Any) -> Expr:
    """Apply one of `LANE_OPS` to `term`. The other arguments are those of `Shuffle`."""
    if term.op == "nothing":
        return term
    return expr.node(op, (term,), term.dtype, Shuffle(*attrs, **named), filter(lanes_of, term.vars))


def by_lane(numbers: Sequence[float], dtype: torch.dtype) -> Expr:
    width = len(numbers)
    bits = (1 << n for n in range(width.bit_length() - 1))
    mask = sum(b for b in bits if any(numbers[n] != numbers[n ^ b] for n in range(width)))
    if not mask:
        return expr.number(numbers[0], dtype)
    return expr.node("by_lane", (), dtype, LaneConstants(width, width, mask, tuple(numbers)))


@dataclass(frozen=True)
class Fold:
    """One step that joins each thread with another. The threads are groups of `width` lanes."""

    distance: int
    width: int
    groups_apart: int = 0
    """If not 0, partners lie in two groups, this far apart in the list of them."""
    halves: bool = False
    """Whether the result has half the lanes. Otherwise partners in one group both hold it."""

    def sums(self, terms: list[Expr], sign: int = 1) -> list[Expr]:
        """For each new group, the lower partner's term plus `sign` times the upper one's."""
        if self.groups_apart or self.halves:
            return [(expr.add if sign > 0 else expr.sub)(*pair) for pair in self.sides(terms)]
        return [
            lane_op("fold", x, self.width, self.width, self.distance, subtracts=sign < 0)
            for x in terms
        ]

    def sides(self, terms: list[Expr]) -> list[tuple[Expr, Expr]]:
        def side(term: Expr, upper: bool) -> Expr:
            if self.halves:
                return lane_op("half", term, self.width, self.distance, part=upper)
            return lane_op("side", term, self.width, self.width, self.distance, upper)

        return self._pairs(terms, side)

    def counts(self, groups: list[list[int]]) -> list[tuple[list[int], list[int]]]:
        """`sides` for numbers that are known for each lane."""

        def side(counts: list[int], upper: bool) -> list[int]:
            lanes = range(self.distance if self.halves else self.width)
            return [counts[n & ~self.distance | self.distance * upper] for n in lanes]

        return self._pairs(groups, side)

    def _pairs(self, groups: list[Any], side: Callable[[Any, bool], Any]) -> list[tuple[Any, Any]]:
        if apart := self.groups_apart:
            return [(x, groups[i + apart]) for i, x in enumerate(groups) if not i & apart]
        return [(side(x, False), side(x, True)) for x in groups]


def folds(order: Order, width: int, shrinking: bool) -> Iterator[Fold]:
    """With `shrinking`, a group of several warps is halved, which takes fewer barriers."""
    between = sorted(distance for distance in order.folds if distance >= width)
    for distance in order.folds:
        if distance in between:
            yield Fold(distance, width, 1 << between.index(distance))
            between.remove(distance)
        else:
            halves = shrinking and WARP <= distance == width // 2
            yield Fold(distance, width, halves=halves)
            width = distance if halves else width


def last_width(steps: Sequence[Fold], width: int) -> int:
    return min([width, *(step.distance for step in steps if step.halves)])
