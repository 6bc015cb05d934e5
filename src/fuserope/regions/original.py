"""A region's nodes as a function of real tensors, which is what a kernel is compared with."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fuserope.graph.constants import constant
from fuserope.graph.examples import call, example
from fuserope.graph.flow import Flow
from fuserope.graph.operands import concrete


class Original:
    """Holds copies of the nodes, because the graph may be rewritten before it is called."""

    def __init__(
        self,
        flow: Flow,
        nodes: Sequence[fx.Node],
        inputs: Sequence[fx.Node],
        aliases: Mapping[fx.Node, fx.Node],
        exports: Sequence[fx.Node],
        by_token: Collection[fx.Node],
    ) -> None:
        graph = fx.Graph()
        copies = {node: graph.placeholder("x") for node in inputs}
        self.inputs, self.fixed = list(copies.values()), dict[fx.Node, Any]()

        def argument(node: fx.Node) -> fx.Node:
            while node in aliases:
                node = aliases[node]
            if node not in copies:
                copies[node] = graph.placeholder("x")
                self.fixed[copies[node]] = _stand_in(flow, node)
            return copies[node]

        for node in nodes:
            copies[node] = graph.node_copy(node, argument)
        self.modes = {copies[node]: flow.facts[node].mode for node in nodes}
        self.results = [(copies[node], node in by_token) for node in exports]
        self.last_use = {x: node for node in self.modes for x in node.all_input_nodes}
        self.last_use |= {node: node for node, _ in self.results}

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        known = dict(zip(self.inputs, tensors)) | {n: make() for n, make in self.fixed.items()}
        tracked = any(tensor.requires_grad for tensor in tensors)
        for mode, nodes in itertools.groupby(self.modes, self.modes.__getitem__):
            with mode.without_autograd(), torch.set_grad_enabled(tracked):
                for node in nodes:
                    known[node] = call(
                        node, *fx.map_arg((node.args, node.kwargs), known.__getitem__)
                    )
                    for source in (x for x in node.all_input_nodes if self.last_use[x] is node):
                        del known[source]
        return [
            known[node].transpose(1, 2).contiguous().transpose(1, 2) if turned else known[node]
            for node, turned in self.results
        ]


def _stand_in(flow: Flow, node: fx.Node) -> Any:
    """Makes an argument that is no input of the plan: a number, a constant, or only a layout."""
    if not isinstance(fake := example(node), Tensor):
        return lambda: concrete(fake)
    if found := constant(flow, node):
        return lambda: found[0].to(fake.device)
    shape, strides = concrete((fake.shape, fake.stride()))
    return lambda: torch.empty_strided(shape, strides, dtype=fake.dtype, device=fake.device)
