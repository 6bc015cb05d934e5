"""Turns a placed region into a plan, together with the nodes that supply its arguments."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from fuserope.compat.symbols import marked_dynamic
from fuserope.graph.constants import constant
from fuserope.graph.flow import Flow, storages
from fuserope.graph.node_info import GraphInfo
from fuserope.graph.operands import concrete, free_symbols
from fuserope.graph.rules import Kind
from fuserope.graph.trace import call, example, outline, tensors_in
from fuserope.graph.translate import Translator
from fuserope.ir.plan import Plan
from fuserope.ir.remarks import Reason
from fuserope.ir.sizes import symbol
from fuserope.ir.values import Unsupported
from fuserope.regions.growth import Region
from fuserope.regions.placement import Placement, Refusal


@dataclass(frozen=True)
class Extraction:
    region: Region
    placement: Placement
    plan: Plan
    translator: Translator
    """Knows the nodes and symbols behind the plan's arguments, and behind each of its values."""
    by_token: frozenset[fx.Node] = frozenset()
    """The exports that are stored token by token instead of with eager's strides."""

    @property
    def device(self) -> torch.device:
        return torch.device(example(self.region.rotations[0].source).device)

    @property
    def needs_grad(self) -> tuple[bool, ...]:
        tracked = self.translator.flow.facts[self.placement.anchor].mode.grad and any(
            example(node).requires_grad for node in self.placement.exports
        )
        return tuple(tracked and example(node).requires_grad for node in self.translator.inputs)

    @property
    def outline(self) -> Hashable:
        flow, nodes = self.translator.flow, self.region.nodes
        modes = tuple(flow.facts[node].mode.autocast for node in nodes)
        return outline(nodes, self.translator.inputs), modes

    def run_original(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """What eager gives for the plan's outputs."""
        flow, known = self.translator.flow, dict(zip(self.translator.inputs, tensors))

        def argument(node: fx.Node) -> Any:
            if node not in known and isinstance(fake := example(node), Tensor):
                if found := constant(flow, node):
                    return found[0].to(fake.device)
                shape, strides = concrete((fake.shape, fake.stride()))  # only these are used
                return torch.empty_strided(shape, strides, dtype=fake.dtype, device=fake.device)
            return known[node] if node in known else concrete(example(node))

        tracked = any(tensor.requires_grad for tensor in tensors)
        last_use = {x: node for node in self.region.nodes for x in node.all_input_nodes}
        for node in self.region.nodes:
            with flow.facts[node].mode.without_autograd(), torch.set_grad_enabled(tracked):
                known[node] = call(node, *fx.map_arg((node.args, node.kwargs), argument))
            for source in node.all_input_nodes:
                if last_use[source] is node and source not in self.placement.exports:
                    known.pop(source, None)
        for node in self.by_token:
            known[node] = known[node].transpose(1, 2).contiguous().transpose(1, 2)
        return [known[node] for node in self.placement.exports]


def extract(info: GraphInfo, region: Region, placement: Placement) -> Extraction:
    """Raises `Refusal`."""
    flow, pinned = info.flow, _channel_symbols(info, region, placement)
    found = _translate(flow, region, placement, pinned)
    if pinned and (tied := _tied_symbols(found)):
        found = _translate(flow, region, placement, pinned | tied)
    translator = found.translator
    for slot in {write.slot for write in found.plan.writes}:
        target = translator.inputs[slot]
        writer = max(n for n in region.nodes if flow.facts[n].writes & storages(target))
        if any(x is not target and storages(x) & storages(target) for x in translator.inputs):
            why = "it writes into a tensor that the rotation also reads through another view"
            raise Refusal(Reason.MUTATION, why, writer, writer)
        if flow.facts[writer].mode.grad and any(
            example(x).requires_grad for x in translator.inputs
        ):
            why = "it updates a tensor from outside the rotation in place, and gradients are needed"
            raise Refusal(Reason.MUTATION, why, writer, writer)
    return found


def _translate(
    flow: Flow, region: Region, placement: Placement, pinned: set[sympy.Symbol]
) -> Extraction:
    node = region.rotations[0].seeds[0]
    if pinned and pinned & marked_dynamic(flow.graph):
        why = "its head size is marked as dynamic, and a kernel needs it fixed"
        raise Refusal(Reason.UNSUPPORTED_TENSOR, why, node, node)
    translator, device = Translator(flow, pinned), example(region.rotations[0].source).device
    try:
        for node in region.nodes:
            translator.run(node)
        plan = translator.plan(placement.exports, device.type)
    except Unsupported as problem:
        raise Refusal(Reason.UNSUPPORTED_OP, str(problem), node, node) from None
    return Extraction(region, placement, plan, translator)


def _tied_symbols(found: Extraction) -> set[sympy.Symbol]:
    """Those that can have only one value, because a guard equates them with a pinned size."""
    equal = []
    for value in found.plan.values:
        if value.op == "expand":
            equal += [(a, b) for a, b in zip(value.args[0].shape, value.shape) if a != 1]
        elif value.op == "matmul_by_two":
            equal.append((value.args[0].shape[0], value.args[1].shape[0]))
    ratios = (sympy.sympify(a) / b for a, b in equal if a != b)
    bases = {ratio.as_coeff_Mul()[1].as_base_exp()[0] for ratio in ratios}
    free = found.translator.symbols.free
    return {original for number, original in enumerate(free) if symbol(number) in bases}


def _channel_symbols(info: GraphInfo, region: Region, placement: Placement) -> set[sympy.Symbol]:
    """The sizes that a kernel needs as numbers. Tokens and batches stay symbolic."""
    pinned = set().union(*(rotation.channel_symbols for rotation in region.rotations))
    along_last = all(r.proof.dim >= example(r.source).dim() - 2 for r in region.rotations)
    for node in region.nodes:
        if info.of(node).kind & Kind.REDUCE:
            rows = example(info.sources(node)[0])
            pinned |= free_symbols(*rows.shape[-1:])
        if along_last and (node in placement.exports or node in region.core):
            factors = info.sources(node) if info.of(node).kind & Kind.SCALE else []
            tensors = tensors_in([example(x) for x in (node, *factors)])
            pinned |= {s for x in tensors for s in free_symbols(*x.shape[-1:])}
    return pinned
