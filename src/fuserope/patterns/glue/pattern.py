"""Glue: whatever else has rules and lies between two matrix products.

Before:  h = x + gate * y; n = layer_norm(h) * (1 + scale) + shift           6 launches
After:   h, n = torch.ops.fuserope.glue_<digest>(x, gate, y, scale, shift)   1 launch

Nothing has to be recognised, so nothing can be missed. If a cluster is refused, it is divided at
the offending node, and at the second refusal that node stays with ATen.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import suppress

import sympy
import torch
from torch import Tensor, fx

from fuserope.compat.dynamic_inputs import varied_symbols
from fuserope.compat.symbols import marked_dynamic, sizes_start_dynamic
from fuserope.graph.constants import constant
from fuserope.graph.examples import example, tensors_of
from fuserope.graph.flow import RUN_ONCE, storages
from fuserope.graph.node_info import GraphInfo
from fuserope.graph.operands import free_symbols
from fuserope.graph.rules import Kind
from fuserope.graph.source_lines import target_name
from fuserope.graph.trace import is_unpacking
from fuserope.graph.walk import nodes_from
from fuserope.ir import values
from fuserope.ir.elements import Evaluator
from fuserope.ir.index import Box
from fuserope.ir.plan import GLUE
from fuserope.ir.primitives import formulas
from fuserope.ir.remarks import Glued, Reason, Remark
from fuserope.ir.sizes import Hints
from fuserope.kernels.target import why_no_kernels
from fuserope.patterns.glue import costs, products
from fuserope.patterns.glue.clusters import INDEXED, clusters, device_of
from fuserope.patterns.tables import is_integral
from fuserope.regions import words
from fuserope.regions.extraction import Extraction
from fuserope.regions.growth import gathers
from fuserope.regions.pattern import Pattern, Words
from fuserope.regions.region import Refusal, Region, Seed

MAX_ARGUMENTS = 64
"""Of any op, in torch's dispatcher."""
_PLAIN_BODIES = *RUN_ONCE, "cond", "while_loop"
"""Other higher-order ops, such as FlexAttention, run their bodies under `vmap` or compile them."""
_NO_BACKWARD = {
    *("native_group_norm", "native_batch_norm", "cudnn_batch_norm", "_native_batch_norm_legit"),
    *("_native_batch_norm_legit_no_training", "max_pool2d_with_indices", "max"),
}


