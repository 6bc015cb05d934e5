"""Copies of a module's graphs, to go back to when a rewrite fails."""

from __future__ import annotations

import operator

from torch import fx

from fuserope.compat.exporting import copy_calling_convention
from fuserope.compat.tracing import graph_modules


class Snapshot:
    """The graphs of a module and of its nested modules, as they are now."""

    def __init__(self, root: fx.GraphModule) -> None:
        self.root = root
        self.graphs = {module: _copy(module.graph) for module in graph_modules(root)}

    def restore(self) -> None:
        for module, graph in self.graphs.items():
            module.graph = _copy(graph)

    def drop_metadata(self) -> None:
        """Free the fake tensors. The graphs can then only be run."""
        for graph in self.graphs.values():
            for node in graph.nodes:
                node.meta = {}

    def as_module(self, module: fx.GraphModule | None = None) -> fx.GraphModule:
        """A new module that runs these graphs."""
        module = self.root if module is None else module
        graph, attributes = self.graphs[module], {}
        for node in graph.nodes:
            if node.op in ("get_attr", "call_module"):
                value = operator.attrgetter(node.target)(module)
                nested = isinstance(value, fx.GraphModule)
                attributes[node.target] = self.as_module(value) if nested else value
        copy = fx.GraphModule(attributes, _copy(graph))
        copy.meta = dict(module.meta)
        return copy


def _copy(graph: fx.Graph) -> fx.Graph:
    """Copy a graph. Unlike `deepcopy`, share the fake values and keep Dynamo's sources."""
    copy = fx.Graph()
    copy_calling_convention(graph, copy)
    copies: dict[fx.Node, fx.Node] = {}
    for node in graph.nodes:
        copies[node] = copy.node_copy(node, copies.__getitem__)
        if hasattr(node, "_dynamo_source"):
            copies[node]._dynamo_source = node._dynamo_source  # type: ignore[attr-defined]
    return copy
