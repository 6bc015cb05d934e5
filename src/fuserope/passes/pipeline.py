"""The passes, in order."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor, fx

from fuserope.compat.tracing import has_address, inner_tensors, storage_key
from fuserope.graph.examples import example, refresh_examples
from fuserope.graph.flow import Flow
from fuserope.graph.source_lines import missed
from fuserope.graph.trace import Mode, Tracer
from fuserope.ir.inputs import InputMemory
from fuserope.ir.remarks import Reason
from fuserope.ir.sizes import byte_length
from fuserope.passes.context import Context
from fuserope.passes.fuse import fuse
from fuserope.passes.hoist_capture import report_captures
from fuserope.passes.hoist_read_backs import hoist_read_backs
from fuserope.passes.hoist_tables import hoist_tables
from fuserope.passes.localise import localise
from fuserope.passes.snapshot import Snapshot

log = logging.getLogger("fuserope")

# Each edits one graph in place, keeps its flow current, and adds remarks to the context.
PASSES: list[Callable[[Flow, Context], None]] = [
    report_captures,
    localise,
    hoist_read_backs,
    hoist_tables,
    fuse,
]


def rewrite(
    module: fx.GraphModule, arguments: Sequence[Any], context: Context, original: Snapshot
) -> None:
    """Run every pass on `module` and its nested graphs. If one raises, undo them all."""
    try:
        refresh_examples(module, arguments)
        root = Flow(module, Mode.current(), Tracer())
        inputs, before = list(_input_memories(root)), _outline(root)
        for flow in root.walk():
            for run in PASSES:
                run(flow, context)
            flow.graph.lint()
            flow.module.recompile()
        context.inputs = inputs if _outline(root) != before else None
    except Exception as error:
        abandon(module, context, original, error)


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
    context.inputs = None
    nodes = list(module.graph.nodes)
    first = next((node for node in nodes if node.op.startswith("call")), nodes[0])
    detail = f"the graph is unchanged, because of {type(error).__name__}: {error}"
    log.warning("%s", detail)
    advice = "Report this as a fuserope bug. Set the `fuserope` logger to DEBUG for a traceback."
    context.remarks[:] = [missed(first, Reason.INTERNAL_ERROR, detail, advice)]
