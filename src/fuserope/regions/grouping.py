"""Decides which rotations share a launch: neighbours that do not depend on each other."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection, Sequence

import torch
from torch import fx

from fuserope.graph.node_info import GraphInfo
from fuserope.graph.trace import example, tensors_in
from fuserope.patterns.rope.rotations import Rotation, examine_again, producers
from fuserope.regions.growth import Region, grow
from fuserope.regions.placement import Placement, Refusal, place

MAX_ROTATIONS = 8


class _Barred:
    """The nodes that were dropped, and the cores of the rotations that are still waiting."""

    def __init__(self, *parts: Collection[fx.Node]) -> None:
        self.parts = parts

    def __contains__(self, node: object) -> bool:
        return any(node in part for part in self.parts)


class Grouping:
    """Hands out groups in the graph's order. The graph may be rewritten between two of them."""

    def __init__(
        self,
        info: GraphInfo,
        rotations: Sequence[Rotation],
        takes_tables: Callable[[torch.device], bool],
    ) -> None:
        self.info, self.takes_tables = info, takes_tables
        self._waiting = deque(rotations)
        self._reserved = {node for rotation in rotations for node in rotation.core}
        self._solitary = 0

    def next_group(self) -> list[Rotation]:
        group: list[Rotation] = []
        while self._waiting and len(group) < MAX_ROTATIONS:
            if (rotation := self._current(self._waiting[0])) is None:
                self._waiting.popleft()
                continue
            if group and (self._solitary or not self._may_join(group, rotation)):
                break
            self._waiting.popleft()
            group.append(rotation)
        self._solitary = max(self._solitary - 1, 0)
        return group

    def separate(self, group: Sequence[Rotation]) -> None:
        """Hand out the rotations of `group` again, one at a time."""
        self._waiting.extendleft(reversed(group))
        self._solitary = len(group)

    def legal_region(
        self, group: Sequence[Rotation], dropped: dict[fx.Node, Refusal]
    ) -> tuple[Region, Placement]:
        """Adds to `dropped` the nodes that stand in the way. Raises `Refusal` if one is needed."""
        tables = self.takes_tables(example(group[0].source).device)
        while True:
            region = grow(self.info, group, _Barred(dropped, self._reserved), tables)
            try:
                return region, place(self.info, region)
            except Refusal as refusal:
                if refusal.drop in region.core or refusal.drop in dropped:
                    raise
                dropped[refusal.drop] = refusal

    def _current(self, rotation: Rotation) -> Rotation | None:
        """An earlier rewrite may have replaced the tensor that it rotates, or a shared node."""
        facts = self.info.flow.facts
        if all(node in facts for node in (rotation.source, *rotation.core)):
            return rotation
        return examine_again(self.info, rotation)

    def _may_join(self, group: list[Rotation], rotation: Rotation) -> bool:
        if example(rotation.source).device != example(group[0].source).device:
            return False
        seeds = {seed for member in group for seed in member.seeds}
        first, pending, seen = min(seeds), list(rotation.seeds), set()
        while pending:
            node = pending.pop()
            if node in seeds:
                return False
            if node not in seen and node > first:
                seen.add(node)
                pending += producers(self.info, node)
        try:
            _, placement = self.legal_region([*group, rotation], {})
        except Refusal:
            return False
        # An attention that would have to wait shows that the two belong to different ones.
        waiting = (node for node in placement.delayed if tensors_in(example(node)))
        return all(map(self.info.supported, waiting))
