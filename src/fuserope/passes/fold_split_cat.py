"""Uses a tensor itself where the model cuts it into parts and joins those again.

Before:  text, image = x[:, :512], x[:, 512:];  y = f(cat([text, image], 1))
After:   y = f(x)

Models with two streams do that between their blocks.
"""

from __future__ import annotations

from collections.abc import Iterator

from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fuserope.graph.examples import example
from fuserope.graph.flow import Flow, can_reorder, storages
from fuserope.graph.node_info import GraphInfo
from fuserope.graph.rules import Kind
from fuserope.graph.trace import fingerprint, tensor_arguments
from fuserope.passes.context import Context
from fuserope.passes.editor import Editor


def fold_split_cat(flow: Flow, context: Context) -> None:
    if not can_reorder(flow):
        return
    info, replaced = GraphInfo(flow, Kind.NONE), []
    for node in (x for x in flow.graph.nodes if flow.facts[x].ops == ["cat"]):
        if (source := _source(info, node)) and _may_share_memory(info, source, node):
            Editor(flow).replace(node, source)
            replaced.append(node)
    Editor(flow).erase_dead(replaced)


def _source(info: GraphInfo, join: fx.Node) -> fx.Node | None:
    """A tensor that has the elements and the layout of `join`, and that its parts are views of."""
    facts, given = info.flow.facts[join], tensor_arguments(join)
    if not facts.pure or len(set(map(storages, given))) > 1:
        return None
    arguments, result = facts.steps[0].arguments, example(join)
    parts = [example(given[slot.index]) for slot in arguments["tensors"]]
    for node in _bases(info, given[0]):
        x = example(node)
        alike = isinstance(x, Tensor) and fingerprint(x) == fingerprint(result)
        if alike and _are_cut_from(x, parts, arguments["dim"]):
            return node
    return None


def _bases(info: GraphInfo, node: fx.Node) -> Iterator[fx.Node]:
    while info.is_view(node):
        yield (node := info.sources(node)[0])


def _are_cut_from(x: Tensor, parts: list[Tensor], dim: int) -> bool:
    """Whether `parts` are consecutive slices of `x`, and `x` is aligned as a new tensor is."""

    def traits(y: Tensor) -> object:
        return fingerprint(y.stride()), y.dtype, y.is_conj(), y.is_neg()

    start = 0
    for part in parts:
        if traits(part) != traits(x) or not statically_known_true(part.storage_offset() == start):
            return False
        start += part.shape[dim] * x.stride(dim)
    return statically_known_true(x.storage_offset() == 0) and not x.is_neg()


def _may_share_memory(info: GraphInfo, source: fx.Node, join: fx.Node) -> bool:
    """Whether neither is written to, is seen outside the graph, or needs a gradient.

    A gradient would lose the zeros that each part adds to it, which change the sign of -0.
    """
    flow, end = info.flow, info.flow.graph.output_node()
    if any(example(x).requires_grad for x in (source, join)) or flow.facts[join].mode.tangents:
        return False
    return flow.facts[source].mode == flow.facts[join].mode and not any(
        flow.is_foreign(storage)
        or flow.writes_between(storage, join, end)
        or not all(flow.facts[user].trace for user in info.accessors(storage))
        for storage in storages(source) | storages(join)
    )
