"""Cuts a plan into launches where one program cannot hold what a statistic needs or gives.

A group of channels has one program for its statistics, but needs the whole GPU to be normalised.
And a sum over the results of other rows' statistics must wait for all of them. A decode
step of many tokens is cut too, because Triton's compile time grows much faster than its code.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from fuserope.ir import values
from fuserope.ir.plan import Layout, Write
from fuserope.ir.sizes import Hints, dense_strides, product, quotient
from fuserope.ir.structure import rank_one_updates
from fuserope.ir.values import Value, toposort
from fuserope.kernels.schedule.loops import needs_loops

MAX_UPDATES = 3
"""Of one state in one launch."""
Scratch = Callable[[Value], Value]
"""Gives a new contiguous buffer for a value."""


def stages(
    stores: Sequence[Write], inputs: int, layouts: Sequence[Layout], scratch: Scratch, hints: Hints
) -> list[list[Write]]:
    """The stores of each launch. Those into one of the first `inputs` buffers all come last."""
    found, stores = list[list[Write]](), list(stores)
    while True:
        everything = toposort(store.value for store in stores)
        copies = {x: y for x in everything if _spans_axes(x) and (y := _far_operand(x, layouts))}
        cuts = list(dict.fromkeys(copies.values())) or _first(_cuts(everything, hints))
        if not (cuts := cuts or _first_tokens(everything, hints)):
            return [*found, stores]
        buffers = {value: scratch(value) for value in cuts}
        shared = {x for x in toposort(cuts) if x.op == "reduce" and not _spans_axes(x)}
        early = [x for x in stores if x.slot >= inputs and _needs_only(x.value, shared)]
        found.append([*(Write(buffer, value) for value, buffer in buffers.items()), *early])
        stores = _reading([x for x in stores if x not in early], buffers, copies)


def _reading(
    stores: list[Write], buffers: dict[Value, Value], copies: dict[Value, Value]
) -> list[Write]:
    """A copy is read by its statistic alone, so that the last launch may overwrite it."""

    def from_buffers(old: Value, new: Value) -> Value:
        return buffers.get(old, new)

    def from_copy(old: Value, new: Value) -> Value:
        return values.rewrite([old], from_buffers)[old] if old in copies else new

    new = values.rewrite((store.value for store in stores), from_copy if copies else from_buffers)
    return [Write(store.target, new[store.value]) for store in stores]


def _spans_axes(value: Value) -> bool:
    return value.op == "reduce" and len(value.attrs.axes) > 1


def _far_operand(reduction: Value, layouts: Sequence[Layout]) -> Value | None:
    """Its operand, unless that lies in memory in order. Few programs cannot gather it fast."""
    x = source = reduction.args[0]
    while source.op in ("cast", "reshape"):
        source = source.args[0]
        x = source if source.dtype.itemsize <= x.dtype.itemsize else x
    if source.op != "input":
        return x
    layout = layouts[source.attrs.slot]
    steps = zip(layout.shape[2:], layout.strides[2:], dense_strides(layout.shape)[2:])
    return None if all(size == 1 or a == b for size, a, b in steps) else x


def _cuts(everything: Sequence[Value], hints: Hints) -> list[Value]:
    """The last small values that follow from a group's statistics, and late sums' operands."""
    groups: dict[Value, Value] = {}
    cuts: list[Value] = []
    for value in everything:
        sources = [x for x in value.args if x in groups]
        if _spans_axes(value):
            groups[value] = value.args[0]
        elif len(group := {groups[x] for x in sources}) == 1 and _is_small(value, *group):
            groups[value] = group.pop()
        else:
            cuts += sources
        if value.op == "reduce" and _sums_other_rows(value, hints):
            cuts.append(value.args[0])
    return list(dict.fromkeys(cuts))


def _first_tokens(everything: Sequence[Value], hints: Hints) -> list[Value]:
    """If a state is updated too often: what it is after the first tokens, and their outputs."""
    states = [state for state, _ in rank_one_updates(everything, hints)]
    if len(states) <= MAX_UPDATES:
        return []
    state = states[MAX_UPDATES - 1]
    before, size = set(toposort([state])), product(state.shape)
    sums = (x for x in everything if x.op == "reduce" and product(x.args[0].shape) == size)
    return [state, *(x for x in sums if x not in before and state not in toposort([x]))]


def _is_small(value: Value, group: Value) -> bool:
    """At most one number for each channel of each image."""
    return quotient(product(group.shape[:3]), product(value.shape)) is not None


def _sums_other_rows(reduction: Value, hints: Hints) -> bool:
    inner = (x for x in toposort(reduction.args) if x.op == "reduce" and needs_loops(x))
    rows = hints.of(product(reduction.shape))
    return any(hints.of(product(x.shape)) > rows and not _spans_axes(x) for x in inner)


def _first(cuts: list[Value]) -> list[Value]:
    """Those that need no sum among the others. The cuts of one group share a launch."""

    def waits(cut: Value) -> bool:
        sums = (x for x in toposort([cut]) if x.op == "reduce")
        return not set(cuts).isdisjoint(toposort(x.args[0] for x in sums))

    return [cut for cut in cuts if not waits(cut)]


def _needs_only(value: Value, shared: set[Value]) -> bool:
    """Whether its statistics are among the `shared` ones, which it would otherwise repeat."""
    sums = {x for x in toposort([value]) if x.op == "reduce"}
    return bool(sums) and sums <= shared
