"""Turns stores of whole values into sections: ranges of a launch's grid with straight-line code.

A section walks over rows, such as (batch, token, head), and holds a tile of rows by lanes. Pieces
with the same rows share a section, and with it their loads and statistics.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

from fuserope.ir.elements import Evaluator
from fuserope.ir.expr import Expr
from fuserope.ir.index import Affine, Index, Split, Var
from fuserope.ir.plan import Layout, Write
from fuserope.ir.sizes import Hints, Shape, Size, ceil_divide, next_power_of_two, product
from fuserope.ir.structure import Structure
from fuserope.ir.values import Unsupported, Value, is_product, toposort
from fuserope.kernels.schedule.cascades import LoopEvaluator
from fuserope.kernels.schedule.lanes import MAX_RUN, Lanes, on_lanes
from fuserope.kernels.schedule.loops import WalkEvaluator
from fuserope.kernels.schedule.pieces import (
    MAX_LANES,
    Piece,
    fitted,
    in_runs,
    pieces_of,
    run_of,
    walking_order,
)
from fuserope.kernels.schedule.products import ProductEvaluator, product_tile
from fuserope.kernels.schedule.rings import Ring, ring_tile, rings_of
from fuserope.kernels.schedule.statistics import TileEvaluator
from fuserope.kernels.schedule.steps import (
    MatrixEvaluator,
    WindowEvaluator,
    lane_count,
)
from fuserope.kernels.schedule.tiles import Axes, TileShape, tile_shape
from fuserope.kernels.schedule.walks import (
    ALONG,
    DOWN,
    OUTER,
    REPEATS,
    Walk,
    walks_of,
    with_indices,
)
from fuserope.kernels.schedule.wide_rows import MAX_LOADS, RowShape, is_wide, row_shape
from fuserope.kernels.target import Target


@dataclass(frozen=True)
class Assignment:
    place: Expr
    """A load of the element that is written."""
    value: Expr
    lanes: Lanes


@dataclass
class Section:
    rows: tuple[Var, ...]
    run: int
    """The most neighbouring elements that one row of a load or store covers."""
    shape: RowShape | None = None
    column: Var | None = None
    """If set, the last of `rows`, and a tile varies along no other. See `steps`."""
    assignments: list[Assignment] = field(default_factory=list)
    grid: tuple[Walk, ...] = ()
    """If its tile lies on walks, those that the programs share out, from the slowest."""
    tile: TileShape | None = None
    rings: tuple[Ring, ...] = ()
    """If its products run through these, and not through `tl.dot`."""

    @property
    def row_count(self) -> Size:
        return product(var.extent for var in self.rows)

    @property
    def dots(self) -> list[Expr]:
        return [term for term in self.terms if term.op == "dot"] if self.tile else []

    @property
    def terms(self) -> list[Expr]:
        return (with_indices if self.tile else toposort)(x.value for x in self.assignments)


def schedule(
    stores: Sequence[Write],
    layouts: Sequence[Layout],
    hints: Hints,
    device: str,
    structure: Structure,
    target: Target,
) -> list[Section]:
    """Group the stores into sections. In C++, lanes become loops of any length."""
    matrices, tiled = structure is Structure.MATRICES, target.backend != "cpp"
    windows = WindowEvaluator(hints, device) if tiled and structure is Structure.WINDOWS else None
    evaluator = windows or Evaluator(hints, device)
    wide = [] if matrices else list(filter(is_wide, toposort(store.value for store in stores)))
    groups: dict[tuple[Shape, Value | None, int], list[Piece]] = defaultdict(list)
    walking: dict[Hashable, list[Piece]] = defaultdict(list)
    for store in stores:
        # A wide row fills the registers, so it shares a section only with those who share its work.
        statistic = _shared_statistic(store.value, wide)
        for piece in pieces_of(store, layouts, evaluator, tiled and structure is Structure.ROWS):
            if piece.axes:
                walking[_walking_key(piece, piece.axes)].append(piece)
                continue
            extents = tuple(sorted((var.extent for var in piece.rows), key=str))
            width = math.prod(var.extent for var in piece.lanes)
            alone = not (statistic or piece.reduces) and width > MAX_RUN
            groups[extents, statistic, width if alone else 0].append(piece)
    products = list(filter(is_product, toposort(store.value for store in stores)))
    sections = [
        _product_section(group, products, layouts, hints, device, target)
        if group[0].axes and group[0].axes.products
        else _walking_section(group, hints, device)
        for group in walking.values()
    ]
    for (extents, statistic, _), group in groups.items():
        sums = [piece for piece in group if piece.reduces]
        if matrices and sums and sums[0].rows and isinstance(sums[0].rows[-1].extent, int):
            sections.append(_matrix_section(group, sums[0], hints, device, tiled))
        elif not tiled:
            sections.append(_row_section(group, MAX_LANES, None, LoopEvaluator(hints, device)))
        elif statistic and sums:
            shape = row_shape(statistic, hints.of(product(extents)))
            sections.append(_wide_section(group, shape, hints, device))
        else:
            run = run_of(group := fitted(group))
            tiles = windows or TileEvaluator(hints, device, run, wide=False)
            sections.append(_row_section(group, run, None, tiles))
    for section in sections:
        _check_bounds([*section.terms, *(a.place for a in section.assignments)], layouts, hints)
    return sections


def _row_section(
    group: list[Piece], run: int, shape: RowShape | None, evaluator: Evaluator
) -> Section:
    order = partial(walking_order, hints=evaluator.hints)
    section = Section(_row_variables(order(group[0])), run, shape)
    _assign(section, group, evaluator, order)
    return section


def _wide_section(group: list[Piece], shape: RowShape, hints: Hints, device: str) -> Section:
    """A section for wide rows: runs without padding, or walks if those need too many loads."""
    runs = [run for piece in group for run in in_runs(piece, shape.run)]
    section = _row_section(runs, shape.run, shape, TileEvaluator(hints, device, shape.run, True))
    alike = len({tuple(var.extent for var in piece.rows) for piece in group}) == 1
    if sum(term.op in ("load", "div") for term in section.terms) <= MAX_LOADS or not alike:
        return section
    walking = [replace(x, axes=Axes((), tuple(x.rows), x.lanes)) for x in group]
    with suppress(Unsupported):
        return _walking_section(walking, hints, device)
    return section


def _walking_key(piece: Piece, axes: Axes) -> Hashable:
    """A key of the pieces that can share a tile. With a statistic, each has its own columns."""
    along = () if piece.reduces and not axes.products else axes.along
    extents = (tuple(v.extent for v in x) for x in (axes.outer, axes.repeats, axes.down, along))
    return piece.reduces, axes.square, axes.products, *extents


def _product_section(
    group: list[Piece],
    launch: Sequence[Value],
    layouts: Sequence[Layout],
    hints: Hints,
    device: str,
    target: Target,
) -> Section:
    """`launch` has the products of all sections."""
    own = [x for x in launch if group[0].axes and x in group[0].axes.products]
    if target.launches_early:
        with suppress(Unsupported):
            tile = ring_tile(own, launch, hints)
            section = _walking_section(group, hints, device, tile, launch)
            rings = rings_of(section.dots, tile, own, launch, layouts, hints, target.shared_memory)
            warps = max(next_power_of_two(sum(len(ring.chains) for ring in rings)), tile.warps)
            return replace(section, rings=rings, tile=tile._replace(warps=warps))
    return _walking_section(group, hints, device, product_tile(own, launch, hints), launch)


def _walking_section(
    group: list[Piece],
    hints: Hints,
    device: str,
    tile: TileShape | None = None,
    products: Sequence[Value] = (),
) -> Section:
    """`products` are those of the whole launch."""
    first = group[0].axes
    assert first
    reduces = any(piece.reduces for piece in group) and not first.products
    values = toposort(piece.store.value for piece in group) if reduces else ()
    tile = tile or tile_shape(first, [x for x in values if x.op == "reduce"], hints)

    def walk(role: str, variables: Sequence[Var], size: int) -> Walk:
        extents = tuple(var.extent for var in variables)
        return Walk(role, extents, size, ceil_divide(product(extents), size))

    outer, repeats = walk(OUTER, first.outer, 1), walk(REPEATS, first.repeats, 1)
    down, spread = walk(DOWN, first.down, tile.height), walk(ALONG, first.along, tile.width)
    evaluator = WalkEvaluator(hints, device, partial(tile.width_for, hints))
    if first.products:
        evaluator = ProductEvaluator(hints, device, tile, spread, products)
    # Neighbouring programs finish the short side, so both sides move through memory in order.
    inner = (
        [down]
        if reduces
        else sorted([down, spread], key=lambda x: -hints.of(x.tiles) * first.square)
    )
    grid = outer, *inner, repeats
    section = Section(tuple(v for x in grid for v in x.vars), tile.width, grid=grid, tile=tile)
    for piece in group:
        assert piece.axes
        along = evaluator.walk(tuple(v.extent for v in piece.lanes)) if reduces else spread
        names = zip(
            (*piece.axes.rows, *piece.lanes), (*outer.vars, *repeats.vars, *down.vars, *along.vars)
        )
        at = piece.box.renamed(dict(names)).index
        section.assignments.append(_assignment(piece.store, at, evaluator, Lanes((), 1)))
    return section


def _assignment(store: Write, at: Index, evaluator: Evaluator, lanes: Lanes) -> Assignment:
    try:
        return Assignment(
            evaluator.element(store.target, at), evaluator.element(store.value, at), lanes
        )
    except Split as request:
        raise Unsupported("its pieces do not line up", request.value) from None


def _shared_statistic(value: Value, statistics: list[Value]) -> Value | None:
    """The first of a row that `value` reduces, or else one that needs the same elements."""
    parts = set(toposort([value]))
    size = product(value.shape)
    alike = (
        statistic
        for statistic in statistics
        if product(statistic.args[0].shape) == size
        and any(x in parts and product(x.shape) == size for x in toposort(statistic.args))
    )
    rows = {part.args for part in parts if part.op == "reduce"}
    return next(itertools.chain((x for x in statistics if x.args in rows), alike), None)


def _check_bounds(terms: Iterable[Expr], layouts: Sequence[Layout], hints: Hints) -> None:
    """Check that no access leaves its tensor. `hints` keeps that as a condition on other sizes."""
    for load in (term for term in terms if term.op == "load"):
        slot, at = load.attrs
        variables = {var for coordinate in at for var, _ in coordinate.terms}
        if not all(hints.less(0, var.extent) for var in variables):
            continue
        for coordinate, size in zip(at, layouts[slot].shape):
            low, high = coordinate.bounds(hints)
            if hints.less(low, 0) or not hints.less(high, size):
                raise Unsupported("it would address elements outside a tensor")
        _check_bounds(toposort(var.source for var in variables if var.source), layouts, hints)


def _row_variables(order: Sequence[Var]) -> tuple[Var, ...]:
    return tuple(Var(("row", i), var.extent) for i, var in enumerate(order))


def _matrix_section(
    group: list[Piece], first: Piece, hints: Hints, device: str, tiled: bool
) -> Section:
    rows = _row_variables(first.rows)
    section = Section(rows, 1, column=rows[-1])
    evaluator = (MatrixEvaluator if tiled else LoopEvaluator)(hints, device, rows[-1])
    _assign(section, group, evaluator, lambda piece: piece.rows)
    section.run = lane_count([*section.terms, *(a.place for a in section.assignments)])
    return section


def _assign(
    section: Section,
    group: list[Piece],
    evaluator: Evaluator,
    order: Callable[[Piece], list[Var]],
) -> None:
    shape = section.shape
    for piece in group:
        unused, names = list(section.rows), {}
        for var in order(piece):
            names[var] = next(row for row in unused if row.extent == var.extent)
            unused.remove(names[var])
        least = shape.run // piece.step if shape else 1  # so that all runs have one layout
        at = on_lanes(piece.box, piece.lanes, least).renamed(names).index
        lanes = Lanes.of(piece.lanes, least)
        section.assignments.append(_assignment(piece.store, at, evaluator, lanes))


def updates_in_place(sections: Sequence[Section], slot: int) -> bool:
    """Whether each program reads from `slot` only rows that it alone writes."""

    def row_part(coordinate: Affine, rows: set[Var]) -> Affine | None:
        return coordinate if coordinate.vars & rows else None

    found = []
    for section in sections:
        places = [assignment.place for assignment in section.assignments]
        accesses = [x for x in section.terms + places if x.op == "load" and x.attrs.slot == slot]
        rows = set(section.rows)
        if parts := {tuple(row_part(c, rows) for c in access.attrs.at) for access in accesses}:
            mixed = any(c and not _tells_rows_apart(c, rows) for part in parts for c in part)
            # A loop of stores would read what its earlier turns have written.
            found.append(len(parts) == 1 and not mixed and not _stores_in_loops(section))
    return found == [True]


def _tells_rows_apart(coordinate: Affine, rows: set[Var]) -> bool:
    """Whether its lanes, if it has any, stay between two of its rows."""
    if coordinate.vars <= rows:
        return True
    if any(var.source or not isinstance(step, int) for var, step in coordinate.terms):
        return False
    reach = sum(abs(step) * (var.extent - 1) for var, step in coordinate.terms if var not in rows)
    return bool(reach < math.gcd(*(step for var, step in coordinate.terms if var in rows)))


def _stores_in_loops(section: Section) -> bool:
    walks = walks_of(var for x in section.assignments for var in x.place.vars)
    return any(
        walk not in section.grid and (walk.tiles != 1 or len(section.assignments) > 1)
        for walk in walks
    )
