"""Common subexpression elimination."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable

from torch import Tensor, fx

from fuserope.graph.equal_values import EqualValues
from fuserope.graph.examples import example, tensors_of
from fuserope.graph.flow import storages
from fuserope.passes.editor import Editor


def equal_groups(values: EqualValues) -> list[list[fx.Node]]:
    """The nodes that compute a value more than once, in graph order."""
    groups: dict[Hashable, list[fx.Node]] = defaultdict(list)
    for node in values.flow.graph.nodes:
        tensors = tensors_of(node)
        # A shared value would tie the backward passes of separate outputs together.
        if values.flow.is_repeatable(node) and not any(x.requires_grad for x in tensors):
            groups[values.final(node), values.flow.facts[node].mode.inference].append(node)
    return [group for group in groups.values() if len(group) > 1]


def merge(values: EqualValues, groups: Iterable[list[fx.Node]]) -> None:
    """Replace the tensors of each group by its first, and erase the nodes that are then dead.

    A tensor is shared only after its last write, and never if the graph returns it.
    """
    flow = values.flow
    returned = flow.facts[flow.graph.output_node()].reads
    moves = []
    for group in groups:
        kept = [x for x in group if isinstance(example(x), Tensor) and not storages(x) & returned]
        for node in kept[1:]:
            if storages(node) == storages(kept[0]) and flow.writers_of(node):
                continue
            finished = max(flow.writers_of(node) + flow.writers_of(kept[0]), default=node)
            moves += [(user, node, kept[0]) for user in node.users if user > finished]
    for user, node, first in sorted(moves, key=lambda move: move[0]):
        facts = flow.facts[user]
        # A nested graph or a foreign op may not expect two of its arguments to overlap.
        if facts.trace or not storages(first) & facts.reads - storages(node):
            Editor(flow).replace(node, first, [user])
    Editor(flow).erase_dead({node for _, node, _ in moves})
