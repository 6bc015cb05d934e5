"""RoPE: each rotation, with the norms, casts and cache writes around it.

Before:  q = rope(norm(q)); k = rope(norm(k)); cache.index_copy_(2, position, k)    26 launches
After:   q = torch.ops.fuserope.rope_<digest>(q, k, ..., cache, position)           1 launch
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import sympy

from fuserope.graph.examples import example, tensors_of
from fuserope.graph.operands import concrete, free_symbols
from fuserope.graph.rules.table import Kind
from fuserope.ir.remarks import Reason
from fuserope.ir.values import Value, toposort
from fuserope.patterns.rope.rotations import (
    Rejection,
    Rotation,
    examine_again,
    find_rotations,
    rotations_of,
)
from fuserope.regions import words
from fuserope.regions.extraction import Extraction
from fuserope.regions.pattern import Pattern, Words
from fuserope.regions.region import Placement, Region, Seed

ADVICE = {
    Reason.NOT_A_ROTATION: (
        "Write each result as x[i] * a + x[j] * b, where both products read one tensor, and each "
        "channel i has exactly one partner j, such as i + head_size // 2."
    ),
    Reason.UNSUPPORTED_OP: "Apply this op to the input of both products, or to their sum.",
    Reason.UNSUPPORTED_TENSOR: "Rotate plain float tensors or even DTensors, of a fixed head size.",
    Reason.TOO_LARGE: "Apply the long chain of ops once, before the tensor is split into halves.",
}


class Rope(Pattern):
    kind, noun, advice = "rope", "rotation", ADVICE
    max_seeds, takes_norms = 8, True
    rejections: Sequence[Rejection] = ()
    """The sums that were examined and are no rotation, for `diagnostics.near_miss`."""

    def seeds(self) -> Iterable[Seed]:
        rotations, self.rejections = find_rotations(self.info)
        return rotations

    def again(self, seed: Seed) -> Seed | None:
        return super().again(seed) or examine_again(self.info, seed)

    def pinned(self, region: Region, placement: Placement) -> set[sympy.Symbol]:
        """Pin the head size too."""
        info, rotations = self.info, rotations_of(region)
        pinned = super().pinned(region, placement).union(*(r.channel_symbols for r in rotations))
        if all(r.proof.dim >= example(r.source).dim() - 2 for r in rotations):
            for node in region.core.union(placement.exports):
                factors = info.sources(node) if info.of(node).kind & Kind.SCALE else []
                pinned |= {
                    s for x in tensors_of(node, *factors) for s in free_symbols(*x.shape[-1:])
                }
        return pinned

    def describe(self, found: Extraction) -> Words:
        """Describe the region, with a layout such as `halves: bf16[1, 32, s0, 128]`."""
        rotations = rotations_of(found.region)
        ends = {end for rotation in rotations for end in rotation.ends}

        def place(statistic: Value) -> str:
            after = any(found.origins.get(part) in ends for part in toposort(statistic.args))
            return " after the rotation" * after

        pairings = ", ".join(dict.fromkeys(map(_pairing, rotations)))
        formula = "; ".join(dict.fromkeys(rotation.proof.formula for rotation in rotations))
        return Words(f"{pairings}: {words.stores(found.plan)}", words.norms(found, place), formula)


def _pairing(rotation: Rotation) -> str:
    pairs, shape = rotation.proof.pairs, concrete(example(rotation.source).shape)
    if example(rotation.ends[0]).is_complex():
        return "complex"
    if pairs is None:
        return "pairs from an index tensor"
    distances = {high - low for low, high in pairs}
    if distances == {1}:
        return "adjacent" if rotation.proof.dim == len(shape) - 1 else "halves"
    name, dim = "halves" if distances == {len(pairs)} else "pairs", rotation.proof.dim - len(shape)
    return name if dim == -1 else f"{name} along dimension {dim}"
