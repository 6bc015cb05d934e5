"""The passes, in order."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, fx

from fuserope.compat.collector import young_objects_only
from fuserope.compat.tracing import has_address, inner_tensors, storage_key
from fuserope.graph.examples import HiddenGradient, example, refresh_examples
from fuserope.graph.flow import Flow
from fuserope.graph.source_lines import missed
from fuserope.graph.trace import Mode, Tracer
from fuserope.ir.inputs import InputMemory
from fuserope.ir.remarks import Reason, Replacement
from fuserope.ir.schedule import Schedule
from fuserope.ir.sizes import byte_length
from fuserope.kernels.custom_ops.batch import Batch
from fuserope.kernels.custom_ops.library import short_name
from fuserope.kernels.launch.builders import Builders
from fuserope.passes.align_products import align_products
from fuserope.passes.attention import cheapen_attention
from fuserope.passes.context import Context
from fuserope.passes.definitions import inline_definitions
from fuserope.passes.fuse import fuse
from fuserope.passes.hoist_capture import report_captures
from fuserope.passes.hoist_counters import hoist_counters
from fuserope.passes.hoist_read_backs import hoist_read_backs
from fuserope.passes.hoist_tables import hoist_tables
from fuserope.passes.inline import decompose_for_inductor
from fuserope.passes.localise import localise
from fuserope.passes.overwrite import overwrite_inputs
from fuserope.passes.rejoin import rejoin
from fuserope.passes.schedule import schedule
from fuserope.passes.snapshot import Snapshot
from fuserope.passes.straighten import straighten

log = logging.getLogger("fuserope")

# Each edits one graph in place, keeps its flow current, and adds remarks to the context.
PASSES: list[Callable[[Flow, Context], None]] = [
    report_captures,
    inline_definitions,
    localise,
    hoist_read_backs,
    hoist_tables,
    hoist_counters,
    cheapen_attention,
    rejoin,
    straighten,
    align_products,
    fuse,
    overwrite_inputs,
    decompose_for_inductor,
]


def rewrite(
    module: fx.GraphModule, arguments: Sequence[Any], context: Context, original: Snapshot
) -> None:
    """Run every pass on `module` and its nested graphs. If one raises, undo them all."""
    try:
        refresh_examples(module, arguments)
        meta = dict(module.meta)
        if not _rewrite_hopefully(module, context):
            original.restore()
            refresh_examples(module, arguments)
            module.meta.update(meta)
            context.remarks.clear()
            _run_passes(module, context)
    except HiddenGradient as error:  # before any edit
        detail = "the graph is unchanged, because a write through this dropout adds a gradient"
        advice = "Write into the dropout's argument instead."
        context.remarks.append(missed(error.args[0], Reason.GRADIENT_DIFFERS, detail, advice))
    except Exception as error:
        abandon(module, context, original, error)


def _rewrite_hopefully(module: fx.GraphModule, context: Context) -> bool:
    """Kernels are built meanwhile, and checked at the end. Returns whether all have passed."""
    with Builders() as builders, young_objects_only():
        context.batch = batch = Batch(builders)
        try:
            _run_passes(module, context)
        finally:
            context.batch = None
        settled = batch.settle()
    by_name = {short_name(op): made for op, made in (settled or {}).items()}
    for place, remark in enumerate(context.remarks):
        if isinstance(remark, Replacement) and (made := by_name.get(remark.op)):
            context.remarks[place] = replace(remark, exact=made.exact, kernel_source=made.source)
    return settled is not None


def _run_passes(module: fx.GraphModule, context: Context) -> None:
    root = Flow(module, Mode.current(), Tracer())
    inputs, before = list(_input_memories(root)), _outline(root)
    for flow in root.walk():
        for run in PASSES:
            run(flow, context)
        flow.graph.lint()
        flow.module.recompile()
    if not (context.inductor or context.portable):
        context.schedule = schedule(root, context)
    changed = _outline(root) != before or context.schedule.capturing
    context.inputs = inputs if changed else None


def _outline(root: Flow) -> list[tuple[fx.Node, list[fx.Node]]]:
    return [(node, node.all_input_nodes) for flow in root.walk() for node in flow.graph.nodes]


def _input_memories(flow: Flow) -> Iterator[InputMemory]:
    for position, node in enumerate(flow.graph.find_nodes(op="placeholder")):
        given = example(node)
        for part, x in enumerate(inner_tensors(given) if isinstance(given, Tensor) else ()):
            if has_address(x):
                static = all(type(n) is int for n in (*x.shape, *x.stride()))
                length = byte_length(x) if static else None
                written = bool(flow.writers.get(storage := storage_key(x)))
                yield InputMemory(position, None if x is given else part, storage, written, length)


def abandon(module: fx.GraphModule, context: Context, original: Snapshot, error: Exception) -> None:
    """Put the original graphs back, and leave one remark that says why."""
    log.debug("the rewrite failed", exc_info=error)
    original.restore()
    context.inputs, context.schedule = None, Schedule()
    nodes = list(module.graph.nodes)
    first = next((node for node in nodes if node.op.startswith("call")), nodes[0])
    detail = f"the graph is unchanged, because of {type(error).__name__}: {error}"
    log.warning("%s", detail)
    advice = "Report this as a fuserope bug. Set the `fuserope` logger to DEBUG for a traceback."
    context.remarks[:] = [missed(first, Reason.INTERNAL_ERROR, detail, advice)]
