"""Turns stores of whole values into sections: ranges of a launch's grid with straight-line code.

A section walks over rows, such as (batch, token, head), and holds a tile of rows by lanes. Pieces
with the same rows share a section, and with it their loads and statistics.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from fuserope.ir import index
from fuserope.ir.elements import Evaluator
from fuserope.ir.expr import Expr
from fuserope.ir.index import Affine, Box, Split, Var
from fuserope.ir.plan import CAUSAL_CONV, GATED_DELTA, Layout, Plan, Write
from fuserope.ir.sizes import Hints, Shape, Size, next_power_of_two, product
from fuserope.ir.values import Unsupported, Value, in_order
from fuserope.kernels.schedule.lanes import MAX_RUN, Lanes, limit_run, on_lanes
from fuserope.kernels.schedule.statistics import TileEvaluator
from fuserope.kernels.schedule.steps import (
    MatrixEvaluator,
    WindowEvaluator,
    lane_count,
    unroll_window,
)
from fuserope.kernels.schedule.wide_rows import RowShape, is_wide, row_shape

MAX_LANES = 16384
CACHE_LINE = 128
SQUARE = 64
"""The side of a tile that is transposed."""
INTERLEAVINGS = (2, 4, 8)
"""Steps at which neighbouring pieces are read or written as one contiguous run."""


@dataclass(frozen=True)
class Store(Write):
    summed: bool = False
    """The target is broadcast along the rows. Each program adds its rows into its own copy."""


@dataclass(frozen=True)
class Assignment:
    place: Expr
    """A load of the element that is written."""
    value: Expr
    lanes: Lanes
    summed: bool


@dataclass
class Section:
    rows: tuple[Var, ...]
    run: int
    """The most neighbouring elements that one row of a load or store covers."""
    shape: RowShape | None = None
    transposes: bool = False
    """Whether a load runs along the last of `rows`, and the stores along the lanes."""
    column: Var | None = None
    """If set, the last of `rows`, and a tile varies along no other. See `steps`."""
    assignments: list[Assignment] = field(default_factory=list)

    @property
    def row_count(self) -> Size:
        return product(var.extent for var in self.rows)

    @property
    def terms(self) -> list[Expr]:
        return in_order(assignment.value for assignment in self.assignments)


@dataclass(frozen=True)
class _Piece:
    store: Store
    box: Box
    lanes: tuple[Var, ...]
    step: int
    """The distance in the target between neighbouring lanes, if they are interleaved."""
    whole_rows: bool
    """Whether a program needs all the lanes, for a statistic or for a sum over rows."""
    far: frozenset[Hashable]
    """The names of the variables whose steps in the target are a cache line or more."""
    across: Hashable = None
    """The name of the row variable along which a load runs, if it does not run along the lanes."""

    @property
    def rows(self) -> list[Var]:
        return [var for var in self.box.vars if var not in self.lanes]


def schedule(
    stores: Sequence[Store], layouts: Sequence[Layout], hints: Hints, plan: Plan, tiled: bool
) -> list[Section]:
    """Unless `tiled`, the lanes become loops, and may be as many as they are."""
    device, matrices = plan.device, plan.kind == GATED_DELTA
    windows = WindowEvaluator(hints, device) if plan.kind == CAUSAL_CONV else None
    evaluator = windows or Evaluator(hints, device)
    wide = [] if matrices else list(filter(is_wide, in_order(store.value for store in stores)))
    groups: dict[tuple[Shape, Value | None, int], list[_Piece]] = defaultdict(list)
    for store in stores:
        # A wide row fills the registers, so it shares a section only with those who share its work.
        statistic = _shared_statistic(store.value, wide)
        for piece in _pieces(store, layouts, evaluator):
            extents = tuple(sorted((var.extent for var in piece.rows), key=str))
            width = math.prod(var.extent for var in piece.lanes)
            alone = not (statistic or piece.whole_rows) and (width > MAX_RUN or piece.across)
            groups[extents, statistic, width if alone else 0].append(piece)
    sections = []
    for (extents, statistic, _), group in groups.items():
        shape, run, sums = None, MAX_LANES, [piece for piece in group if piece.whole_rows]
        if matrices and sums and sums[0].rows and isinstance(sums[0].rows[-1].extent, int):
            sections.append(_matrix_section(group, sums[0], hints, device))
            continue
        if tiled and statistic and sums:
            shape = row_shape(statistic, hints.of(product(extents)))
        if shape:
            group, run = [x for piece in group for x in _in_runs(piece, shape.run)], shape.run
        elif tiled:
            run = _run(group := _fitted(group))
        order = partial(_walking_order, hints=hints)
        rows = _row_variables(order(group[0]))
        sections.append(section := Section(rows, run, shape, tiled and bool(group[0].across)))
        _assign(section, group, windows or TileEvaluator(hints, device, run, bool(shape)), order)
    for section in sections:
        _check_bounds([*section.terms, *(a.place for a in section.assignments)], layouts, hints)
    return sections


def _shared_statistic(value: Value, statistics: list[Value]) -> Value | None:
    """The first of a row that `value` reduces, or else one that needs the same elements."""
    parts = set(in_order([value]))
    size = product(value.shape)
    alike = (
        statistic
        for statistic in statistics
        if product(statistic.args[0].shape) == size
        and any(x in parts and product(x.shape) == size for x in in_order(statistic.args))
    )
    rows = {part.args for part in parts if part.op == "reduce"}
    return next(itertools.chain((x for x in statistics if x.args in rows), alike), None)


def _check_bounds(terms: Iterable[Expr], layouts: Sequence[Layout], hints: Hints) -> None:
    """No access leaves its tensor. `hints` keeps that as a condition on any other sizes."""
    for load in (term for term in terms if term.op == "load"):
        slot, at = load.attrs
        variables = {var for coordinate in at for var, _ in coordinate.terms}
        if not all(hints.less(0, var.extent) for var in variables):
            continue
        for coordinate, size in zip(at, layouts[slot].shape):
            low, high = coordinate.bounds(hints)
            if hints.less(low, 0) or not hints.less(high, size):
                raise Unsupported("it would address elements outside a tensor")
        _check_bounds(in_order(var.source for var in variables if var.source), layouts, hints)


def _pieces(store: Store, layouts: Sequence[Layout], evaluator: Evaluator) -> list[_Piece]:
    hints, layout = evaluator.hints, layouts[store.slot]

    def classify(box: Box) -> _Piece | None:
        if isinstance(evaluator, WindowEvaluator):
            unroll_window(box)
        term, place = (evaluator.element(v, box.index) for v in (store.value, store.target))
        if term is place:
            return None
        address = index.dot(place.attrs[1], layout.strides)
        step = dict(address.terms).get(box.vars[-1], 0) if box.vars else 0
        if step in (1, 2) and box.vars[-1].extent == 2:
            raise Split(box.vars[-1], 1)
        statistics = [part for part in in_order([term]) if part.op == "statistic"]
        tied = frozenset[Var]().union(*(statistic.vars for statistic in statistics))
        if store.summed:
            lanes = [var for var in box.vars if var in address.vars]
            if tied.intersection(lanes):
                raise Unsupported("a sum over rows keeps a dimension that a statistic depends on")
        else:
            free = [var for var in box.vars if var not in tied and isinstance(var.extent, int)]
            lanes = free if statistics else [var for var in box.vars[-1:] if var in free]
            while statistics and len(lanes) > 1 and math.prod(v.extent for v in lanes) > MAX_LANES:
                lanes.pop(0)
        step = step if step in INTERLEAVINGS else 1
        line = CACHE_LINE // layout.dtype.itemsize
        steps = {var: abs(hints.of(distance)) for var, distance in address.terms}
        far = frozenset(var.name for var in box.vars[:-1] if steps.get(var, line) >= line)
        whole_rows = bool(statistics) or store.summed
        across = None if whole_rows or step > 1 else _across(term, box, lanes, layouts, hints)
        return _Piece(store, box, tuple(lanes), step, whole_rows, far, across)

    box = Box.whole("at", store.value.shape, _memory_order(store, layout, hints))
    return [piece for _, piece in index.pieces(box, classify) if piece]


def _across(
    term: Expr, box: Box, lanes: Sequence[Var], layouts: Sequence[Layout], hints: Hints
) -> Hashable:
    """For a transposition. Raises `Split` until its lanes are whole tiles."""
    if not lanes or lanes[0].extent < SQUARE:
        return None
    (lane,) = lanes
    for load in (x for x in in_order([term]) if x.op == "load" and lane in x.vars):
        steps = dict(index.dot(load.attrs[1], layouts[load.attrs[0]].strides).terms)
        rows = [var for var in box.vars if steps.get(var) == 1 and hints.of(var.extent) >= SQUARE]
        if rows and lane not in rows:
            if lane.extent % SQUARE:
                raise Split(lane, lane.extent - lane.extent % SQUARE)
            return rows[0].name
    return None


def _memory_order(store: Store, layout: Layout, hints: Hints) -> list[int]:
    """The dimensions of the stored value, from the target's outermost to its innermost."""
    dims = list(range(len(store.value.shape)))
    if store.target.op != "input":
        return dims
    return sorted(dims, key=lambda dim: -hints.of(layout.strides[dim]))


