"""Adds nodes to a graph, and keeps its flow current."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from fuserope.compat.tracing import size_node
from fuserope.graph.flow import Flow
from fuserope.graph.trace import example


class Inserter:
    def __init__(self, flow: Flow) -> None:
        self.flow, self.graph = flow, flow.graph
        sizes = {node: example(node) for node in self.graph.find_nodes(op="placeholder")}
        self.symbols = {s.node.expr: n for n, s in sizes.items() if isinstance(s, torch.SymInt)}
        """Dynamo passes each size symbol to the graph as an argument."""

    def before(self, user: fx.Node, build: Callable[[], Any]) -> Any:
        """The nodes that `build` makes go before `user`. Returns its result."""
        previous = user.prev
        with self.graph.inserting_before(user):
            result = build()
        for node in between(previous, user):
            node.meta.setdefault("example_value", 0)  # the steps towards a size
            self.flow.add(node, self.flow.facts[user].mode)
        return result

    def size(self, size: Any) -> Any:
        """An argument that stands for a size, or for a tuple of them. Call it inside `before`."""
        if not isinstance(size, torch.SymInt):
            return tuple(map(self.size, size)) if isinstance(size, tuple) else size
        result = size_node(self.graph, size.node.expr, self.symbols)
        if isinstance(result, fx.Node):
            result.meta.setdefault("example_value", size)
        return result

    def answer(self, query: fx.Node) -> None:
        """Replace a call such as `x.size()` by arithmetic on the symbols, which needs no `x`."""
        answer = self.before(query, lambda: self.size(example(query)))
        for reader in list(query.users):
            substitute(reader, query, answer)
        self.flow.erase(query)


def between(first: fx.Node, last: fx.Node) -> list[fx.Node]:
    found = []
    while (first := first.next) is not last:
        found.append(first)
    return found


def substitute(user: fx.Node, old: fx.Node, new: Any) -> None:
    user.args, user.kwargs = fx.map_arg((user.args, user.kwargs), lambda n: new if n is old else n)
