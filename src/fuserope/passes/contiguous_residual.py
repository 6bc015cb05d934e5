"""Makes a transposed residual stream contiguous, where that changes no result.

Before:  x = patches.transpose(1, 2);               x = x + f(norm(x)); x = x + g(norm(x))
After:   x = patches.transpose(1, 2).contiguous();  x = x + f(norm(x)); x = x + g(norm(x))

In eager each sum inherits the transposition, and each norm begins by undoing it. On a GPU, the bits
of a pointwise op do not depend on strides. On the CPU they do.
"""

from __future__ import annotations

import heapq

import torch
from torch import Tensor, fx

from fuserope.compat.tracing import without_guards
from fuserope.graph.examples import call, example, reads_metadata, set_example
from fuserope.graph.flow import Flow, can_reorder, storages
from fuserope.graph.node_info import GraphInfo
from fuserope.graph.rules import Kind
from fuserope.graph.source_lines import target_name
from fuserope.graph.trace import fingerprint
from fuserope.kernels.target import runs_kernels
from fuserope.passes.context import Context
from fuserope.passes.editor import Editor
from fuserope.patterns.glue.costs import is_transposed

_POINTWISE = Kind.SCALE | Kind.COMBINE | Kind.OTHER | Kind.FUNCTION | Kind.CAST
_STRIDE_INDEPENDENT = {"native_layer_norm"}, {"cat"}
"""Their values do not depend on the strides of their operands."""


def make_residual_contiguous(flow: Flow, context: Context) -> None:
    if not can_reorder(flow):
        return
    info = GraphInfo(flow, Kind.NONE)
    for node in list(flow.graph.nodes):
        x = example(node)
        transposed = node in flow.facts and isinstance(x, Tensor) and is_transposed(x)
        if transposed and runs_kernels(x.device) and (stream := _restrided(info, node)):
            _make_contiguous(info, node, stream)


def expose_copies(flow: Flow, context: Context) -> None:
    """Make a node of LayerNorm's copy of a transposed operand, so that earlier glue can take it."""
    for node in list(flow.graph.nodes) if can_reorder(flow) else ():
        if "native_layer_norm" not in flow.facts[node].ops or flow.is_tracked(node):
            continue
        source = node.all_input_nodes[0]
        if is_transposed(example(source)) and runs_kernels(example(source).device):
            Editor(flow).replace(source, Editor(flow).insert(node, "contiguous", (source,)), [node])


def _restrided(info: GraphInfo, start: fx.Node) -> dict[fx.Node, Tensor] | None:
    """`start` and the nodes that inherit its strides, as they would be if it were contiguous.

    None if a result could change, or if no norm would gain.
    """
    flow, fake = info.flow, example(start)
    written = any(flow.writes_between(s, start, flow.graph.output_node()) for s in storages(start))
    if written or fake.requires_grad or start.op == "placeholder":
        return None
    with without_guards(fake.fake_mode):
        stream = {start: fake.contiguous()}
    pending, norms = sorted(start.users), False
    while pending:
        if (user := heapq.heappop(pending)) in stream:
            continue
        about, old = info.of(user), example(user)
        if reads_metadata(user) and "stride" not in target_name(user):
            continue
        if about.problem or not isinstance(old, Tensor) or not flow.facts[user].pure:
            return None
        given = fx.map_arg((user.args, user.kwargs), lambda x: stream.get(x, example(x)))
        with without_guards(fake.fake_mode), flow.facts[user].mode.without_autograd():
            new = call(user, *given)
        if about.ops in _STRIDE_INDEPENDENT and fingerprint(new) == fingerprint(old):
            norms |= "cat" not in about.ops
            continue
        if about.kind & ~_POINTWISE or about.sums or flow.is_written(user) or old.requires_grad:
            return None
        stream[user] = new
        for later in user.users:
            heapq.heappush(pending, later)
    return stream if norms else None


def _make_contiguous(info: GraphInfo, start: fx.Node, stream: dict[fx.Node, Tensor]) -> None:
    flow, users = info.flow, list(start.users)
    settings = {"memory_format": torch.contiguous_format}
    copy = Editor(flow).insert(min(users), torch.ops.aten.clone.default, (start,), settings)
    for user in users:
        user.replace_input_with(start, copy)
    touched = {*users, *(user for node in stream if node is not start for user in node.users)}
    for node in sorted(stream.keys() - {start}):
        if info.is_view(node):  # such as a cast to the dtype that it has
            node.replace_all_uses_with(info.sources(node)[0])
            flow.erase(node)
            continue
        old, new = example(node), stream[node]
        with without_guards(old.fake_mode):  # the same memory, which the flow knows
            set_example(node, old.as_strided(new.shape, new.stride()))
    for node in sorted(node for node in touched if node in flow.facts):
        flow.refresh(node)
