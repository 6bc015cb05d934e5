"""Which tensor a node shows, where `cache[layer]` counts as a tensor of its own.

All layers of one cache then have one plan, and none seems to touch another's state.
"""

from __future__ import annotations

import itertools
from collections.abc import Container, Iterable, Iterator

from torch import Tensor, fx

from fuserope.graph.examples import example
from fuserope.graph.flow import storages
from fuserope.graph.node_info import GraphInfo, numel
from fuserope.graph.rules import op_name
from fuserope.graph.trace import tensor_arguments


class AliasRoots:
    def __init__(self, info: GraphInfo) -> None:
        self.info, self.flow = info, info.flow

    def target(self, node: fx.Node) -> fx.Node | None:
        """The argument that `node` writes to."""
        trace = self.flow.facts[node].trace
        return tensor_arguments(node)[min(trace.writes)] if trace and trace.writes else None

    def root(self, node: fx.Node) -> fx.Node:
        """The node that provides the memory which `node` returns or writes."""
        *_, last = self._chain(node)
        return last

    def roots(self, node: fx.Node) -> set[fx.Node]:
        """The roots of what `node` reads and writes."""
        return set(map(self.root, filter(None, [*self.info.sources(node), self.target(node)])))

    def accessors(self, root: fx.Node) -> set[fx.Node]:
        users = {user for storage in storages(root) for user in self.info.accessors(storage)}
        return {user for user in users if user.op == "output" or root in self.roots(user)}

    def linked(
        self, work: Iterable[fx.Node], barred: Container[fx.Node]
    ) -> tuple[list[fx.Node], dict[fx.Node, fx.Node]]:
        """`work` with the views that it reads through, and the aliases among the other nodes."""
        nodes, aliases = set(work), {}
        for source in [x for node in nodes for x in tensor_arguments(node)]:
            for node, parent in itertools.pairwise(self._chain(source)):
                if node in nodes or (node in barred and self.info.is_view(node)):
                    break
                if self.info.is_view(node) and not self._is_part(node):
                    nodes.add(node)
                else:
                    aliases[node] = parent
        return sorted(nodes), aliases

    def _chain(self, node: fx.Node) -> Iterator[fx.Node]:
        while True:
            yield node
            if self._is_part(node):
                call, base = (node.target, node.args, node.kwargs), node.all_input_nodes[0]
                first = min(x for x in base.users if (x.target, x.args, x.kwargs) == call)
                yield from [first] if first is not node else []
                return
            if self.info.is_view(node):
                node = self.info.sources(node)[0]
            elif (target := self.target(node)) and self._returns_nothing_else(node, target):
                node = target
            else:
                return

    def _returns_nothing_else(self, writer: fx.Node, target: fx.Node) -> bool:
        trace = self.flow.facts[writer].trace
        assert trace
        own = isinstance(example(writer), Tensor) and storages(writer) == storages(target)
        same = own and [slot.index for slot in trace.results] == sorted(trace.writes)
        return same or example(writer) is None

    def _is_part(self, node: fx.Node) -> bool:
        """Whether it picks along the first dimension of an argument of the graph."""
        trace = self.flow.facts[node].trace
        if not (
            trace and trace.steps and self.info.is_view(node) and isinstance(example(node), Tensor)
        ):
            return False
        base, first = self.info.sources(node)[0], trace.steps[0]
        picks = op_name(first.op) in ("select", "slice") and first.arguments["dim"] == 0
        return picks and base.op == "placeholder" and numel(node) < numel(base)
