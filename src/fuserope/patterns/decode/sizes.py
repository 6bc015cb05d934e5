"""Which symbolic sizes a step can leave open. Only its batch size can be one."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import sympy
from torch import Tensor, fx

from fuserope.compat.symbols import expression, hint, traced_value
from fuserope.graph.examples import example, tensors_in
from fuserope.patterns.decode.memory import Memories, size_symbols


class StepSizes(NamedTuple):
    batch_source: tuple[int, int] | None
    """The input and dimension that give a dynamic batch size."""
    batch_dims: dict[fx.Node, int]
    """The dimension of each input that grows with it."""
    fixed: list[sympy.Symbol]
    """The plan holds for the present values of these symbols only."""


def find_sizes(
    memories: Memories, nodes: Collection[fx.Node], inputs: Sequence[fx.Node], batch: int
) -> StepSizes:
    """`nodes` are all that lie between the step's inputs and its results, views included."""
    traces = [trace for trace in map(memories.trace, nodes) if trace]
    tensors = [tensor for trace in traces for tensor in trace.tensors]
    tensors += tensors_in([example(node) for node in inputs])
    steps = [step for trace in traces for step in trace.steps]
    # Every argument but a shape picks elements or is a factor, and cannot follow the batch size.
    numbers = [x for step in steps for name, x in step.arguments.items() if name != "size"]
    fixed = size_symbols(numbers)
    symbols = fixed | size_symbols([list(tensor.shape) for tensor in tensors])
    for source, node in enumerate(inputs):
        for dim, size in enumerate(example(node).shape):
            symbol = expression(size)
            if symbol in symbols - fixed and hint(size) == batch:
                others = {s: traced_value(s, example(node)) for s in symbols - {symbol}}
                if all(_grows_outermost(tensor, symbol, others) for tensor in tensors):
                    dims = {
                        x: d
                        for x in inputs
                        for d, n in enumerate(example(x).shape)
                        if symbol in size_symbols(n)
                    }
                    return StepSizes((source, dim), dims, sorted(others, key=str))
    return StepSizes(None, {}, sorted(symbols, key=str))


def _grows_outermost(tensor: Tensor, symbol: sympy.Symbol, others: dict[sympy.Symbol, Any]) -> bool:
    """Whether a larger batch only adds rows at the end of `tensor`."""
    dims = [(n, step) for n, step in zip(tensor.shape, tensor.stride()) if hint(n) > 1]
    if not dims:
        return symbol not in size_symbols(list(tensor.shape))
    (rows, row_stride), *inner = dims
    if symbol in size_symbols([row_stride, inner]):
        return False
    return (
        symbol not in size_symbols(rows) or (expression(rows).xreplace(others) / symbol).is_Integer
    )
