"""Replaces the nodes of a region by one call. Every check has been made by now.

Before:  a = x * c; n = a.size(0); b = a + y       After:  n = s0; b = op(x, c, y, s0)
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from fuserope.compat.symbols import specialise
from fuserope.compat.tracing import without_guards
from fuserope.graph.examples import example, reads_metadata, set_example, substitute
from fuserope.graph.flow import storages
from fuserope.graph.node_info import GraphInfo
from fuserope.graph.trace import tensor_arguments
from fuserope.passes.insert import Inserter, between
from fuserope.regions.extraction import Extraction

aten = torch.ops.aten

_OF_ONE_NODE = "tensor_meta", "original_aten", "unbacked_bindings", "eager_input_vals"


class Replacer:
    def __init__(self, info: GraphInfo) -> None:
        self.info, self.flow, self.graph = info, info.flow, info.flow.graph
        self.insert = Inserter(self.flow)

    def replace(self, found: Extraction, op: Any) -> fx.Node:
        """Returns the node that calls `op`."""
        flow, placement, region = self.flow, found.placement, set(found.region.nodes)
        for symbol, owner in found.symbols.fixed.items():
            specialise(symbol, owner)
        for condition in found.symbols.conditions:
            bool(condition)  # adds a guard, unless torch has one already
        anchor, mode = placement.anchor, flow.facts[placement.anchor].mode
        following = anchor.next
        with self.graph.inserting_before(following):
            call, results = self._call(found, op)
        added = between(anchor, following)
        for node in placement.delayed:
            following.prepend(node)

        self._release_metadata(found)
        for node in found.region.nodes:
            if writes := flow.facts[node].writes:
                out = node.kwargs.get("out")
                given = [out] if isinstance(out, fx.Node) else tensor_arguments(node)
                node.replace_all_uses_with(next(x for x in given if storages(x) & writes))
        for export, result in zip(placement.exports, results):
            export.replace_all_uses_with(result)
        self._erase_unused(region)
        for node in added:
            flow.add(node, mode)
        return call

    def _call(self, found: Extraction, op: Any) -> tuple[fx.Node, Sequence[fx.Node]]:
        exports = found.placement.exports
        sizes = list(map(self.insert.symbol, found.symbols.free))
        inputs = found.inputs
        if self.flow.facts[found.placement.anchor].mode.grad and not any(found.needs_grad):
            # As for a tensor that is only compared: the op has no history to give its results.
            inputs = [self._detach(x) if example(x).requires_grad else x for x in inputs]
        call = self.graph.call_function(op, (*inputs, *found.numbers, *sizes))
        fakes, origin = tuple(map(example, exports)), found.region.first.meta
        call.meta = {key: value for key, value in origin.items() if key not in _OF_ONE_NODE}
        set_example(call, fakes[0] if len(fakes) == 1 else fakes or None)
        if len(exports) == 1:
            return call, [call]
        picks = [self.graph.call_function(operator.getitem, (call, i)) for i in range(len(fakes))]
        for pick, export in zip(picks, exports):
            pick.meta = dict(export.meta)
        return call, picks

    def _detach(self, source: fx.Node) -> fx.Node:
        node, fake = self.graph.call_function(aten.detach.default, (source,)), example(source)
        with without_guards(fake.fake_mode):
            return set_example(node, fake.detach())

    def _release_metadata(self, found: Extraction) -> None:
        """`x.size()` or `y.type_as(x)` must not keep `x` alive, nor come before its new place."""
        info, region = self.info, set(found.region.nodes)
        working = (node for node in region - found.region.borrowed if not info.is_view(node))
        created = {s for n in working for s in storages(n) if self.flow.creators[s] is n}
        for holder in sorted({h for storage in created for h in info.holders(storage)}):
            for user in list(holder.users):
                leaving = user in region and not info.is_view(user)
                if not (leaving or info.uses_data(user, holder)):
                    self._release(user, holder)

    def _release(self, user: fx.Node, source: fx.Node) -> None:
        if reads_metadata(user):
            self.insert.answer(user)
            return
        trace, data = self.flow.facts[user].trace, self.info.sources(user)
        if trace and not trace.steps and len(data) == 1:  # a cast to the dtype that it already has
            user.op, user.target, user.kwargs = "call_function", aten.to.dtype, {}
            user.args = data[0], example(user).dtype
        else:
            blank = self.insert.before(user, lambda: self._stand_in(example(source)))
            substitute(user, source, blank)
        self.flow.refresh(user)

    def _stand_in(self, fake: Any) -> fx.Node:
        layout = self.insert.size(fake.shape), self.insert.size(fake.stride())
        options = {"dtype": fake.dtype, "device": fake.device}
        node = self.graph.call_function(aten.empty_strided.default, layout, options)
        with fake.fake_mode:
            return set_example(node, torch.empty_strided(fake.shape, fake.stride(), **options))

    def _erase_unused(self, replaced: set[fx.Node]) -> None:
        """The replaced nodes, their unused views, and the pure work that only they needed."""
        pending, holders = set(replaced), list(replaced)
        for holder in holders:
            held = storages(holder)
            views = [user for user in holder.users if user not in pending and storages(user) & held]
            holders += views
            pending.update(views)
        while pending:
            node = max(pending)
            pending.remove(node)
            removable = node in replaced or (node in self.flow.facts and self.flow.facts[node].pure)
            if removable and not node.users and node.op != "placeholder":
                pending.update(source for source in node.all_input_nodes if storages(source))
                self.flow.erase(node)