def _fitted(group: list[_Piece]) -> list[_Piece]:
    """Give the pieces lanes that a tile can hold."""
    widths = {tuple(var.extent for var in piece.lanes) for piece in group}
    if not any(piece.whole_rows for piece in group) and len(widths) == 1 and (width := min(widths)):
        # Nothing ties a head's channels to one program. So a head of 72 becomes 9 rows of 8,
        # which wastes no lanes.
        step = max(piece.step for piece in group)
        deep = any(value.op == "total" for p in group for value in in_order([p.store.value]))
        inner = min(
            width[0] & -width[0], (8 if deep else SQUARE if group[0].across else 128) // step
        )
        if inner < width[0] and (inner * step >= 4 or width[0] > 4 * MAX_RUN):
            return [_with_lanes_as_rows(piece, inner) for piece in group]
    return [part for piece in group for part in _in_runs(piece)]


def _with_lanes_as_rows(piece: _Piece, inner: int) -> _Piece:
    (box,) = piece.box.split(Split(piece.lanes[0], inner, factor=True))
    return replace(piece, box=box, lanes=box.vars[-1:] if inner > 1 else ())


def _in_runs(piece: _Piece, run: int = MAX_RUN) -> list[_Piece]:
    names = {var.name for var in piece.lanes}

    def limited(box: Box) -> _Piece:
        lanes = tuple(var for var in box.vars if var.name in names)
        limit_run(lanes, piece.step, run)
        return replace(piece, box=box, lanes=lanes)

    return [part for _, part in index.pieces(piece.box, limited)]


