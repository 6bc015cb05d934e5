"""Computes a small tensor of a graph that is still being traced, from the call's real inputs."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, fx

from fuserope.compat.artifacts import is_packaging
from fuserope.compat.dispatch import real_execution
from fuserope.compat.lengths import unknown_symbols
from fuserope.compat.symbols import real_input
from fuserope.compat.value_guards import GuardedValue
from fuserope.graph.examples import example, reads_metadata, tensors_in
from fuserope.graph.flow import storages
from fuserope.graph.operands import concrete
from fuserope.graph.trace import Mode, Trace, Tracer, is_unpacking, tensor_arguments
from fuserope.graph.walk import reached

MAX_STEPS = 64


class _Unknowable(Exception):
    pass


def evaluate_early(node: fx.Node) -> GuardedValue | None:
    """None if that takes weights, randomness, unknown ops, or an input that has been changed."""
    try:
        nodes = sorted(reached([node], _Needs(node.graph)))
    except _Unknowable:
        return None
    inputs = [n for n in nodes if n.op == "placeholder" or _gives_sizes(n)]
    if inputs and is_packaging():  # a guard that runs Python cannot be saved
        return None
    steps = [n for n in nodes if n not in inputs]
    graph = fx.Graph()
    copies = {n: graph.placeholder(f"x{number}") for number, n in enumerate(inputs)}
    for step in steps:
        args, kwargs = fx.map_arg((step.args, step.kwargs), copies.__getitem__)
        copies[step] = graph.create_node(step.op, step.target, args, kwargs, name="step")
    graph.output(copies[node])
    recipe = fx.GraphModule({}, graph)
    given = [real_input(n) if tensors_in(example(n)) else concrete(example(n)) for n in inputs]
    with real_execution():
        value = recipe(*given).tolist()
    waits = any(not x.is_cpu for n in nodes for x in tensors_in(example(n)))
    return GuardedValue(value, inputs, recipe, steps, waits)


def _gives_sizes(node: fx.Node) -> bool:
    return isinstance(example(node), (int, torch.SymInt, torch.Size))


class _Needs:
    """The arguments of a node, and the nodes that have written to its memory."""

    def __init__(self, graph: fx.Graph) -> None:
        self.graph, self.tracer, self.count = graph, Tracer(), 0

    def __call__(self, node: fx.Node) -> list[fx.Node]:
        value: Any = example(node)
        self.count += 1
        if self.count > MAX_STEPS or unknown_symbols(value):
            raise _Unknowable
        if _gives_sizes(node):
            return []
        writers = [user for user in self.graph.nodes if self._writes(user, storages(node))]
        if node.op == "placeholder":
            if writers or type(real_input(node)) is not Tensor:
                raise _Unknowable
        elif not is_unpacking(node):
            trace = self._trace(node)
            if trace.random or any(step.op.namespace != "aten" for step in trace.steps):
                raise _Unknowable
        return [*node.all_input_nodes, *writers]

    def _writes(self, node: fx.Node, memory: frozenset[int]) -> bool:
        sources = tensor_arguments(node)
        touched = {place for place, source in enumerate(sources) if storages(source) & memory}
        if not touched or reads_metadata(node) or node.target is getattr:
            return False
        return bool(touched & self._trace(node).writes)

    def _trace(self, node: fx.Node) -> Trace:
        if (trace := self.tracer.trace(node, Mode.current())) is None:
            raise _Unknowable
        return trace
