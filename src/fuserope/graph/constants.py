"""Evaluates small indices and masks that the graph builds from nothing, such as `arange(8) ^ 1`."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, fx

from fuserope.compat.dispatch import real_execution
from fuserope.compat.symbols import hint
from fuserope.graph.examples import call, example, tensors_of
from fuserope.graph.flow import Flow
from fuserope.graph.operands import concrete
from fuserope.graph.trace import is_unpacking
from fuserope.graph.walk import reached

MAX_ELEMENTS = 16384
MAX_NODES = 32


def constant(flow: Flow, node: fx.Node) -> tuple[Tensor, list[Any]] | None:
    """The value of `node`, and the symbolic sizes for whose traced values it holds."""
    if (recipe := _recipe(flow, node)) is None:
        return None
    known: dict[fx.Node, Any] = {}
    used: list[Any] = []

    def argument(source: fx.Node) -> Any:
        if source not in known:
            size = example(source)
            used.extend(size if isinstance(size, tuple) else [size])
        return known[source] if source in known else concrete(example(source))

    with real_execution():
        for step in sorted(recipe):
            with flow.facts[step].mode.without_autograd():
                known[step] = call(step, *fx.map_arg((step.args, step.kwargs), argument))
        return known[node].cpu(), used


def _recipe(flow: Flow, node: fx.Node) -> list[fx.Node] | None:
    """The nodes whose tensors `node` is computed from, or None if one of them is no constant."""
    found: list[fx.Node] = []
    for step in reached([node], lambda x: x.all_input_nodes if tensors_of(x) else ()):
        facts, results = flow.facts[step], tensors_of(step)
        if results:
            computed = is_unpacking(step) or (facts.trace and facts.pure)
            blank = any("empty" in op for op in facts.ops)
            small = all(math.prod(concrete(x.shape)) <= MAX_ELEMENTS for x in results)
            known = computed and small and not (blank or flow.is_written(step))
            found.append(step)
        else:
            sizes = example(step) if isinstance(example(step), tuple) else [example(step)]
            known = all(isinstance(n, int | torch.SymInt) and hint(n) is not None for n in sizes)
        if not known or len(found) > MAX_NODES:
            return None
    return found
