"""What a decode step needs of the schedule, to update its state in place in one launch.

A gated-delta state is a matrix for each head, summed along its keys. The keys are the lanes, and a
tile is a block of one head's columns. What belongs to the head alone, such as the norm of its key,
is then computed once for the tile. As ordinary rows, each column would compute it again.

A convolution shifts the columns of a window. Each is a piece, with the channels as its lanes.
"""

from __future__ import annotations

from fuserope.ir import expr
from fuserope.ir.expr import Expr
from fuserope.ir.index import Affine, Box, Index, Split, Var
from fuserope.ir.plan import MAX_COLUMNS
from fuserope.ir.sizes import Hints, Size, next_power_of_two
from fuserope.ir.values import Unsupported, Value, toposort
from fuserope.kernels.schedule.lanes import lanes_of
from fuserope.kernels.schedule.statistics import TileEvaluator, reduce_lanes
from fuserope.kernels.schedule.threads import Shuffle

MAX_ELEMENTS = 2**15
"""Of a matrix that one program holds whole."""


def state_tile(heads: Size, keys: int, columns: int, hints: Hints) -> tuple[int, int]:
    """The columns of a tile, and its warps. Narrow while too few `heads` fill the GPU."""
    keys, columns = next_power_of_two(keys), next_power_of_two(columns)
    count = heads * columns
    wanted = 16 if hints.less(count, 2**15) else 32 if hints.less(count, 2**17) else 64
    width = min(columns, wanted, max(8192 // keys, 4))
    return width, max(keys * width // 2048, 1)


def head_tile(keys: int, columns: int) -> tuple[int, int]:
    """For a norm of the output. Few warps, so that a multiprocessor holds two such programs."""
    width = next_power_of_two(columns)
    return width, max(keys * width // 4096, 1)


def lane_count(terms: list[Expr]) -> int:
    found = (lanes_of(var) for term in terms for var in term.vars)
    return max((lanes.width for lanes in found if lanes), default=1)


class MatrixEvaluator(TileEvaluator):
    """`column` is the innermost variable of the rows."""

    def __init__(self, hints: Hints, device: str, column: Var) -> None:
        super().__init__(hints, device, MAX_ELEMENTS, wide=False)
        self.column = column

    def reduction(self, value: Value, at: Index) -> Expr:
        try:
            return super().reduction(value, at)
        except Unsupported:
            known = {var for coordinate in at for var in coordinate.vars}
            free = self.column not in known and not any(map(lanes_of, known))
            if not free or value.args[0].shape[-1] != self.column.extent:
                raise
            return self._along_the_column(value, at)

    def loads_at_once(self, value: Value) -> bool:
        return True

    def _along_the_column(self, value: Value, at: Index) -> Expr:
        """A norm of the step's output. One program then holds all of the head."""
        (x,), width = value.args, next_power_of_two(self.column.extent)
        term = self.element(x, (*at[:-1], Affine.of(self.column)))
        if width * lane_count(toposort([term])) > MAX_ELEMENTS:
            raise Unsupported("one program cannot hold the whole state of a head", value)
        transposed = expr.node("transpose", (term,), term.dtype, Shuffle(1, width), [self.column])
        return reduce_lanes(value, transposed, width)


class WindowEvaluator(TileEvaluator):
    """Each lane adds up its own window."""

    def __init__(self, hints: Hints, device: str) -> None:
        super().__init__(hints, device, 1, wide=False)

    def reduction(self, value: Value, at: Index) -> Expr:
        return self.by_threads(value, at, 1, contiguous=False)


def unroll_window(box: Box) -> None:
    """Raises `Split` until only the batch and the channels are left."""
    inner = [var for var in box.vars if var not in box.index[0].vars]
    fixed = [var for var in inner if isinstance(var.extent, int)]
    channels = max(fixed, key=lambda var: var.extent) if fixed and fixed == inner else None
    for var in fixed:
        if var != channels and var.extent <= MAX_COLUMNS:
            raise Split(var, 1)
