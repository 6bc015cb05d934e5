"""The shapes of computation that get a schedule of their own, read off a plan's values."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from enum import Enum, auto

from fuserope.ir import values
from fuserope.ir.elements import Evaluator
from fuserope.ir.index import Affine, Box, Var
from fuserope.ir.plan import MAX_COLUMNS, MAX_KEYS, Plan
from fuserope.ir.primitives import PRIMITIVES, formulas, softmax
from fuserope.ir.primitives.entry import Movement
from fuserope.ir.sizes import Hints, product
from fuserope.ir.values import Unsupported, Value, toposort

_FACTORS = {"mul": slice(2), "fma": slice(2), "addcmul": slice(1, 3)}
_SCALINGS = "mul", "div", "div_by_number", "neg", "cast", "reshape", "permute"
_ADDITIONS = "add", "sub", "add_scaled"
_MIXING = "complex_mul", "matmul", "matmul_by_two", *formulas.PRODUCTS, "depthwise", "max_pool"
"""With the reductions, the library ops that make an element from other places than its own."""


class Structure(Enum):
    ROWS = auto()
    """Pointwise work, and reductions along rows."""
    MATRICES = auto()
    """A rank-one update of a matrix for each head."""
    WINDOWS = auto()
    """A short convolution over stored and new columns."""


def structure_of(plan: Plan, hints: Hints) -> Structure:
    if matrix_read(plan, hints):
        return Structure.MATRICES
    return Structure.WINDOWS if _slides_a_window(plan, hints) else Structure.ROWS


def matrix_read(plan: Plan, hints: Hints) -> Value | None:
    """The sum over a matrix whose result is added back as an outer product, if there is one."""
    return next((read for _, read in rank_one_updates(plan.values, hints)), None)


def rank_one_updates(everything: Sequence[Value], hints: Hints) -> Iterator[tuple[Value, Value]]:
    """Each new matrix, as in the delta rule, with the sum over the old one that went into it."""
    updates: dict[Value, Value] = {}
    for value in everything:
        dense = [x for x in value.args if x.op not in (*values.SCALARS, "expand")]
        if read := _sum_behind_outer_product(value, hints):
            if value.op in ("addcmul", "fma"):
                yield value, read
            else:
                updates[value] = read
        elif value.op in _ADDITIONS and (update := next((x for x in dense if x in updates), None)):
            yield value, updates[update]
        elif value.op in _SCALINGS and len(dense) == 1 and dense[0] in updates:
            updates[value] = updates[dense[0]]


def _sum_behind_outer_product(value: Value, hints: Hints) -> Value | None:
    factors = value.args[_FACTORS.get(value.op, slice(0))]
    if value.op == "matmul" and value.args[0].shape[2] == 1:
        factors = value.args
    elif {x.op for x in factors} != {"expand"}:
        return None
    size = hints.of(product(value.shape))
    sums = (x for x in toposort(factors) if x.op in (*formulas.SUMS, "matmul", "reduce"))
    reads = (x for x in sums if x.args[0].shape[-1] <= MAX_KEYS and _size(x, hints) == size)
    return next(reads, None)


def norms_of_the_output(plan: Plan, hints: Hints, steps: Sequence[Value]) -> list[Value]:
    """The `steps` that reduce the output of a rank-one update, and so need all of it first."""
    if not (read := matrix_read(plan, hints)):
        return []
    norms = (value for value in steps if value.op in formulas.REDUCTIONS)
    smaller = (value for value in norms if _size(value, hints) < _size(read, hints))
    return [value for value in smaller if read in toposort(value.args)]


def operands_of_products(plan: Plan) -> set[int]:
    """The inputs that eager hands to cuBLAS, which picks its kernel by their alignment."""
    products = (value for value in plan.values if value.op in formulas.PRODUCTS)
    given = (values.viewed(x) for value in products for x in value.args)
    return {x.attrs.slot for x in given if x.op == "input"}


def overwritable_inputs(plan: Plan) -> list[int]:
    """The inputs that the one result can replace, as each element leads only to its own place.

    A softmax, or its gradient, has read all of a row before it stores any.
    """
    if len(plan.outputs) != 1 or plan.writes or (layout := plan.outputs[0].layout).complex:
        return []

    def stays_in_place(value: Value) -> bool:
        if isinstance(PRIMITIVES[value.op], Movement):
            return value.op == "reshape"
        along_rows = value.op in (*softmax.SOFTMAXES, *softmax.SLOPES)
        return along_rows or value.op not in (*formulas.REDUCTIONS, *_MIXING)

    def leads_straight(source: Value) -> bool:
        reached = {source}
        for value in plan.values:
            if not reached.isdisjoint(value.args):
                reached.add(value)
        return all(map(stays_in_place, reached))

    return [n for n, x in enumerate(plan.inputs) if x == layout and leads_straight(plan.input(n))]


def _size(value: Value, hints: Hints) -> int:
    """The number of elements of the largest operand of `value`."""
    return max(hints.of(product(arg.shape)) for arg in value.args)


def _slides_a_window(plan: Plan, hints: Hints) -> bool:
    """Whether all its sums run over a few columns, whose two ends come from different inputs."""
    sums = [value for value in plan.values if value.op in (*formulas.REDUCTIONS, "depthwise")]
    return bool(sums) and all(
        value.op == "depthwise" or _sums_a_window(value, hints) for value in sums
    )


def _sums_a_window(value: Value, hints: Hints) -> bool:
    window = value.args[0]
    if value.op not in formulas.SUMS or len(window.shape) != 3 or window.shape[2] > MAX_COLUMNS:
        return False
    with suppress(Unsupported):
        return bool(history_inputs(window, -1, Hints(hints.values)))
    return False


def history_inputs(window: Value, dim: int, hints: Hints) -> set[int]:
    """The inputs that only the first column of a window reads, if the last has its own too."""
    rank = len(window.shape)
    others = [d for d in range(rank) if d != dim % rank and window.shape[d] != 1]
    if not others:
        return set()
    window = formulas.expand_all(window)
    channel, found = Var("channel", window.shape[others[-1]]), []
    for column in (0, window.shape[dim] - 1):
        at = [Affine()] * rank
        at[dim], at[others[-1]] = Affine(column), Affine.of(channel)
        pieces = Evaluator(hints, "cpu").pieces(window, Box((channel,), tuple(at)))
        terms = values.toposort(term for _, term in pieces)
        found.append({x.attrs.slot for x in terms if x.op == "load" and x.vars})
    oldest, newest = found
    return oldest - newest if newest - oldest else set()
