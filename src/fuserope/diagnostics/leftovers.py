"""Names the norms and cache writes that stay outside the fused call beside them, and why."""

from __future__ import annotations

import itertools
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping

from torch import Tensor, fx

from fuserope.compat.logs import ending_break
from fuserope.graph.examples import example, tensors_of
from fuserope.graph.node_info import GraphInfo, numel
from fuserope.graph.source_lines import missed, target_name
from fuserope.graph.trace import is_unpacking
from fuserope.graph.walk import nodes_from, reached
from fuserope.ir.remarks import Missed, Reason
from fuserope.regions.region import Refusal

_SEARCH_LIMIT = 96
_LARGE_OPS = (
    "mm",
    "linear",
    "matmul",
    "convolution",
    "embedding",
    "attention",
    "softmax",
    "_scaled_dot",
)
_NORMS = {"native_layer_norm", "_fused_rms_norm", "native_group_norm", "linalg_vector_norm", "std"}
_STATISTICS = {"mean", "sum", "var", "var_mean", "std_mean", "amax", "max"}
_SCALING = {"sqrt", "rsqrt", "pow", "div", "reciprocal"}
_NORM_ADVICE = "Write the norm with plain ops, right beside the rotation, on a tensor of its own."
_WRITE_ADVICE = "Write the result as it is, by one index or one slice, with no gradient."

Path = list[fx.Node]