class Glue(Pattern):
    kind, remark, excluded, calls_aten = GLUE, Glued, Kind.CONTRACTION, False

    def __init__(self, info: GraphInfo, remarks: list[Remark], siblings: bool = False) -> None:
        super().__init__(info, remarks)
        self._siblings = siblings
        self._apart: set[fx.Node] = set()
        self._barred: dict[fx.Node, str] = {}
        self._parted: dict[fx.Node, str] = {}
        self.takes_products = products.is_bound_by_weights(self.info)
        self._channels = _channel_symbols(self.flow.graph)

    def seeds(self) -> Iterable[Seed]:
        plain = not self.flow.owner or self.flow.owner.startswith(_PLAIN_BODIES)
        return self._seeds(self.flow.graph.nodes, self.flow.facts) if plain else ()

    def _seeds(self, nodes: Iterable[fx.Node], among: Container[fx.Node]) -> list[Seed]:
        found = clusters(
            self.info,
            nodes,
            lambda n: n in among and not self._why_not(n),
            self._apart,
            self._siblings,
        )
        return [self._seed(cluster) for cluster in found if self._is_worthwhile(cluster)]

    def _seed(self, nodes: list[fx.Node]) -> Seed:
        """Remarks name a cluster's first statistic, activation or product, or its last node."""
        kinds = Kind.REDUCE | Kind.FUNCTION | Kind.PRODUCT
        telling = (n for n in nodes if self.info.of(n).kind & kinds)
        tensors = [
            x for n in nodes for x in (*self.info.sources(n), n) if isinstance(example(x), Tensor)
        ]
        return Seed((next(telling, nodes[-1]),), tensors[0], frozenset(nodes))

    def again(self, seed: Seed) -> Seed | None:
        nodes = sorted(node for node in seed.core if node in self.flow.facts)
        return self._seed(nodes) if nodes else None

    def _is_worthwhile(self, nodes: list[fx.Node]) -> bool:
        work = [node for node in nodes for _ in range(costs.launches(self.info, node))]
        return len(work) > 1 or any(costs.is_slow_alone(self.info, node) for node in work)

    def why_outside(self, node: fx.Node) -> str:
        """Why a node is in no region, after the last seed. Empty if it only had no neighbour."""
        return self._why_not(node) or self._parted.get(node, "")

    def _why_not(self, node: fx.Node) -> str:
        """Why `node` cannot be in a region. Empty if it can."""
        info, about = self.info, self.info.of(node)
        if is_unpacking(node):
            return self._why_not(node.all_input_nodes[0])
        if why := about.problem or self._barred.get(node):
            return why
        device, results = device_of(node), tensors_of(node)
        if why_no_kernels(device):
            return f"fuserope has no kernel for it on {device.type}"
        tracked = self.flow.is_tracked(node) or any(x.requires_grad for x in results)
        writes = any(map(self.flow.is_foreign, self.flow.facts[node].writes))
        if (tracked and writes) or self.flow.facts[node].mode.tangents:
            return "it needs a gradient"
        if gathers(about.ops - {"gather"}) and not self._is_lookup_in_mask(node):
            return "it gathers whole rows, which ATen does at the speed of the memory"
        if tracked and about.ops & _NO_BACKWARD:
            return "its backward pass needs what only ATen's kernel saves"
        if about.kind & Kind.PRODUCT and self.takes_products:
            return products.why_by_library(info, node)
        if about.kind & Kind.PRODUCT or "bmm" in about.ops:
            return "it is a matrix product"
        if about.kind & Kind.REDUCE and not about.kind & Kind.IMAGE:
            widths = free_symbols(*example(info.sources(node)[0]).shape[-1:])
            if not (about.kind & Kind.GLUE or widths <= self._channels):
                return "the width of its rows varies"
            if costs.touches_transposed(info, node):
                return "its rows are not contiguous"
        return ""

    def _is_lookup_in_mask(self, node: fx.Node) -> bool:
        """Whether it reads a mask at fixed positions, as transformers does with its padding."""
        mask, *indices = self.info.sources(node)
        known = (constant(self.flow, x) for x in indices)
        return example(mask).dtype == torch.bool and all(
            x and not free_symbols(*x[1]) for x in known
        )

    def region(self, seeds: Sequence[Seed], barred: Container[fx.Node]) -> Region:
        """The cluster with its inner views, and those of a tensor written or read in parts."""
        core = seeds[0].core
        sources = {x for node in core for x in self.info.sources(node)} - core
        uses = Counter(storage for source in sources for storage in storages(source))
        written = {storage for node in core for storage in self.flow.facts[node].writes}
        nodes = set(core)
        for source in sources:
            views = list(self._views_up_from(source, barred))
            inner = views and self.info.sources(views[-1])[0] in core
            if inner or any(uses[s] > 1 or s in written for s in storages(source)):
                nodes.update(views)
        return Region(self.noun, tuple(seeds), tuple(sorted(nodes)))

    def _views_up_from(self, node: fx.Node, barred: Container[fx.Node]) -> Iterator[fx.Node]:
        while self.info.is_view(node) and node not in barred and node not in self._apart:
            yield node
            node = self.info.sources(node)[0]

    def adjust(self, found: Extraction) -> Extraction | None:
        plan, core = found.plan, found.region.core
        if not (plan.outputs or plan.writes):
            return None
        if not plan.inputs:
            why = "a fused op takes its device from a tensor, and it has none"
            self._apart.add(min(core))  # so that it is barred at once
            raise Refusal(Reason.UNSUPPORTED_TENSOR, why, min(core))
        if blank := _unfilled_blank(found):
            self._apart.add(blank)
            raise Refusal(Reason.UNSUPPORTED_TENSOR, "a later op has yet to fill it", blank)
        if unchecked := _unchecked_index(self.info, found):
            self._apart.add(unchecked)
            raise Refusal(Reason.UNSUPPORTED_INDEXING, "no result needs its index", unchecked)
        if len(plan.inputs) + plan.numbers + plan.symbols > MAX_ARGUMENTS:
            raise Refusal(Reason.TOO_LARGE, "it has too many operands", max(core))
        return found

    def refused(self, seed: Seed, refusal: Refusal) -> Sequence[Seed]:
        nodes = sorted(seed.core)
        failed = refusal.reason in (Reason.KERNEL_FAILED, Reason.INTERNAL_ERROR)
        why = f"its region has the miss `{refusal.reason}`" if failed else str(refusal)
        if failed and self._parted.get(nodes[0]) != why:
            super().refused(seed, refusal)
        if failed or refusal.reason == Reason.MISMATCH:  # any node may be at fault
            node = nodes[len(nodes) // 2]
        else:
            inside = set(self.region([seed], ()).nodes)
            node = next((n for n in (refusal.culprit, refusal.drop) if n in inside), nodes[-1])
        node = node.all_input_nodes[0] if is_unpacking(node) and node in seed.core else node
        if node in seed.core and (node in self._apart or node is nodes[0]):
            self._barred[node] = why
        self._apart.add(node)
        self._parted |= dict.fromkeys(nodes, why)
        span = itertools.takewhile(lambda n: n <= nodes[-1], nodes_from(nodes[0].prev))
        return self._seeds(span, seed.core)

    def describe(self, found: Extraction) -> Words:
        working = (n for n in sorted(found.region.core) if costs.launches(self.info, n))
        return Words(
            words.stores(found.plan), words.norms(found), ", ".join(map(target_name, working))
        )


def _unfilled_blank(found: Extraction) -> fx.Node | None:
    """An `empty` tensor that shows in a result. Such elements cannot be compared with eager's."""
    evaluator = Evaluator(Hints(list(found.symbols.free.values())), found.plan.device)
    for value in (output.value for output in found.plan.outputs):
        if blanks := [x for x in values.toposort([value]) if x.op == "nothing"]:
            expanded = formulas.expand_all(value)
            with suppress(values.Unsupported):
                pieces = evaluator.pieces(expanded, Box.covering("at", value.shape))
                if any(term.op == "nothing" for _, term in pieces):
                    return found.origins[blanks[0]]
    return None


def _unchecked_index(info: GraphInfo, found: Extraction) -> fx.Node | None:
    """A node whose index no `take` of the plan reads, so that nothing keeps it in range."""
    indices = values.toposort(x.args[1] for x in found.plan.values if x.op == "take")
    read = {s for x in indices if x.op == "input" for s in storages(found.inputs[x.attrs.slot])}
    for node in (x for x in found.region.core if info.of(x).ops & INDEXED):
        given = (x for x in info.sources(node) if is_integral(x) and not constant(info.flow, x))
        if not all(storages(x) <= read for x in given):
            return node
    return None


def _channel_symbols(graph: fx.Graph) -> set[sympy.Symbol]:
    """Sizes that are symbolic only because all are, and that no tensor has but as its last.

    To fix any other size for a kernel would compile the graph again whenever that size changes.
    """
    if not sizes_start_dynamic():
        return set()
    shapes = [x.shape for node in graph.nodes for x in tensors_of(node)]
    last = free_symbols(*(size for shape in shapes for size in shape[-1:]))
    others = free_symbols(*(size for shape in shapes for size in shape[:-1]))
    return last - others - marked_dynamic(graph) - varied_symbols(graph)
