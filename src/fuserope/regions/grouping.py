"""Decides which seeds share a launch: neighbours that do not depend on each other."""

from __future__ import annotations

from collections import ChainMap, deque
from collections.abc import Callable, Container, Sequence
from typing import Any, TypeVar

from torch import fx

from fuserope.graph.examples import example, tensors_of
from fuserope.graph.walk import reached
from fuserope.regions.pattern import Pattern
from fuserope.regions.placement import place
from fuserope.regions.region import Refusal, Seed

T = TypeVar("T")


class Grouping:
    """Hands out groups in the graph's order. The graph may be rewritten between two of them."""

    def __init__(self, pattern: Pattern) -> None:
        self.pattern, self.info = pattern, pattern.info
        self._waiting = deque(pattern.seeds())
        self._reserved = {node: seed for seed in self._waiting for node in seed.core}
        self._solitary = 0

    def next_group(self) -> list[Seed]:
        group: list[Seed] = []
        while self._waiting and len(group) < self.pattern.max_seeds:
            if (seed := self.pattern.again(self._waiting[0])) is None:
                self._waiting.popleft()
                continue
            if group and (self._solitary or not self._may_join(group, seed)):
                break
            self._waiting.popleft()
            group.append(seed)
        self._solitary = max(self._solitary - 1, 0)
        return group

    def separate(self, group: Sequence[Seed]) -> None:
        """Hand out these seeds next, one at a time."""
        self._waiting.extendleft(reversed(group))
        self._solitary += len(group)

    def retry_without_node(
        self,
        group: Sequence[Seed],
        attempt: Callable[[Container[fx.Node], dict[fx.Node, Refusal]], T],
    ) -> T:
        """Repeat `attempt` without each node that it refuses. Raises `Refusal` if one is needed."""
        dropped: dict[fx.Node, Refusal] = {}
        while True:
            try:
                return attempt(ChainMap[fx.Node, Any](dropped, self._reserved), dropped)
            except Refusal as refusal:
                if refusal.drop in dropped or any(refusal.drop in seed.core for seed in group):
                    raise
                dropped[refusal.drop] = refusal

    def _may_join(self, group: list[Seed], seed: Seed) -> bool:
        if example(seed.source).device != example(group[0].source).device:
            return False
        ends, both = {end for member in group for end in member.ends}, [*group, seed]
        first = min(ends)
        if not ends.isdisjoint(
            reached(seed.ends, lambda n: self.info.producers(n) if n > first else ())
        ):
            return False
        try:
            placement = self.retry_without_node(
                both, lambda barred, _: place(self.info, self.pattern.region(both, barred))
            )
        except Refusal:
            return False
        # An attention that would have to wait shows that the two belong to different ones.
        waiting = (node for node in placement.delayed if tensors_of(node))
        return all(map(self.info.supported, waiting))
