"""Replaces the regions of every pattern by fused calls.

Before:  h = x.float(); y = (h * cos + turned(h) * sin).to(x.dtype)
After:   y = torch.ops.fuserope.<kind>_<digest>(x, cos, sin)
"""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import fx

from fuserope.graph.examples import example, refresh_examples
from fuserope.graph.flow import Flow
from fuserope.graph.node_info import GraphInfo, numel
from fuserope.graph.operands import concrete
from fuserope.graph.source_lines import location, module_path
from fuserope.graph.trace import Mode, Tracer
from fuserope.ir.remarks import Reason
from fuserope.ir.values import Unsupported
from fuserope.kernels.custom_ops.library import short_name
from fuserope.kernels.custom_ops.portable import MAX_RESULTS
from fuserope.kernels.custom_ops.prepare import Prepared, prepare
from fuserope.kernels.exact.request import KernelFailure, Request
from fuserope.kernels.target import runs_kernels, why_no_kernels
from fuserope.options import Options
from fuserope.passes.context import Context
from fuserope.passes.differentiate import differentiated
from fuserope.passes.replace import Replacer
from fuserope.passes.snapshot import Snapshot
from fuserope.patterns.decode.pattern import CausalConv, GatedDelta
from fuserope.patterns.glue.pattern import Glue
from fuserope.patterns.rope.pattern import Rope
from fuserope.regions.accumulation import Accumulation
from fuserope.regions.extraction import Extraction
from fuserope.regions.gradients import GradientRules
from fuserope.regions.grouping import Grouping
from fuserope.regions.leftovers import Leftovers
from fuserope.regions.pattern import Pattern, Setting
from fuserope.regions.region import Refusal, Region, Seed

PATTERNS: list[type[Pattern]] = [CausalConv, GatedDelta, Rope]
"""An earlier one has the first claim on a node. `Glue` gets what they leave."""


def fuse(flow: Flow, context: Context) -> None:
    info, setting = GraphInfo(flow), Setting(context.options, context.inductor, runs_kernels)
    leftovers = Leftovers(info, context.cut_off)
    for pattern in PATTERNS:
        _Fuser(pattern(info, setting, context.remarks), leftovers, context).run()
    context.remarks += leftovers.remarks()
    if context.options.glue:
        _Fuser(Glue(info, setting, context.remarks), leftovers, context).run()


def _fused_copy(options: Options, module: fx.GraphModule) -> fx.GraphModule:
    """Of a region's backward pass, which is all glue."""
    copy = Snapshot(module).as_module()
    refresh_examples(copy, ())
    info = GraphInfo(Flow(copy, Mode(False, False, ()), Tracer()))
    glue = Glue(info, Setting(options, False, runs_kernels), [])
    _Fuser(glue, Leftovers(info, {}), Context(options, False)).run()
    copy.recompile()
    return copy


def _why_not_portable(found: Extraction) -> str | None:
    if not all(isinstance(example(x), torch.SymInt) for x in found.numbers):
        return "an op that is to be saved cannot take a float that varies"
    if found.plan.written and len(found.plan.outputs) > MAX_RESULTS:
        return f"an op that is to be saved cannot write, and have over {MAX_RESULTS} results too"
    return None


