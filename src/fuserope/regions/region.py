"""What a pattern finds, what it grows into, and where its call goes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from torch import fx

from fuserope.ir.remarks import Reason


@dataclass(frozen=True)
class Seed:
    """What a pattern has recognised."""

    ends: tuple[fx.Node, ...]
    """The nodes that complete it, such as the sum of a rotation. Remarks name the first."""
    source: fx.Node
    """The tensor that it works on."""
    core: frozenset[fx.Node]
    """The nodes that its region must hold. All others may be dropped."""


@dataclass(frozen=True)
class Region:
    noun: str
    """What remarks call it."""
    seeds: tuple[Seed, ...]
    nodes: tuple[fx.Node, ...]
    """In the graph's order."""
    borrowed: frozenset[fx.Node] = frozenset()
    """Copies of tables that other layers use too. They stay; the plan redoes them as indexing."""
    aliases: Mapping[fx.Node, fx.Node] = field(default_factory=dict)
    """Nodes outside that return the same tensor as another, such as a second `cache[layer]`."""

    @cached_property
    def core(self) -> frozenset[fx.Node]:
        return frozenset[fx.Node]().union(*(seed.core for seed in self.seeds))

    @property
    def first(self) -> fx.Node:
        return self.seeds[0].ends[0]


@dataclass(frozen=True)
class Placement:
    anchor: fx.Node
    """The call goes after this node of the region."""
    exports: tuple[fx.Node, ...]
    """The nodes whose tensors are used outside, and so become the call's results."""
    delayed: tuple[fx.Node, ...]
    """Earlier nodes that use those tensors. They move to after the call, in this order."""


class Refusal(Exception):
    """Because of `culprit`, the region cannot hold `drop`, which is by default that very node."""

    def __init__(
        self,
        reason: Reason,
        why: str,
        culprit: fx.Node,
        drop: fx.Node | None = None,
        advice: str = "",
    ) -> None:
        super().__init__(why)
        self.reason, self.culprit, self.drop, self.advice = reason, culprit, drop or culprit, advice
