"""The way into Inductor: a post-grad pass, and the backend's option `fuserope.exact`: False."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch import fx

from fuserope.compat.backends import DYNAMO_SIGNALS, Inductor
from fuserope.compat.caches import source_digest
from fuserope.compat.passes import CustomGraphPass, decomposition_of
from fuserope.deploy.export import own_options, rewritten_copy
from fuserope.deploy.inductor_wins import leave_to_inductor
from fuserope.deploy.make_portable import check_storable
from fuserope.deploy.pickled_definitions import dump_definitions, load_definitions
from fuserope.deploy.write_in_place import write_in_place
from fuserope.graph.flow import Flow
from fuserope.ir.remarks import Remark
from fuserope.passes.context import Context, Pass
from fuserope.passes.definitions import definitions_digest, inline_definitions
from fuserope.passes.fuse import Check, fuse
from fuserope.passes.hoist_mask_bias import hoist_mask_bias
from fuserope.passes.inline import inline
from fuserope.passes.localise import localise
from fuserope.passes.pipeline import HOISTS, run_passes, undone_on_error
from fuserope.passes.snapshot import Snapshot
from fuserope.report.recording import reported, wants_graphs


class InductorPass(CustomGraphPass):
    """For Inductor's `post_grad_custom_post_pass`. `options` are the `fuserope.*` ones."""

    def __init__(self, options: Mapping[str, Any] | None = None) -> None:
        self.options = own_options(options, exact=False)

    def _passes(self, graph: fx.Graph) -> list[Pass]:
        checks: list[Check] = [check_storable]
        if not (self.options.exact or self.options.strict):
            checks.append(leave_to_inductor)
        return [inline_definitions, *HOISTS, partial(fuse, checks=checks)]

    def __call__(self, graph: fx.Graph) -> None:
        context = Context(replace(self.options, glue=False), for_inductor=True)
        module = graph.owning_module or fx.GraphModule({}, graph)
        passes = [*self._passes(graph), decompose]
        module = rewritten_copy(module, passes, context, write_in_place, differentiable=False)
        if _nodes(module.graph) != _nodes(graph):
            _refill(graph, module.graph)

    def uuid(self) -> str:
        text = repr((type(self), source_digest(), self.options, definitions_digest()))
        return hashlib.sha256(text.encode()).hexdigest()

    def __getstate__(self) -> dict[str, Any]:
        """A pickled pass takes the definitions along, because a spawned worker lacks them."""
        return {**self.__dict__, "definitions": dump_definitions()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        load_definitions(state.pop("definitions", {}))
        self.__dict__ = state


class _ForwardPass(InductorPass):
    """Leaves a backward graph to Inductor, which fuses a rotation with the sums around it."""

    def _passes(self, graph: fx.Graph) -> list[Pass]:
        backward = any(x.name.startswith("tangents") for x in graph.find_nodes(op="placeholder"))
        return [] if backward else super()._passes(graph)


def _nodes(graph: fx.Graph) -> list[tuple[str, Any]]:
    return [(node.name, node.target) for node in graph.nodes]


def decompose(flow: Flow, context: Context) -> None:
    """Apply Inductor's decompositions to the ops that were added or passed over since they ran."""
    pending = list(flow.graph.nodes)
    while pending:
        if (node := pending.pop()) not in flow.facts or not flow.facts[node].trace:
            continue
        function = decomposition_of(node.target) if node.op == "call_function" else None
        if function or node.op == "call_method":
            before, after = node.prev, node.next
            trace = flow.tracer.trace(node, flow.facts[node].mode, instead=function)
            if (
                trace
                and all(s.op is not node.target for s in trace.steps)
                and inline(flow, node, trace)
            ):
                pending += (x for x in flow.graph.nodes if before < x < after)


def _refill(graph: fx.Graph, source: fx.Graph) -> None:
    """Copy `source` into `graph`, keeping the input and output nodes that Inductor refers to."""
    output = graph.output_node()
    old = [node for node in graph.nodes if node.op not in ("placeholder", "output")]
    copies = dict(zip(*(x.find_nodes(op="placeholder") for x in (source, graph))))
    with graph.inserting_before(output):
        output.args = (graph.graph_copy(source, copies),)
    for node in reversed(old):
        graph.erase_node(node)


def compile_with_inductor(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    inductor: Inductor,
    context: Context,
    captured: Sequence[Remark],
) -> Callable[..., Any]:
    """Hoist, then compile with `InductorPass`. If Inductor rejects that, compile the original."""
    original, strict = Snapshot(module), context.options.strict
    with reported(module, context.remarks, strict):
        with undone_on_error(context, original):
            run_passes(module, inputs, [localise, *HOISTS, hoist_mask_bias], context, original)
        context.remarks[:0] = captured
    try:  # The pass does not run on a cache hit, so a report needs a miss.
        ours = _ForwardPass({"fuserope.strict": strict})
        return inductor.compile(module, inputs, ours, cached=not wants_graphs())
    except Exception as error:
        if strict or isinstance(error, DYNAMO_SIGNALS):
            raise
        with reported(module, context.remarks, strict), undone_on_error(context, original):
            raise
    return inductor.compile(module, inputs)
