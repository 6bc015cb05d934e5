"""Grows a seed downstream: to the new state, its write-back, and the output with its casts."""

from __future__ import annotations

import heapq
import math

from torch import fx

from fuserope.graph.trace import tensor_arguments
from fuserope.ir.decode import BATCH, CAUSAL_CONV, HEAD, VALUE, Apply, Position, Result, reachable
from fuserope.patterns.decode.evaluate import Blocked
from fuserope.patterns.decode.memory import Memory, View
from fuserope.patterns.decode.seeds import StepSeed, tilings

MAX_VALUES = 500
"""Growth stops here. One token of a delta rule takes about 70."""


def terms(position: Position) -> list[object]:
    """What of a position tells the threads of a kernel apart."""
    return [index if index.terms else None for index in position]


class StepGrowth:
    """Tries nodes on the seed's evaluator, whose record of absorbed nodes is therefore too long."""

    def __init__(self, seed: StepSeed) -> None:
        self.seed, self.evaluator = seed, seed.evaluator
        self.memories = self.evaluator.memories
        self.state = self.evaluator.sources[self.seed.state.source]
        absorbed = self.evaluator.absorbed.items()
        self.stateful = {node for node, values in absorbed if any(map(self._reads_state, values))}
        """The nodes that are known to depend on the old state."""

    def goals(self) -> list[fx.Node]:
        """The nodes worth computing, the seed first. What they need comes with them."""
        goals, first = [self.seed.node], min(self.stateful)
        filled = {view.memory for view in map(self.memories.filled_by, self.stateful) if view}
        filled.add(self.state)
        pending = sorted({node for memory in filled for node in self.memories.accessors(memory)})
        tried = set(self.stateful)
        while pending and len(self.evaluator.values) < MAX_VALUES:
            node = heapq.heappop(pending)
            target = None if node in tried or node < first else self.memories.filled_by(node)
            tried.add(node)
            if not target or not self._follows(node, filled):
                continue
            values = self.cover(node, target)[1]
            if not values:
                continue
            self.stateful.add(node)
            if self._is_worthwhile(node, values):
                goals.append(node)
            filled.add(target.memory)
            for reader in self.memories.accessors(target.memory):
                heapq.heappush(pending, reader)
        return goals

    def updates_state(self, goals: list[fx.Node]) -> bool:
        """Whether some goal joins the seed with the old state, element by element."""
        wanted = {*self.seed.values, self.evaluator.add(self.seed.state)}
        results = (value for goal in goals for value in self.evaluator.absorbed.get(goal, ()))
        return any(wanted <= self._outside_sums(value) for value in results)

    def cover(self, node: fx.Node, view: View) -> tuple[list[Position], list[int]]:
        """A tiling of `view` under which each thread reads only its own part of the state."""
        evaluator, barriers = self.evaluator, set(self.evaluator.barriers)
        for positions in tilings(view.place.shape, evaluator.extents):
            while evaluator.sees_through(node):
                try:
                    values = evaluator.written(node, view, positions)
                except Blocked as blocked:
                    if blocked.node in self.stateful or blocked.node in evaluator.barriers:
                        break
                    evaluator.barriers.add(blocked.node)
                    continue
                if all(map(self._stays_in_its_part, values)):
                    return positions, values
                break
            evaluator.barriers.intersection_update(barriers)
        return [], []

    def _follows(self, node: fx.Node, filled: set[Memory]) -> bool:
        """Anything may follow a state or a window. An output is followed only along one path."""
        extents = self.evaluator.extents
        for source in tensor_arguments(node):
            memory = self.memories.view(source).memory
            if memory not in filled:
                continue
            size = math.prod(self.memories.view(memory.root).place.shape)
            if size > extents[BATCH] * extents[HEAD] * extents[VALUE] or memory == self.state:
                return True
            if all(
                other is node or other in self.stateful for other in self.memories.accessors(memory)
            ):
                return True
        return False

    def _is_worthwhile(self, node: fx.Node, values: list[int]) -> bool:
        if self.memories.flow.facts[node].writes:
            return True
        last = self.evaluator.values[values[-1]]
        if isinstance(last, Apply) and last.op == "cast":
            narrow = self.evaluator.values[last.operands[0]].dtype
            if narrow and narrow.itemsize < last.dtype.itemsize:
                return False
        return not set(self.seed.values).isdisjoint(reachable(self.evaluator.values, values))

    def _outside_sums(self, root: int) -> set[int]:
        found, pending = set(), {root}
        while pending:
            found.add(number := pending.pop())
            value = self.evaluator.values[number]
            if isinstance(value, Result):
                pending |= {value.formula} - found
            elif isinstance(value, Apply) and value.op != "sum":
                pending |= set(value.operands) - found
        return found

    def _reads_state(self, value: int) -> bool:
        return any(x.source == self.seed.state.source for x in self.evaluator.loads_of(value))

    def _stays_in_its_part(self, value: int) -> bool:
        state = self.seed.state
        loads = [x for x in self.evaluator.loads_of(value) if x.source == state.source]
        if self.seed.kind != CAUSAL_CONV and not loads:
            return False
        return all(terms(load.position) == terms(state.position) for load in loads)
