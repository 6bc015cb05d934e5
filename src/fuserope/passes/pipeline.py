"""The passes, in order."""

from __future__ import annotations

import logging
from collections.abc import Callable

from torch import fx

from fuserope.ir.remarks import Reason
from fuserope.passes.context import Context
from fuserope.passes.fuse_decode import fuse_decode
from fuserope.passes.fuse_rope import fuse_rope
from fuserope.passes.hoist_capture import report_captures
from fuserope.passes.hoist_read_backs import hoist_read_backs
from fuserope.passes.hoist_tables import hoist_tables
from fuserope.passes.localise import localise
from fuserope.passes.snapshot import Snapshot
from fuserope.patterns.flow import Flow
from fuserope.patterns.source import missed
from fuserope.patterns.trace import Mode, Tracer

log = logging.getLogger("fuserope")

# Each edits one graph in place, keeps its flow current, and adds remarks to the context.
PASSES: list[Callable[[Flow, Context], None]] = [
    report_captures,
    localise,
    hoist_read_backs,
    hoist_tables,
    fuse_decode,
    fuse_rope,
]


def rewrite(module: fx.GraphModule, context: Context, original: Snapshot) -> None:
    """Run every pass on `module` and its nested graphs. If one raises, undo them all."""
    try:
        for flow in Flow(module, Mode.current(), Tracer()).walk():
            for run in PASSES:
                run(flow, context)
            flow.graph.lint()
            flow.module.recompile()
    except Exception as error:
        abandon(module, context, original, error)


def abandon(module: fx.GraphModule, context: Context, original: Snapshot, error: Exception) -> None:
    """Put the original graphs back, and leave one remark that says why."""
    log.debug("the rewrite failed", exc_info=error)
    original.restore()
    nodes = list(module.graph.nodes)
    first = next((node for node in nodes if node.op.startswith("call")), nodes[0])
    detail = f"the graph is unchanged, because of {type(error).__name__}: {error}"
    log.warning("%s", detail)
    advice = "Report this as a fuserope bug. Set the `fuserope` logger to DEBUG for a traceback."
    context.remarks[:] = [missed(first, Reason.INTERNAL_ERROR, detail, advice)]
