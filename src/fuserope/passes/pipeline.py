"""The lists of passes, and the function that runs one."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from torch import fx

from fuserope.compat.collector import without_full_gc
from fuserope.graph.examples import Untraceable, refresh_examples
from fuserope.graph.flow import RUN_ONCE, Flow
from fuserope.graph.source_lines import missed
from fuserope.graph.trace import Mode, Tracer
from fuserope.ir.remarks import Reason, Replacement
from fuserope.kernels.custom_ops.batch import Batch
from fuserope.kernels.launch.builders import Builders
from fuserope.options import Options
from fuserope.passes.align_products import align_products
from fuserope.passes.context import Context, Pass
from fuserope.passes.contiguous_residual import expose_copies, make_residual_contiguous
from fuserope.passes.correct_strides import correct_strides
from fuserope.passes.definitions import inline_definitions
from fuserope.passes.fold_split_cat import fold_split_cat
from fuserope.passes.fuse import fuse
from fuserope.passes.hoist_counters import hoist_counters
from fuserope.passes.hoist_mask_bias import hoist_mask_bias
from fuserope.passes.hoist_read_backs import hoist_read_backs
from fuserope.passes.hoist_tables import hoist_tables
from fuserope.passes.localise import localise
from fuserope.passes.overwrite import overwrite_inputs
from fuserope.passes.replace_attention import replace_attention
from fuserope.passes.snapshot import Snapshot
from fuserope.passes.split_convolutions import split_convolutions
from fuserope.passes.trim import trim
from fuserope.passes.unwrap_subclasses import unwrap_subclasses
from fuserope.regions.pattern import advice_on

log = logging.getLogger("fuserope")

FIRST: list[Pass] = [correct_strides, inline_definitions, localise]
HOISTS: list[Pass] = [hoist_read_backs, hoist_tables]
BEFORE_GLUE: list[Pass] = [hoist_counters, fold_split_cat, make_residual_contiguous, expose_copies]
"""They change layouts and the order of nodes, so that more glue shares a launch."""


def compile_passes(options: Options, saved: bool) -> list[Pass]:
    """The backend's passes. A graph that is `saved` may run on a GPU where padding changes bits."""
    if not options.glue:
        return [*FIRST, *HOISTS, hoist_mask_bias, fuse]
    passes = [unwrap_subclasses, *FIRST, *HOISTS, replace_attention, hoist_mask_bias]
    products: list[Pass] = [
        partial(split_convolutions, saved=saved),
        *([] if saved else [align_products]),
    ]
    return [*passes, *BEFORE_GLUE, *products, fuse, trim, overwrite_inputs]


def run_passes(
    module: fx.GraphModule,
    arguments: Sequence[Any],
    passes: Sequence[Pass],
    context: Context,
    original: Snapshot,
) -> tuple[Flow, bool]:
    """Rewrite `module` and its nested graphs. Returns its flow, and whether it has changed.

    Kernels are built in parallel and checked after the last pass. If one fails, the passes run
    again on the `original` graphs, and check each kernel at once so that its region can be split.
    """
    meta = dict(module.meta)
    with Builders() as builders, without_full_gc():
        context.batch = batch = Batch(builders)
        result = _run(module, arguments, passes, context)
        context.batch, sources = None, batch.check_all()
    if sources is None:
        original.restore()
        module.meta.update(meta)
        context.remarks.clear()
        return _run(module, arguments, passes, context)
    for place, remark in enumerate(context.remarks):
        if isinstance(remark, Replacement) and remark.op in sources:
            context.remarks[place] = replace(remark, kernel_source=sources[remark.op])
    return result


def _run(
    module: fx.GraphModule, arguments: Sequence[Any], passes: Sequence[Pass], context: Context
) -> tuple[Flow, bool]:
    refresh_examples(module, arguments)
    root = Flow(module, Mode.current(), Tracer())
    before = _edges(root)
    for flow in filter(_may_rewrite, root.walk()):
        for run in passes:
            run(flow, context)
        flow.graph.lint()
        flow.module.recompile()
    return root, _edges(root) != before


def _may_rewrite(flow: Flow) -> bool:
    """An `autograd.Function`'s backward pass may run with other dtypes, or with gradients. Ops
    such as `cond` trace their bodies again to differentiate them, or compile them."""
    if not flow.parent:
        return True
    name = next(name for name, child in flow.parent.children.items() if child is flow)
    retraced = not flow.owner.startswith(RUN_ONCE) and (
        flow.owner == "call_inductor" or any(map(flow.is_tracked, flow.graph.nodes))
    )
    return not (retraced or name.startswith("bwd_body")) and _may_rewrite(flow.parent)


def _edges(root: Flow) -> list[tuple[fx.Node, list[fx.Node]]]:
    return [(node, node.all_input_nodes) for flow in root.walk() for node in flow.graph.nodes]


@contextmanager
def undone_on_error(context: Context, original: Snapshot) -> Iterator[None]:
    """If the block raises, restore the original graphs and leave one remark that says why."""
    try:
        yield
    except Untraceable as error:
        original.restore()
        detail = f"the graph is unchanged, because {error.why}"
        context.remarks[:] = [missed(error.node, error.reason, detail, error.advice)]
    except Exception as error:
        log.debug("the rewrite failed", exc_info=error)
        original.restore()
        nodes = list(original.root.graph.nodes)
        first = next((node for node in nodes if node.op.startswith("call")), nodes[0])
        detail = f"the graph is unchanged, because of {type(error).__name__}: {error}"
        log.warning("%s", detail)
        advice = advice_on(Reason.INTERNAL_ERROR, "graph", {})
        context.remarks[:] = [missed(first, Reason.INTERNAL_ERROR, detail, advice)]
