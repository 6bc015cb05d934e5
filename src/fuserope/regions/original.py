"""A region's nodes as a function of real tensors, which is what a kernel is compared with."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from fuserope.compat.symbols import expression
from fuserope.compat.tracing import size_at
from fuserope.graph.constants import constant
from fuserope.graph.examples import call, example
from fuserope.graph.flow import Flow
from fuserope.graph.operands import concrete, free_symbols, guessed

_Sizes = Mapping[sympy.Symbol, Any]


class Original:
    """Holds copies of the nodes, because the graph may be rewritten before it is called.

    `given` are the nodes behind the call's tensors and numbers, and `symbols` its sizes.
    """

    def __init__(
        self,
        flow: Flow,
        nodes: Sequence[fx.Node],
        given: Sequence[fx.Node],
        symbols: Sequence[sympy.Symbol],
        aliases: Mapping[fx.Node, fx.Node],
        exports: Sequence[fx.Node],
    ) -> None:
        graph = fx.Graph()
        copies = {node: graph.placeholder("x") for node in given}
        self.given, self.symbols = list(copies.values()), symbols
        self.others: dict[fx.Node, Callable[[_Sizes], Any]] = {}

        def argument(node: fx.Node) -> fx.Node:
            while node in aliases:
                node = aliases[node]
            if node not in copies:
                copies[node] = graph.placeholder("x")
                self.others[copies[node]] = _stand_in(flow, node, symbols)
            return copies[node]

        for node in nodes:
            copies[node] = graph.node_copy(node, argument)
            copies[node].meta = {}
        self.modes = {copies[node]: flow.facts[node].mode for node in nodes}
        self.results = [copies[node] for node in exports]
        self.last_use = {x: node for node in self.modes for x in node.all_input_nodes}
        self.last_use |= {node: node for node in self.results}

    def run(self, *args: Any) -> list[Tensor]:
        """Run the nodes in the place of the op, with no autograd graph."""
        # A write to a detached inference tensor would not raise.
        return self([x.detach() if getattr(x, "requires_grad", False) else x for x in args])

    def __call__(self, args: Sequence[Any], patches: Mapping[int, Tensor] = {}) -> list[Tensor]:
        """Takes the op's arguments. The results in `patches` get those values once they exist."""
        sizes = dict(zip(self.symbols, args[len(self.given) :]))
        known = dict(zip(self.given, args)) | {n: make(sizes) for n, make in self.others.items()}
        tracked = any(isinstance(x, Tensor) and x.requires_grad for x in args)
        patched = {node: patches[n] for n, node in enumerate(self.results) if n in patches}
        for mode, nodes in itertools.groupby(self.modes, self.modes.__getitem__):
            with mode.autocasting(), torch.set_grad_enabled(tracked):
                for node in nodes:
                    known[node] = call(node, *fx.map_arg((node.args, node.kwargs), known.get))
                    if node in patched:
                        known[node].data.copy_(patched[node])
                    for source in (x for x in node.all_input_nodes if self.last_use[x] is node):
                        del known[source]
        return [known[node] for node in self.results]


def _stand_in(flow: Flow, node: fx.Node, free: Collection[sympy.Symbol]) -> Callable[[_Sizes], Any]:
    """Makes what is no argument of the op: a size, a constant, or a tensor that lends its type."""
    if not isinstance(fake := example(node), Tensor):
        return _formula(fake, free)
    device, dtype = fake.device, fake.dtype
    if found := constant(flow, node):
        data = found[0].tolist()
        return lambda _: torch.tensor(data, dtype=dtype).to(device)
    shape, strides = _formula(fake.shape, free), _formula(fake.stride(), free)
    return lambda at: torch.empty_strided(shape(at), strides(at), dtype=dtype, device=device)


def _formula(value: Any, free: Collection[sympy.Symbol]) -> Callable[[_Sizes], Any]:
    if isinstance(value, (tuple, list)):
        parts = [_formula(item, free) for item in value]
        return lambda at: tuple(part(at) for part in parts)
    if not (isinstance(value, torch.SymInt) and free_symbols(value) & set(free)):
        fixed = concrete(value)
        return lambda _: fixed
    pinned = {s: guessed(s, value) for s in free_symbols(value) - set(free)}
    formula = expression(value).xreplace(pinned)
    return lambda at: size_at(formula, at)
