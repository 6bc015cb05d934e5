"""Replaces the nodes of a region by one call. Every check has been made by now."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import Any

import sympy
import torch
from torch import fx

from fuserope.compat.symbols import specialise
from fuserope.compat.tracing import size_node
from fuserope.patterns.extract import Extraction
from fuserope.patterns.flow import Flow, storages
from fuserope.patterns.meaning import reads_metadata
from fuserope.patterns.trace import example, tensor_arguments

SymbolNodes = Mapping[sympy.Symbol, fx.Node]


def symbol_nodes(graph: fx.Graph) -> SymbolNodes:
    """Dynamo passes each size symbol to the graph as an argument."""
    sizes = {node: example(node) for node in graph.find_nodes(op="placeholder")}
    return {size.node.expr: node for node, size in sizes.items() if isinstance(size, torch.SymInt)}


def replace_region(flow: Flow, found: Extraction, op: Any, symbols: SymbolNodes) -> fx.Node:
    graph, translator, placement = flow.graph, found.translator, found.placement
    for symbol, owner in translator.symbols.fixed.items():
        specialise(symbol, owner)
    anchor, exports = placement.anchor, placement.exports
    mode, seed = flow.facts[anchor].mode, found.region.rotations[0].seeds[0]
    for node in found.region.nodes:
        for user in [user for user in node.users if reads_metadata(user)]:
            _answer_from_symbols(flow, user, symbols)

    sizes = [symbols[symbol] for symbol in translator.symbols.free]
    with graph.inserting_before(anchor.next):
        call = graph.call_function(op, (*translator.inputs, *translator.numbers, *sizes))
        single = len(exports) == 1
        picks = (
            []
            if single
            else [graph.call_function(operator.getitem, (call, i)) for i in range(len(exports))]
        )
    fakes = tuple(map(example, exports))
    call.meta = {**seed.meta, "example_value": fakes[0] if single else fakes or None}
    for pick, export in zip(picks, exports):
        pick.meta = dict(export.meta)
    last = (picks or [call])[-1]
    for node in placement.delayed:
        last.append(node)
        last = node

    for node in found.region.nodes:
        if writes := flow.facts[node].writes:
            written = next(x for x in _destinations(node) if storages(x) & writes)
            node.replace_all_uses_with(written)
    for export, result in zip(exports, picks or [call]):
        export.replace_all_uses_with(result)
    _erase_unused(flow, set(found.region.nodes))
    for node in (call, *picks):
        flow.add(node, mode)
    return call


def _destinations(node: fx.Node) -> list[fx.Node]:
    out = node.kwargs.get("out")
    return [out] if isinstance(out, fx.Node) else tensor_arguments(node)


def _answer_from_symbols(flow: Flow, query: fx.Node, symbols: SymbolNodes) -> None:
    """`x.size()` must not keep `x` alive."""
    mode, before = flow.facts[query].mode, query.prev

    def answer(size: Any) -> Any:
        if not isinstance(size, torch.SymInt):
            return tuple(map(answer, size)) if isinstance(size, tuple) else size
        with flow.graph.inserting_before(query):
            result = size_node(flow.graph, size.node.expr, symbols)
        if isinstance(result, fx.Node):
            result.meta.setdefault("example_value", size)
        return result

    value = answer(example(query))
    while (before := before.next) is not query:
        before.meta.setdefault("example_value", 0)
        flow.add(before, mode)
    for user in list(query.users):
        user.args, user.kwargs = fx.map_arg(
            (user.args, user.kwargs), lambda n: value if n is query else n
        )
    flow.erase(query)


def _erase_unused(flow: Flow, replaced: set[fx.Node]) -> None:
    """The replaced nodes, their unused views, and the pure work that only they needed."""
    pending = set(replaced)
    for node in sorted(replaced):
        frontier = [node]
        for holder in frontier:
            views = [u for u in holder.users if u not in pending and storages(u) & storages(holder)]
            frontier += views
            pending.update(views)
    while pending:
        node = max(pending)
        pending.remove(node)
        removable = node in replaced or (node in flow.facts and flow.facts[node].pure)
        if removable and not node.users and node.op != "placeholder":
            pending.update(source for source in node.all_input_nodes if storages(source))
            flow.erase(node)
