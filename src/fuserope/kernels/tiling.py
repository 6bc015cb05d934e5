"""Chooses tile sizes by rule. Users would pay for autotuning at every cold start."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import sympy

from fuserope.ir.plan import Layout
from fuserope.ir.sizes import Hints, product
from fuserope.kernels.schedule import Section

VECTOR_BYTES = 16
TERMS_PER_ROW = 16
"""A sum over many rows reads this many tiles' worth of them at once."""
SUMMING_PROGRAMS = 6
"""For each multiprocessor: as many as fit at once. Each leaves a partial row to be summed."""
MAX_ROUND = 256


@dataclass(frozen=True)
class Tile:
    rows: int
    depth: int = 1
    """How many terms of a `total` are read at once. If above 1, `rows` is 1."""
    programs: int | None = None
    """If set, this many programs take turns at the tiles. Otherwise each tile has its own."""


def choose(
    sections: Sequence[Section], layouts: Sequence[Layout], hints: Hints, multiprocessors: int
) -> tuple[int, list[Tile]]:
    """The number of warps, and each section's tile."""
    warps = max(_warps(section, layouts) for section in sections)
    work = [hints.of(s.row_count) * s.run * len(s.assignments) for s in sections]
    tiles = []
    for section, share in zip(sections, work):
        # One vector per thread keeps every load of the tile in one layout.
        rows = max(32 * warps * VECTOR_BYTES // _row_bytes(section, layouts), 1)
        count = hints.of(section.row_count)
        totals = [product(v.extent for v in t.attrs) for t in section.terms if t.op == "total"]
        if any(assignment.summed for assignment in section.assignments):
            programs = max(SUMMING_PROGRAMS * multiprocessors * share // sum(work), 1)
            static = isinstance(section.row_count, int)
            tiles.append(Tile(rows, 1, min(programs, -(-count // rows)) if static else programs))
        elif totals and max(map(hints.of, totals)) > count:
            tiles.append(Tile(1, TERMS_PER_ROW * rows))
        else:
            tiles.append(Tile(rows))
    return warps, tiles


def _row_bytes(section: Section, layouts: Sequence[Layout]) -> int:
    stored = [a for a in section.assignments if not a.summed] or section.assignments
    return section.run * max(layouts[a.place.attrs[0]].dtype.itemsize for a in stored)


def _warps(section: Section, layouts: Sequence[Layout]) -> int:
    """Programs of one warp are the fastest, if each keeps enough loads in flight."""
    assignments, row_bytes = section.assignments, _row_bytes(section, layouts)
    if any(a.summed for a in assignments) or any(term.op == "total" for term in section.terms):
        return 4
    uniform = len({a.lanes.width for a in assignments}) == 1
    runs = sum(a.lanes.width for a in assignments) // section.run
    return min(max(row_bytes // (32 * VECTOR_BYTES), 1 if uniform and runs > 1 else 2), 4)


def turns(sections: Sequence[Section], tiles: Sequence[Tile]) -> list[int] | None:
    """How many programs each section gets in a round, if the sections can advance in step.

    Q and K then reach a token together, and its table rows come from memory once.
    """
    if len(sections) == 1 or any(tile.programs for tile in tiles):
        return None
    counts = [sympy.sympify(s.row_count) / tile.rows for s, tile in zip(sections, tiles)]
    ratios = [count / counts[0] for count in counts]
    if not all(ratio.is_Rational for ratio in ratios):
        return None
    scale = math.lcm(*(ratio.q for ratio in ratios))
    shares = [int(ratio * scale) for ratio in ratios]
    return shares if sum(shares) <= MAX_ROUND else None
