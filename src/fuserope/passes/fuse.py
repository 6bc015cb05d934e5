"""Replaces the regions of every pattern by fused calls.

Before:  h = x.float(); y = (h * cos + turned(h) * sin).to(x.dtype)
After:   y = torch.ops.fuserope.<kind>_<digest>(x, cos, sin)
"""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from functools import partial
from typing import Any

from torch import Tensor, fx

from fuserope.autograd.accumulation import Accumulation
from fuserope.autograd.differentiate import differentiated
from fuserope.autograd.rules import GradientRules
from fuserope.diagnostics.leftovers import Leftovers
from fuserope.diagnostics.lookalikes import near_misses
from fuserope.diagnostics.outside import outside
from fuserope.graph.examples import example, refresh_examples
from fuserope.graph.flow import Flow
from fuserope.graph.node_info import GraphInfo, numel
from fuserope.graph.operands import concrete
from fuserope.graph.source_lines import location, module_path
from fuserope.graph.trace import Mode, Tracer
from fuserope.ir.plan import Plan
from fuserope.ir.printer import format_plan
from fuserope.ir.remarks import Missed, Reason
from fuserope.ir.values import Unsupported
from fuserope.kernels.custom_ops.library import short_name
from fuserope.kernels.custom_ops.prepare import Request, prepare
from fuserope.kernels.custom_ops.runner import Eager, KernelFailure, Operands
from fuserope.kernels.reference import restrided
from fuserope.kernels.target import why_no_kernels
from fuserope.options import Options
from fuserope.passes.context import Context
from fuserope.passes.correct_strides import correct_strides
from fuserope.passes.editor import Editor
from fuserope.passes.replace import replace_region
from fuserope.passes.snapshot import Snapshot
from fuserope.patterns.decode.pattern import CausalConv, GatedDelta
from fuserope.patterns.glue.pattern import Glue
from fuserope.patterns.rope.pattern import Rope
from fuserope.regions.extraction import Extraction
from fuserope.regions.grouping import Grouping
from fuserope.regions.pattern import Pattern
from fuserope.regions.region import Refusal, Region, Seed

PATTERNS: list[type[Pattern]] = [CausalConv, GatedDelta, Rope]
"""An earlier one has the first claim on a node. `Glue` gets what they leave."""


Check = Callable[[GraphInfo, Extraction], Missed | None]
"""A further condition on a legal region. A remark leaves it alone; a `Refusal` drops a node."""


def fuse(flow: Flow, context: Context, checks: Sequence[Check] = ()) -> None:
    info, remarks = GraphInfo(flow), context.remarks
    leftovers = Leftovers(info, context.cut_off)
    for pattern in (kind(info, remarks) for kind in PATTERNS):
        fuser = _Fuser(pattern, leftovers, context, checks)
        if isinstance(pattern, Rope):
            remarks += near_misses(pattern.info, pattern.rejections)
        fuser.run()
    remarks += leftovers.remarks()
    if context.options.glue:
        _Fuser(glue := Glue(info, remarks), leftovers, context, checks).run()
        remarks += outside(glue.info, glue.why_outside, glue.takes_products)


def fused_flow(module: fx.GraphModule) -> Flow:
    """Fuse a copy of a region's backward graph, which is all glue."""
    copy = Snapshot(module).as_module()
    refresh_examples(copy, ())
    flow, context = Flow(copy, Mode(False, False, ()), Tracer()), Context(Options())
    correct_strides(flow, context)
    info = GraphInfo(flow)
    _Fuser(Glue(info, [], siblings=True), Leftovers(info, {}), context, ()).run()
    return flow


