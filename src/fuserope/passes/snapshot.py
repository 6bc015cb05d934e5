"""Copies of a module's graphs, to go back to when a rewrite fails."""

from __future__ import annotations

from torch import fx


class Snapshot:
    """The graphs of a module and of its nested modules, as they are now."""

    def __init__(self, root: fx.GraphModule) -> None:
        modules = [module for module in root.modules() if isinstance(module, fx.GraphModule)]
        self.graphs = {module: _copy(module.graph) for module in modules}

    def restore(self) -> None:
        for module, graph in self.graphs.items():
            module.graph = _copy(graph)


def _copy(graph: fx.Graph) -> fx.Graph:
    """Unlike `deepcopy`, this shares the fake values and keeps what Dynamo hangs on the nodes."""
    copy = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    for node in graph.nodes:
        copies[node] = copy.node_copy(node, copies.__getitem__)
        if hasattr(node, "_dynamo_source"):
            copies[node]._dynamo_source = node._dynamo_source  # type: ignore[attr-defined]
    return copy