class Leftovers:
    """Searches around the fused calls of one graph.

    `cut_off` outlives the graph. It holds the norms just before the latest graph break, by size.
    """

    def __init__(self, info: GraphInfo, cut_off: dict[int, list[Missed]]) -> None:
        self.info, self.flow, self.cut_off = info, info.flow, cut_off
        self.calls: dict[fx.Node, int | None] = {}
        self.refusals: dict[fx.Node, Refusal] = {}

    def watch(self, call: fx.Node, size: int | None, dropped: Mapping[fx.Node, Refusal]) -> None:
        """Register a fused call, with the nodes that were `dropped` from its region.

        `size` is the number of elements of the smallest tensor that it rotates. With None, only
        the writes of its own results are looked for.
        """
        self.calls[call] = size
        self.refusals |= dropped

    def remarks(self) -> Iterator[Missed]:
        found: dict[fx.Node, tuple[str, str, Path]] = {}
        for call in (call for call in self.calls if call in self.flow.facts):
            after, size = self._after(call), self.calls[call]
            nearby = [*after]
            if size is not None:
                before = self._before(call)
                nearby += [*self._neighbours(call, "prev"), *self._neighbours(call, "next")]
                for path in self._norms((*before.values(), *after.values()), size):
                    found.setdefault(path[0], ("norm", _NORM_ADVICE, path))
                for node in (node for node in before if node.op == "placeholder"):
                    yield from self.cut_off.pop(numel(node), ())
            for node in filter(self.info.is_cache_write, nearby):
                found.setdefault(node, ("cache write", _WRITE_ADVICE, after.get(node, [node])))
        for node, (what, advice, path) in sorted(found.items()):
            why, culprit = self._cause(path)
            detail = f"this {what} stays outside the fused call, because {why}"
            yield missed(node, Reason.LEFT_OUTSIDE, detail, advice, culprit)
        if end := ending_break(self.flow.module):
            self._remember_norms(f"{os.path.basename(end.filename)}:{end.lineno}")

    def _remember_norms(self, place: str) -> None:
        detail = f"this norm stays outside the fused call, because the graph breaks at {place}"
        advice = "Move what breaks the graph to before the norm."
        norms = defaultdict(list)
        for result in self.flow.graph.output_node().all_input_nodes:
            for node, *_ in self._norms([[result], *self._before(result).values()], numel(result)):
                norms[numel(result)].append(missed(node, Reason.LEFT_OUTSIDE, detail, advice))
        if norms:
            self.cut_off.clear()
            self.cut_off.update(norms)

    def _norms(self, paths: Iterable[Path], size: int) -> Iterator[Path]:
        """The paths that start at a norm. Of a LayerNorm's two statistics, the nearer counts."""
        for path in paths:
            if self._is_norm(path[0], size) and not any(self._is_norm(n, size) for n in path[1:]):
                yield path

    def _before(self, end: fx.Node) -> dict[fx.Node, Path]:
        return self._paths(end, self.info.producers)

    def _after(self, start: fx.Node) -> dict[fx.Node, Path]:
        return self._paths(start, lambda n: (u for u in n.users if self.info.uses_data(u, n)))

    def _paths(
        self, call: fx.Node, following: Callable[[fx.Node], Iterable[fx.Node]]
    ) -> dict[fx.Node, Path]:
        """The nodes nearby, each with the way from it to `call`."""
        paths: dict[fx.Node, Path] = {}

        def step(node: fx.Node) -> list[fx.Node]:
            if self._is_boundary(node) and not (node is call and node in self.calls):
                return []
            near = [x for x in following(node) if x.op != "output" and x is not call]
            for other in near:
                paths.setdefault(other, [other, *paths.get(node, ())])
            return near

        found = itertools.islice(reached([call], step), 1, _SEARCH_LIMIT)
        return {node: paths[node] for node in found}

    def _neighbours(self, call: fx.Node, direction: str) -> Iterator[fx.Node]:
        """The nodes from `call` up to the nearest matrix product or attention."""
        nearby = itertools.islice(nodes_from(call, direction), _SEARCH_LIMIT)
        return itertools.takewhile(lambda node: not self._is_large_op(node), nearby)

    def _is_large_op(self, node: fx.Node) -> bool:
        ops = self.info.of(node).ops or [target_name(node)]  # a call on DTensors has no trace
        return any(name in op for op in ops for name in _LARGE_OPS)

    def _is_custom(self, node: fx.Node) -> bool:
        foreign = any(step.op.namespace != "aten" for step in self.flow.facts[node].steps)
        return foreign or node in self.flow.opaque

    def _is_boundary(self, node: fx.Node) -> bool:
        return self._is_large_op(node) or self._is_custom(node) or self.info.is_cache_write(node)

    def _is_norm(self, node: fx.Node, size: int) -> bool:
        sources, ops = self.info.sources(node), self.info.of(node).ops
        rows = example(sources[0]) if sources else None
        if node in self.calls or not (isinstance(rows, Tensor) and numel(sources[0]) >= size):
            return False
        if self._is_custom(node):  # it looks like one if it takes a tensor and weights
            weights = tensors_of(*sources[1:])
            alike = numel(node) == numel(sources[0]) and all(x.dim() <= 1 for x in weights)
            alike = alike and not self.flow.facts[node].writes
            return alike and all(x.is_floating_point() for x in (rows, *weights))
        later = itertools.islice(reached([node], lambda n: n.users), 8)
        scales = (n in self.calls or self.info.of(n).ops & _SCALING for n in later)
        return bool(ops & _NORMS or (ops & _STATISTICS and any(scales)))

    def _cause(self, path: Path) -> tuple[str, fx.Node]:
        """The obstacle that is nearest to the call, and its node."""
        for node in reversed(path):
            name = f"`{target_name(node)}`"
            if refusal := self.refusals.get(node):
                return f"of `{target_name(refusal.culprit)}`: {refusal}", refusal.culprit
            if (problem := self.info.of(node).problem) and not is_unpacking(node):
                return f"of {name}: {problem}", node
            sources = self.info.sources(node)
            cut = is_unpacking(node) or (self.info.is_view(node) and sources)
            part = cut and numel(node) < numel(sources[0])
            facts = self.flow.facts[node]
            tracked = any(x.requires_grad for x in tensors_of(*sources))
            if tracked and facts.mode.grad and (part or facts.writes):
                return f"of {name}: it takes part of a tensor, and gradients are needed", node
        if len(path) == 1 and self.info.is_cache_write(path[0]):
            return "it writes no result of the rotation as it stands", path[0]
        return "other code uses a value on the way, or it has another large operand", path[0]
