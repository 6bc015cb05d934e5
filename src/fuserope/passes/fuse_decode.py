"""Replaces each decode step of a linear-attention layer by one op that updates its state in place.

window = cat([state, x], -1)
state.copy_(window[..., 1:])                    ->  y = causal_conv_step(state, x, w, bias)
y = silu(conv1d(window, w, bias, groups=C))

new = state * g.exp()
new = new + k * (v - (new * k).sum(-2)) * beta  ->  y = gated_delta_step(state, g, k, v, ...)
state.copy_(new)
y = (new * q).sum(-2)
"""

from __future__ import annotations

import logging
import math
import operator
from collections.abc import Sequence

import torch
from torch import fx
from torch._subclasses.fake_tensor import unset_fake_temporarily

from fuserope.compat.symbols import specialise
from fuserope.graph.flow import Flow
from fuserope.graph.node_info import GraphInfo
from fuserope.graph.source_lines import location, missed, module_path
from fuserope.graph.trace import example, outline, tensor_arguments
from fuserope.ir.decode import CAUSAL_CONV, GATED_DELTA, KEY, VALUE, StepPlan
from fuserope.ir.decode_text import describe
from fuserope.ir.remarks import Fused, Reason
from fuserope.kernels.cache import LruCache
from fuserope.kernels.decode import loops
from fuserope.kernels.decode.step_kernels import Lowering, StepKernels
from fuserope.kernels.launch.binaries import runs_kernels
from fuserope.passes.check_decode import mismatch
from fuserope.passes.context import Context
from fuserope.passes.fusable import obstacle
from fuserope.passes.insert import Inserter
from fuserope.patterns.decode.addresses import Strided
from fuserope.patterns.decode.memory import Memories, reads_only_sizes
from fuserope.patterns.decode.placement import Refused
from fuserope.patterns.decode.region import Region, find_region
from fuserope.patterns.decode.seeds import find_seed
from fuserope.patterns.rope.near_miss import ADVICE
from fuserope.regions.leftovers import Leftovers
from fuserope.regions.placement import Refusal

log = logging.getLogger("fuserope")

LARGE_CONVOLUTION = 2**12
"""Channels times rows. Below this, a step's time on the CPU is mostly that of calling ATen."""

# For a step and the nodes that it replaces: the lowering that passed, or why none did.
_VERDICTS: LruCache[StepKernels | tuple[Reason, str]] = LruCache(1024)


def fuse_decode(flow: Flow, context: Context) -> None:
    memories, leftovers = Memories(flow), Leftovers(GraphInfo(flow), {})
    for kind in (CAUSAL_CONV, GATED_DELTA):
        judged: set[fx.Node] = set()  # a step of several tokens has several seeds
        for node in list(flow.graph.nodes):
            if node not in flow.facts or not (seed := find_seed(memories, node, kind)):
                continue
            try:
                if not (region := find_region(seed)) or {node, *region.nodes} <= judged:
                    continue
                judged.update(region.nodes)
                if remark := obstacle(flow, node):
                    context.remarks.append(remark)
                    continue
                step = _checked_step(node, region, flow, context)
            except Refused as refused:
                remark = missed(refused.node, refused.reason, refused.detail, refused.advice)
                context.remarks.append(remark)
                continue
            call, fused = _replace(node, region, step, flow)
            context.remarks.append(fused)
            dropped = {
                n: Refusal(r.reason, r.detail, r.node, n) for n, r in region.given_up.items()
            }
            leftovers.watch(call, None, dropped)
            memories = Memories(flow)
    context.remarks += leftovers.remarks()


def _lowerings(seed: fx.Node, region: Region, context: Context) -> list[Lowering]:
    """From the fastest to the safest."""
    device, plan, options = example(seed).device, region.plan, context.options
    if runs_kernels(device):
        return [Lowering.EXACT, Lowering.CAUTIOUS] if options.exact else [Lowering.FAST]
    if options.exact or not context.inductor:
        return [Lowering.REFERENCE]
    adjacent = plan.adjacent_axes([Strided.of(example(x)).strides for x in region.inputs])
    if adjacent == {VALUE} and loops.is_worthwhile(plan):
        return [Lowering.LOOPS, Lowering.INLINE]
    if not options.strict and (cause := _why_inlining_loses(plan, adjacent)):
        reason = Reason.LEFT_TO_INDUCTOR
        detail = f"this step is faster under Inductor, because {cause}"
        raise Refused(seed, reason, detail, ADVICE[reason])
    return [Lowering.INLINE]


