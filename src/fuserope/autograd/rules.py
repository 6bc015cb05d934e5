"""Whether autograd sees a fused call as it saw the region's nodes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property, reduce
from operator import or_

from torch import fx

from fuserope.compat.autograd import saves_tensors
from fuserope.graph.examples import example, tensors_in
from fuserope.graph.flow import Storage, storages
from fuserope.graph.node_info import GraphInfo
from fuserope.graph.source_lines import target_name
from fuserope.graph.walk import next_nodes, reached
from fuserope.ir.plan import Plan
from fuserope.ir.remarks import Reason
from fuserope.ir.values import Value
from fuserope.regions.extraction import Extraction
from fuserope.regions.region import Refusal


def needs_gradient(node: fx.Node) -> bool:
    return any(tensor.requires_grad for tensor in tensors_in(example(node)))


class GradientRules:
    def __init__(self, info: GraphInfo) -> None:
        self.info, self.flow = info, info.flow

    def check(self, found: Extraction) -> None:
        """Raise `Refusal` if autograd could tell the fused call from the nodes."""
        if not self.flow.facts[found.placement.anchor].mode.grad:
            return
        noun = found.region.noun
        for node in found.region.nodes if any(found.needs_grad) else ():
            if not self.flow.facts[node].mode.grad and any(
                map(needs_gradient, node.all_input_nodes)
            ):
                why = f"it is a view taken without gradients, inside a {noun} that has them"
                raise Refusal(Reason.GRADIENT_DIFFERS, why, node)
            if self._is_watched(node) and (user := self._consumer(found, node)):
                why = f"its gradient can be asked for, and would lack the share of the {noun}"
                follows = any(node >= seed.ends[0] for seed in found.region.seeds)
                raise Refusal(Reason.GRADIENT_DIFFERS, why, node, user if follows else node)
        if any(found.needs_grad) and (taker := self._data_taker(found)):
            why = f"a write through `.data` could change what eager has saved for the {noun}"
            raise Refusal(Reason.GRADIENT_DIFFERS, why, taker)
        for export, live in zip(found.placement.exports, self._live(found)):
            if live != needs_gradient(export) and not self._is_written_later(export, found):
                why = "whether its result needs a gradient does not follow from its values"
                raise Refusal(Reason.GRADIENT_DIFFERS, why, export)

    def backward_groups(self, found: Extraction) -> tuple[tuple[int, ...], ...]:
        """Group the outputs that need a gradient by the autograd node that they will share.

        Outputs that eager can go backward from one after the other get a node each. Q and K that
        meet in attention share one.
        """
        exports, groups = found.placement.exports, list[list[int]]()
        for n in (number for number, on in enumerate(self._live(found)) if on):
            fitting = (g for g in groups if all(self._may_share(exports[n], exports[m]) for m in g))
            if group := next(fitting, None):
                group.append(n)
            else:
                groups.append([n])
        return tuple(map(tuple, groups))

    def _may_share(self, a: fx.Node, b: fx.Node) -> bool:
        """Whether eager needs `retain_graph` for two backward passes that reach one each."""
        fewer, more = sorted((a, b), key=lambda node: self._ends[node].bit_count())
        if self._ends[fewer] in (0, self._ends[more]):
            return True
        if self._ends[fewer] & ~self._ends[more]:
            return False
        behind = reached([example(more).grad_fn], next_nodes)  # both passes would run these
        return any(map(saves_tensors, behind))

    def go_back_together(self, found: Extraction, group: Sequence[int]) -> bool:
        """Whether each backward pass that reaches one of these outputs reaches them all."""
        return len({self._ends[found.placement.exports[n]] for n in group}) == 1

    def overwritable(self, found: Extraction) -> list[int]:
        """The inputs that the graph or its caller may write to before the backward pass."""
        returned = self.flow.facts[self.flow.graph.output_node()].reads
        return [
            slot
            for slot, x in enumerate(found.inputs)
            if self._is_written_later(x, found)
            or any(s in returned or self.flow.is_foreign(s) for s in storages(x))
        ]

    def saveable(self, found: Extraction) -> list[int]:
        """The outputs that keep the value that they were made with."""
        returned = self.flow.facts[self.flow.graph.output_node()].reads
        return [
            number
            for number, export in enumerate(found.placement.exports)
            if not (storages(export) & returned or self.flow.is_written(export))
        ]

    def _is_written_later(self, node: fx.Node, found: Extraction) -> bool:
        end = self.flow.graph.output_node()
        return any(self.flow.writes_between(s, found.placement.anchor, end) for s in storages(node))

    def _data_taker(self, found: Extraction) -> fx.Node | None:
        """A later `.data` of an input or a result. Autograd sees no write through it."""
        memory = {s for node in (*found.inputs, *found.placement.exports) for s in storages(node)}
        later = (n for n in self._data_takers if n in self.flow.facts and n > found.region.first)
        return next((node for node in later if self.flow.facts[node].reads & memory), None)

    @cached_property
    def _data_takers(self) -> list[fx.Node]:
        return [node for node in self.flow.graph.nodes if "get_data_attr" in target_name(node)]

    def _live(self, found: Extraction) -> list[bool]:
        if any(found.needs_grad):
            return _differentiable(found.plan, found.needs_grad)
        return [False] * len(found.plan.outputs)

    def _is_watched(self, node: fx.Node) -> bool:
        """Whether the very tensor, and not just a view of it, leaves the graph or gets a hook."""
        same = reached([node], lambda n: (u for u in n.users if example(u) is example(node)))
        users = (user for alias in same for user in alias.users)
        return needs_gradient(node) and any(
            user.op == "output" or user in self.flow.opaque or "hook" in target_name(user)
            for user in users
        )

    def _consumer(self, found: Extraction, node: fx.Node) -> fx.Node | None:
        """A node of the region that computes from the final value of `node`."""
        inside, memory = set(found.region.nodes), storages(node)
        writers = (w for s in memory for w in self.flow.writers.get(s, ()))
        done = max([node, *(w for w in writers if self._gives_new_history(w, memory))])
        views = reached([node], lambda n: (u for u in n.users if storages(u) & memory))
        readers = (u for view in views for u in view.users if self.info.uses_data(u, view))
        working = (u for u in readers if u in inside and u > done and not self.info.is_view(u))
        return min(working, default=None)

    def _gives_new_history(self, writer: fx.Node, memory: frozenset[Storage]) -> bool:
        """A write under `no_grad` or through `detach` leaves the tensor its autograd node."""
        way = reached([writer], lambda n: (x for x in n.all_input_nodes if storages(x) & memory))
        detached = any(target_name(x) == "detach" or x in self._data_takers for x in way)
        return self.flow.is_tracked(writer) and not detached

    @cached_property
    def _ends(self) -> dict[fx.Node, int]:
        """For each node, a bit for each result or written argument that its gradient comes from."""
        by_node: dict[fx.Node, int] = defaultdict(int)
        by_storage: dict[Storage, int] = defaultdict(int)

        def receive(node: fx.Node, ends: int) -> None:
            if needs_gradient(node):
                by_node[node] |= ends
                for storage in storages(node):
                    by_storage[storage] |= ends

        graph = self.flow.graph
        written = filter(self.flow.is_written, graph.find_nodes(op="placeholder"))
        for number, result in enumerate((*graph.output_node().all_input_nodes, *written)):
            receive(result, 1 << number)
        for node in reversed(self.flow.graph.nodes):
            ends = reduce(or_, (by_storage[s] for s in self.flow.facts[node].writes), by_node[node])
            for source in node.all_input_nodes:
                receive(source, ends)
        return by_node


def _differentiable(plan: Plan, needed: Sequence[bool]) -> list[bool]:
    """For each output, whether it depends on a `needed` input through floating-point values."""
    varying: set[Value] = set()
    for value in plan.values:
        varies = (
            needed[value.attrs.slot] if value.op == "input" else varying.intersection(value.args)
        )
        if varies and value.dtype.is_floating_point:
            varying.add(value)
    return [output.value in varying for output in plan.outputs]
