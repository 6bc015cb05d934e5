"""What each node is to a region: which kind of op, and whose data it reads."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor, fx

from fuserope.graph.examples import example, is_fractional, reads_metadata, tensors_of
from fuserope.graph.flow import Facts, Flow, Storage, storages
from fuserope.graph.operands import concrete
from fuserope.graph.rules import Kind, rule_for
from fuserope.graph.source_lines import target_name
from fuserope.graph.trace import Trace, is_unpacking, slots_in, tensor_arguments
from fuserope.graph.translate import Translator
from fuserope.ir.plan import MAX_WIDTH
from fuserope.ir.primitives.formulas import CONTRACTIONS, PRODUCTS, REDUCTIONS
from fuserope.ir.primitives.images import GROUP_NORMS
from fuserope.ir.values import Unsupported

_COPIES = {"copy", "index_copy", "index_put", "scatter"}
_HIDDEN = {
    "_get_data_attr": "autograd does not count the writes through it",
    "one_hot": "a kernel could not report a class that is out of range",
}
"""Calls that do more than their trace on fake tensors shows."""
BEYOND_ARITHMETIC = Kind.FUNCTION | Kind.LOGIC | Kind.INTEGER | Kind.CONTRACTION | Kind.GLUE


@dataclass(frozen=True)
class NodeInfo:
    kind: Kind = Kind.NONE
    """Of all its ATen ops together."""
    ops: frozenset[str] = frozenset()
    problem: str = ""
    """Why no region can hold the node. Empty if one can."""
    data: frozenset[int] | None = None
    """The positions of the tensor arguments that matter for more than their shape and dtype."""

    @cached_property
    def is_view(self) -> bool:
        return not self.problem and not self.kind & ~(Kind.VIEW | Kind.INTEGER)

    @property
    def sums(self) -> bool:
        return bool(self.kind & (Kind.REDUCE | Kind.CONTRACTION)) or "bmm" in self.ops


def numel(node: fx.Node) -> int:
    return sum(math.prod(concrete(tensor.shape)) for tensor in tensors_of(node))


def _why_excluded(about: NodeInfo, trace: Trace) -> str:
    if about.kind & Kind.PRODUCT:
        return "it is a matrix product"
    if about.kind & Kind.GLUE and not about.kind & (Kind.CONTRACTION | Kind.FUNCTION):
        return "it is a softmax, a loss, pooling, or a statistic of other rows than a head's"
    if about.kind & Kind.INTEGER:
        return f"its result is {trace.tensors[-1].dtype}"
    if not about.kind & Kind.CONTRACTION:
        return "it is an activation" if about.kind & Kind.FUNCTION else "it selects by a mask"
    if "sum" in about.ops:
        return "it does not reduce the last dimensions"
    return "it is a matrix product" if "bmm" in about.ops else "it is a convolution"


class GraphInfo:
    """No region may hold an op of the `excluded` kinds."""

    def __init__(self, flow: Flow, excluded: Kind = BEYOND_ARITHMETIC) -> None:
        self.flow, self.excluded = flow, excluded
        self._known: dict[object, NodeInfo] = {}
        self._latest: dict[fx.Node, tuple[Facts, NodeInfo]] = {}

    def excluding(self, kinds: Kind) -> GraphInfo:
        """A `GraphInfo` that excludes other `kinds`, and shares this one's cache."""
        other = GraphInfo(self.flow, kinds)
        other._known = self._known
        return other

    def of(self, node: fx.Node) -> NodeInfo:
        facts, latest = self.flow.facts[node], self._latest.get(node)
        if latest is None or latest[0] is not facts:
            latest = self._latest[node] = facts, self._look_up(node, facts)
        return latest[1]

    def _look_up(self, node: fx.Node, facts: Facts) -> NodeInfo:
        if is_unpacking(node):
            parent = self.of(node.all_input_nodes[0])
            makes = any(self.flow.creators.get(storage) is node for storage in storages(node))
            return NodeInfo(Kind.COPY if makes else Kind.VIEW, problem=parent.problem)
        if not facts.trace:
            return NodeInfo(problem="it is not a call on plain tensors that can be traced")
        if node.meta.get("unbacked_bindings"):
            return NodeInfo(problem="the size of its result depends on data")
        # An index or a mask may be a constant for one node and not for its like.
        indexed = any(not is_fractional(x) for x in facts.trace.tensors)
        several = not isinstance(example(node), Tensor)  # it matters which of them are used
        picked = "bmm" in facts.ops  # and where a batch of weights comes from
        key = (
            node if indexed or several or picked else (id(facts.trace), self.flow.is_tracked(node))
        )
        if key not in self._known:
            self._known[key] = self._classify(node, facts.trace)
        about = self._known[key]
        if about.is_view and not storages(node) <= facts.reads:
            return NodeInfo(ops=about.ops, problem="it is unclear whether it makes a copy")
        if about.kind & self.excluded:
            return NodeInfo(ops=about.ops, problem=_why_excluded(about, facts.trace))
        return about

    def supported(self, node: fx.Node) -> bool:
        return not self.of(node).problem

    def is_view(self, node: fx.Node) -> bool:
        """Whether it returns memory of its arguments, without touching any."""
        return self.of(node).is_view

    def working(self, nodes: Iterable[fx.Node]) -> list[fx.Node]:
        """Those of `nodes` that are not views."""
        return [node for node in nodes if not self.is_view(node)]

    def is_cache_write(self, node: fx.Node) -> bool:
        floats = [x for x in tensors_of(*node.all_input_nodes) if x.dim() > 1]
        copies = self.of(node).ops & _COPIES and any(x.is_floating_point() for x in floats)
        return bool(copies) and any(map(self.flow.is_foreign, self.flow.facts[node].writes))

    def scatters(self, node: fx.Node) -> bool:
        return bool(self.of(node).ops & {"index_copy", "index_put"})

    def sources(self, node: fx.Node) -> list[fx.Node]:
        """The arguments whose data `node` uses."""
        if is_unpacking(node):
            return node.all_input_nodes[:1]
        data, given = self.of(node).data, tensor_arguments(node)
        return given if data is None else [x for i, x in enumerate(given) if i in data]

    def reads(self, node: fx.Node) -> set[Storage]:
        return {storage for source in self.sources(node) for storage in storages(source)}

    def producers(self, node: fx.Node) -> list[fx.Node]:
        """The nodes whose work `node` reads: its arguments, and earlier writes to their memory."""
        found = list(self.sources(node))
        for storage in () if self.is_view(node) else self.reads(node):
            writers = self.flow.writers.get(storage, [])
            end = bisect_left(writers, node)
            found += writers[max(end - 4, 0) : end]  # those lead to the earlier ones
        return found

    def holders(self, storage: Storage) -> Iterator[fx.Node]:
        """The nodes that return this memory: its creator, then views and in-place ops."""
        pending, seen = [self.flow.creators[storage]], set()
        while pending:
            yield (holder := pending.pop())
            fresh = [u for u in holder.users if u not in seen and storage in storages(u)]
            seen.update(fresh)
            pending += fresh

    def accessors(self, storage: Storage) -> Iterator[fx.Node]:
        """The nodes that may read or write this memory, or that let it leave the graph."""
        for holder in self.holders(storage):
            for user in holder.users:
                if self.uses_data(user, holder) and not self.is_view(user):
                    yield user

    def uses_data(self, user: fx.Node, source: fx.Node) -> bool:
        """Whether `user` needs more of `source` than its shape or dtype. `type_as` does not."""
        if reads_metadata(user):
            return False
        return source in self.sources(user) or source not in tensor_arguments(user)

    def _classify(self, node: fx.Node, trace: Trace) -> NodeInfo:
        ops = frozenset(self.flow.facts[node].ops)
        rules = [(step, rule_for(step.op)) for step in trace.steps]
        try:
            translator = Translator(self.flow, None)
            translator.run(node)
            if not trace.results and not trace.writes:
                raise Unsupported("it returns no tensor")
            if isinstance(example(node), Tensor) and not trace.writes:
                translator.value(node)
        except Unsupported as problem:
            return NodeInfo(ops=ops, problem=str(problem))
        made = [trace.tensors[slot.index] for step in trace.steps for slot in step.results]
        fractional = all(map(is_fractional, tensors_of(node) or made[-1:]))
        kind = Kind.NONE if fractional else Kind.INTEGER
        for step, rule in rules:  # the work on an index inside a call does not count
            if rule and (not fractional or is_fractional(trace.tensors[step.results[0].index])):
                kind |= rule.kind
        if any(v.op == "select" and v.dtype.is_floating_point for v in translator.origins):
            kind |= Kind.LOGIC
        if any(value.op in CONTRACTIONS for value in translator.origins):
            kind |= Kind.CONTRACTION
        if any(value.op in PRODUCTS for value in translator.origins):
            kind = kind & ~Kind.COMBINE | Kind.PRODUCT | Kind.GLUE
        for value in (x for x in translator.origins if x.op in REDUCTIONS):
            rows = value.args[0]
            if value.op in GROUP_NORMS or (rows.op == "permute" and value.op != "sum_across"):
                kind |= Kind.REDUCE | Kind.GLUE | Kind.IMAGE
            elif rows.shape[-1] > MAX_WIDTH:
                kind |= Kind.GLUE
        if target_name(node) == "interpolate":
            kind |= Kind.GLUE
        used = [step.arguments for step, rule in rules if rule and rule.kind != Kind.BLANK]
        data = frozenset(slot.index for slot in slots_in([used, trace.results]))
        why = "it addresses memory directly" if "as_strided" in ops else ""
        return NodeInfo(kind, ops, _HIDDEN.get(target_name(node), why), data)