def _why_inlining_loses(plan: StepPlan, adjacent: set[int]) -> str | None:
    """Where Inductor makes better code for the CPU from the model's nodes than from the plan."""
    if adjacent == {KEY}:  # one pass over the state, where the plan would have it transposed
        return "its state's keys are adjacent"
    convolves = any(call.op == "convolution" for call in plan.calls)
    if convolves and math.prod(plan.extents) >= LARGE_CONVOLUTION:
        return "ATen's convolution runs either way, and fusing would copy its weights"
    return None


def _checked_step(seed: fx.Node, region: Region, flow: Flow, context: Context) -> StepKernels:
    device = example(seed).device
    steps = [StepKernels(region.plan, how, device) for how in _lowerings(seed, region, context)]
    layouts = tuple((Strided.of(x), x.dtype) for x in map(example, region.inputs))
    modes = tuple(flow.facts[node].mode.autocast for node in region.nodes)
    key = steps[0].name, layouts, outline(region.nodes, region.inputs), modes
    verdict = _VERDICTS.get_or_make(key, lambda: _first_sound(steps, region, flow))
    if isinstance(verdict, StepKernels):
        return verdict
    advice = "Report this as a fuserope bug. Set the `fuserope` logger to DEBUG for details."
    raise Refused(seed, *verdict, advice)


def _first_sound(
    steps: Sequence[StepKernels], region: Region, flow: Flow
) -> StepKernels | tuple[Reason, str]:
    for step in steps:
        try:
            with unset_fake_temporarily(), torch.inference_mode(False), torch.no_grad():
                if not (found := mismatch(step, region, flow)):
                    return step
            reason, detail = Reason.MISMATCH, f"it differs from eager: {found}"
        except Exception as error:
            log.debug("%s failed", step.name, exc_info=True)
            reason, detail = (
                Reason.KERNEL_FAILED,
                f"its kernel failed: {type(error).__name__}: {error}",
            )
        log.debug("%s, as %s: %s", step.name, step.lowering.value, detail)
    log.warning("a %s step is not fused, because %s", region.plan.kind, detail)
    return reason, detail


def _replace(seed: fx.Node, region: Region, step: StepKernels, flow: Flow) -> tuple[fx.Node, Fused]:
    graph, mode = flow.graph, flow.facts[region.before].mode
    for symbol in region.sizes.fixed:
        specialise(symbol, example(seed))
    origin = {key: seed.meta[key] for key in ("stack_trace", "nn_module_stack") if key in seed.meta}
    fakes = [example(node) for node in region.outputs]
    with graph.inserting_before(region.before):
        fused = graph.call_function(step.op(), tuple(region.inputs))
        results = [fused]
        if len(fakes) > 1:
            results = [graph.call_function(operator.getitem, (fused, n)) for n in range(len(fakes))]
    fused.meta |= origin | {"example_value": tuple(fakes) or None}
    for result, fake in zip(results, fakes):
        result.meta |= origin | {"example_value": fake}
    remark = Fused(
        location(seed),
        module_path(seed),
        step.name,
        *describe(region.plan),
        exact=step.exact,
        kernel_source=step.source,
        nodes=tuple(node.name for node in region.nodes),
        call=fused.name,
    )
    _erase(region, dict(zip(region.outputs, results)), flow)
    for node in dict.fromkeys([fused, *results]):
        flow.add(node, mode)
    return fused, remark


def _erase(region: Region, results: dict[fx.Node, fx.Node], flow: Flow) -> None:
    for node in region.nodes:
        for user in [user for user in node.users if reads_only_sizes(user)]:
            Inserter(flow).answer(user)
    for node in reversed(region.absorbed):
        trace = flow.facts[node].trace
        if trace and trace.writes:  # an in-place op returns the argument that it wrote
            node.replace_all_uses_with(tensor_arguments(node)[min(trace.writes)])
    for node, result in results.items():
        node.replace_all_uses_with(result)
    memories, absorbed = Memories(flow), set(region.absorbed)
    doomed = [*region.nodes, *region.twins]
    for node in doomed:  # views that nothing uses keep their parents alive
        doomed += [
            u for u in node.users if u in flow.facts and u not in doomed and memories.is_view(u)
        ]
    for node in sorted(doomed, reverse=True):
        if node in absorbed or (not node.users and flow.facts[node].pure):
            flow.erase(node)
