"""Divides nodes into clusters, each of which can run as one launch in the place of its last node.

One sweep in the graph's order. A node joins the open clusters whose results it reads. Any other
node that needs a cluster's result, or changes what the cluster reads, closes it.

    h = x + gate * attention;  n = norm(h) * scale;  y = linear(n);  z = h + y

`linear` closes the cluster of `h` and `n`, which has both as results. `z` begins the next.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Hashable, Iterable
from dataclasses import dataclass, field

import torch
from torch import fx

from fuserope.graph.examples import example, tensors_of
from fuserope.graph.flow import Storage, has_unknown_effect, storages
from fuserope.graph.node_info import GraphInfo, numel
from fuserope.graph.rules import Kind
from fuserope.graph.trace import is_unpacking
from fuserope.patterns.glue import costs, products
from fuserope.patterns.tables import is_integral

MAX_DEPTH = 40
MAX_NODES = 128
MAX_HELD = 2
"""While other work runs, a cluster may keep this many times the bytes alive that eager would."""
INDEXED = {"gather", "scatter_add", "nll_loss_forward", "nll_loss_backward"}


@dataclass(eq=False)
class _Cluster:
    nodes: list[fx.Node] = field(default_factory=list)
    reads: dict[Storage, int] = field(default_factory=dict)
    """The memory from outside, with the bytes that are read of it."""
    holds: set[Storage] = field(default_factory=set)
    """The memory that it makes or writes."""
    small: bool = True
    transposed: bool = False
    layouts: set[Hashable] = field(default_factory=set)
    """Of its large tensors. With only one, rows that are contiguous in a view are so in all."""
    reduces: bool = False
    factors: set[Storage] = field(default_factory=set)
    """The memory that its matrix products read."""


def clusters(
    info: GraphInfo,
    nodes: Iterable[fx.Node],
    eligible: Callable[[fx.Node], bool],
    apart: Container[fx.Node],
    siblings: bool = False,
) -> list[list[fx.Node]]:
    """Divide `nodes`, views aside, into clusters. One in `apart` joins no cluster before it.

    With `siblings`, even a large node joins a cluster that reads one of its full-sized operands.
    """
    sweep, nodes = _Sweep(info, siblings), list(nodes)
    multiplying = (x for x in nodes if info.of(x).kind & Kind.PRODUCT and eligible(x))
    weights = {x: products.weight_steps(info, x, apart) for x in multiplying}
    waiting = {step for steps in weights.values() for step in steps}
    for node in nodes:
        if info.is_view(node):
            if node in apart:
                sweep.pass_by(node)
        elif node in waiting:
            sweep.pass_by(node, runs=False)
        elif eligible(node):
            sweep.take(node, node in apart and not is_unpacking(node), weights.get(node, ()))
        else:
            sweep.pass_by(node)
    return sorted((sorted(c.nodes) for c in (*sweep.closed, *sweep.open)), key=max)


class _Sweep:
    def __init__(self, info: GraphInfo, siblings: bool) -> None:
        self.info, self.flow, self.siblings = info, info.flow, siblings
        self.open: list[_Cluster] = []
        self.closed: list[_Cluster] = []
        self.depth: dict[Storage, int] = {}
        self.free_repeats: dict[Storage, float] = {}
        self.after_product: set[Storage] = set()
        """What follows from a matrix product within its own cluster."""

    def pass_by(self, node: fx.Node, runs: bool = True) -> None:
        used = (x for x in node.all_input_nodes if self.info.uses_data(node, x))
        reads = {storage for x in used for storage in storages(x)}
        unknown = has_unknown_effect(self.flow, node)
        large = runs and node.op.startswith("call") and not costs.is_small(node)
        for cluster in list(self.open):
            if (
                unknown
                or self._conflicts(cluster, node, reads)
                or (large and self._exceeds_live_memory(cluster, node))
            ):
                self._close(cluster)

    def take(self, node: fx.Node, alone: bool, weight_steps: Iterable[fx.Node]) -> None:
        info, writes = self.info, self.flow.facts[node].writes
        reads = info.reads(node) | writes
        joined = [c for c in self.open if not alone and c.holds & reads and self._may_join(c, node)]
        if not (joined or alone) and info.of(node).kind & Kind.PRODUCT:  # as Q, K and V
            siblings = (c for c in self.open if reads & c.factors and not reads & c.holds)
            joined = [c for c in siblings if self._may_join(c, node)][-1:]
        elif not (joined or alone) and costs.is_counter(node):  # it rides along with any small work
            joined = [c for c in self.open if c.small and self._may_join(c, node)][-1:]
        elif not (joined or alone or writes) and costs.is_small(node):  # as the parts of a `chunk`
            siblings = (c for c in self.open if c.small and reads & c.reads.keys())
            joined = [c for c in siblings if self._may_join(c, node)]
        elif not (joined or alone or writes) and self.siblings:
            whole = [x for x in info.sources(node) if numel(x) == numel(node)]
            shared = {s for x in whole if not costs.is_small(x) for s in storages(x)}
            siblings = (c for c in self.open if not c.reduces and shared & c.reads.keys())
            joined = [c for c in siblings if self._may_join(c, node)]
        for cluster in [c for c in self.open if c not in joined]:
            if self._conflicts(cluster, node, reads):
                self._close(cluster)
        while sum(len(c.nodes) for c in joined) >= MAX_NODES and not is_unpacking(node):
            self._close(joined.pop(0))
        cluster = self._merged(joined)
        self._add(cluster, node)
        for step in weight_steps:  # its result takes no memory, and nothing writes to its sources
            cluster.nodes.insert(0, step)
            cluster.reads.pop(min(storages(step)), None)
        if any(self._writes_a_part(node, storage, cluster) for storage in writes):
            self._close(cluster)

    def _close(self, cluster: _Cluster) -> None:
        self.open.remove(cluster)
        self.closed.append(cluster)

    def _conflicts(self, cluster: _Cluster, node: fx.Node, reads: set[Storage]) -> bool:
        if cluster.holds & reads:
            return True
        touched = (*cluster.reads, *cluster.holds) if self.flow.facts[node].writes else ()
        return any(self.flow.writes_between(s, node.prev, node.next) for s in touched)

    def _exceeds_live_memory(self, cluster: _Cluster, now: fx.Node) -> bool:
        """Whether to wait for more nodes would keep too much memory alive."""

        def is_needed(storage: Storage) -> bool:
            return any(user > now for user in self.info.accessors(storage))

        creators = self.flow.creators
        temporary = (s for s in cluster.reads if creators[s].op.startswith("call"))
        held = 0 if cluster.small else sum(cluster.reads[s] for s in temporary if not is_needed(s))
        results = (costs.byte_count(creators[s]) for s in cluster.holds if is_needed(s))
        return held > costs.SMALL and held > MAX_HELD * sum(results) + costs.SMALL

    def _may_join(self, cluster: _Cluster, node: fx.Node) -> bool:
        info, about, last = self.info, self.info.of(node), cluster.nodes[-1]
        if is_unpacking(node):
            return True
        if not self.flow.same_grad_mode(node, last) or device_of(node) != device_of(last):
            return False
        sources = [x for x in info.sources(node) if storages(x) & cluster.holds]
        if results := [x for x in sources if storages(x) & self.after_product]:
            if not products.fits_epilogue(info, node, results):
                return False
        elif about.kind & Kind.PRODUCT:
            return products.fits_prologue(sources) and (cluster.small or bool(cluster.factors))
        transposes = cluster.transposed and len(cluster.layouts) > 1
        if (transposes and costs.reduces_rows(info, node)) or (
            cluster.reduces and costs.touches_transposed(info, node)
        ):
            return False
        if (info.scatters(node) or about.ops & INDEXED) and (
            cluster.holds & self.flow.facts[node].writes or any(map(is_integral, sources))
        ):
            return False  # a target and an index must be arguments, so that samples can be valid
        if any(self._would_be_redone(node, source) for source in sources):
            return False
        shallow = all(self.depth[s] < MAX_DEPTH for x in sources for s in storages(x))
        return shallow and (costs.is_small(node) or self._spare(node, sources) >= 0.5)

    def _would_be_redone(self, node: fx.Node, source: fx.Node) -> bool:
        """Whether `source` is stored anyway, and joining would compute it several times more."""
        about = self.info.of(node)
        grouped = about.kind & Kind.IMAGE and about.ops & costs.GROUPED
        spread = costs.repeats(self.info, node, source) > 2 and numel(source) > costs.SMALL
        spread &= not costs.reduces_rows(self.info, source)  # that is done once for a row
        later = (
            x for storage in storages(source) for x in self.info.accessors(storage) if x > node
        )
        return bool(grouped or spread) and any(later)

    def _spare(self, node: fx.Node, sources: list[fx.Node]) -> float:
        shares = (
            self.free_repeats[s] / costs.repeats(self.info, node, x)
            for x in sources
            for s in storages(x)
        )
        return min(shares, default=math.inf)

    def _merged(self, parts: list[_Cluster]) -> _Cluster:
        merged = _Cluster()
        for part in parts:
            self.open.remove(part)
            merged.nodes += part.nodes
            merged.reads |= part.reads
            merged.holds |= part.holds
            merged.small &= part.small
            merged.transposed |= part.transposed
            merged.layouts |= part.layouts
            merged.reduces |= part.reduces
            merged.factors |= part.factors
        self.open.append(merged)
        return merged

    def _add(self, cluster: _Cluster, node: fx.Node) -> None:
        info = self.info
        cluster.nodes.append(node)
        if is_unpacking(node):
            return
        inner = [x for x in info.sources(node) if storages(x) & cluster.holds]
        for source in (x for x in info.sources(node) if x not in inner):
            cluster.reads |= dict.fromkeys(storages(source), costs.byte_count(source))
        depth = 1 + max((self.depth[s] for x in inner for s in storages(x)), default=0)
        spare = costs.free_repeats(info, node, self._spare(node, inner))
        if multiplies := info.of(node).kind & Kind.PRODUCT:
            cluster.factors |= info.reads(node)
        follows = multiplies or any(storages(x) & self.after_product for x in inner)
        for storage in storages(node) | self.flow.facts[node].writes:
            cluster.holds.add(storage)
            (self.after_product.add if follows else self.after_product.discard)(storage)
            self.depth[storage], self.free_repeats[storage] = depth, spare
        cluster.small &= all(map(costs.is_small, (node, *info.sources(node))))
        cluster.transposed |= not multiplies and costs.touches_transposed(info, node)
        cluster.layouts |= set() if multiplies else costs.large_layouts(info, node)
        cluster.reduces |= costs.reduces_rows(info, node)

    def _writes_a_part(self, node: fx.Node, storage: Storage, cluster: _Cluster) -> bool:
        """A second write to a tensor from outside, such as a cache, would make it a whole copy."""
        creator = self.flow.creators[storage]
        covers = example(node) is not None and numel(node) >= numel(creator)
        return self.info.scatters(node) or not (covers or creator in cluster.nodes)


def device_of(node: fx.Node) -> torch.device:
    return tensors_of(node, *node.all_input_nodes)[0].device
