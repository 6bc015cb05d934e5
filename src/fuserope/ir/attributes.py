"""The constants that a value carries besides its arguments. Each primitive has one such type.

All are tuples, and a stored plan lists their items in order.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

import torch

from fuserope.ir.sizes import Shape, Size

WARP = 32


class NoAttributes(NamedTuple):
    pass


class Parameter(NamedTuple):
    """A tensor or a number that the call takes."""

    slot: int


class Constant(NamedTuple):
    number: float


class Axis(NamedTuple):
    dim: int


class Slice(NamedTuple):
    dim: int
    start: Size
    step: int


class Gather(NamedTuple):
    dim: int
    wraps: bool
    """Whether a negative index counts from the end."""


class Permutation(tuple[int, ...]):
    """For each dimension of the result, that of the argument."""


class Entries(tuple[int, ...]):
    """The elements of a constant vector."""


class OperandStrides(tuple[Shape, ...]):
    """The strides that eager gives each tensor operand of a library op."""


class Combiner(Enum):
    """How a reduction folds an element into its running result, and joins two of those."""

    SUM = "sum"
    SUM_OF_SQUARES = "sum of squares"
    MEAN = "Welford's mean"
    SQUARED_DEVIATIONS = "Welford's sum of squared deviations"
    COUNT = "Welford's count"
    MAX = "maximum of the numbers"
    """It passes over NaN, and either zero will do. So it needs no order."""
    MAX_OR_NAN = "maximum"


WELFORD = Combiner.MEAN, Combiner.SQUARED_DEVIATIONS, Combiner.COUNT


@dataclass(frozen=True)
class Order:
    """Thread `t` reads `vector` neighbours at a time, the threads taking turns along the row."""

    threads: int
    vector: int
    chained: bool
    """Whether a thread has one running sum. Otherwise it has one for each place in the vector."""
    folds: tuple[int, ...]
    """Then thread `t` adds the sum of thread `t + distance`, for each distance in turn."""
    head: int = 0
    """A row that begins inside a vector is read singly, so far from that vector's start."""
    tail: int = 0
    """What is left after the last multiple of this is read singly too."""
    serial: bool = False
    """Instead of folding, a warp's sums are added one by one, and then those of the warps."""
    weighted: bool = False
    """Whether two of Welford's means merge into their weighted sum, as in BatchNorm's kernel."""
    across: bool = False
    """Whether the rows lie across the memory, as an image's channels do."""


@dataclass(frozen=True)
class Cascade:
    """The order of a sum on the CPU: running sums, which are set aside after every 16 terms."""

    lanes: int
    """Of the vectors that a row is read in. 0 for a sum down a column, which has no vectors."""


@dataclass(frozen=True)
class Tail:
    """On the CPU, a complex product is contracted only in the last `length` numbers of a row."""

    length: int


@dataclass(frozen=True)
class Slices:
    """The order of a matrix product on tensor cores, as cuBLAS has it for few rows.

    A row is cut into `count` slices of whole 64s. Each is summed upwards in float32, from products
    of factors in `dtype`, and the slices are then added first to last.
    """

    count: int
    dtype: torch.dtype

    def bounds(self, length: int) -> list[tuple[int, int]]:
        step = -(-length // (64 * self.count)) * 64
        return [(start, min(start + step, length)) for start in range(0, length, step)]


class Reduction(NamedTuple):
    axes: tuple[int, ...]
    """They count as one row, with the last of them innermost, and have size 1 in the result."""
    combiner: Combiner
    order: Order | Cascade | Slices | None
    """None only while recognising, where all that matters is what the result depends on."""
