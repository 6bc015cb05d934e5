"""Grows seeds into a region: up through norms, casts and `cat`, and down to cache writes."""

from __future__ import annotations

import itertools
from collections.abc import Container, Sequence

from torch import Tensor, fx

from fuserope.graph.examples import example, tensors_of
from fuserope.graph.flow import Storage, storages
from fuserope.graph.node_info import GraphInfo, numel
from fuserope.graph.operands import concrete
from fuserope.graph.rules import Kind
from fuserope.graph.trace import is_unpacking
from fuserope.graph.walk import nodes_from
from fuserope.regions.region import Seed

MAX_DEPTH = 24
"""How many ops in a row, views aside, a region takes in on either side of a seed."""
MAX_NODES = 512
_ATTENTION = "attention", "attn", "softmax", "_scaled_dot"
_MOVES = Kind.VIEW | Kind.COPY | Kind.JOIN
_ARITHMETIC = Kind.SCALE | Kind.COMBINE | Kind.OTHER | Kind.REDUCE


def grow(
    info: GraphInfo, seeds: Sequence[Seed], barred: Container[fx.Node]
) -> tuple[set[fx.Node], set[fx.Node]]:
    """The nodes of the largest worthwhile region around `seeds`, and those of them it borrows.

    Outside the cores, none is `barred`.
    """
    growth = _Growth(info, seeds, barred)
    growth.downstream()
    growth.prune()
    growth.sibling_writes()
    growth.upstream()
    return growth.nodes, growth.borrowed


