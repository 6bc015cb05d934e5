"""Spells out a statistic as loops over its row, in ATen's order.

A turn of a loop loads one tile of the row, and deals it out to ATen's threads, which are lanes.
A row of one tile has no loop, and shares its terms with the stores along it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import torch

from fuserope.ir import expr, index
from fuserope.ir.attributes import WARP, WELFORD, Combiner, Order
from fuserope.ir.elements import Evaluator, row_of
from fuserope.ir.expr import Expr, Position
from fuserope.ir.index import Affine, Box, Index
from fuserope.ir.plan import MAX_WIDTH
from fuserope.ir.sizes import (
    Hints,
    Shape,
    Size,
    ceil_divide,
    dense_strides,
    floor_divide,
    normal,
    product,
)
from fuserope.ir.values import Unsupported, Value, is_product, row_length
from fuserope.kernels.schedule.accumulators import Accumulator, State, accumulator, selected
from fuserope.kernels.schedule.statistics import blocks, joined
from fuserope.kernels.schedule.threads import Fold, Shuffle, lane_op
from fuserope.kernels.schedule.walks import ALONG, Walk, walks_of
from fuserope.kernels.schedule.welford import LAYER_NORM_FOLDS


class Loop(NamedTuple):
    """The attributes of a `loop`, whose arguments are the first states and then the next ones."""

    walk: Walk
    carried: tuple[Expr, ...]
    lanes: int


class Item(NamedTuple):
    """The attributes of a state that is `carried` by a loop, and of the loop's `result` for it."""

    number: int


class Inside(NamedTuple):
    """The attributes of `inside`: whether the positions `first + step * lane` of a tile count."""

    walk: Walk
    first: int
    step: int
    lanes: int


def needs_loops(value: Value) -> bool:
    """Whether this `reduce` is beyond the straight-line code of `statistics`."""
    axes, combiner, order = value.attrs
    length = row_length(value)
    if not isinstance(length, int) or length > MAX_WIDTH or len(axes) > 1:
        return True
    if combiner in (Combiner.MAX, Combiner.MAX_OR_NAN) or is_product(value):
        return True
    of_softmax = combiner is Combiner.SUM and isinstance(order, Order) and order.chained
    return of_softmax or (isinstance(order, Order) and bool(order.across or order.head))


class WalkEvaluator(Evaluator):
    """`tile_for` gives the width of a tile for a row of some length."""

    def __init__(self, hints: Hints, device: str, tile_for: Callable[[Size], int]) -> None:
        super().__init__(hints, device)
        self.tile_for = tile_for

    def walk(self, extents: Shape, least: int = 1, stop: Size = None) -> Walk:
        """A walk along the columns, in tiles of at least `least` positions."""
        length = product(extents) if stop is None else stop
        tile = max(self.tile_for(length), least)
        tiles = 1 if self.hints.less(length, tile + 1) else ceil_divide(length, tile)
        return Walk(ALONG, extents, tile, tiles, stop=stop)

    def reduction(self, value: Value, at: Index) -> Expr:
        if any(walk.role == ALONG for x in at for walk in walks_of(x.vars)):
            raise Unsupported("one statistic is taken across the rows of another")
        row, (_, combiner, order) = self.row(value, at), value.attrs
        if combiner is Combiner.MAX:
            return self._largest(value, row)
        run = accumulator(combiner, order, value.dtype)
        count = 1 if order.chained else order.vector if order.vector > 1 else run.interleaved
        states = [run.empty] * count
        for walk, in_body in self._phases(row, at, value, count):
            term = self._element(value, row, walk)
            step = _Turn(run, order, walk, term, in_body)
            states = _looped(walk, order.threads, states, step)
        state, lanes = _folded(run, order, reduce(run.merged, states))
        return _for_the_row("single", state[WELFORD.index(combiner) if run.size > 1 else 0], lanes)

    def row(self, value: Value, at: Index) -> Box:
        """The elements that one result combines, with variables in which they are affine."""
        (row, _), *others = self.pieces(value.args[0], row_of(value, at))
        if others:
            raise Unsupported("a row that needs a loop is not one piece")
        return row

    def _element(self, value: Value, row: Box, walk: Walk) -> Expr:
        return self.element(value.args[0], row.renamed(dict(zip(row.vars, walk.vars))).index)

    def _largest(self, value: Value, row: Box) -> Expr:
        walk = self.walk(tuple(var.extent for var in row.vars))
        least = expr.number(float("-inf"), value.dtype)
        term = padded(walk, self._element(value, row, walk), least)

        def step(states: list[State]) -> list[State]:
            return [(expr.node("larger_number", (*states[0], term), value.dtype),)]

        ((term,),) = [(term,)] if walk.tiles == 1 else _looped(walk, walk.tile, [(least,)], step)
        return _for_the_row("largest", term, walk.tile)

    def _phases(self, row: Box, at: Index, value: Value, count: int) -> Iterator[tuple[Walk, bool]]:
        """The parts of the row, and whether each is its body, as opposed to its head or tail."""
        order, extents = value.attrs.order, tuple(var.extent for var in row.vars)
        length, least = product(extents), order.threads * max(order.vector, count)
        rest = max(order.tail, order.threads)
        if order.head:
            first = index.dot(at, dense_strides(value.args[0].shape))
            shift = _integer("remainder", position(first), order.vector)
            start = _integer("remainder", _integer("sub", order.head, shift), order.head)
            size = position(Affine(length))
            stop = _integer("sub", size, _integer("remainder", expr.sub(size, start), order.tail))
            body = self.walk(extents, least)
            yield Walk(ALONG, extents, order.threads, 1, expr.neg(shift), start), False
            yield Walk(ALONG, extents, body.tile, body.tiles, start, stop), True
            yield Walk(ALONG, extents, rest, 1, stop), False
        elif (
            order.tail and (stop := normal(floor_divide(length, order.tail) * order.tail)) != length
        ):
            if stop != 0:
                yield self.walk(extents, least, stop), True
            yield Walk(ALONG, extents, rest, 1, stop), False
        else:
            yield self.walk(extents, least), True


