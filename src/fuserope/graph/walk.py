"""The one way to follow a graph's edges. Recursion would fail on a deep graph."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

Node = TypeVar("Node")


def reached(starts: Iterable[Node], following: Callable[[Node], Iterable[Node]]) -> Iterator[Node]:
    """`starts`, and all that `following` leads to from them: each once, and the nearest first."""
    queue = list(dict.fromkeys(starts))
    seen = set(queue)
    for node in queue:
        yield node
        for other in following(node):
            if other not in seen:
                seen.add(other)
                queue.append(other)


def nodes_from(node: Any, direction: str = "next") -> Iterator[Any]:
    """The nodes after `node` in its graph's order, or with "prev" those before it."""
    while (node := getattr(node, direction)).op != "root":
        yield node


def next_nodes(node: Any) -> list[Any]:
    """The autograd nodes that `node` passes its gradients to. None has none."""
    return [following for following, _ in node.next_functions] if node else []