def _walking_order(piece: _Piece, hints: Hints) -> list[Var]:
    """The longest axis is outermost, whatever the layout.

    The programs that run at one time then cover all heads of some tokens. They share the rows of
    a table, and touch long runs of memory on both sides of a transposition.
    """
    far = [var for var in piece.rows if var.name in piece.far]
    near = [var for var in piece.rows if var not in far]
    order = sorted(far, key=lambda var: -hints.of(var.extent)) + near
    return sorted(order, key=lambda var: var.name == piece.across)


def _run(group: list[_Piece]) -> int:
    """Where only statistics are stored, it is their rows that set the width of a load."""
    run = max(Lanes.of(piece.lanes).width * piece.step for piece in group)
    values = in_order(piece.store.value for piece in group) if run == 1 else ()
    widths = [next_power_of_two(v.args[0].shape[-1]) for v in values if v.op == "reduce"]
    return min(max(widths), MAX_RUN) if widths else run


def _row_variables(order: Sequence[Var]) -> tuple[Var, ...]:
    return tuple(Var(("row", i), var.extent) for i, var in enumerate(order))


def _matrix_section(group: list[_Piece], first: _Piece, hints: Hints, device: str) -> Section:
    rows = _row_variables(first.rows)
    section = Section(rows, 1, column=rows[-1])
    _assign(section, group, MatrixEvaluator(hints, device, rows[-1]), lambda piece: piece.rows)
    section.run = lane_count([*section.terms, *(a.place for a in section.assignments)])
    return section


def _assign(
    section: Section,
    group: list[_Piece],
    evaluator: TileEvaluator,
    order: Callable[[_Piece], list[Var]],
) -> None:
    shape = section.shape
    for piece in group:
        unused, names = list(section.rows), {}
        for var in order(piece):
            names[var] = next(row for row in unused if row.extent == var.extent)
            unused.remove(names[var])
        least = shape.run // piece.step if shape else 1  # so that all runs have one layout
        at = on_lanes(piece.box, piece.lanes, least).renamed(names).index
        store = piece.store
        try:
            place, value = evaluator.element(store.target, at), evaluator.element(store.value, at)
        except Split as request:
            raise Unsupported("its pieces do not line up", request.value) from None
        lanes = Lanes.of(piece.lanes, least)
        section.assignments.append(Assignment(place, value, lanes, store.summed))


def updates_in_place(sections: Sequence[Section], slot: int) -> bool:
    """Whether each program reads from `slot` only rows that it alone writes."""

    def row_part(coordinate: Affine, rows: set[Var]) -> Affine | None:
        return coordinate if coordinate.vars & rows else None

    found = []
    for section in sections:
        places = [assignment.place for assignment in section.assignments]
        accesses = [x for x in section.terms + places if x.op == "load" and x.attrs[0] == slot]
        rows = set(section.rows)
        if parts := {tuple(row_part(c, rows) for c in access.attrs[1]) for access in accesses}:
            mixed = any(c and not _tells_rows_apart(c, rows) for part in parts for c in part)
            found.append(len(parts) == 1 and not mixed)
    return found == [True]


def _tells_rows_apart(coordinate: Affine, rows: set[Var]) -> bool:
    """Whether its lanes, if it has any, stay between two of its rows."""
    if coordinate.vars <= rows:
        return True
    if any(var.source or not isinstance(step, int) for var, step in coordinate.terms):
        return False
    reach = sum(abs(step) * (var.extent - 1) for var, step in coordinate.terms if var not in rows)
    return bool(reach < math.gcd(*(step for var, step in coordinate.terms if var in rows)))
