"""Computes a small tensor of a graph that is still being traced, from the call's real inputs."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, fx

from fuserope.compat.dispatch import real_execution
from fuserope.compat.symbols import real_input, unbacked_symbols
from fuserope.compat.value_guards import GuardedValue, host_copies, overlap
from fuserope.graph.examples import example, reads_metadata, tensors_in
from fuserope.graph.flow import storages
from fuserope.graph.operands import concrete
from fuserope.graph.trace import Mode, Trace, Tracer, is_unpacking, tensor_arguments
from fuserope.graph.walk import reached

MAX_STEPS = 64
MAX_ON_HOST = 2**13
"""Up to so many integers, one copy and ops on the CPU take less time than launches."""


class _Unknowable(Exception):
    pass


def evaluate_early(node: fx.Node) -> GuardedValue | None:
    """Compute `node` now. None if it needs weights, randomness, unknown ops or a changed input."""
    needs = _Needs(node.graph)
    try:
        nodes = sorted(reached([node], needs))
    except _Unknowable:
        return None
    inputs = [n for n in nodes if n.op == "placeholder" or _gives_sizes(n)]
    given = [real_input(n) if tensors_in(example(n)) else concrete(example(n)) for n in inputs]
    written = needs.written_inputs() if tensors_in(given) else {}
    if overlap(given, list(written.values())):
        return None
    steps = [n for n in nodes if n not in inputs]
    graph, on_host = fx.Graph(), all(map(_may_run_on_host, nodes))
    copies = {n: graph.placeholder(f"x{number}") for number, n in enumerate(inputs)}
    for step in steps:
        args, kwargs = fx.map_arg((step.args, step.kwargs), copies.__getitem__)
        if on_host:
            args, kwargs = fx.node.map_aggregate((args, kwargs), _cpu_for_device)
        copies[step] = graph.create_node(step.op, step.target, args, kwargs, name="step")
    graph.output(copies[node])
    recipe = fx.GraphModule({}, graph)
    with real_execution():
        value = recipe(*host_copies(given, {}) if on_host else given).tolist()
    waits = any(not x.is_cpu for n in nodes for x in tensors_in(example(n)))
    return GuardedValue(value, inputs, recipe, steps, waits, on_host, list(written))


def _may_run_on_host(node: fx.Node) -> bool:
    """Integers and masks are the same on any device. Only a `torch.device` can be replaced."""
    kinds = {type(x) for x in (*node.args, *node.kwargs.values())}
    numbered = type(node.kwargs.get("device")) is int or (node.target == "to" and int in kinds)
    return not (str in kinds or numbered or node.target == "cuda") and all(
        not (x.is_floating_point() or x.is_complex()) and concrete(x.numel()) <= MAX_ON_HOST
        for x in tensors_in(example(node))
    )


def _cpu_for_device(argument: Any) -> Any:
    return torch.device("cpu") if isinstance(argument, torch.device) else argument


def erase_unused(graph: fx.Graph, steps: Iterable[fx.Node]) -> None:
    """Erase the `steps` that only a guarded value has needed."""
    tracer = Tracer()
    for node in sorted(set(steps).intersection(graph.nodes), reverse=True):
        if not node.users and not ((trace := tracer.trace(node, Mode.current())) and trace.writes):
            graph.erase_node(node)


def _gives_sizes(node: fx.Node) -> bool:
    return isinstance(example(node), (int, torch.SymInt, torch.Size))


class _Needs:
    """The arguments of a node, and the nodes that have written to its memory."""

    def __init__(self, graph: fx.Graph) -> None:
        self.graph, self.tracer, self.count = graph, Tracer(), 0

    def __call__(self, node: fx.Node) -> list[fx.Node]:
        value: Any = example(node)
        self.count += 1
        if self.count > MAX_STEPS or unbacked_symbols(value):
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

    def written_inputs(self) -> dict[fx.Node, Tensor]:
        """The inputs of the graph that its nodes may have written to, with their real values."""
        memory = set[int]()
        for node in self.graph.nodes:
            if not (reads_metadata(node) or node.target is getattr):
                sources, trace = tensor_arguments(node), self.tracer.trace(node, Mode.current())
                places = trace.writes if trace else range(len(sources))
                memory.update(*(storages(sources[place]) for place in places))
        inputs = (x for x in self.graph.find_nodes(op="placeholder") if storages(x) & memory)
        return {x: real for x in inputs if type(real := real_input(x)) is Tensor}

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
