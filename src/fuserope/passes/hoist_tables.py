"""Computes each rotary table once, however many layers ask for it.

Before::

    x = rope(x, angle(positions).cos(), ...)
    x = rope(x, angle(positions).cos(), ...)

After::

    cos = angle(positions).cos()
    x = rope(x, cos, ...)
    x = rope(x, cos, ...)
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator

from torch import fx

from fuserope.graph.equal_values import EqualValues
from fuserope.graph.flow import Flow, can_reorder
from fuserope.graph.source_lines import location, missed, module_path, target_name
from fuserope.ir.remarks import Hoisted, Location, Missed, Reason
from fuserope.passes.context import Context
from fuserope.passes.merge_equal import equal_groups, merge
from fuserope.patterns.tables import (
    allocates,
    embeddings,
    is_integral,
    is_trigonometry,
    layer_buffer_name,
    table_work,
    upstream,
)


def hoist_tables(flow: Flow, context: Context) -> None:
    if not can_reorder(flow):
        return
    values = EqualValues(flow)
    groups = equal_groups(values)
    repeated = {node for group in groups for node in group}
    tables = table_work(values, repeated)
    reported = _reported_nodes(values, tables)
    # Integer work is merged too, without a remark: it is positions and sequence boundaries.
    shared = [group for group in groups if any(x in tables or is_integral(x) for x in group)]
    merge(values, shared)
    context.remarks += _hoisted(flow, shared, reported)
    context.remarks += _separate_buffers(flow)


def _reported_nodes(values: EqualValues, tables: set[fx.Node]) -> set[fx.Node]:
    """The nodes that a report names: each cos and sin, and the last step of any other table."""
    flow = values.flow
    work = {node for node in tables if allocates(flow, node) and not is_integral(node)}
    trigonometry = {node for node in work if is_trigonometry(flow, node)}
    sources = [source for node in work for source in values.sources[node] if source in tables]
    implied = upstream(values, sources, tables)
    following = set(trigonometry)
    for node in sorted(tables):
        if following.intersection(values.sources[node]):
            following.add(node)
    return (trigonometry - embeddings(flow, following)) | (work - implied - following)


def _hoisted(flow: Flow, groups: list[list[fx.Node]], reported: set[fx.Node]) -> Iterator[Hoisted]:
    lines: dict[Location, list[tuple[fx.Node, fx.Node]]] = defaultdict(list)
    for group in groups:
        for node in group[1:]:
            if node in reported and node not in flow.facts:
                lines[location(node)].append((group[0], node))
    for line, pairs in lines.items():
        counts = Counter(target_name(node) for _, node in pairs)
        what = f"table ({', '.join(counts).replace('getitem', 'lookup')})"
        yield Hoisted(line, module_path(pairs[0][0]), what, max(counts.values()))


def _separate_buffers(flow: Flow) -> Iterator[Missed]:
    """Tables that would be equal if the layers shared one buffer."""
    names = [layer_buffer_name(node) for node in flow.graph.find_nodes(op="placeholder")]
    if len(set(names)) == len(names):
        return
    strict, loose = EqualValues(flow), EqualValues(flow, layer_buffer_name)
    groups = [g for g in equal_groups(loose) if len(set(map(strict.final, g))) > 1]
    repeated = {node for group in groups for node in group}
    reported = _reported_nodes(loose, table_work(loose, repeated))
    for group in (group for group in groups if group[0] in reported):
        buffers = upstream(loose, group[:1], flow.facts)
        if any(x.op == "placeholder" and layer_buffer_name(x) != x for x in buffers):
            yield missed(
                group[0],
                Reason.SEPARATE_BUFFERS,
                f"{len(group)} layers each build this table from a buffer of their own, and any "
                "of those buffers could change between calls",
                "If the buffers are equal, give all layers the same tensor or rotary module.",
            )
            return
