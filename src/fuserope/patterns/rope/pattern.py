"""RoPE: each rotation, with the norms, casts and cache writes around it.

Before:  q = rope(norm(q)); k = rope(norm(k)); cache.index_copy_(2, position, k)    26 launches
After:   q = torch.ops.fuserope.rope_<digest>(q, k, ..., cache, position)           1 launch
"""

from __future__ import annotations

from collections.abc import Iterable

import sympy

from fuserope.graph.examples import example, tensors_in
from fuserope.graph.operands import free_symbols
from fuserope.graph.rules.table import Kind
from fuserope.ir.remarks import Reason
from fuserope.patterns.rope import describe, near_miss
from fuserope.patterns.rope.inductor_wins import why_inductor_wins
from fuserope.patterns.rope.lookalikes import explain_lookalike
from fuserope.patterns.rope.query_layout import with_queries_by_token
from fuserope.patterns.rope.rotations import examine_again, find_rotations, rotations_of
from fuserope.regions.extraction import Extraction
from fuserope.regions.pattern import Pattern, Words
from fuserope.regions.region import Placement, Region, Seed


class Rope(Pattern):
    kind, noun, advice = "rope", "rotation", near_miss.ADVICE
    max_seeds, takes_norms = 8, True

    def seeds(self) -> Iterable[Seed]:
        rotations, doubts = find_rotations(self.info)
        misses = [
            near_miss.explain(self.info, d) or explain_lookalike(self.info, d) for d in doubts
        ]
        self.remarks += [*filter(None, misses), *near_miss.on_unknown_tensors(self.info)]
        return rotations

    def again(self, seed: Seed) -> Seed | None:
        return super().again(seed) or examine_again(self.info, seed)

    def pinned(self, region: Region, placement: Placement) -> set[sympy.Symbol]:
        """Also the head size."""
        info, rotations = self.info, rotations_of(region)
        pinned = super().pinned(region, placement).union(*(r.channel_symbols for r in rotations))
        if all(r.proof.dim >= example(r.source).dim() - 2 for r in rotations):
            for node in region.core.union(placement.exports):
                factors = info.sources(node) if info.of(node).kind & Kind.SCALE else []
                tensors = tensors_in([example(x) for x in (node, *factors)])
                pinned |= {s for x in tensors for s in free_symbols(*x.shape[-1:])}
        return pinned

    def adjust(self, found: Extraction) -> Extraction | None:
        options = self.setting.options
        may_yield = self.setting.has_rival(found.device) and not (options.exact or options.strict)
        if may_yield and (verdict := why_inductor_wins(self.info, found)):
            node, why = verdict
            detail = f"this rotation is faster under Inductor, because {why}"
            self.remarks.append(near_miss.remark(node, Reason.LEFT_TO_INDUCTOR, detail))
            return None
        # Inductor chooses the strides inside a graph too.
        return with_queries_by_token(self.flow, found) if self.setting.inductor else found

    def describe(self, found: Extraction) -> Words:
        return Words(describe.layout(found), describe.norm(found), describe.formula(found))
