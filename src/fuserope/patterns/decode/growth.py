"""Grows a step along its state: to the write-back and the output, then up through its operands.

`regions.growth` follows one activation, and stops at a second tensor of its size. A step is defined
by its state instead, whose readers and writers lie on both sides of the seed.
"""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Callable, Sequence

from torch import Tensor, fx

from fuserope.graph.examples import example
from fuserope.graph.node_info import numel
from fuserope.graph.operands import concrete
from fuserope.graph.rules import Kind
from fuserope.graph.walk import reached
from fuserope.ir.plan import MAX_KEYS
from fuserope.patterns.decode.alias_roots import AliasRoots
from fuserope.regions.growth import MAX_DEPTH, MAX_NODES
from fuserope.regions.region import Seed

MAX_TOKENS = 24


def grow(
    alias_roots: AliasRoots, seed: Seed, others: Sequence[Seed], eligible: Callable[[fx.Node], bool]
) -> set[fx.Node]:
    """The nodes that do the work. Of the `others`, those on the same state are further tokens."""
    tokens = [other for other in others if other.source is seed.source and len(other.ends) > 1]
    tokens = tokens[: MAX_TOKENS - 1]
    while True:
        foreign = {node for other in others if other not in tokens for node in other.core}
        growth = _StepGrowth(alias_roots, seed, tokens, lambda n: n not in foreign and eligible(n))  # noqa: B023
        growth.along_the_state()
        complete = list(itertools.takewhile(lambda token: token.core <= growth.nodes, tokens))  # noqa: B023
        if complete == tokens:
            growth.prune()
            growth.upstream()
            return growth.nodes
        tokens = complete


class _StepGrowth:
    def __init__(
        self,
        alias_roots: AliasRoots,
        seed: Seed,
        tokens: Sequence[Seed],
        eligible: Callable[[fx.Node], bool],
    ) -> None:
        self.alias_roots, self.info, self.eligible = alias_roots, alias_roots.info, eligible
        self.seed, self.key_op, self.has_matrix = seed, seed.ends[0], len(seed.ends) > 1
        self.cores = seed.core.union(*(token.core for token in tokens))
        self.output = numel(seed.ends[-1])
        self.nodes: set[fx.Node] = set()
        self.results: set[fx.Node] = set()
        """The nodes that depend on the key op."""
        self.depths = {seed.source: 0}
        """For the roots that depend on the state."""

    def along_the_state(self) -> None:
        alias_roots, tried = self.alias_roots, set()
        pending = sorted(alias_roots.accessors(self.seed.source) | self.seed.core)
        while pending:
            if (node := heapq.heappop(pending)) in tried:
                continue
            tried.add(node)
            if not (node in self.seed.core or (self.eligible(node) and self._follows(node))):
                continue
            self.nodes.add(node)
            if node is self.key_op or self._reads_a_result(node):
                self.results.add(node)
            root, depth = alias_roots.root(node), 0 if node in self.cores else self._depth(node)
            self.depths[root] = depth
            if self.eligible(root) and self.info.of(root).kind & Kind.BLANK:
                self.nodes.add(root)
            for user in alias_roots.accessors(root):
                if user > node:
                    heapq.heappush(pending, user)

    def _depth(self, node: fx.Node) -> int:
        return 1 + max(self.depths.get(root, 0) for root in self.alias_roots.roots(node))

    def _reads_a_result(self, node: fx.Node) -> bool:
        return not self.alias_roots.roots(node).isdisjoint(map(self.alias_roots.root, self.results))

    def _follows(self, node: fx.Node) -> bool:
        """Whether to take `node`: anything after a state, what keeps an output's size."""
        info, roots = self.info, self.alias_roots.roots(node)
        ours, about = roots & self.depths.keys(), info.of(node)
        if len(self.nodes) >= MAX_NODES or self._depth(node) > MAX_DEPTH:
            return False
        if any(map(self._needs_our_results, roots - ours)):
            return False
        size = max(map(numel, ours))
        if node in self.cores or self.seed.source in ours or size > self.output:
            return self.has_matrix or not about.sums
        if self.has_matrix:
            writes = self.alias_roots.target(node) or about.kind & Kind.JOIN
            return bool(writes or numel(node) <= self.output) and "bmm" not in about.ops
        # What a convolution feeds is the next step's prologue.
        alone = all(self.alias_roots.accessors(root) <= {node, *self.nodes} for root in ours)
        ready = all(root < self.key_op for root in roots - ours)
        return alone and ready and not about.sums and numel(node) <= size

    def _needs_our_results(self, root: fx.Node) -> bool:
        """Whether an outside tensor depends on the step, and so cannot be an operand of it."""
        before = reached([root], lambda x: self.info.producers(x) if x > self.key_op else ())
        return not self.results.isdisjoint(before)

    def prune(self) -> None:
        """Drop what leads neither to a write nor to a result that is worth storing."""
        for node in sorted(self.nodes - self.cores, reverse=True):
            root = self.alias_roots.root(node)
            used = any(x > node for x in self.alias_roots.accessors(root) & self.nodes)
            if not (used or root is not node or self._is_worth_storing(node)):
                self.nodes.remove(node)

    def _is_worth_storing(self, leaf: fx.Node) -> bool:
        if leaf not in self.results or (self.has_matrix and numel(leaf) < self.output):
            return False
        ours = [root for root in self.alias_roots.roots(leaf) if root in self.depths]
        if numel(leaf) < max(map(numel, ours)):
            return True
        widens = any(example(leaf).itemsize > example(root).itemsize for root in ours)
        if widens and not self.info.of(leaf).kind & ~(Kind.CAST | Kind.COPY | Kind.VIEW):
            return False
        return not any(self._escapes(root) for root in ours if root in self.nodes)

    def _escapes(self, root: fx.Node) -> bool:
        return not self.alias_roots.accessors(root) <= self.nodes

    def upstream(self) -> None:
        """Take in the operands' work, latest first: a value's users are decided before it."""
        pending = {root: 0 for node in self.nodes for root in self.alias_roots.roots(node)}
        while pending and len(self.nodes) < MAX_NODES:
            depth = pending.pop(node := max(pending))
            if node not in self.nodes and depth < MAX_DEPTH and self._is_operand(node):
                self.nodes.add(node)
                for root in self.alias_roots.roots(node):
                    pending[root] = max(pending.get(root, 0), depth + 1)

    def _is_operand(self, node: fx.Node) -> bool:
        """Whether the step should compute it."""
        info = self.info
        if not (isinstance(example(node), Tensor) and self.eligible(node)) or info.is_view(node):
            return False
        if (about := info.of(node)).sums:
            narrow = concrete(example(info.sources(node)[0]).shape[-1]) <= MAX_KEYS
            along_a_row = about.kind & (Kind.REDUCE | Kind.CONTRACTION) == Kind.REDUCE
            if not (self.has_matrix and narrow and along_a_row):
                return False
        return not self._escapes(node)
