"""An order in which threads add up a row."""

from __future__ import annotations

from dataclasses import dataclass

WARP = 32


@dataclass(frozen=True)
class Order:
    """Thread `t` reads `vector` neighbours at a time, the threads taking turns along the row."""

    threads: int
    vector: int
    chained: bool
    """Whether a thread has one running sum. Otherwise it has one for each place in the vector."""
    folds: tuple[int, ...]
    """Then thread `t` adds the sum of thread `t + distance`, for each distance in turn."""
