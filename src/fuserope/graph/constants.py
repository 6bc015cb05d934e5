"""Evaluates small indices and masks that the graph builds from nothing, such as `arange(8) ^ 1`."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, fx

from fuserope.compat.dispatch import real_execution
from fuserope.graph.examples import call, example, tensors_in
from fuserope.graph.flow import Flow
from fuserope.graph.operands import concrete
from fuserope.graph.rules import op_name
from fuserope.graph.trace import is_unpacking

MAX_ELEMENTS = 16384
MAX_NODES = 32


def constant(
    flow: Flow, node: fx.Node, limit: int = MAX_ELEMENTS
) -> tuple[Tensor, list[Any]] | None:
    """The value of `node`, and the symbolic sizes for whose traced values it holds."""
    if (recipe := _recipe(flow, node, limit)) is None:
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


def _recipe(flow: Flow, node: fx.Node, limit: int) -> set[fx.Node] | None:
    found: set[fx.Node] = set()
    pending = [node]
    while pending:
        step = pending.pop()
        facts, results = flow.facts[step], tensors_in(example(step))
        if not results:
            sizes = example(step) if isinstance(example(step), tuple) else [example(step)]
            if not all(
                isinstance(n, int) or (isinstance(n, torch.SymInt) and n.node.hint is not None)
                for n in sizes
            ):
                return None
        elif step not in found:
            computed = is_unpacking(step) or (facts.trace and facts.pure)
            blank = facts.trace and any("empty" in op_name(s.op) for s in facts.trace.steps)
            small = all(math.prod(concrete(x.shape)) <= limit for x in results)
            written = flow.is_written(step)
            if not computed or blank or written or not small or len(found) == MAX_NODES:
                return None
            found.add(step)
            pending += step.all_input_nodes
    return found
