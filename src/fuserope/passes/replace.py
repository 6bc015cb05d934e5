"""Replaces the nodes of a region by one call. Every check has been made by now.

Before:  a = x * c; n = a.size(0); b = a + y       After:  n = s0; b = op(x, c, y, s0)
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import fx

from fuserope.autograd.rules import needs_gradient
from fuserope.compat.symbols import specialise
from fuserope.graph.examples import example, reads_metadata, substitute
from fuserope.graph.flow import storages
from fuserope.graph.node_info import GraphInfo
from fuserope.graph.trace import tensor_arguments
from fuserope.graph.walk import reached
from fuserope.kernels.custom_ops.runner import packed
from fuserope.passes.editor import Editor
from fuserope.regions.extraction import Extraction

aten = torch.ops.aten


def replace_region(editor: Editor, info: GraphInfo, found: Extraction, op: Any) -> fx.Node:
    """Returns the node that calls `op`."""
    flow, placement, region = editor.flow, found.placement, set(found.region.nodes)
    for symbol, owner in found.symbols.fixed.items():
        specialise(symbol, owner)
    for condition in found.symbols.conditions:
        bool(condition)  # adds a guard, unless torch has one already
    _release_metadata(editor, info, found)
    following = placement.anchor.next
    call, results = _call(editor, following, found, op)
    for node in filter(flow.facts.__contains__, placement.delayed):
        following.prepend(node)
    for node in found.region.nodes:
        if writes := flow.facts[node].writes:
            out = node.kwargs.get("out")
            given = [out] if isinstance(out, fx.Node) else tensor_arguments(node)
            node.replace_all_uses_with(next(x for x in given if storages(x) & writes))
    for export, result in zip(placement.exports, results):
        export.replace_all_uses_with(result)
    views = reached(region, lambda x: (user for user in x.users if storages(user) & storages(x)))
    editor.erase_dead(views, replaced=region)
    for node in dict.fromkeys([call, *results]):  # they now create the memory of the exports
        flow.refresh(node)
    return call


def _call(
    editor: Editor, before: fx.Node, found: Extraction, op: Any
) -> tuple[fx.Node, Sequence[fx.Node]]:
    """The call, and the node of each of its results."""
    insert, inputs = partial(editor.insert, before, like=found.region.first), found.inputs
    if editor.flow.facts[before].mode.grad and not any(found.needs_grad):
        # As for a tensor that is only compared: the op has no history to give its results.
        inputs = [insert(aten.detach.default, [x]) if needs_gradient(x) else x for x in inputs]
    sizes = [editor.symbol(before, symbol) for symbol in found.symbols.free]
    exports = found.placement.exports
    call = insert(op, [*inputs, *found.numbers, *sizes], value=packed([*map(example, exports)]))
    if len(exports) == 1:
        return call, [call]
    picks = enumerate(exports)
    return call, [insert(operator.getitem, (call, n), value=example(x), like=x) for n, x in picks]


def _release_metadata(editor: Editor, info: GraphInfo, found: Extraction) -> None:
    """Rewrite uses like `x.size()` and `y.type_as(x)`, so that they no longer need `x`."""
    region = set(found.region.nodes)
    working = (node for node in region - found.region.borrowed if not info.is_view(node))
    created = {s for n in working for s in storages(n) if editor.flow.creators[s] is n}
    for holder in sorted({h for storage in created for h in info.holders(storage)}):
        for user in list(holder.users):
            leaving = user in region and not info.is_view(user)
            if not (leaving or info.uses_data(user, holder)):
                _release(editor, info, user, holder)


def _release(editor: Editor, info: GraphInfo, user: fx.Node, source: fx.Node) -> None:
    if reads_metadata(user):
        editor.fold_query(user)
        return
    trace, data, fake = editor.flow.facts[user].trace, info.sources(user), example(source)
    if trace and not trace.steps and len(data) == 1:  # a cast to the dtype that it already has
        user.op, user.target, user.kwargs = "call_function", aten.to.dtype, {}
        user.args = data[0], example(user).dtype
    else:
        layout = editor.size(user, (tuple(fake.shape), fake.stride()))
        options = {"dtype": fake.dtype, "device": fake.device}
        substitute(user, source, editor.insert(user, aten.empty_strided.default, layout, options))
    editor.flow.refresh(user)