class _Fuser:
    def __init__(self, pattern: Pattern, leftovers: Leftovers, context: Context) -> None:
        self.prepare = context.batch.prepare if context.batch else prepare
        self.portable = context.portable
        self.pattern, self.leftovers, self.setting = pattern, leftovers, pattern.setting
        self.info, self.flow = pattern.info, pattern.flow
        self.grouping, self.replacer = Grouping(pattern), Replacer(self.info)
        self.gradients = GradientRules(self.info, self.setting.inductor)

    def run(self) -> None:
        while group := self.grouping.next_group():
            try:
                self._check_setting(group[0])
                self.grouping.shedding(group, partial(self._fuse, group))
            except Refusal as refusal:
                if len(group) > 1:
                    self.grouping.separate(group)
                else:
                    self.grouping.separate(self.pattern.refused(group[0], refusal))
            except KernelFailure as failure:
                refused = Refusal(failure.reason, str(failure), group[0].ends[0])
                self.grouping.separate(self.pattern.refused(group[0], refused))
        self.pattern.finish()

    def _check_setting(self, seed: Seed) -> None:
        """The conditions under which no region is fused, whatever it holds."""
        node = seed.ends[0]
        if why := why_no_kernels(example(seed.source).device):
            raise Refusal(
                Reason.NO_KERNELS, f"fuserope has no kernel for this, because {why}", node
            )
        if self.flow.facts[node].mode.tangents:
            why = "forward-mode AD is on, and a fused op would drop the tangents"
            raise Refusal(
                Reason.GRADIENT_DIFFERS, why, node, advice="Nothing: the result is eager's."
            )

    def _fuse(
        self, group: Sequence[Seed], barred: Container[fx.Node], dropped: dict[fx.Node, Refusal]
    ) -> None:
        """Every check comes before the first edit."""
        self.gradients.check(legal := self.pattern.extract(group, barred))
        if not (found := self.pattern.adjust(legal)):
            return
        if exact_gradients := any(found.needs_grad) and not self.setting.inductor:
            Accumulation(self.info, found).check(self.gradients.backward_groups(found))
        prepared = self._prepare(found)
        op = short_name(prepared.op)
        if exact_gradients:
            fuse_backward = partial(_fused_copy, self.setting.options)
            tracked = differentiated(prepared.op, found, self.gradients, fuse_backward)
            prepared = replace(prepared, op=tracked)
        region, words = found.region, self.pattern.describe(found)
        place, names = (
            (location(region.first), module_path(region.first)),
            [n.name for n in region.nodes],
        )
        copied = self.gradients.inputs_to_copy(found, prepared.saved, prepared.extra_saved)
        size = min(numel(seed.source) for seed in group) if self.pattern.takes_norms else None

        call = self.replacer.replace(found, prepared.op, copied)
        self.leftovers.watch(call, size, dropped)
        gone = tuple(name for name, n in zip(names, region.nodes) if n not in self.flow.facts)
        self.pattern.remarks.append(
            self.pattern.remark(
                *place, op, *words, prepared.exact, prepared.source, gone, call.name
            )
        )

    def _prepare(self, found: Extraction) -> Prepared:
        first, options = found.region.first, self.setting.options
        if not (found.plan.outputs or found.plan.written):
            raise Refusal(Reason.UNSUPPORTED_TENSOR, "nothing uses its result", first)
        if not found.symbols.free.keys() <= self.replacer.insert.symbols.keys():
            why = "one of its dynamic sizes is not an argument of the graph"
            raise Refusal(Reason.UNSUPPORTED_TENSOR, why, first)
        if self.portable and (cause := _why_not_portable(found)):
            raise Refusal(
                Reason.UNSUPPORTED_TENSOR, cause, first, self._dispensable(found.region, None)
            )
        request = Request(
            found.plan,
            found.device,
            sizes=tuple(found.symbols.free.values()),
            numbers=tuple(concrete(example(node)) for node in found.numbers),
            exact=options.exact,
            inductor=self.setting.inductor,
            insists=options.strict,
            whole=self.pattern.whole,
            nodes=found.outline,
        )
        if self.setting.inductor:  # AOTAutograd traces the op's own backward pass
            groups = self.gradients.backward_groups(found)
            request = replace(request, needs_grad=found.needs_grad, backward_groups=groups)
        try:
            return self.prepare(request, found.original)
        except Unsupported as problem:
            guilty = found.origins.get(problem.value) if problem.value else None
            drop = self._dispensable(found.region, guilty)
            raise Refusal(
                Reason.UNSUPPORTED_INDEXING, str(problem), guilty or first, drop
            ) from None

    def _dispensable(self, region: Region, guilty: fx.Node | None) -> fx.Node:
        """If the guilty node must stay, a region without its nearest neighbour may still do."""
        if guilty and guilty not in region.core:
            return guilty
        optional = [n for n in region.nodes if n not in region.core and not self.info.is_view(n)]
        later = [node for node in optional if node > region.first]
        return (later[:1] or optional[-1:] or [region.first])[0]
