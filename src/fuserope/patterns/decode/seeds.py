"""The proof that a node is the heart of a decode step.

It decides only whether to fuse. What is then computed is the model's own expression.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, fx

from fuserope.compat.symbols import hint
from fuserope.graph.examples import example
from fuserope.graph.trace import Slot, Step, Trace
from fuserope.ir.decode import (
    AXES,
    BATCH,
    CAUSAL_CONV,
    GATED_DELTA,
    HEAD,
    KEY,
    VALUE,
    Apply,
    Digit,
    Load,
    Position,
    Result,
    axes_of,
    reachable,
)
from fuserope.patterns.decode.addresses import Strided, linear
from fuserope.patterns.decode.evaluate import Blocked, StepEvaluator
from fuserope.patterns.decode.memory import Memories
from fuserope.patterns.decode.rules import MAX_COLUMNS, is_short_depthwise

aten = torch.ops.aten
Extents = tuple[int, int, int, int]


@dataclass(frozen=True)
class StepSeed:
    """A depthwise convolution over a window, or the outer product `k·dᵀ` of a delta rule."""

    node: fx.Node
    kind: str
    evaluator: StepEvaluator
    positions: list[Position]
    values: list[int]
    state: Load
    """How the old state is read."""


def tilings(shape: Sequence[int], extents: Extents) -> Iterator[list[Position]]:
    """The ways to cover a tensor with the axes, each element once, with `BATCH` outermost."""
    size, dense = math.prod(shape), Strided.row_major(shape)
    orders: list[Sequence[int | None]]
    if extents[KEY] > 1:
        columns, orders = 1, [AXES, (BATCH, HEAD, VALUE, KEY), (BATCH, HEAD, VALUE)]
    else:  # None stands for the columns of a window
        columns, orders = size // math.prod(extents), [(BATCH, VALUE, None), (BATCH, None, VALUE)]
    for order in orders:
        sizes = [columns if axis is None else extents[axis] for axis in order]
        if math.prod(sizes) != size or not 0 < columns <= MAX_COLUMNS:
            continue
        steps = dict(zip(order, Strided.row_major(sizes).strides))
        terms = [(Digit(axis, 1, extents[axis]), steps[axis]) for axis in order if axis is not None]
        places = [dense.locate(linear(n * steps.get(None, 0), terms)) for n in range(columns)]
        if None not in places:
            yield [place for place in places if place is not None]


def find_seed(memories: Memories, node: fx.Node, kind: str) -> StepSeed | None:
    extents = _conv_extents if kind == CAUSAL_CONV else _delta_extents
    prove = _window_state if kind == CAUSAL_CONV else _recalled_state
    trace = memories.flow.facts[node].trace
    if not trace or not any(step.op in _HEARTS[kind] for step in trace.steps):
        return None
    if not memories.trace(node) or not isinstance(example(node), Tensor):
        return None
    if any(0 in map(hint, tensor.shape) for tensor in trace.tensors):
        return None
    for sizes in extents(trace, example(node)):
        for positions in tilings(memories.view(node).place.shape, sizes):
            evaluator = StepEvaluator(memories, memories.flow.facts[node].mode, sizes, set())
            values = _evaluate(evaluator, node, positions)
            if values and (state := prove(evaluator, values[-1])):
                return StepSeed(node, kind, evaluator, positions, values, state)
    return None


_HEARTS = {
    CAUSAL_CONV: (aten.convolution.default, aten.sum.dim_IntList),
    GATED_DELTA: (aten.mul.Tensor, aten.bmm.default, aten.addcmul.default, aten.addcmul_.default),
}


def _evaluate(evaluator: StepEvaluator, node: fx.Node, positions: list[Position]) -> list[int]:
    while evaluator.sees_through(node):
        try:
            return evaluator.written(node, evaluator.memories.view(node), positions)
        except Blocked as blocked:
            if blocked.node in evaluator.barriers:
                break
            evaluator.barriers.add(blocked.node)
    return []


def _shapes(step: Step, trace: Trace) -> dict[str, tuple[int, ...]]:
    slots = {name: slot for name, slot in step.arguments.items() if isinstance(slot, Slot)}
    slots["result"] = step.results[0]
    return {name: tuple(map(hint, trace.tensors[x.index].shape)) for name, x in slots.items()}


def _conv_extents(trace: Trace, result: Tensor) -> Iterator[Extents]:
    for step in trace.steps:
        if step.op is aten.convolution.default:
            shapes = _shapes(step, trace)
            if is_short_depthwise(step, shapes) and shapes["input"][1] > 1:
                yield shapes["input"][0], 1, 1, shapes["input"][1]
        elif step.op is aten.sum.dim_IntList:
            shapes = _shapes(step, trace)
            kept = [size for size in shapes["result"] if size > 1]
            short = 1 < math.prod(shapes["self"]) // math.prod(kept) <= MAX_COLUMNS
            if len(shapes["self"]) == 3 and short and len(kept) in (1, 2):
                yield math.prod(kept[:-1]), 1, 1, kept[-1]


def _is_outer_product(step: Step, trace: Trace) -> bool:
    if step.op not in _HEARTS[GATED_DELTA]:
        return False
    shapes = _shapes(step, trace)
    if step.op is aten.bmm.default:
        return shapes["self"][2] == 1
    factors = ("self", "other") if step.op is aten.mul.Tensor else ("tensor1", "tensor2")
    return all(1 < math.prod(shapes.get(n, ())) < math.prod(shapes["result"]) for n in factors)


def _delta_extents(trace: Trace, result: Tensor) -> Iterator[Extents]:
    sizes = [size for size in map(hint, result.shape) if size > 1]
    if not 2 <= len(sizes) <= 4 or not any(_is_outer_product(s, trace) for s in trace.steps):
        return
    *lead, rows, columns = sizes
    if len(lead) == 1 and result.ndim > 3 and hint(result.shape[0]) > 1:
        lead.append(1)  # one head
    batch, heads = (1, 1, *lead)[-2:]
    yield from dict.fromkeys([(batch, heads, rows, columns), (batch, heads, columns, rows)])


def _recalled_state(evaluator: StepEvaluator, update: int) -> Load | None:
    """The matrix from which the update subtracts what is recalled: one that it sums over keys."""
    for number in reachable(evaluator.values, [update]):
        value = evaluator.values[number]
        if isinstance(value, Apply) and value.op == "sum":
            matrices = [
                x for x in evaluator.loads_of(number) if {KEY, VALUE} <= axes_of(x.position)
            ]
            if matrices:
                return max(matrices, key=lambda x: (len(axes_of(x.position)), -x.source))
    return None


def _window_state(evaluator: StepEvaluator, output: int) -> Load | None:
    """The history of a window whose oldest and newest columns come from different tensors."""
    result = evaluator.values[output]
    if not isinstance(result, Result):
        return None
    columns = result.call.buffers[0].stores
    oldest, newest = (
        [x for x in evaluator.loads_of(columns[end].value) if VALUE in axes_of(x.position)]
        for end in (0, -1)
    )
    history = [x for x in oldest if x.source not in {other.source for other in newest}]
    token = [x for x in newest if x.source not in {other.source for other in oldest}]
    return min(history, key=lambda load: load.source) if history and token else None
