"""fuserope outside `torch.compile`'s backends: for exported programs, and inside Inductor."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from fuserope.compat.caches import source_digest
from fuserope.compat.exporting import with_graph
from fuserope.compat.passes import CustomGraphPass
from fuserope.graph.examples import example, refresh_examples
from fuserope.ir.remarks import Hoisted, Replacement
from fuserope.options import Options, split_options
from fuserope.passes import pipeline
from fuserope.passes.context import Context
from fuserope.passes.definitions import definitions_digest
from fuserope.passes.make_portable import make_portable
from fuserope.passes.snapshot import Snapshot
from fuserope.passes.write_in_place import write_in_place
from fuserope.report.graphs import listing
from fuserope.report.recording import publish, wants_graphs
from fuserope.report.strict import enforce


def rewrite(
    program: ExportedProgram | fx.GraphModule, options: Mapping[str, Any] | None = None
) -> Any:
    """Return a copy of an exported program or a graph with fused ops, which can be saved.

    A `GraphModule` needs fake values on its nodes, as `make_fx` and export leave them. The copy
    shares the weights. `options` are the `fuserope.*` ones, and `fuserope.exact` is on by default.
    """
    context = Context(_own_options(options, exact=True), inductor=False, portable=True)
    if isinstance(program, ExportedProgram):
        return with_graph(program, _rewritten(program.graph_module, context))
    if not isinstance(program, fx.GraphModule):
        kind = type(program).__name__
        raise TypeError(f"rewrite needs an ExportedProgram or a GraphModule, not {kind}")
    if all(example(node) is None for node in program.graph.nodes):
        raise ValueError("the graph has no fake values; trace it with `make_fx` or `torch.export`")
    return _rewritten(program, context)


class InductorPass(CustomGraphPass):
    """For Inductor's `post_grad_custom_post_pass`. `options` are the `fuserope.*` ones."""

    def __init__(self, options: Mapping[str, Any] | None = None) -> None:
        self.options = _own_options(options, exact=False)

    def __call__(self, graph: fx.Graph) -> None:
        context = Context(self.options, inductor=True, portable=True)
        module = _rewritten(
            graph.owning_module or fx.GraphModule({}, graph), context, write_in_place
        )
        if any(isinstance(remark, Replacement | Hoisted) for remark in context.remarks):
            _refill(graph, module.graph)

    def uuid(self) -> str:
        text = repr((source_digest(), self.options, definitions_digest()))
        return hashlib.sha256(text.encode()).hexdigest()


def _own_options(given: Mapping[str, Any] | None, exact: bool) -> Options:
    options, others = split_options(given or {}, Options(exact))
    if others:
        raise ValueError(f"unknown option {min(others)!r}; only the `fuserope.*` ones apply here")
    return options


@torch.no_grad()
def _rewritten(
    given: fx.GraphModule, context: Context, prepare: Callable[[fx.Graph], None] | None = None
) -> fx.GraphModule:
    module = Snapshot(given).as_module()
    before = listing(module) if wants_graphs() else {}
    if prepare:
        refresh_examples(module, ())
        prepare(module.graph)
    pipeline.rewrite(module, (), context, Snapshot(module))
    publish(module, context.remarks, before, listing(module) if before else {})
    if context.options.strict:
        enforce(context.remarks)
    make_portable(module)
    return module


def _refill(graph: fx.Graph, source: fx.Graph) -> None:
    """Inductor and other passes hold on to the graph, its inputs and its output node."""
    output = graph.output_node()
    old = [node for node in graph.nodes if node.op not in ("placeholder", "output")]
    copies = dict(zip(*(x.find_nodes(op="placeholder") for x in (source, graph))))
    with graph.inserting_before(output):
        output.args = (graph.graph_copy(source, copies),)
    for node in reversed(old):
        graph.erase_node(node)
