"""Cuts a stored value into pieces, each with one expression, and gives them rows and lanes."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

from fuserope.ir import index
from fuserope.ir.elements import Evaluator
from fuserope.ir.index import Box, Split, Var
from fuserope.ir.plan import Layout, Write
from fuserope.ir.sizes import Hints, next_power_of_two
from fuserope.ir.values import row_length, toposort
from fuserope.kernels.schedule.lanes import MAX_RUN, Lanes, limit_run
from fuserope.kernels.schedule.steps import (
    WindowEvaluator,
    unroll_window,
)
from fuserope.kernels.schedule.tiles import Axes, axes_of
from fuserope.kernels.schedule.walks import with_indices

MAX_LANES = 16384
CACHE_LINE = 128
INTERLEAVINGS = (2, 4, 8)
"""Steps at which neighbouring pieces are read or written as one contiguous run."""


@dataclass(frozen=True)
class Piece:
    store: Write
    box: Box
    lanes: tuple[Var, ...]
    step: int
    """The distance in the target between neighbouring lanes, if they are interleaved."""
    reduces: bool
    """Whether a program needs all the lanes, for a reduction."""
    far: frozenset[Hashable]
    """The names of the variables whose steps in the target are a cache line or more."""
    axes: Axes | None = None
    """If its tile lies on walks, which then stand for its lanes."""

    @property
    def rows(self) -> list[Var]:
        return [var for var in self.box.vars if var not in self.lanes]


def pieces_of(
    store: Write, layouts: Sequence[Layout], evaluator: Evaluator, walks: bool
) -> list[Piece]:
    """Cut `store` into pieces. Each gets lanes, or with `walks` perhaps a tile on walks."""
    hints, layout = evaluator.hints, layouts[store.slot]

    def classify(box: Box) -> Piece | None:
        if isinstance(evaluator, WindowEvaluator):
            unroll_window(box)
        term, place = (evaluator.element(v, box.index) for v in (store.value, store.target))
        if term is place:
            return None
        address = index.dot(place.attrs.at, layout.strides)
        step = dict(address.terms).get(box.vars[-1], 0) if box.vars else 0
        statistics = [part for part in with_indices([term]) if part.op == "statistic"]
        if step in (1, 2) and box.vars[-1].extent == 2:
            raise Split(box.vars[-1], 1)
        if walks and (axes := axes_of(term, address, box, layouts, hints)):
            return Piece(store, box, axes.along, 1, bool(statistics), frozenset(), axes)
        tied = frozenset[Var]().union(*(statistic.vars for statistic in statistics))
        free = [var for var in box.vars if var not in tied and isinstance(var.extent, int)]
        lanes = free if statistics else [var for var in box.vars[-1:] if var in free]
        while statistics and len(lanes) > 1 and math.prod(v.extent for v in lanes) > MAX_LANES:
            lanes.pop(0)
        step = step if step in INTERLEAVINGS else 1
        line = CACHE_LINE // layout.dtype.itemsize
        steps = {var: abs(hints.of(distance)) for var, distance in address.terms}
        far = frozenset(var.name for var in box.vars[:-1] if steps.get(var, line) >= line)
        return Piece(store, box, tuple(lanes), step, bool(statistics), far)

    box = Box.covering("at", store.value.shape, _memory_order(store, layout, hints))
    return [piece for _, piece in index.pieces(box, classify) if piece]


def _memory_order(store: Write, layout: Layout, hints: Hints) -> list[int]:
    """The dimensions of the stored value, from the target's outermost to its innermost."""
    dims = list(range(len(store.value.shape)))
    if store.target.op != "input":
        return dims
    return sorted(dims, key=lambda dim: -hints.of(layout.strides[dim]))


def fitted(group: list[Piece]) -> list[Piece]:
    """Give the pieces lanes that a tile can hold."""
    widths = {tuple(var.extent for var in piece.lanes) for piece in group}
    if not any(piece.reduces for piece in group) and len(widths) == 1 and (width := min(widths)):
        # Nothing ties a head's channels to one program. So a head of 72 becomes 9 rows of 8,
        # which wastes no lanes.
        step = max(piece.step for piece in group)
        inner = min(width[0] & -width[0], 128 // step)
        if inner < width[0] and (inner * step >= 4 or width[0] > 4 * MAX_RUN):
            return [_with_lanes_as_rows(piece, inner) for piece in group]
    return [part for piece in group for part in in_runs(piece)]


def _with_lanes_as_rows(piece: Piece, inner: int) -> Piece:
    (box,) = piece.box.split(Split(piece.lanes[0], inner, factor=True))
    return replace(piece, box=box, lanes=box.vars[-1:] if inner > 1 else ())


def in_runs(piece: Piece, run: int = MAX_RUN) -> list[Piece]:
    names = {var.name for var in piece.lanes}

    def limited(box: Box) -> Piece:
        lanes = tuple(var for var in box.vars if var.name in names)
        limit_run(lanes, piece.step, run)
        return replace(piece, box=box, lanes=lanes)

    return [part for _, part in index.pieces(piece.box, limited)]


def walking_order(piece: Piece, hints: Hints) -> list[Var]:
    """The order of the rows of `piece`: the longest axis is outermost, whatever the layout.

    The programs that run at one time then cover all heads of some tokens. They share the rows of
    a table, and touch long runs of memory on both sides of a transposition.
    """
    far = [var for var in piece.rows if var.name in piece.far]
    near = [var for var in piece.rows if var not in far]
    return sorted(far, key=lambda var: -hints.of(var.extent)) + near


def run_of(group: list[Piece]) -> int:
    """The width of a load. Where only statistics are stored, their rows set it."""
    run = max(Lanes.of(piece.lanes).width * piece.step for piece in group)
    values = toposort(piece.store.value for piece in group) if run == 1 else ()
    lengths = [row_length(v) for v in values if v.op == "reduce"]
    widths = [next_power_of_two(n) if isinstance(n, int) else MAX_RUN for n in lengths]
    return min(max(widths), MAX_RUN) if widths else run
