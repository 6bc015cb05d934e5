"""Recognises a video's grid that a rotation turns into Python numbers.

    for i, (f, h, w) in enumerate(grid.tolist()):       for i, (f, h, w) in enumerate([[2, 4, 4]]):

Dynamo would break the graph there, between the norm and the rotation, and again between Q and K.
"""

from __future__ import annotations

from torch import fx

from fuserope.compat.symbols import hint
from fuserope.graph.examples import example, reads_metadata, tensors_in

MAX_ELEMENTS = 48


def is_grid(node: fx.Node) -> bool:
    """Whether it is a small grid, read while a tensor with heads waits. Else a break is cheaper."""
    grid = example(node)
    if not (grid.is_cpu and grid.dim() == 2 and 0 < (hint(grid.numel()) or 0) <= MAX_ELEMENTS):
        return False
    waiting = (other for other in node.graph.nodes if all(map(reads_metadata, other.users)))
    tensors = tensors_in([example(other) for other in waiting])
    return any(x.dim() >= 4 and x.is_floating_point() for x in tensors)