class _Growth:
    def __init__(self, info: GraphInfo, seeds: Sequence[Seed], barred: Container[fx.Node]) -> None:
        self.info, self.flow = info, info.flow
        self.seeds, self.barred = seeds, barred
        self.core = {node for seed in seeds for node in seed.core}
        self.nodes = set(self.core)
        self.borrowed: set[fx.Node] = set()
        self.mode = self.flow.facts[seeds[0].ends[0]].mode

    def _eligible(self, node: fx.Node) -> bool:
        return (
            node not in self.barred
            and len(self.nodes) < MAX_NODES
            and self.flow.same_grad_mode(node, self.seeds[0].ends[0])
            and self.info.supported(node)
            and not self.info.of(node).kind & Kind.ANGLE
        )

    def _cost(self, node: fx.Node) -> int:
        return 0 if self.info.is_view(node) else 1

    def _escapes(self, storage: Storage, *ignoring: fx.Node) -> bool:
        users = self.info.accessors(storage)
        return any(user not in self.nodes and user not in ignoring for user in users)

    # Downstream

    def downstream(self) -> None:
        queue = [(end, 0) for seed in self.seeds for end in seed.ends]
        visited = set()
        for node, depth in queue:
            if node in visited or depth >= MAX_DEPTH:
                continue
            visited.add(node)
            for storage in self.flow.facts[node].writes:
                creator = self.flow.creators[storage]
                if creator in self.nodes or self._eligible(creator):
                    self.nodes.add(creator)
                    queue.append((creator, depth))
            if self.flow.facts[node].writes and not self._is_ours(node):
                continue
            for user in node.users:
                if user in self.nodes or (self._eligible(user) and self._follows(user, node)):
                    self.nodes.add(user)
                    queue.append((user, depth + self._cost(user)))

    def _is_ours(self, writer: fx.Node) -> bool:
        return all(self.flow.creators[s] in self.nodes for s in self.flow.facts[writer].writes)

    def _follows(self, user: fx.Node, node: fx.Node) -> bool:
        """Whether `user` belongs in the launch that computes `node`."""
        info, kind = self.info, self.info.of(user).kind
        if node not in info.sources(user):
            return False
        if info.is_view(user):
            return not _transposes_channels(user, node)
        if writes := self.flow.facts[user].writes:
            creators = (self.flow.creators[storage] for storage in writes)
            fresh = all(creator in self.nodes or self._eligible(creator) for creator in creators)
            tensors = tensors_of(*user.all_input_nodes)
            return fresh or not (self.mode.grad and any(x.requires_grad for x in tensors))
        if kind & Kind.JOIN:
            return True
        fake = tensors_of(node)[0]
        repeated = any(n > 1 and not s for n, s in zip(*concrete((fake.shape, fake.stride()))))
        ours = max(numel(x) for x in info.sources(user) if x in self.nodes)
        others = [x for x in info.sources(user) if x not in self.nodes]
        return (
            (not repeated or bool(kind & _ARITHMETIC))
            and numel(user) <= ours
            and all(numel(x) < numel(user) or x.op == "placeholder" for x in others)
            and not info.of(user).ops & {"bmm", "index", "index_select", "gather"}
        )

    def prune(self) -> None:
        """Drop what would not save a pass over memory, and the views that end the region."""
        for node in sorted(self.nodes - self.core, reverse=True):
            written = not self.nodes.isdisjoint(self.flow.writers_of(node))
            if self.flow.facts[node].writes or any(user in self.nodes for user in node.users):
                continue
            if self.info.is_view(node) or not (written or self._saves_a_pass(node)):
                self.nodes.remove(node)

    def _saves_a_pass(self, leaf: fx.Node) -> bool:
        if self.info.of(leaf).kind & Kind.JOIN:
            return True
        sources = [x for x in self.info.sources(leaf) if x in self.nodes]
        narrow = any(concrete(x.shape[-1:]) == (1,) for x in tensors_of(leaf))
        if narrow or numel(leaf) < max(map(numel, sources), default=0):
            return False  # a statistic that nothing in the region uses
        return not any(self._escapes(storage) for x in sources for storage in storages(x))

    def sibling_writes(self) -> None:
        """Take in the write of V with that of K, wherever it lies between two attentions."""
        writes = sorted(filter(self.info.is_cache_write, self.nodes))
        device = example(self.seeds[0].source).device
        for direction in ("prev", "next") if writes else ():
            for node in itertools.islice(nodes_from(writes[0], direction), MAX_NODES):
                if self._separates_layers(node):
                    break
                if self.info.is_cache_write(node) and self._eligible(node):
                    tensors = tensors_of(*self.info.sources(node))
                    if tensors[0].device == device and not self.flow.is_tracked(node):
                        self.nodes.add(node)

    def _separates_layers(self, node: fx.Node) -> bool:
        if node in self.nodes:
            return False
        attends = any(name in op for op in self.info.of(node).ops for name in _ATTENTION)
        return attends or (node in self.barred and bool(self.info.of(node).kind & Kind.COMBINE))

    # Upstream

    def upstream(self) -> None:
        """Take in the operands' work, latest first: a value's users are decided before it."""
        pending: dict[fx.Node, tuple[bool, int]] = {}

        def offer(node: fx.Node, activation: bool, depth: int) -> None:
            writes = self.flow.facts[node].writes
            creators = [self.flow.creators[storage] for storage in writes]
            for source in self.info.sources(node) + creators:
                # A position that is read at run time cannot be followed through a reshape.
                target = storages(source) & writes and self.info.is_cache_write(node)
                if source not in self.nodes and not (target and self.info.scatters(node)):
                    was, least = pending.get(source, (False, depth))
                    pending[source] = was or activation, min(least, depth)

        for node in self.nodes:
            offer(node, node not in self.core, 0)
        sources = [seed.source for seed in self.seeds]
        pending |= {source: (True, 0) for source in sources if source not in self.nodes}
        while pending:
            node = max(pending)
            activation, depth = pending.pop(node)
            if node in self.nodes or depth >= MAX_DEPTH:
                continue
            for taken in self._taken_with(node, activation):
                self.nodes.add(taken)
                offer(taken, activation, depth + self._cost(taken))

    def _taken_with(self, node: fx.Node, activation: bool) -> list[fx.Node]:
        """`node` and the writes to its memory, if the region should compute them."""
        if not self._eligible(node) or not (is_unpacking(node) or tensors_of(node)):
            return []
        if self.info.is_view(node):
            return [] if self._pads_gradient(node) else [node]
        if isinstance(example(node), (tuple, list)):  # one of its results was taken
            return [node, *node.users]
        if writes := self.flow.facts[node].writes:  # decided with the creator of the memory
            owned = all(self._may_own(self.flow.creators[s], activation) for s in writes)
            return [node] if owned else []
        if self._may_own(node, activation):
            (storage,) = storages(node)
            last = max(user for user in self.info.accessors(storage) if user in self.nodes)
            return [node, *(w for w in self.flow.writers.get(storage, ()) if w < last)]
        if not activation and self._is_reindexing(node):
            self.borrowed.add(node)
            return [node]
        return []

    def _may_own(self, node: fx.Node, activation: bool) -> bool:
        if not self._eligible(node) or not isinstance(example(node), Tensor):
            return False
        (storage,) = storages(node)
        about, writers = self.info.of(node), self.flow.writers.get(storage, [])
        if not all(writer in self.nodes or self._eligible(writer) for writer in writers):
            return False
        if any(storage in self.info.reads(user) for user in self.borrowed):
            return False
        ours = any(writer in self.core for writer in writers)
        if not (activation or ours):
            # A table is read once for each head, so only cheap and regular work on it pays.
            irregular = about.kind & (Kind.JOIN | Kind.REDUCE) or writers or gathers(about.ops)
            if irregular and not self._is_reindexing(node):
                return False
        elif "bmm" in about.ops or gathers(about.ops):
            return False
        return ours or not self._escapes(storage, *writers) or (activation and self._is_norm(node))

    def _is_reindexing(self, node: fx.Node) -> bool:
        """Whether it only copies or widens one tensor, as `repeat_interleave` does."""
        about, sources = self.info.of(node), self.info.sources(node)
        if len(sources) != 1 or self.flow.is_written(node):
            return False
        widens = example(node).dtype.itemsize > example(sources[0]).dtype.itemsize
        return not about.kind & ~(_MOVES | Kind.CAST if widens else _MOVES)

    def _is_norm(self, node: fx.Node) -> bool:
        """Whether a statistic is among the last few steps that lead to `node`."""
        level = {node}
        for _ in range(9):
            kinds = {n: self.info.of(n).kind for n in level}
            if any(kind & Kind.REDUCE for kind in kinds.values()):
                return True
            level = {x for n in level if self.info.supported(n) for x in self.info.sources(n)}
        return False

    def _pads_gradient(self, view: fx.Node) -> bool:
        """Whether it slices packed QKV, whose gradient would be written at the packed size."""
        tensors = tensors_of(view)
        needed = self.mode.grad and any(tensor.requires_grad for tensor in tensors)
        source = self.info.sources(view)[0]
        return needed and numel(view) < numel(source) and not self._is_norm(source)


def gathers(ops: frozenset[str]) -> bool:
    return bool(ops & {"index", "index_select", "gather"})


def _transposes_channels(view: fx.Node, node: fx.Node) -> bool:
    """Whether stores would no longer run along the channels, as after `k.transpose(-1, -2)`."""
    before, after = example(node), example(view)
    if not (
        isinstance(before, Tensor) and isinstance(after, Tensor) and before.dim() and after.dim()
    ):
        return False
    sizes, strides = concrete(
        ((before.shape[-1], after.shape[-1]), (before.stride(-1), after.stride(-1)))
    )
    return bool(min(sizes) > 2 and strides[1] > 2 * strides[0])
