"""Reads a video's grid while tracing, if a rotation turns it into Python numbers.

    for i, (f, h, w) in enumerate(grid.tolist()):       for i, (f, h, w) in enumerate([[2, 4, 4]]):

Dynamo would break the graph there, between the norm and the rotation, and again between Q and K.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from fuserope.compat.dispatch import real_execution
from fuserope.compat.symbols import hint, real_input
from fuserope.graph.examples import call, example, reads_metadata, tensors_in
from fuserope.graph.flow import storages
from fuserope.graph.walk import reached

MAX_ELEMENTS = 48
_BUILDERS = torch.tensor, torch.as_tensor, torch.stack


def known_grid(node: fx.Node) -> list[Any] | None:
    """The rows of a small CPU tensor that is an input, or is built from Python's constants."""
    fake = example(node)
    small = fake.dim() == 2 and 0 < (hint(fake.numel()) or 0) <= MAX_ELEMENTS
    if not (small and fake.is_cpu) or _may_have_changed(node) or not _heads_wait(node.graph):
        return None
    with real_execution():
        if (given := real_input(node)) is not None:
            return given.tolist()
        steps = sorted(reached([node], lambda n: n.all_input_nodes))
        if not all(n.target in _BUILDERS and len(n.users) <= 1 for n in steps):
            return None
        made: dict[fx.Node, Any] = {}
        for step in steps:
            made[step] = call(step, *fx.map_arg((step.args, step.kwargs), made.__getitem__))
        return made[node].tolist()  # type: ignore[no-any-return]


def _may_have_changed(node: fx.Node) -> bool:
    memory = storages(node)
    return any(other.users for other in node.graph.nodes if storages(other) & memory)


def _heads_wait(graph: fx.Graph) -> bool:
    """Whether a tensor with heads is yet to be used. Elsewhere a break costs less than a guard."""
    waiting = (node for node in graph.nodes if all(map(reads_metadata, node.users)))
    tensors = tensors_in([example(node) for node in waiting])
    return any(x.dim() >= 4 and x.is_floating_point() for x in tensors)
