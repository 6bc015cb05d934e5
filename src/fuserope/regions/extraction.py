"""Turns a placed region into a plan, together with the nodes that supply its arguments."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import sympy
import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fuserope.compat.symbols import has_guards, marked_dynamic
from fuserope.graph.examples import example
from fuserope.graph.flow import Flow, storages
from fuserope.graph.operands import Symbols
from fuserope.graph.trace import outline
from fuserope.graph.translate import Translator
from fuserope.ir.plan import Plan
from fuserope.ir.remarks import Reason
from fuserope.ir.sizes import symbol
from fuserope.ir.values import Unsupported, Value
from fuserope.regions.original import Original, copy_nodes
from fuserope.regions.region import Placement, Refusal, Region


@dataclass(frozen=True)
class Extraction:
    region: Region
    placement: Placement
    plan: Plan
    flow: Flow
    inputs: Sequence[fx.Node]
    symbols: Symbols
    numbers: Sequence[fx.Node]
    """With `inputs` and the free `symbols`, the arguments of the call."""
    origins: Mapping[Value, fx.Node]
    """The node behind each value of the plan."""

    @property
    def device(self) -> torch.device:
        return torch.device(example(self.region.seeds[0].source).device)

    @property
    def needs_grad(self) -> tuple[bool, ...]:
        tracked = self.flow.facts[self.placement.anchor].mode.grad and any(
            example(node).requires_grad for node in self.placement.exports
        )
        return tuple(tracked and example(node).requires_grad for node in self.inputs)

    @property
    def outline(self) -> Hashable:
        flow, nodes = self.flow, self.region.nodes
        modes = tuple(flow.facts[node].mode.autocast for node in nodes)
        return outline(nodes, self.inputs), modes

    def original(self) -> Original:
        """What eager gives for the plan's outputs. It still works once the nodes are gone."""
        given, symbols = [*self.inputs, *self.numbers], list(self.symbols.free)
        nodes, exports = self.region.nodes, self.placement.exports
        return Original(copy_nodes(self.flow, nodes, given, symbols, self.region.aliases, exports))


def translate(
    flow: Flow, region: Region, placement: Placement, pinned: set[sympy.Symbol]
) -> Extraction:
    """Translate a region, with numbers in place of the `pinned` sizes. Raises `Refusal`."""
    found = _translate(flow, region, placement, pinned)
    if tied := _tied_symbols(found):
        found = _translate(flow, region, placement, pinned | tied)
    for target in (found.inputs[slot] for slot in found.plan.written):
        writer = max(n for n in region.nodes if flow.facts[n].writes & storages(target))
        if any(x is not target and _may_overlap(x, target) for x in found.inputs):
            why = f"it writes into a tensor that the {region.noun} also reads through another view"
            raise Refusal(Reason.MUTATION, why, writer)
        if flow.facts[writer].mode.grad and any(example(x).requires_grad for x in found.inputs):
            why = f"it updates a tensor from outside the {region.noun} in place"
            raise Refusal(Reason.MUTATION, f"{why}, and gradients are needed", writer)
    return found


def _may_overlap(a: fx.Node, b: fx.Node) -> bool:
    def ends_before(x: Tensor, y: Tensor) -> bool:
        last = x.storage_offset() + sum((n - 1) * step for n, step in zip(x.shape, x.stride()))
        return statically_known_true((last + 1) * x.itemsize <= y.storage_offset() * y.itemsize)

    x, y = example(a), example(b)
    return bool(storages(a) & storages(b)) and not (ends_before(x, y) or ends_before(y, x))


def _translate(
    flow: Flow, region: Region, placement: Placement, pinned: set[sympy.Symbol]
) -> Extraction:
    node = region.first
    if pinned and pinned & marked_dynamic(flow.graph):
        why = "its head size is marked as dynamic, and a kernel needs it fixed"
        raise Refusal(Reason.UNSUPPORTED_TENSOR, why, node)
    translator = Translator(flow, pinned, region.aliases)
    try:
        for node in region.nodes:
            translator.run(node)
        plan = translator.plan(placement.exports, example(region.seeds[0].source).device.type)
    except Unsupported as problem:
        raise Refusal(Reason.UNSUPPORTED_OP, str(problem), node) from None
    if not (has_guards() or all(map(statically_known_true, translator.symbols.conditions))):
        raise Refusal(
            Reason.UNSUPPORTED_INDEXING, "the sign of an index is not known", region.first
        )
    arguments = translator.inputs, translator.symbols, translator.numbers
    return Extraction(region, placement, plan, flow, *arguments, translator.origins)


def _tied_symbols(found: Extraction) -> set[sympy.Symbol]:
    """The symbols that have only one value, because a guard equates them with a pinned size."""
    equal = []
    for value in found.plan.values:
        if value.op == "expand":
            equal += [(a, b) for a, b in zip(value.args[0].shape, value.shape) if a != 1]
        elif value.op in ("matmul_by_two", "matmul"):
            equal.append((value.args[0].shape[0], value.args[1].shape[0]))
    ratios = (sympy.sympify(a) / b for a, b in equal if a != b)
    bases = {ratio.as_coeff_Mul()[1].as_base_exp()[0] for ratio in ratios}
    return {original for n, original in enumerate(found.symbols.free) if symbol(n) in bases}
