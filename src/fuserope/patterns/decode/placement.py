"""Where in the graph one call can stand for all the nodes of a step."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from torch import fx

from fuserope.graph.flow import storages
from fuserope.graph.walk import reached
from fuserope.ir.remarks import Reason
from fuserope.patterns.decode.memory import Memories, Memory, Time, reads_only_sizes


class Refused(Exception):
    """A decode step keeps its nodes."""

    def __init__(self, node: fx.Node, reason: Reason, detail: str, advice: str) -> None:
        super().__init__(detail)
        self.node, self.reason, self.detail, self.advice = node, reason, detail, advice


class Bound(NamedTuple):
    """A node that stays, and that the call must precede or follow."""

    node: fx.Node
    reason: Reason
    reader: fx.Node | None = None
    """The absorbed node whose input `node` overwrites, if that is the cause."""


class Placement:
    def __init__(self, memories: Memories, absorbed: Collection[fx.Node]) -> None:
        self.memories, self.flow, self.absorbed = memories, memories.flow, absorbed
        self.start, self.end = min(absorbed), max(absorbed)
        self.earlier: list[Bound] = []
        self.later: list[Bound] = []

    def load(self, memory: Memory, time: Time) -> None:
        """The call sees `memory` as its reader did."""
        reader = time[0]
        self.earlier.append(Bound(memory.root, Reason.INTERMEDIATE_USED))
        for key in storages(memory.root):
            for writer in self.flow.writes_between(key, self.start, self.end.next):
                if writer not in self.absorbed:
                    side = self.earlier if writer < reader else self.later
                    side.append(Bound(writer, Reason.MUTATION, reader))

    def update(self, memory: Memory, writers: list[fx.Node]) -> None:
        """Whoever else touches `memory` sees it with none of the writes, or with all of them."""
        self.earlier.append(Bound(memory.root, Reason.INTERMEDIATE_USED))
        node = self.start
        while node < self.end:
            reads = storages(memory.root) & self.flow.facts[node].reads
            if (reads and self._touches(node)) or node in self.flow.opaque:
                if node < max(writers):
                    self.earlier.append(Bound(node, Reason.MUTATION))
                if node > min(writers):
                    self.later.append(Bound(node, Reason.MUTATION))
            node = node.next

    def output(self, memory: Memory, writers: list[fx.Node]) -> None:
        """The call's result takes the place of `memory`, as the last writer left it."""
        self.update(memory, writers)
        self.earlier = [bound for bound in self.earlier if bound.node is not memory.root]
        self.later += [Bound(n, Reason.INTERMEDIATE_USED) for n in self._lasting_users(memory.root)]

    def position(self) -> fx.Node | None:
        """The last absorbed node before which the call can go."""
        after = max((bound.node for bound in self.earlier), default=self.start.prev)
        before = self.obstacle().node if self.later else self.end.next
        return max((node for node in self.absorbed if after < node < before), default=None)

    def obstacle(self) -> Bound:
        return min(self.later, key=lambda bound: bound.node)

    def _touches(self, node: fx.Node) -> bool:
        return not (node in self.absorbed or self.memories.is_view(node) or reads_only_sizes(node))

    def _lasting_users(self, root: fx.Node) -> list[fx.Node]:
        """The users of `root`, or of an absorbed write to it, that the call does not replace."""

        def rewrites(user: fx.Node) -> bool:
            return user in self.absorbed and bool(self.flow.facts[user].writes & storages(root))

        def passes_on(node: fx.Node) -> list[fx.Node]:
            return [user for user in node.users if rewrites(user) or self.memories.is_view(user)]

        lasting: dict[fx.Node, list[fx.Node]] = {}
        for node in sorted(reached([root], passes_on), reverse=True):
            lasting[node] = [x for user in filter(rewrites, node.users) for x in lasting[user]]
            others = (user for user in node.users if not rewrites(user))
            lasting[node] += [user for user in others if self._touches(user) or lasting.get(user)]
        return lasting[root]
