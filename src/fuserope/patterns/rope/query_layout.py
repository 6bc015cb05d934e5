"""Stores Q token by token where that saves the copy after attention.

Attention's kernels lay their result out like Q. A rotation that ends in `cat` leaves Q head by
head, so `attention(q, k, v).transpose(1, 2).reshape(...)` copies the result. The fused call can
write Q in either order, and in the other one that reshape is a view.
"""

from __future__ import annotations

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from fuserope.graph.examples import example, reads_metadata
from fuserope.graph.flow import Flow, storages
from fuserope.graph.rules import op_name
from fuserope.graph.trace import Step, fingerprint
from fuserope.ir.plan import Output
from fuserope.ir.sizes import dense_strides
from fuserope.regions.extraction import Extraction


def with_queries_by_token(flow: Flow, found: Extraction) -> Extraction:
    exports = found.placement.exports
    queries = frozenset(node for node in exports if _causes_a_copy(flow, node))
    if not queries:
        return found
    outputs = [
        _by_token(output) if node in queries else output
        for node, output in zip(exports, found.plan.outputs, strict=True)
    ]
    return replace(found, plan=replace(found.plan, outputs=tuple(outputs)), by_token=queries)


def _by_token(output: Output) -> Output:
    strides = dense_strides(output.layout.shape, (0, 2, 1, 3))
    return replace(output, layout=replace(output.layout, strides=strides))


def _causes_a_copy(flow: Flow, query: fx.Node) -> bool:
    """Also ensures that nothing else can see the strides of Q, or of attention's result."""
    given, attention = _only_reader(flow, query)
    if attention is None or attention.target is not F.scaled_dot_product_attention:
        return False
    if given is not (attention.args[0] if attention.args else attention.kwargs["query"]):
        return False
    # Autograd saves the result, and would object to a later write through a view of it.
    if example(attention).requires_grad or example(query).dim() != 4:
        return False
    _, swap = _only_reader(flow, attention)
    if swap is None or not _swaps_heads_and_tokens(_steps(flow, swap)):
        return False
    copy = _steps(flow, _only_reader(flow, swap)[1])
    if [op_name(step.op) for step in copy] not in (["clone"], ["clone", "_unsafe_view"]):
        return False
    return copy[0].arguments["memory_format"] == torch.contiguous_format


def _only_reader(flow: Flow, node: fx.Node) -> tuple[fx.Node, fx.Node | None]:
    """Looks past calls that do nothing. Returns the last of those, and its one user if it has."""
    while True:
        users = [user for user in node.users if not reads_metadata(user) or user.target == "stride"]
        if len(users) != 1:
            return node, None
        if not _does_nothing(flow, users[0], node):
            return node, users[0]
        node = users[0]


def _does_nothing(flow: Flow, user: fx.Node, source: fx.Node) -> bool:
    """Whatever the strides: a cast to the same dtype, or a reshape to the same shape."""
    if user.target == "contiguous" or "memory_format" in user.kwargs:
        return False
    trace, result = flow.facts[user].trace, example(user)
    if not (trace and isinstance(result, Tensor) and storages(user) == storages(source)):
        return False
    same = fingerprint(result.shape) == fingerprint(example(source).shape)  # adds no guard
    return same and all(step.op is torch.ops.aten.view.default for step in trace.steps)


def _steps(flow: Flow, node: fx.Node | None) -> tuple[Step, ...]:
    trace = flow.facts[node].trace if node else None
    return trace.steps if trace else ()


def _swaps_heads_and_tokens(steps: tuple[Step, ...]) -> bool:
    if len(steps) != 1:
        return False
    name, given = op_name(steps[0].op), steps[0].arguments
    if name == "transpose":
        return {given["dim0"] % 4, given["dim1"] % 4} == {1, 2}
    return name == "permute" and [dim % 4 for dim in given["dims"]] == [0, 2, 1, 3]
