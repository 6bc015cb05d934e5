"""Recognises the regions that Inductor compiles better than our kernels run them.

Each rule stands for cases of `python -m benchmarks edges`. Regions with complex numbers are
never among them, because Inductor takes several launches for those.
"""

from __future__ import annotations

import torch
from torch import fx

from fuserope.graph.examples import example
from fuserope.graph.flow import storages
from fuserope.graph.node_info import GraphInfo, numel
from fuserope.graph.operands import concrete
from fuserope.graph.rules import op_name
from fuserope.graph.source_lines import missed, target_name
from fuserope.ir.primitives import formulas
from fuserope.ir.remarks import Missed, Reason
from fuserope.kernels.target import runs_kernels
from fuserope.patterns.rope.pattern import Rope
from fuserope.patterns.rope.rotations import Rotation, rotations_of
from fuserope.regions.extraction import Extraction

LARGE_ELEMENTS = 2**21
"""Below this, a region's time is mostly that of its launch, and it keeps eager's bits."""
_POINTWISE = {torch.Tag.pointwise}
_READERS = {torch.Tag.pointwise, torch.Tag.reduction}


def leave_to_inductor(info: GraphInfo, found: Extraction) -> Missed | None:
    """A remark, if this region is a rotation on a GPU that Inductor runs faster."""
    rotates = found.plan.kind == Rope.kind and runs_kernels(found.device)
    if not (verdict := rotates and why_inductor_wins(info, found)):
        return None
    node, why = verdict
    detail = f"this rotation is faster under Inductor, because {why}"
    advice = "Nothing, unless you need eager's bits here: then set `fuserope.exact`."
    return missed(node, Reason.LEFT_TO_INDUCTOR, detail, advice)


def why_inductor_wins(info: GraphInfo, found: Extraction) -> tuple[fx.Node, str] | None:
    """The node that decides it, and how."""
    rotations, values = rotations_of(found.region), found.plan.values
    size = sum(numel(seed) for rotation in rotations for seed in rotation.ends)
    if size < LARGE_ELEMENTS or any(value.op == "complex_mul" for value in values):
        return None
    for rotation in rotations:
        if _channels_are_apart(rotation):
            return rotation.ends[0], "its channels are not adjacent in memory"
    if any(value.op in formulas.REDUCTIONS for value in values):
        return None
    for rotation in rotations:
        if _halves_are_odd(rotation):
            return rotation.ends[0], "half a head is an odd number of 16-bit channels"
    neighbours = _neighbours(info, found)
    if 2 * sum(neighbours.values()) >= size:
        first = min(neighbours)
        name = op_name(op) if (op := first.meta.get("original_aten")) else target_name(first)
        return first, f"Inductor computes `{name}` in the same pass over memory"
    return None


def _halves_are_odd(rotation: Rotation) -> bool:
    """Whether half a head is an odd number of 16-bit channels, which we must load one by one."""
    distances = {high - low for low, high in rotation.proof.pairs or ()} - {1}
    return example(rotation.source).itemsize == 2 and any(n % 2 for n in distances)


def _channels_are_apart(rotation: Rotation) -> bool:
    """Whether it runs along the tokens in memory, while the tables run along the channels."""
    source, dim = example(rotation.source), rotation.proof.dim
    shape, strides = concrete((source.shape, source.stride()))
    inner = min(stride for size, stride in zip(shape[dim:], strides[dim:]) if size > 1)
    return dim >= len(shape) - 2 and inner >= 16 and 1 in strides[:dim]


def _neighbours(info: GraphInfo, found: Extraction) -> dict[fx.Node, int]:
    """Fusible nodes beside the region, with the elements that are stored only to cross to it."""
    flow, inside, crossing = info.flow, set(found.region.nodes), dict[fx.Node, int]()
    smallest = min(numel(rotation.source) for rotation in rotations_of(found.region))
    for storage in {s for x in found.inputs for s in storages(x)}:
        creator = flow.creators[storage]
        private = all(user in inside for user in info.accessors(storage))
        if numel(creator) >= smallest and private and _fuses(info, creator, _POINTWISE):
            crossing[creator] = numel(creator)
    for export in found.placement.exports:
        users = {u for s in storages(export) for u in info.accessors(s)} - inside
        if users and all(_fuses(info, u, _READERS) and numel(u) <= numel(export) for u in users):
            crossing[min(users)] = crossing.get(min(users), 0) + numel(export)
    return crossing


def _fuses(info: GraphInfo, node: fx.Node, tags: set[torch.Tag]) -> bool:
    """Whether all its ops have one of the `tags`. A copy of K for more heads does not count."""
    ops = [step.op for step in info.flow.facts[node].steps if op_name(step.op) != "clone"]
    return bool(ops) and all(tags.intersection(op.tags) for op in ops)
