"""Checks that one call can stand for a region's nodes, and says where it goes."""

from __future__ import annotations

from dataclasses import dataclass

from torch import fx

from fuserope.graph.flow import Storage, storages
from fuserope.graph.node_info import GraphInfo, reads_metadata
from fuserope.graph.operands import concrete
from fuserope.graph.trace import example, tensors_in
from fuserope.ir.remarks import Reason
from fuserope.regions.growth import Region

_MODE_SWITCHES = ("autocast", "grad_enabled", "inference_mode")


@dataclass(frozen=True)
class Placement:
    anchor: fx.Node
    """The call goes after this node, the region's last."""
    exports: tuple[fx.Node, ...]
    """The nodes whose tensors are used outside, and so become the call's results."""
    delayed: tuple[fx.Node, ...]
    """Earlier nodes that use those tensors. They move to after the call, in this order."""


class Refusal(Exception):
    """Because of `guilty`, the region cannot hold `drop`."""

    def __init__(self, reason: Reason, why: str, guilty: fx.Node, drop: fx.Node) -> None:
        super().__init__(why)
        self.reason, self.guilty, self.drop = reason, guilty, drop


def place(info: GraphInfo, region: Region) -> Placement:
    """Raises `Refusal`."""
    return _Placer(info, region).place()


class _Placer:
    def __init__(self, info: GraphInfo, region: Region) -> None:
        self.info, self.flow, self.region = info, info.flow, region
        self.nodes, self.core = set(region.nodes), region.core
        self.working = [node for node in region.nodes if not info.is_view(node)]
        self.anchor = self.working[-1]
        self.owners = {
            storage: node
            for node in self.working
            for storage in storages(node)
            if self.flow.creators[storage] is node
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
        """A view that stays outside cannot be an input if the call itself makes its memory."""
        for node in self.region.nodes:
            for source in set(self.info.sources(node)) - self.nodes:
                if owner := next((owned[s] for s in storages(source) if s in owned), None):
                    why = "it is a view of a value from inside the rotation, and must stay outside"
                    drop = self._optional(owner, node)
                    raise Refusal(Reason.INTERMEDIATE_USED, why, source, drop)

    def _optional(self, *nodes: fx.Node) -> fx.Node:
        """The first of `nodes` that the region can do without, if any."""
        return next((node for node in nodes if node not in self.core), nodes[0])

    def _check_window(self) -> None:
        """The region's work moves down to the anchor, past every node in between."""
        own = [node for node in self.working if node not in self.region.borrowed]
        mode = self.flow.facts[self.anchor].mode
        for node in own:
            other = self.flow.facts[node].mode
            if (other.grad, other.inference) != (mode.grad, mode.inference):
                why = "it runs under another grad mode than the rest of the rotation"
                raise Refusal(Reason.UNSUPPORTED_OP, why, node, node)
        writes = [n for n in own if self.flow.facts[n].writes - self.owners.keys()]
        node = own[0]
        while (node := node.next) < self.anchor:
            if node in self.nodes or reads_metadata(node) or self.info.is_view(node):
                continue
            facts = self.flow.facts[node]
            name = getattr(node.target, "__name__", "")
            known = facts.pure or facts.trace or facts.reads or name.endswith(_MODE_SWITCHES)
            if node in self.flow.opaque or not known:
                why = "it has an unknown effect, such as a change of stream, amid the rotation"
                raise Refusal(Reason.UNSUPPORTED_OP, why, node, self._optional(self.anchor, own[0]))
            for write in (write for write in writes if write < node):
                if any(self.flow.writes_between(s, write.prev, write.next) for s in facts.reads):
                    why = "it uses a tensor between two steps that update it in place"
                    raise Refusal(Reason.MUTATION, why, node, self._optional(write, self.anchor))

    def _check_reads(self, node: fx.Node) -> None:
        for storage in self.info.reads(node):
            if owner := self.owners.get(storage):
                writers = self.flow.writes_between(storage, owner, node)
                if stranger := next((w for w in writers if w not in self.nodes), None):
                    why = "it writes into a value that the rotation has computed and reads again"
                    raise Refusal(Reason.MUTATION, why, stranger, self._optional(node, owner))
                continue
            for writer in self.flow.writes_between(storage, node, self.anchor):
                if writer not in self.nodes:
                    why = "it overwrites a tensor after one part of the rotation has read it"
                    raise Refusal(Reason.MUTATION, why, writer, self._optional(self.anchor, node))
            for writer in self.flow.writes_between(storage, self.region.nodes[0].prev, node):
                if writer in self.nodes and storage not in self.flow.facts[writer].writes:
                    why = "it writes into one input of the graph before another is read"
                    raise Refusal(Reason.MUTATION, why, writer, self._optional(writer, node))

    def _is_exported(self, storage: Storage, owner: fx.Node) -> bool:
        outside = [user for user in self.info.accessors(storage) if user not in self.nodes]
        if not outside:
            return False
        for writer in self.flow.writers.get(storage, ()):
            if writer in self.nodes and writer > min(outside):
                why = "it uses a value that the rotation later updates in place"
                raise Refusal(Reason.MUTATION, why, min(outside), self._optional(writer, owner))
        if not _is_dense(example(owner)):
            why = "its result has gaps or repeats in memory"
            raise Refusal(Reason.UNSUPPORTED_TENSOR, why, owner, owner)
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
                why = "it uses a value from inside the rotation, and the rotation needs its result"
                # Without the write, the rotation's result would be used before the call.
                choices = (export, node) if self.flow.facts[node].writes else (node, export)
                raise Refusal(Reason.INTERMEDIATE_USED, why, outsider, self._optional(*choices))
            if inside and not outsider and storage not in storages(node):
                continue
            if not (inside or self._may_wait(node)):
                why = "it uses a value from inside the rotation, and cannot wait for the rest"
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
        if self.info.is_view(node) or not tensors_in(example(node)):
            return True
        overwritten = (self.flow.writes_between(s, node, self.anchor.next) for s in facts.reads)
        return facts.mode == mode and not any(overwritten)


def _is_dense(fake: object) -> bool:
    (tensor,) = tensors_in(fake)
    step = 1
    for stride, size in sorted(zip(*concrete((tensor.stride(), tensor.shape)))):
        if size > 1 and stride != step:
            return False
        step *= size
    return not concrete(tensor.storage_offset()) and not tensor.is_conj()
