"""From a seed to a plan, with the nodes that it replaces and the place of its call."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import replace

import torch
from torch import fx

from fuserope.compat.symbols import marked_dynamic
from fuserope.graph.examples import example, tensors_in
from fuserope.graph.flow import storages
from fuserope.graph.node_info import GraphInfo
from fuserope.graph.operands import Symbols
from fuserope.graph.trace import tensor_arguments
from fuserope.ir.decode import (
    BATCH,
    GATED_DELTA,
    KEY,
    MAX_KEYS,
    Load,
    StepLayout,
    StepPlan,
    StepStore,
    StepValue,
    map_buffer,
    map_value,
    reachable,
)
from fuserope.ir.remarks import Reason
from fuserope.patterns.decode.addresses import Strided
from fuserope.patterns.decode.evaluate import Blocked, StepEvaluator
from fuserope.patterns.decode.growth import StepGrowth, terms
from fuserope.patterns.decode.memory import Memory, View
from fuserope.patterns.decode.rules import FACTORIES, buffer_of
from fuserope.patterns.decode.seeds import StepSeed
from fuserope.patterns.decode.sizes import StepSizes, find_sizes
from fuserope.regions.extraction import Extraction
from fuserope.regions.placement import place
from fuserope.regions.region import Placement, Refusal, Region, Seed

DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.bool, None)


def extract_step(info: GraphInfo, seed: StepSeed, dropped: dict[fx.Node, Refusal]) -> Extraction:
    """The largest legal region. Raises `Refusal` if none is legal."""
    growth = StepGrowth(seed)
    first, *others = growth.goals()
    # Without its write-back a step is still worth fusing, so that is given up first.
    goals = [first, *sorted(others, key=lambda node: bool(info.flow.facts[node].writes))]
    refusals: list[Refusal] = []
    for count in range(len(goals), 0, -1):
        if refusals and seed.kind == GATED_DELTA and not growth.updates_state(goals[:count]):
            break
        try:
            found = _settle(info, growth, goals[:count])
            dropped.update(zip(reversed(goals), refusals))
            return found
        except Refusal as refusal:
            refusals.append(refusal)
    refusals[0].drop = seed.node
    raise refusals[0]


def _settle(info: GraphInfo, growth: StepGrowth, goals: list[fx.Node]) -> Extraction:
    """Load the results of more and more upstream nodes, until what is left can be fused."""
    barriers = set(growth.evaluator.barriers)
    while True:
        try:
            return _Draft(growth, goals, barriers).extract(info)
        except Blocked as blocked:
            if blocked.node in barriers or blocked.node in goals:
                detail = "its result cannot be laid over the batch, head and channel axes"
                raise Refusal(Reason.UNSUPPORTED_INDEXING, detail, blocked.node) from None
            barriers.add(blocked.node)


class _Draft:
    """One attempt. It raises `Blocked` to ask for another, in which that node stays."""

    def __init__(self, growth: StepGrowth, goals: list[fx.Node], barriers: set[fx.Node]) -> None:
        self.growth, self.memories, self.seed = growth, growth.memories, growth.seed
        trials = growth.evaluator
        self.evaluator = StepEvaluator(self.memories, trials.mode, trials.extents, barriers)
        self.absorbed = self.evaluator.absorbed
        self.outputs: dict[Memory, list[StepStore]] = {}
        self.updates: dict[Memory, list[StepStore]] = {}
        for goal in goals:
            self._stores(goal, self._target(goal), goal)
        count = 0
        while count != len(self.absorbed):
            count = len(self.absorbed)
            self._keep_what_others_see()

    def extract(self, info: GraphInfo) -> Extraction:
        self._check_overlaps()
        stores = [*self.outputs.values(), *self.updates.values()]
        used = reachable(self.evaluator.values, (s.value for group in stores for s in group))
        # Inputs that only a dead node reads are kept, so that the nodes can be run for comparison.
        inputs = [memory.root for memory in self.evaluator.sources]
        inputs += [memory.root for memory in self.updates if memory.root not in inputs]
        nodes, twins = self._with_views(inputs)
        region, placement = self._placed(info, nodes)
        self._check_tensors(inputs, [self.evaluator.values[number] for number in used])
        sizes = find_sizes(self.memories, nodes, inputs, self.evaluator.extents[BATCH])
        if sizes.fixed and marked_dynamic(self.memories.flow.graph) & set(sizes.fixed):
            detail = "a size that its kernel needs fixed is marked as dynamic"
            advice = "Mark only the batch as dynamic, and keep it the outermost dimension."
            raise Refusal(Reason.UNSUPPORTED_TENSOR, detail, self.seed.node, advice=advice)
        symbols = Symbols(sizes.fixed)
        symbols.fixed = dict.fromkeys(sizes.fixed, example(self.seed.node))
        plan = self._plan(used, inputs, sizes)
        return Extraction(region, placement, plan, info.flow, inputs, symbols, aliases=twins)

    def _target(self, node: fx.Node) -> View:
        target = self.memories.filled_by(node)
        if target is None:
            raise Blocked(node)
        return target

    def _writers(self) -> dict[Memory, list[fx.Node]]:
        writers = defaultdict(list)
        for node in sorted(self.absorbed):
            writers[self._target(node).memory].append(node)
        return writers

    def _stores(self, node: fx.Node, view: View, last: fx.Node) -> list[StepStore]:
        """What `view` holds after `last`, by positions in its whole memory."""
        positions = (
            self.seed.positions if node is self.seed.node else self.growth.cover(node, view)[0]
        )
        whole = self.memories.view(view.memory.root).place
        places = [whole.locate(view.place.address(position)) for position in positions]
        if not places or None in places:
            raise Blocked(node)
        values = self.evaluator.written(last, view, positions)
        return [StepStore(at, value) for at, value in zip(places, values) if at is not None]

    def _keep_what_others_see(self) -> None:
        """Every memory that nodes outside can see is stored, or is left to its own nodes."""
        for memory, writers in self._writers().items():
            fresh = memory.root in self.absorbed or self._is_overwritten_factory(memory, writers[0])
            if fresh:
                self.absorbed.setdefault(memory.root, set())
        for memory, writers in self._writers().items():
            fresh = memory.root in self.absorbed
            if fresh and all(node in self.absorbed for node in self.memories.accessors(memory)):
                continue
            if memory != self.growth.state and self.growth.stateful.isdisjoint(writers):
                raise Blocked(writers[-1])
            if fresh:
                whole = self.memories.view(memory.root)
                self.outputs[memory] = self._stores(writers[-1], whole, writers[-1])
            else:
                parts = (self._stores(node, self._target(node), writers[-1]) for node in writers)
                self.updates[memory] = list(dict.fromkeys(s for part in parts for s in part))

    def _is_overwritten_factory(self, memory: Memory, writer: fx.Node) -> bool:
        """As in `out = zeros_like(v); out[:, :, 0] = ...` with one token."""
        first, whole = self.memories.fills(memory)[0], self.memories.view(memory.root).place
        if not first.step or first.step.op not in FACTORIES:
            return False
        alone = self.memories.accessors(memory)[0] is writer
        return alone and math.prod(self._target(writer).place.shape) == math.prod(whole.shape)

    def _check_overlaps(self) -> None:
        """No thread may read what another one writes."""
        sources, written = self.evaluator.sources, [*self.outputs, *self.updates]
        loads = [value for value in self.evaluator.values if isinstance(value, Load)]
        for memory in written:
            others = {m for m in (*sources, *written) if storages(m.root) & storages(memory.root)}
            places = [load.position for load in loads if sources[load.source] == memory]
            safe = others == {memory} and not (memory in self.outputs and places)
            places += [store.position for store in self.updates.get(memory, ())]
            if not safe or any(terms(place) != terms(places[0]) for place in places):
                detail = "it overwrites memory that other elements of the step still read"
                advice = "Write each element of the state back to where it was read."
                raise Refusal(Reason.MUTATION, detail, self._writers()[memory][-1], advice=advice)

    def _placed(self, info: GraphInfo, nodes: list[fx.Node]) -> tuple[Region, Placement]:
        heart = self.seed.node
        seed = Seed((heart,), heart, frozenset(node for node in nodes if node >= heart))
        region = Region("step", (seed,), tuple(nodes))
        try:
            placement = place(info, region, waiting=False)
        except Refusal as refusal:
            if refusal.reason == Reason.MUTATION and refusal.drop < heart:
                raise Blocked(refusal.drop) from None
            raise
        return region, replace(placement, exports=tuple(memory.root for memory in self.outputs))

    def _with_views(self, inputs: list[fx.Node]) -> tuple[list[fx.Node], dict[fx.Node, fx.Node]]:
        """The absorbed nodes, and the views by which they reach each other and the inputs."""
        found, pending = set(self.absorbed), list(self.absorbed)
        twins: dict[fx.Node, fx.Node] = {}
        while pending:
            user = pending.pop()
            for node in [twins[user]] if user in twins else user.all_input_nodes:
                if node in found or node in inputs or not tensors_in(example(node)):
                    continue
                trace = self.memories.flow.facts[node].trace
                root = (
                    self.memories.view(node).memory.root if torch.is_tensor(example(node)) else node
                )
                if root in inputs and (root.target, root.args) == (node.target, node.args):
                    twins[node] = root
                elif trace and trace.writes:  # it stays, and returns the argument that it wrote
                    twins[node] = tensor_arguments(node)[min(trace.writes)]
                    pending.append(node)
                elif self.memories.is_view(node):
                    found.add(node)
                    pending.append(node)
        return sorted(found), twins

    def _check_tensors(self, inputs: list[fx.Node], values: list[StepValue]) -> None:
        for node in inputs:
            if self.evaluator.mode.grad and example(node).requires_grad:
                detail = "the decode step needs a gradient, and its kernel has no backward pass"
                raise Refusal(Reason.NEEDS_GRADIENT, detail, self.seed.node)
        if other := next((value.dtype for value in values if value.dtype not in DTYPES), None):
            raise Refusal(Reason.UNSUPPORTED_TENSOR, f"the step uses {other}", self.seed.node)
        if self.evaluator.extents[KEY] > MAX_KEYS:
            detail = f"keys have {self.evaluator.extents[KEY]} channels, and at most {MAX_KEYS} fit"
            raise Refusal(Reason.TOO_LARGE, detail, self.seed.node)

    def _plan(self, used: list[int], inputs: list[fx.Node], sizes: StepSizes) -> StepPlan:
        new = {old: number for number, old in enumerate(used)}.__getitem__
        values = tuple(map_value(self.evaluator.values[number], new) for number in used)
        outputs = tuple(
            map_buffer(buffer_of(self.memories.view(memory.root), stores), new)
            for memory, stores in self.outputs.items()
        )
        updates = tuple(
            (inputs.index(memory.root), StepStore(position, new(value)))
            for memory, stores in self.updates.items()
            for position, value in stores
        )
        layouts = tuple(
            StepLayout(*Strided.of(x)[:2], x.dtype, sizes.batch_dims.get(node))
            for node, x in zip(inputs, map(example, inputs))
        )
        kind, extents = self.seed.kind, self.evaluator.extents
        return StepPlan(kind, extents, values, layouts, outputs, updates, sizes.batch_source)
