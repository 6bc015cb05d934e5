"""Adds nodes to a graph, and keeps its flow current."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from fuserope.compat.symbols import expression
from fuserope.compat.tracing import size_node
from fuserope.graph.examples import call, example, set_example, substitute
from fuserope.graph.flow import Flow

aten = torch.ops.aten


class Inserter:
    def __init__(self, flow: Flow) -> None:
        self.flow, self.graph = flow, flow.graph
        self.symbols: dict[sympy.Symbol, tuple[Any, ...]] = {}
        """For each size symbol, the node that it is, or how to read it off one."""
        makers = (node for node in self.graph.nodes if node.meta.get("unbacked_bindings"))
        given_first = sorted(self.graph.find_nodes(op="placeholder"), key=_is_tensor)
        for node in (*given_first, *makers):
            if isinstance(given := example(node), torch.SymInt):
                self.symbols.setdefault(expression(given), (node,))
            elif (
                isinstance(given, Tensor) and given.layout == torch.strided and not given.is_nested
            ):
                for query, sizes in (
                    (aten.sym_size.int, given.shape),
                    (aten.sym_stride.int, given.stride()),
                ):
                    for dim, size in enumerate(sizes):
                        if isinstance(size, torch.SymInt):
                            self.symbols.setdefault(expression(size), (node, query, dim, size))

    def symbol(self, symbol: sympy.Symbol) -> fx.Node:
        """A node with its value. Call it inside `before`."""
        node, *reading = self.symbols[symbol]
        if not reading:
            return node  # type: ignore[no-any-return]
        query, dim, size = reading
        return set_example(self.graph.call_function(query, (node, dim)), size)

    def before(self, user: fx.Node, build: Callable[[], Any]) -> Any:
        """The nodes that `build` makes go before `user`. Returns its result."""
        previous = user.prev
        with self.graph.inserting_before(user):
            result = build()
        for node in between(previous, user):
            if example(node) is None and node.users:  # a step towards a size
                set_example(node, call(node, *fx.map_arg((node.args, node.kwargs), example)))
            self.flow.add(node, self.flow.facts[user].mode)
        return result

    def size(self, size: Any) -> Any:
        """An argument that stands for a size, or for a tuple of them. Call it inside `before`."""
        if not isinstance(size, torch.SymInt):
            return tuple(map(self.size, size)) if isinstance(size, tuple) else size
        expr = expression(size)
        result = size_node(self.graph, expr, {s: self.symbol(s) for s in expr.free_symbols})
        return set_example(result, size) if isinstance(result, fx.Node) else result

    def answer(self, query: fx.Node) -> None:
        """Replace a call such as `x.size()` by arithmetic on the symbols, which needs no `x`."""
        answer = self.before(query, lambda: self.size(example(query)))
        for reader in list(query.users):
            substitute(reader, query, answer)
        self.flow.erase(query)


def _is_tensor(node: fx.Node) -> bool:
    return isinstance(example(node), Tensor)


def between(first: fx.Node, last: fx.Node) -> list[fx.Node]:
    found = []
    while (first := first.next) is not last:
        found.append(first)
    return found
