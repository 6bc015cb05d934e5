"""Chooses tile sizes by rule. Users would pay for autotuning at every cold start."""

from __future__ import annotations

import math
from collections.abc import Sequence

import sympy

from fuserope.ir.attributes import WARP
from fuserope.ir.plan import Layout
from fuserope.ir.sizes import Hints, Size, product
from fuserope.kernels.schedule.sections import Section
from fuserope.kernels.schedule.steps import head_tile, state_tile
from fuserope.kernels.schedule.walks import ALONG

VECTOR_BYTES = 16
SMALL_BYTES = 2**17
MAX_ROUND = 256
MANY_LOADS = 16


def choose(
    sections: Sequence[Section], layouts: Sequence[Layout], hints: Hints
) -> tuple[int, list[int]]:
    """The number of warps, and the rows of each section's tile."""
    work = [(bool(s.dots), hints.of(s.row_count) * _row_work(s)) for s in sections]
    blocks = [_block(section, hints) if section.column else None for section in sections]
    warps, vector = _shape(sections[work.index(max(work))], layouts, hints)
    warps = max((block[1] for block in blocks if block), default=warps)
    warps = max([warps, *(x.tile.warps for x in sections if x.tile and x.rings)])

    def height(section: Section) -> int:
        # One vector per thread keeps every load of the tile in one layout.
        rows = max(WARP * warps * vector // _itemsize(section, layouts) // section.run, 1)
        return 1 if section.shape or section.tile else rows

    return warps, [block[0] if block else height(s) for s, block in zip(sections, blocks)]


def _row_work(section: Section) -> int:
    spread = any(walk.role == ALONG for walk in section.grid)  # its rows are then its elements
    return len(section.assignments) * (1 if spread else section.run)


def _block(section: Section, hints: Hints) -> tuple[int, int]:
    """The columns and the warps of a matrix's tile."""
    *heads, columns = (var.extent for var in section.rows)
    if any(term.op == "transpose" for term in section.terms):
        return head_tile(section.run, columns)
    return state_tile(product(heads), section.run, columns, hints)


def covered(section: Section, height: int) -> Size:
    """The rows of its tiles. Each matrix begins a new one."""
    if section.tile:
        return product(walk.tiles for walk in section.grid)
    if not section.column:
        return section.row_count
    *heads, columns = (var.extent for var in section.rows)
    return product([*heads, -(-columns // height) * height])


def _itemsize(section: Section, layouts: Sequence[Layout]) -> int:
    return max(layouts[a.place.attrs.slot].dtype.itemsize for a in section.assignments)


def _shape(section: Section, layouts: Sequence[Layout], hints: Hints) -> tuple[int, int]:
    """The number of warps, and the bytes of a row that one thread holds.

    Small programs are the fastest, down to 1 KB for each tensor of a rotation, and 2 KB for one
    load and one store. Below that, a GPU cannot start them as fast as its memory could serve them.
    """
    assignments, terms, itemsize = section.assignments, section.terms, _itemsize(section, layouts)
    ops, row_bytes = {term.op for term in terms}, section.run * itemsize
    if section.shape:
        return section.shape.warps, VECTOR_BYTES
    if section.tile:
        return section.tile.warps, VECTOR_BYTES
    if ops & {"cosine", "sine"}:  # a thread computes these one after another
        return 4, itemsize
    if row_bytes > WARP * VECTOR_BYTES:
        # A variance in ATen's order folds so often that a row must stay within one warp.
        variance = any(term.op == "fold" and term.attrs.subtracts for term in terms)
        return (2, 2 * VECTOR_BYTES) if variance else (4, VECTOR_BYTES)
    widest = max((a.lanes for a in assignments), key=lambda lanes: lanes.width)
    used_bytes = math.prod(widest.extents) * row_bytes // widest.width
    if used_bytes % 8 == 4 and "fold" not in ops:
        return 4, 4
    small = hints.of(section.row_count) * row_bytes < SMALL_BYTES
    wider_table = any(t.op == "load" and t.dtype.itemsize > itemsize for t in terms)
    # Half vectors where whole ones are not aligned, where only latency counts, and where a norm
    # leaves no time for two loads of each table.
    busy = "fold" in ops and wider_table and used_bytes == row_bytes
    if (used_bytes % VECTOR_BYTES or small or busy) and 2 * row_bytes <= WARP * VECTOR_BYTES:
        return 4, VECTOR_BYTES // 2
    return 2 if len(assignments) > 1 else 4, VECTOR_BYTES


def round_shares(sections: Sequence[Section], heights: Sequence[int]) -> list[int] | None:
    """How many programs each section gets in a round, if the sections can advance in step.

    Q and K then reach a token together, and its table rows come from memory once.
    """
    same_tokens = len({s.rows[:1] for s in sections}) == 1 and not any(
        s.column or s.tile for s in sections
    )
    if len(sections) == 1 or not same_tokens:
        return None
    counts = [sympy.sympify(s.row_count) / height for s, height in zip(sections, heights)]
    ratios = [count / counts[0] for count in counts]
    if not all(ratio.is_Rational for ratio in ratios):
        return None
    scale = math.lcm(*(ratio.q for ratio in ratios))
    shares = [int(ratio * scale) for ratio in ratios]
    return shares if sum(shares) <= MAX_ROUND else None


def launches(sections: Sequence[Section]) -> list[list[Section]]:
    """The sections that share each launch. Only long ones of many wide rows are kept apart.

    Triton takes three times as long for two of those in one kernel as for one, whereas two kernels
    are built side by side. Sections along the same tokens stay together, for `round_shares`.
    """

    def is_long(section: Section) -> bool:
        return bool(section.shape) and sum(x.op == "load" for x in section.terms) > MANY_LOADS

    long = [section for section in sections if is_long(section)]
    many_rows = any(section.shape and section.shape.streams for section in long)
    if not many_rows or len({section.rows[:1] for section in long}) == 1:
        return [list(sections)]
    rest = [section for section in sections if not is_long(section)]
    return [[long[0], *rest], *([section] for section in long[1:])]
