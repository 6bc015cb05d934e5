"""Whether autograd adds up every gradient in the same order once a region is one node.

It runs nodes from the latest to the earliest, and adds each term as it comes. Two terms commute.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence

from torch import fx

from fuserope.autograd.rules import needs_gradient
from fuserope.graph.examples import example, tensors_in
from fuserope.graph.flow import Flow
from fuserope.graph.node_info import GraphInfo
from fuserope.graph.trace import is_unpacking
from fuserope.graph.walk import reached
from fuserope.ir.remarks import Reason
from fuserope.regions.extraction import Extraction
from fuserope.regions.region import Refusal

_REORDERED = "gradients would be added up in another order"


class Accumulation:
    def __init__(
        self,
        info: GraphInfo,
        found: Extraction,
        tracked: Callable[[fx.Node], bool] = needs_gradient,
    ) -> None:
        self.info, self.flow, self.found, self.tracked = info, info.flow, found, tracked
        self.inside, self.anchor = set(found.region.nodes), found.placement.anchor

    def shared_inputs(self, groups: Sequence[Sequence[int]]) -> tuple[int, ...]:
        """The inputs that may have got a gradient from elsewhere before the region's."""

        def is_shared(node: fx.Node) -> bool:
            given = any(_comes_from_outside(self.flow, x) for x in self._same(node))
            given |= sum(node in behind for behind in self._behind(groups)) > 1
            return given or any(user > self.anchor for user in self._users(node, inside=False))

        inputs = enumerate(zip(self.found.inputs, self.found.needs_grad))
        return tuple(slot for slot, (x, on) in inputs if on and is_shared(x))

    def check(self, groups: Sequence[Sequence[int]]) -> None:
        """Raise `Refusal` if any gradient would be summed in another order."""
        if problem := next(self._problems(groups), None):
            culprit, *spare = problem
            drop = next((x for x in spare if x not in self.found.region.core), spare[0])
            raise Refusal(Reason.GRADIENT_DIFFERS, _REORDERED, culprit, drop)

    def _problems(self, groups: Sequence[Sequence[int]]) -> Iterator[tuple[fx.Node, ...]]:
        """Yield each reordered node, followed by nodes of the region whose removal would help."""
        exports, inputs = self.found.placement.exports, self.found.inputs
        for a, b in itertools.combinations(filter(self.tracked, inputs), 2):
            if example(a) is example(b):
                yield b, max(self._users(b, inside=True))
        for node in filter(self.tracked, (*inputs, *self.found.region.nodes)):
            ours, theirs = self._users(node, inside=True), self._users(node, inside=False)
            if not (ours and theirs):
                continue
            if node in inputs:
                if between := [user for user in theirs if min(ours) < user < self.anchor]:
                    yield between[0], self.anchor, min(ours)
            elif self._same(node).isdisjoint((*exports, *inputs)):
                yield min(theirs), node, max(ours)
            elif min(theirs) < max(ours):
                yield min(theirs), max(ours), node
        for node in self.found.placement.delayed:
            if sum(map(self.tracked, self.info.sources(node))) > 1:
                yield node, self.anchor
        for first, second in itertools.combinations(self._behind(groups), 2):
            for node in sorted(first & second, reverse=True):
                users = self._users(node, inside=True)
                late = [
                    a for a in users if a in first and any(b < a and b in second for b in users)
                ]
                if node in self.inside:
                    yield node, node, self.anchor
                elif late:  # the later group's autograd node runs first
                    yield late[0], late[0], self.anchor

    def _behind(self, groups: Sequence[Sequence[int]]) -> list[set[fx.Node]]:
        """For each group of results, the nodes that its gradients pass."""

        def sources(node: fx.Node) -> list[fx.Node]:
            return self.info.producers(node) if node in self.inside else []

        exports = self.found.placement.exports
        ends = ([exports[number] for number in group] for group in groups)
        return [set(filter(self.tracked, reached(nodes, sources))) for nodes in ends]

    def _same(self, node: fx.Node) -> set[fx.Node]:
        """The nodes that return the very tensor, as a cast with nothing to do does."""

        def neighbours(x: fx.Node) -> Iterator[fx.Node]:
            return (y for y in (*x.users, *x.all_input_nodes) if example(y) is example(node))

        return set(reached([node], neighbours))

    def _users(self, node: fx.Node, inside: bool) -> list[fx.Node]:
        """The users that pass a gradient back. A view that is used only outside is outside."""
        same = self._same(node)
        users = {user for x in same for user in x.users if self.info.uses_data(user, x)}
        passing = (u for u in users - same if not tensors_in(example(u)) or self.tracked(u))
        return [user for user in passing if self._is_ours(user) == inside]

    def _is_ours(self, node: fx.Node) -> bool:
        if node not in self.inside or not self.info.is_view(node):
            return node in self.inside
        later = reached([node], lambda x: x.users if self.info.is_view(x) else ())
        return any(x in self.inside and not self.info.is_view(x) for x in later)


def _comes_from_outside(flow: Flow, node: fx.Node) -> bool:
    maker = node.all_input_nodes[0] if is_unpacking(node) else node
    return not flow.facts[maker].trace
