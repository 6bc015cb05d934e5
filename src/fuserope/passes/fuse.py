"""Replaces each group of rotations, with the norms and copies around it, by one fused call.

Before:  q = rope(norm(q)); k = rope(norm(k)); cache.index_copy_(2, position, k)    26 launches
After:   q = torch.ops.fuserope.rope_<digest>(q, k, ..., cache, position)           1 launch
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import fx

from fuserope.graph.flow import Flow
from fuserope.graph.node_info import GraphInfo, numel
from fuserope.graph.operands import concrete
from fuserope.graph.source_lines import location, module_path
from fuserope.graph.trace import example
from fuserope.ir.remarks import Fused, Reason
from fuserope.ir.values import Unsupported
from fuserope.kernels.custom_ops.prepare import KernelFailure, Prepared, Request, prepare
from fuserope.kernels.launch.binaries import runs_kernels
from fuserope.passes.context import Context
from fuserope.passes.fusable import obstacle
from fuserope.passes.replace import Replacer
from fuserope.patterns.rope import describe, near_miss
from fuserope.patterns.rope.inductor_wins import why_inductor_wins
from fuserope.patterns.rope.lookalikes import explain_lookalike
from fuserope.patterns.rope.query_layout import with_queries_by_token
from fuserope.patterns.rope.rotations import Rotation, find_rotations
from fuserope.regions.extraction import Extraction, extract
from fuserope.regions.gradients import GradientRules
from fuserope.regions.grouping import Grouping
from fuserope.regions.leftovers import Leftovers
from fuserope.regions.placement import Refusal


def fuse_rope(flow: Flow, context: Context) -> None:
    info = GraphInfo(flow)
    rotations, doubts = find_rotations(info)
    misses = [near_miss.explain(info, d) or explain_lookalike(info, d) for d in doubts]
    context.remarks += [*filter(None, misses), *near_miss.on_unknown_tensors(info)]
    obstacles = [obstacle(flow, rotation.seeds[0]) for rotation in rotations]
    context.remarks += filter(None, obstacles)
    _Fuser(info, [r for r, found in zip(rotations, obstacles) if not found], context).run()


class _Fuser:
    def __init__(self, info: GraphInfo, rotations: list[Rotation], context: Context) -> None:
        self.info, self.flow, self.context = info, info.flow, context
        self.grouping = Grouping(info, rotations, self._has_rival)
        self.replacer, self.history = Replacer(info), GradientRules(info, context.inductor)
        self.leftovers = Leftovers(info, context.cut_off)

    def _has_rival(self, device: torch.device) -> bool:
        """Whether a Triton kernel of ours takes the place of Inductor's."""
        return self.context.inductor and runs_kernels(device)

    def run(self) -> None:
        while group := self.grouping.next_group():
            try:
                self._fuse(group)
            except Refusal as refusal:
                if len(group) > 1:
                    self.grouping.separate(group)
                else:
                    remark = near_miss.remark(refusal.guilty, refusal.reason, str(refusal))
                    self.context.remarks.append(remark)
            except KernelFailure as failure:
                remark = near_miss.remark(group[0].seeds[0], failure.reason, str(failure))
                self.context.remarks.append(remark)
        self.context.remarks += self.leftovers.remarks()

    def _fuse(self, group: Sequence[Rotation]) -> None:
        """Shrinks the region until it is legal and a kernel exists for it."""
        dropped: dict[fx.Node, Refusal] = {}
        while True:
            region, placement = self.grouping.legal_region(group, dropped)
            try:
                found = extract(self.info, region, placement)
                self.history.check(found)
                if self._leaves_to_inductor(found):
                    return
                if self.context.inductor:  # which chooses the strides inside a graph too
                    found = with_queries_by_token(self.flow, found)
                prepared = self._prepare(found)
                break
            except Refusal as refusal:
                if refusal.drop in region.core or refusal.drop in dropped:
                    raise
                dropped[refusal.drop] = refusal
        seed = group[0].seeds[0]
        words = describe.layout(found), describe.norm(found), describe.formula(found)
        place, names = (location(seed), module_path(seed)), [n.name for n in region.nodes]
        copied = self.history.inputs_to_copy(found, prepared.saved, prepared.extra_saved)
        size = min(numel(rotation.source) for rotation in group)
        call = self.replacer.replace(found, prepared.op, copied)
        self.leftovers.watch(call, size, dropped)
        gone = tuple(name for name, n in zip(names, region.nodes) if n not in self.flow.facts)
        name = prepared.op.name().partition("::")[2]
        self.context.remarks.append(
            Fused(*place, name, *words, prepared.exact, prepared.source, gone, call.name)
        )

    def _leaves_to_inductor(self, found: Extraction) -> bool:
        options = self.context.options
        if options.exact or options.strict or not self._has_rival(found.device):
            return False
        if verdict := why_inductor_wins(self.info, found):
            node, why = verdict
            detail = f"this rotation is faster under Inductor, because {why}"
            self.context.remarks.append(near_miss.remark(node, Reason.LEFT_TO_INDUCTOR, detail))
        return verdict is not None

    def _prepare(self, found: Extraction) -> Prepared:
        translator, region = found.translator, found.region
        seed = region.rotations[0].seeds[0]
        if not (found.plan.outputs or found.plan.writes):
            raise Refusal(Reason.UNSUPPORTED_TENSOR, "nothing uses its result", seed, seed)
        if not translator.symbols.free.keys() <= self.replacer.insert.symbols.keys():
            why = "one of its dynamic sizes is not an argument of the graph"
            raise Refusal(Reason.UNSUPPORTED_TENSOR, why, seed, seed)
        request = Request(
            found.plan,
            found.device,
            tuple(translator.symbols.free.values()),
            tuple(concrete(example(node)) for node in translator.numbers),
            found.needs_grad,
            self.history.backward_groups(found),
            self.context.options.exact,
            self.context.inductor,
            found.outline,
        )
        try:
            return prepare(request, found.run_original)
        except Unsupported as problem:
            guilty = translator.origins.get(problem.value) if problem.value else None
            # If the guilty node is indispensable, a smaller region may still avoid the problem.
            optional = [
                n for n in region.nodes if n not in region.core and not self.info.is_view(n)
            ]
            nearest = [n for n in optional if n > seed][:1] + [n for n in optional if n < seed][-1:]
            drop = guilty if guilty and guilty not in region.core else [*nearest, seed][0]
            raise Refusal(Reason.UNSUPPORTED_INDEXING, str(problem), guilty or seed, drop) from None
