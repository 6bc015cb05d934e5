"""How a program holds a row that is too wide for one load, and is added up in ATen's order."""

from __future__ import annotations

from dataclasses import dataclass

from fuserope.ir.sizes import next_power_of_two
from fuserope.ir.values import Value, row_length
from fuserope.kernels.schedule.lanes import MAX_RUN
from fuserope.kernels.schedule.loops import needs_loops

MAX_RUNS = 16
MAX_LOADS = 80
"""With the divisions of a section. One that has more gets walks, with few large tiles."""
ONE_WARP = 1280
"""Up to this width, a row needs no barrier if one warp holds it."""
FEW_ROWS = 512
"""Up to here a GPU has idle multiprocessors, so only the time that one row takes counts."""


@dataclass(frozen=True)
class RowShape:
    """Each row has a program of its own."""

    run: int
    """The neighbouring elements that one load covers."""
    warps: int
    streams: bool = True
    """Whether it saves registers by loading late and storing early."""


def is_wide(value: Value) -> bool:
    return value.op == "reduce" and not needs_loops(value) and row_length(value) > MAX_RUN


def row_shape(statistic: Value, rows: int) -> RowShape:
    order, width = statistic.attrs.order, row_length(statistic)
    # Triton's time to compile grows with the cube of the number of loads.
    run = max(next_power_of_two(width) // MAX_RUNS, MAX_RUN)
    if rows <= FEW_ROWS:
        return RowShape(run, 4, streams=False)
    if width <= ONE_WARP:
        return RowShape(128, 1)
    if width < (2048 if order.chained else 4096):
        return RowShape(run, 2)
    return RowShape(run, 4) if order.chained else RowShape(max(run, 1024), 4)
