"""Replaces each group of rotations, with the norms and copies around it, by one fused call.

Before:  q = rope(norm(q)); k = rope(norm(k)); cache.index_copy_(2, position, k)    26 launches
After:   q = torch.ops.fuserope.rope_<digest>(q, k, ..., cache, position)           1 launch
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import fx

from fuserope.ir.remarks import Fused, Reason
from fuserope.ir.values import Unsupported
from fuserope.kernels.launch import runs_kernels
from fuserope.kernels.rope import KernelFailure, Prepared, Request, prepare
from fuserope.passes.context import Context
from fuserope.passes.fusable import obstacle
from fuserope.passes.replace import Replacer
from fuserope.patterns import describe, near_miss
from fuserope.patterns.extract import Extraction, extract
from fuserope.patterns.flow import Flow
from fuserope.patterns.grouping import Grouping
from fuserope.patterns.history import History
from fuserope.patterns.leftovers import Leftovers
from fuserope.patterns.lookalikes import explain_lookalike
from fuserope.patterns.meaning import Meanings, numel
from fuserope.patterns.operands import concrete
from fuserope.patterns.placement import Illegal
from fuserope.patterns.query_layout import with_queries_by_token
from fuserope.patterns.rivalry import why_inductor_wins
from fuserope.patterns.rotation import Rotation, find_rotations
from fuserope.patterns.source import location, module_path
from fuserope.patterns.trace import example


def fuse_rope(flow: Flow, context: Context) -> None:
    meanings = Meanings(flow)
    rotations, doubts = find_rotations(meanings)
    misses = [near_miss.explain(meanings, d) or explain_lookalike(meanings, d) for d in doubts]
    context.remarks += [*filter(None, misses), *near_miss.on_unknown_tensors(meanings)]
    obstacles = [obstacle(flow, rotation.seeds[0]) for rotation in rotations]
    context.remarks += filter(None, obstacles)
    _Fuser(meanings, [r for r, found in zip(rotations, obstacles) if not found], context).run()


class _Fuser:
    def __init__(self, meanings: Meanings, rotations: list[Rotation], context: Context) -> None:
        self.meanings, self.flow, self.context = meanings, meanings.flow, context
        self.grouping = Grouping(meanings, rotations, self._has_rival)
        self.replacer, self.history = Replacer(meanings), History(meanings, context.inductor)
        self.leftovers = Leftovers(meanings, context.cut_off)

    def _has_rival(self, device: torch.device) -> bool:
        """Whether a Triton kernel of ours takes the place of Inductor's."""
        return self.context.inductor and runs_kernels(device)

    def run(self) -> None:
        while group := self.grouping.next_group():
            try:
                self._fuse(group)
            except Illegal as refusal:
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
        dropped: dict[fx.Node, Illegal] = {}
        while True:
            region, placement = self.grouping.legal_region(group, dropped)
            try:
                found = extract(self.meanings, region, placement)
                self.history.check(found)
                if self._leaves_to_inductor(found):
                    return
                if self.context.inductor:  # which chooses the strides inside a graph too
                    found = with_queries_by_token(self.flow, found)
                prepared = self._prepare(found)
                break
            except Illegal as refusal:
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
        if verdict := why_inductor_wins(self.meanings, found):
            node, why = verdict
            detail = f"this rotation is faster under Inductor, because {why}"
            self.context.remarks.append(near_miss.remark(node, Reason.LEFT_TO_INDUCTOR, detail))
        return verdict is not None

    def _prepare(self, found: Extraction) -> Prepared:
        translator, region = found.translator, found.region
        seed = region.rotations[0].seeds[0]
        if not (found.plan.outputs or found.plan.writes):
            raise Illegal(Reason.UNSUPPORTED_TENSOR, "nothing uses its result", seed, seed)
        if not translator.symbols.free.keys() <= self.replacer.insert.symbols.keys():
            why = "one of its dynamic sizes is not an argument of the graph"
            raise Illegal(Reason.UNSUPPORTED_TENSOR, why, seed, seed)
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
                n for n in region.nodes if n not in region.core and not self.meanings.is_view(n)
            ]
            nearest = [n for n in optional if n > seed][:1] + [n for n in optional if n < seed][-1:]
            drop = guilty if guilty and guilty not in region.core else [*nearest, seed][0]
            raise Illegal(Reason.UNSUPPORTED_INDEXING, str(problem), guilty or seed, drop) from None
