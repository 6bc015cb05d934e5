"""Checks that one call can stand for a region's nodes, and says where it goes."""

from __future__ import annotations

import itertools

from torch import Tensor, fx

from fuserope.graph.examples import example, reads_metadata, tensors_in, tensors_of
from fuserope.graph.flow import Storage, has_unknown_effect, storages
from fuserope.graph.node_info import GraphInfo
from fuserope.graph.operands import concrete
from fuserope.graph.trace import is_unpacking
from fuserope.graph.walk import nodes_from
from fuserope.ir.remarks import Reason
from fuserope.regions.region import Placement, Refusal, Region


def place(info: GraphInfo, region: Region, *, waiting: bool = True) -> Placement:
    """Find where the call of `region` goes, and what it returns. Raises `Refusal`.

    With `waiting`, the call goes after the region's last node, and users of its results wait for
    it. Otherwise they stay, and the call goes after the last node at which that is legal.
    """
    working, refusals = info.working(region.nodes), []
    for anchor in working[-1:] if waiting else reversed(working):
        try:
            return _Placer(info, region, anchor, waiting).place()
        except Refusal as refusal:
            refusals.append(refusal)
    raise refusals[0]


class _Placer:
    def __init__(self, info: GraphInfo, region: Region, anchor: fx.Node, waiting: bool) -> None:
        self.info, self.flow, self.region, self.noun = info, info.flow, region, region.noun
        self.nodes, self.core = set(region.nodes), region.core
        self.working, self.anchor, self.waiting = info.working(region.nodes), anchor, waiting
        self.owners = {
            storage: node
            for node in self.working
            for storage in storages(node)
            if self.flow.creators[storage] is node and isinstance(example(node), Tensor)
        }

    def place(self) -> Placement:
        self._check_window()
        for node in self.working:
            self._check_reads(node)
        owned = {s: node for s, node in self.owners.items() if node not in self.region.borrowed}
        exports = [node for storage, node in owned.items() if self._is_exported(storage, node)]
        delayed = {node for export in exports for node in self._early_users(export)}
        self._check_inputs(owned)
        return Placement(self.anchor, tuple(exports), tuple(sorted(delayed)))

    def _check_inputs(self, owned: dict[Storage, fx.Node]) -> None:
        """Check that each input is ready in time, and is no view of memory that the call makes."""
        for node in self.region.nodes:
            if node > self.anchor and any(
                x > self.anchor and x not in self.nodes for x in node.all_input_nodes
            ):
                raise Refusal(Reason.INTERMEDIATE_USED, "its operands are not ready in time", node)
            if node in self.working and any(
                is_unpacking(u) and u not in self.nodes for u in node.users
            ):
                raise Refusal(
                    Reason.INTERMEDIATE_USED, "only some of its results can be fused", node
                )
            for source in set(self.info.sources(node)) - self.nodes:
                if owner := next((owned[s] for s in storages(source) if s in owned), None):
                    why = f"it is a view of a value from inside the {self.noun}, "
                    why += "and must stay outside"
                    drop = self._optional(owner, node)
                    raise Refusal(Reason.INTERMEDIATE_USED, why, source, drop)

    def _optional(self, *nodes: fx.Node) -> fx.Node:
        """The first of `nodes` that the region can do without, if any."""
        return next((node for node in nodes if node not in self.core), nodes[0])

    def _check_window(self) -> None:
        """The region's work moves to the anchor, past every node in between."""
        own = [node for node in self.working if node not in self.region.borrowed]
        for node in own:
            if not self.flow.same_grad_mode(node, self.anchor):
                why = f"it runs under another grad mode than the rest of the {self.noun}"
                raise Refusal(Reason.UNSUPPORTED_OP, why, node)
        writes = [n for n in own if self.flow.facts[n].writes - self.owners.keys()]
        for node in itertools.takewhile(lambda x: x < own[-1], nodes_from(own[0])):
            if node in self.nodes or reads_metadata(node) or self.info.is_view(node):
                continue
            facts = self.flow.facts[node]
            if has_unknown_effect(self.flow, node):
                why = f"it has an unknown effect, such as a change of stream, amid the {self.noun}"
                raise Refusal(Reason.UNSUPPORTED_OP, why, node, self._optional(self.anchor, own[0]))
            for write in (w for w in writes if (w < node) != (self.anchor < node)):
                if any(self.flow.writes_between(s, write.prev, write.next) for s in facts.reads):
                    why = "it uses a tensor between two steps that update it in place"
                    raise Refusal(Reason.MUTATION, why, node, self._optional(write, self.anchor))

    def _check_reads(self, node: fx.Node) -> None:
        for storage in self.info.reads(node):
            if owner := self.owners.get(storage):
                writers = self.flow.writes_between(storage, owner, node)
                if stranger := next((w for w in writers if w not in self.nodes), None):
                    why = (
                        f"it writes into a value that the {self.noun} has computed and reads again"
                    )
                    raise Refusal(Reason.MUTATION, why, stranger, self._optional(node, owner))
                continue
            for writer in self.flow.writes_between(storage, *sorted([node, self.anchor])):
                if writer not in self.nodes:
                    why = f"it overwrites a tensor after one part of the {self.noun} has read it"
                    operand = not self.waiting and node < self.region.first
                    choices = (node, self.anchor) if operand else (self.anchor, node)
                    raise Refusal(Reason.MUTATION, why, writer, self._optional(*choices))
            for writer in self.flow.writes_between(storage, self.region.nodes[0].prev, node):
                if writer in self.nodes and storage not in self.flow.facts[writer].writes:
                    why = "it writes into a tensor that may be the same as one that is read later"
                    raise Refusal(Reason.MUTATION, why, writer, self._optional(writer, node))

    def _is_exported(self, storage: Storage, owner: fx.Node) -> bool:
        outside = [user for user in self.info.accessors(storage) if user not in self.nodes]
        if not outside:
            return False
        for writer in self.flow.writers.get(storage, ()):
            if writer in self.nodes and writer > min(outside):
                why = f"it uses a value that the {self.noun} later updates in place"
                raise Refusal(Reason.MUTATION, why, min(outside), self._optional(writer, owner))
        if not _is_dense(example(owner)):
            why = "its result has gaps or repeats in memory"
            raise Refusal(Reason.UNSUPPORTED_TENSOR, why, owner)
        return True

    def _early_users(self, export: fx.Node) -> set[fx.Node]:
        """The nodes before the anchor that need `export` and remain: its views, and outsiders."""
        found: set[fx.Node] = set()
        (storage,) = storages(export)
        pending: list[tuple[fx.Node, fx.Node | None]] = [
            (user, None) for user in export.users if self.info.uses_data(user, export)
        ]
        while pending:
            node, outsider = pending.pop()
            inside = node in self.nodes
            if node > self.anchor or (node in found and not (inside and outsider)):
                continue
            if inside and outsider and not self.info.is_view(node):
                why = f"it uses a value from inside the {self.noun}, "
                why += f"and the {self.noun} needs its result"
                # Without the write, the region's result would be used before the call.
                choices = (export, node) if self.flow.facts[node].writes else (node, export)
                raise Refusal(Reason.INTERMEDIATE_USED, why, outsider, self._optional(*choices))
            if inside and not outsider and storage not in storages(node):
                continue
            if not (inside or self._may_wait(node)):
                why = f"it uses a value from inside the {self.noun}, and cannot wait for the rest"
                raise Refusal(
                    Reason.INTERMEDIATE_USED, why, node, self._optional(export, self.anchor)
                )
            if not self.flow.facts[node].writes:
                found.add(node)
            outsider = outsider or (None if inside else node)
            users = (user for user in node.users if outsider or self.info.uses_data(user, node))
            pending += [(user, outsider) for user in users]
        return found

    def _may_wait(self, node: fx.Node) -> bool:
        facts, mode = self.flow.facts[node], self.flow.facts[self.anchor].mode
        if not facts.pure or facts.mode.grad != mode.grad:
            return False
        if self.info.is_view(node) or not tensors_of(node):
            return True
        overwritten = (self.flow.writes_between(s, node, self.anchor.next) for s in facts.reads)
        return self.waiting and facts.mode == mode and not any(overwritten)


def _is_dense(fake: object) -> bool:
    (tensor,) = tensors_in(fake)
    step = 1
    for stride, size in sorted(zip(*concrete((tensor.stride(), tensor.shape)))):
        if size > 1 and stride != step:
            return False
        step *= size
    return not concrete(tensor.storage_offset()) and not tensor.is_conj()
