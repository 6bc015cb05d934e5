"""A region's nodes as a function of real tensors, which is what a kernel is compared with."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from fuserope.compat.symbols import expression
from fuserope.compat.tracing import size_node
from fuserope.graph.constants import constant
from fuserope.graph.examples import call, example
from fuserope.graph.flow import Flow
from fuserope.graph.operands import concrete, free_symbols, symbol_hint
from fuserope.graph.trace import Mode

AUTOCAST = "autocast"
"""The key in a node's `meta` for the `Mode.autocast` that it runs under."""
_Sizes = Mapping[sympy.Symbol, fx.Node]


class Original:
    """Interprets a graph that takes the op's arguments and returns the plan's outputs."""

    def __init__(self, graph: fx.Graph) -> None:
        self.graph, self.given = graph, graph.find_nodes(op="placeholder")
        calls = (node for node in graph.nodes if node.op.startswith("call"))
        self.modes = {node: Mode(False, False, node.meta.get(AUTOCAST, ())) for node in calls}
        self.results: Any = graph.output_node().args[0]
        self.last_use = {x: node for node in graph.nodes for x in node.all_input_nodes}

    def run(self, *args: Any) -> list[Tensor]:
        """Run the nodes in the place of the op, with no autograd graph."""
        # A write to a detached inference tensor would not raise.
        return self([x.detach() if getattr(x, "requires_grad", False) else x for x in args])

    def __call__(self, args: Sequence[Any], patches: Mapping[int, Tensor] = {}) -> list[Tensor]:
        """Run on the op's arguments. The results in `patches` get those values once they exist."""
        known = dict(zip(self.given, args))
        patched = {node: patches[n] for n, node in enumerate(self.results) if n in patches}
        for mode, nodes in itertools.groupby(self.modes, self.modes.__getitem__):
            with mode.autocasting():
                for node in nodes:
                    known[node] = call(node, *fx.map_arg((node.args, node.kwargs), known.get))
                    if node in patched:
                        known[node].data.copy_(patched[node])
                    for source in (x for x in node.all_input_nodes if self.last_use[x] is node):
                        del known[source]
        return [known[node] for node in self.results]


def copy_nodes(
    flow: Flow,
    nodes: Sequence[fx.Node],
    given: Sequence[fx.Node],
    symbols: Sequence[sympy.Symbol],
    aliases: Mapping[fx.Node, fx.Node],
    exports: Sequence[fx.Node],
) -> fx.Graph:
    """Copy `nodes` to a graph of their own, which outlives the rewrite.

    `given` are the nodes behind the call's tensors and numbers, and `symbols` its sizes.
    """
    graph = fx.Graph()
    copies: dict[fx.Node, Any] = {node: graph.placeholder("x") for node in given}
    sizes = {symbol: graph.placeholder("size") for symbol in symbols}

    def argument(node: fx.Node) -> Any:
        while node in aliases:
            node = aliases[node]
        if node not in copies:
            copies[node] = _stand_in(graph, flow, node, sizes)
        return copies[node]

    for node in nodes:
        copies[node] = graph.node_copy(node, argument)
        copies[node].meta = {AUTOCAST: flow.facts[node].mode.autocast}
    graph.output([copies[node] for node in exports])
    return graph


def _stand_in(graph: fx.Graph, flow: Flow, node: fx.Node, sizes: _Sizes) -> Any:
    """Makes what is no argument of the op: a size, a constant, or a tensor that lends its type."""
    if not isinstance(fake := example(node), Tensor):
        return _formula(graph, fake, sizes)
    options: dict[str, Any] = {"dtype": fake.dtype, "device": fake.device}
    if found := constant(flow, node):
        return graph.call_function(torch.tensor, (found[0].tolist(),), options)
    layout = _formula(graph, (fake.shape, fake.stride()), sizes)
    return graph.call_function(torch.ops.aten.empty_strided.default, layout, options)


def _formula(graph: fx.Graph, value: Any, sizes: _Sizes) -> Any:
    if isinstance(value, (tuple, list)):
        return tuple(_formula(graph, item, sizes) for item in value)
    if not (isinstance(value, torch.SymInt) and free_symbols(value) & set(sizes)):
        return concrete(value)
    pinned = {s: symbol_hint(s, value) for s in free_symbols(value) - set(sizes)}
    return size_node(graph, expression(value).xreplace(pinned), sizes)