@dataclass(frozen=True)
class _Turn:
    """Deals one tile out to the threads. Outside the body of a row, they read single elements."""

    run: Accumulator
    order: Order
    walk: Walk
    term: Expr
    in_body: bool

    def __call__(self, states: list[State]) -> list[State]:
        run, walk, threads, states = self.run, self.walk, self.order.threads, list(states)
        vector = self.order.vector if self.in_body else 1
        term = self.term if run.size > 1 else padded(walk, self.term, run.empty[0])
        turn, bounds = threads * vector, (walk.start, walk.end)
        fixed = all(isinstance(x, int) for x in bounds)
        length = walk.end - walk.start if fixed else walk.tile
        known = length if walk.tiles == 1 and fixed else 0  # so many positions surely count
        for number, block in enumerate(blocks(term, walk.tile, turn)[: -(-length // turn)]):
            for place in range(vector):
                x = lane_op("pick", block, turn, threads, part=place) if vector > 1 else block
                slot = (number * vector + place) % len(states) if self.in_body else 0
                new = run.updated(states[slot], x)
                if run.size > 1 and walk.is_ragged and (number + 1) * turn > known:
                    inside = _inside(Inside(walk, number * turn + place, vector, threads))
                    new = selected(inside, new, states[slot])
                states[slot] = new
        return states


def _looped(
    walk: Walk, lanes: int, states: list[State], step: Callable[[list[State]], list[State]]
) -> list[State]:
    """The states after `step` has run for each tile of `walk`."""
    if walk.tiles == 1:
        return step(states)
    first, size = [term for state in states for term in state], len(states[0])

    def items(op: str, argument: Expr) -> list[State]:
        terms = [expr.node(op, (argument,), x.dtype, Item(n)) for n, x in enumerate(first)]
        return [tuple(terms[n : n + size]) for n in range(0, len(terms), size)]

    carried = items("carried", _turn_of(walk))
    following = [term for state in step(carried) for term in state]
    attributes = Loop(walk, tuple(term for state in carried for term in state), lanes)
    loop = expr.node("loop", (*first, *following), first[0].dtype, attributes, walk.vars)
    return items("result", loop)


def _folded(run: Accumulator, order: Order, state: State) -> tuple[State, int]:
    """The result of all threads, and how many lanes hold it."""
    lanes = order.threads
    while order.serial and lanes > 1:
        count = min(lanes, WARP)
        parts = (lane_op("pick", *state, lanes, lanes // count, part=n) for n in range(count))
        state, lanes = (reduce(expr.add, parts),), lanes // count
    if order.serial:
        return state, 1
    if type(run).merged is Accumulator.merged:
        return (joined(state[0], order.folds),), 1
    layer_norm = run.size > 1 and order.chained and order.vector > 1
    for distance in LAYER_NORM_FOLDS if layer_norm else order.folds:
        pairs = zip(*Fold(distance, lanes).sides(list(state)))
        state = run.merged(*pairs) if distance < lanes else run.merged(state, run.empty)
    return state, lanes


def _for_the_row(op: str, term: Expr, lanes: int) -> Expr:
    along = [var for walk in walks_of(term.vars) if walk.role == ALONG for var in walk.vars]
    return expr.node(op, (term,), term.dtype, Shuffle(lanes, 1), along)


def padded(walk: Walk, term: Expr, padding: Expr) -> Expr:
    return (
        expr.select(_inside(Inside(walk, 0, 1, walk.tile)), term, padding)
        if walk.is_ragged
        else term
    )


def _inside(attributes: Inside) -> Expr:
    return expr.node("inside", (_turn_of(attributes.walk),), torch.bool, attributes)


def _turn_of(walk: Walk) -> Expr:
    """An argument that makes a term depend on the walk. It is not printed."""
    return position(Affine.of(walk.vars[0]))


def position(at: Affine) -> Expr:
    return expr.node("position", (), torch.int64, Position(at))


def _integer(op: str, *operands: Expr | int) -> Expr:
    terms = [x if isinstance(x, Expr) else expr.number(x, torch.int64) for x in operands]
    return expr.node(op, terms, torch.int64)