class _Fuser:
    def __init__(
        self, pattern: Pattern, leftovers: Leftovers, context: Context, checks: Sequence[Check]
    ) -> None:
        self.prepare = context.batch.prepare if context.batch else prepare
        self.pattern, self.leftovers, self.checks = pattern, leftovers, checks
        self.info, self.flow = pattern.info, pattern.flow
        self.restrides = context.for_inductor
        self.grouping, self.editor = Grouping(pattern), Editor(self.flow)
        self.gradients = GradientRules(self.info)

    def run(self) -> None:
        while group := self.grouping.next_group():
            try:
                self._check_mode(group[0])
                self.grouping.retry_without_node(group, partial(self._fuse, group))
            except Refusal as refusal:
                again = group if len(group) > 1 else self.pattern.refused(group[0], refusal)
                self.grouping.separate(again)
            except KernelFailure as failure:
                refused = Refusal(failure.reason, str(failure), group[0].ends[0])
                self.grouping.separate(self.pattern.refused(group[0], refused))

    def _check_mode(self, seed: Seed) -> None:
        """Raises `Refusal` on a device without kernels, and under forward-mode AD."""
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
        """Check the region of `group`, and only then replace it."""
        self.gradients.check(legal := self.pattern.extract(group, barred))
        if not (found := self.pattern.adjust(legal)):
            return
        if veto := next(filter(None, (check(self.info, found) for check in self.checks)), None):
            self.pattern.remarks.append(veto)
            return
        if any(found.needs_grad):
            Accumulation(self.info, found).check(self.gradients.backward_groups(found))
        op, source = self._prepare(found)
        target = (
            differentiated(op, found, self.gradients, fused_flow) if any(found.needs_grad) else op
        )
        region, words = found.region, self.pattern.describe(found)
        size = min(numel(seed.source) for seed in group) if self.pattern.takes_norms else None
        call = replace_region(self.editor, self.info, found, target)
        self.leftovers.watch(call, size, dropped)
        place = location(region.first), module_path(region.first)
        gone = tuple(node.name for node in region.nodes if node not in self.flow.facts)
        about = *place, short_name(op), *words, True, source, gone, call.name
        self.pattern.remarks.append(self.pattern.remark(*about, format_plan(found.plan)))

    def _prepare(self, found: Extraction) -> tuple[Any, str]:
        first = found.region.first
        if not (found.plan.outputs or found.plan.written):
            raise Refusal(Reason.UNSUPPORTED_TENSOR, "nothing uses its result", first)
        if not found.symbols.free.keys() <= self.editor.symbols.keys():
            why = "one of its dynamic sizes is not an argument of the graph"
            raise Refusal(Reason.UNSUPPORTED_TENSOR, why, first)
        sizes = tuple(found.symbols.free.values())
        numbers = tuple(concrete(example(node)) for node in found.numbers)
        operands = Operands(found.device, found.plan.inputs, sizes, numbers)
        nodes, calls_aten = (found.outline, self.restrides), self.pattern.calls_aten

        def original() -> Eager:
            run = found.original().run
            return partial(_with_planned_strides, found.plan, run) if self.restrides else run

        try:
            return self.prepare(Request(found.plan, operands, nodes, original, calls_aten))
        except Unsupported as problem:
            culprit = found.origins.get(problem.value) if problem.value else None
            drop = node_to_drop(self.info, found.region, culprit)
            raise Refusal(
                Reason.UNSUPPORTED_INDEXING, str(problem), culprit or first, drop
            ) from None


def _with_planned_strides(plan: Plan, run: Eager, *args: Any) -> list[Tensor]:
    return [restrided(x, strides) for x, (_, strides, _) in zip(run(*args), plan.returned(args))]


def node_to_drop(info: GraphInfo, region: Region, culprit: fx.Node | None) -> fx.Node:
    """The node to drop: `culprit`, or if that is in the core, the nearest one that is not."""
    if culprit and culprit not in region.core:
        return culprit
    optional = [n for n in region.nodes if n not in region.core and not info.is_view(n)]
    later = [node for node in optional if node > region.first]
    return (later[:1] or optional[-1:] or [region.first])[0]
