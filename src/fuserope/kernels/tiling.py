"""Chooses tile sizes by rule. Users would pay for autotuning at every cold start."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from fuserope.ir.plan import Layout
from fuserope.ir.sizes import Hints, product
from fuserope.kernels.schedule import Section

VECTOR_BYTES = 16
WARPS = 4
REPEATS = 1
DEPTH = 16
SUMMING_PROGRAMS = 2048
"""Programs that share a sum over rows. Each leaves one partial row for the finishing launch."""


@dataclass(frozen=True)
class Tile:
    rows: int
    depth: int = 1
    """How many terms of a `total` are read at once. If above 1, `rows` is 1."""
    programs: int | None = None
    """If set, this many programs take turns at the tiles. Otherwise each tile has its own."""


def choose(
    sections: Sequence[Section], layouts: Sequence[Layout], hints: Hints
) -> tuple[int, list[Tile]]:
    """The number of warps, and each section's tile."""
    warps = WARPS
    work = [hints.of(s.row_count) * s.run * len(s.assignments) for s in sections]
    tiles = []
    for section, share in zip(sections, work):
        stored = [a for a in section.assignments if not a.summed] or section.assignments
        itemsize = max(layouts[a.place.attrs[0]].dtype.itemsize for a in stored)
        # One vector per thread keeps every load of the tile in one layout.
        rows = max(REPEATS * 32 * warps * VECTOR_BYTES // itemsize // section.run, 1)
        count = hints.of(section.row_count)
        totals = [product(v.extent for v in t.attrs) for t in section.terms if t.op == "total"]
        if any(assignment.summed for assignment in section.assignments):
            programs = max(SUMMING_PROGRAMS * share // sum(work), 1)
            static = isinstance(section.row_count, int)
            tiles.append(Tile(rows, 1, min(programs, -(-count // rows)) if static else programs))
        elif totals and max(map(hints.of, totals)) > count:
            tiles.append(Tile(1, DEPTH * rows))
        else:
            tiles.append(Tile(rows))
    return warps, tiles
