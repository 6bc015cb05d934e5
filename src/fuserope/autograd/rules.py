"""Whether autograd sees a fused call as it saw the region's nodes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence, Set
from functools import cached_property, reduce
from operator import or_

from torch import fx

from fuserope.graph.examples import example, tensors_in
from fuserope.graph.flow import Storage, storages
from fuserope.graph.node_info import GraphInfo
from fuserope.graph.source_lines import target_name
from fuserope.graph.walk import reached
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
        """Raises `Refusal`."""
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
        """The outputs that need a gradient, apart where they can go backward one after the other.

        Q and K that meet in attention stay together. So do two of which one reaches every result of
        the graph that the other does.
        """
        exports, groups = found.placement.exports, list[list[int]]()
        live = [number for number, on in enumerate(self._live(found)) if on]
        if len(live) < 2:
            return (tuple(live),) if live else ()
        ends = [self._ends[export] for export in exports]
        for n in live:
            nested = (g for g in groups if all(ends[n] & ends[m] in (ends[n], ends[m]) for m in g))
            if group := next(nested, None):
                group.append(n)
            else:
                groups.append([n])
        return tuple(map(tuple, groups))

    def go_back_together(self, found: Extraction, groups: Sequence[Sequence[int]]) -> bool:
        """If not, eager may never look at a tensor that it has saved for one output of a group."""
        exports = found.placement.exports
        return all(len({self._ends[exports[n]] for n in group}) == 1 for group in groups)

    def inputs_to_copy(self, found: Extraction, saved: Set[int], extra: Set[int]) -> set[fx.Node]:
        """The `saved` inputs that may be written before the backward pass, which would then raise.

        A caller can have meant to overwrite only the `extra` ones, which eager does not save.
        """
        inputs = found.inputs
        returned = self.flow.facts[self.flow.graph.output_node()].reads
        copied = {inputs[n] for n in saved if self._is_written_later(inputs[n], found)}
        for given in (inputs[n] for n in extra):
            if any(s in returned or self.flow.is_foreign(s) for s in storages(given)):
                copied.add(given)
        return copied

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
        done = max([node, *(w for s in memory for w in self.flow.writers.get(s, ()))])
        views = reached([node], lambda n: (u for u in n.users if storages(u) & memory))
        readers = (u for view in views for u in view.users if self.info.uses_data(u, view))
        working = (u for u in readers if u in inside and u > done and not self.info.is_view(u))
        return min(working, default=None)

    @cached_property
    def _ends(self) -> dict[fx.Node, int]:
        """For each node, a bit for each result of the graph that its gradient can come from."""
        by_node: dict[fx.Node, int] = defaultdict(int)
        by_storage: dict[Storage, int] = defaultdict(int)

        def receive(node: fx.Node, ends: int) -> None:
            if needs_gradient(node):
                by_node[node] |= ends
                for storage in storages(node):
                    by_storage[storage] |= ends

        for number, result in enumerate(self.flow.graph.output_node().all_input_nodes):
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
