"""Lists what still runs as ATen ops between the matrix products."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable

from torch import fx

from fuserope.graph.node_info import GraphInfo
from fuserope.graph.rules import Kind
from fuserope.graph.source_lines import location, module_path, target_name
from fuserope.ir.remarks import Location, Outside
from fuserope.patterns.glue import costs

_PRODUCTS = ("convolution", "attention", "_scaled_dot")
_ALONE = "it has no neighbour to share a launch with"


def outside(
    info: GraphInfo, why_not: Callable[[fx.Node], str], takes_products: bool
) -> list[Outside]:
    """One record for each op on each line. Products count only where a kernel could take them."""
    groups: dict[tuple[Location, str], list[fx.Node]] = defaultdict(list)
    for node in info.flow.graph.nodes:
        ours = getattr(node.target, "namespace", "") == "fuserope"
        product = any(
            op.endswith("mm") or name in op for op in info.of(node).ops for name in _PRODUCTS
        )
        tried = takes_products and info.of(node).kind & Kind.PRODUCT
        if costs.launches(info, node) and not (ours or (product and not tried)):
            groups[location(node), target_name(node)].append(node)
    return [
        Outside(
            place,
            module_path(nodes[0]),
            op,
            count=len(nodes),
            bytes=sum(_traffic(info, node) for node in nodes),
            why=why_not(nodes[0]) or _ALONE,
        )
        for (place, op), nodes in groups.items()
    ]


def _traffic(info: GraphInfo, node: fx.Node) -> int:
    """The bytes that `node` reads and writes. A gather or scatter touches only its elements."""
    sizes = [costs.byte_count(x) for x in info.sources(node)]
    made, ops = costs.byte_count(node), info.of(node).ops
    if not any(name in op for op in ops for name in ("index", "gather", "scatter", "embedding")):
        return made + sum(sizes)
    return 2 * (sum(sizes[1:]) if info.flow.facts[node].writes else made)
