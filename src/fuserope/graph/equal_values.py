"""Which nodes of a graph compute the same value.

Nodes are compared by their ATen ops, so `a.cos()` equals `torch.cos(a)`, and `cos.to(q)` equals
`cos.to(k)`. Each write gives a storage a new version. The version depends on nothing but what was
written, so two tensors that are built by the same writes are equal again once both are finished.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor, fx

from fuserope.compat.symbols import SYMBOLIC
from fuserope.compat.tracing import storage_key
from fuserope.graph.examples import example, is_item, tensors_in
from fuserope.graph.flow import Flow, Storage, storages
from fuserope.graph.trace import Slot, Step, Trace, fingerprint, is_unpacking, tensor_arguments


class EqualValues:
    """Numbers the nodes of `flow` as it is now. Equal numbers mean equal values and layouts.

    `name_input` says which graph inputs are to count as one. By default none do.
    """

    def __init__(
        self, flow: Flow, name_input: Callable[[fx.Node], Hashable] = lambda node: node
    ) -> None:
        self.flow = flow
        self.sources: dict[fx.Node, list[fx.Node]] = {}
        """The nodes whose values each node reads, as opposed to their shapes or dtypes."""
        self._numbers: dict[fx.Node, int] = {}
        self._versions: dict[Storage, int] = {}
        self._interned: dict[Hashable, int] = {}
        self._forms: dict[int, tuple[int, list[int]]] = {}
        self._foreign: set[Storage] = set()
        self._shared: set[Storage] = set()
        for node in flow.graph.nodes:
            key = name_input(node) if node.op == "placeholder" else self._describe(node)
            self._record(node, self._intern(key))

    def final(self, node: fx.Node) -> Hashable:
        """A key that two nodes share if their values are equal after the last write to either."""
        return self._read(node)

    def _intern(self, key: Hashable) -> int:
        return self._interned.setdefault(key, len(self._interned))

    def _read(self, node: fx.Node) -> tuple[int | None, ...]:
        versions = (self._versions.get(storage_key(x)) for x in tensors_in(example(node)))
        return self._numbers[node], *versions

    def _describe(self, node: fx.Node) -> Hashable:
        self.sources[node] = node.all_input_nodes
        if not self.flow.is_repeatable(node):
            return node
        if trace := self.flow.facts[node].trace:
            form, used = self._form(trace, len(tensor_arguments(node)))
            self.sources[node] = [tensor_arguments(node)[index] for index in used]
            return form, *map(self._read, self.sources[node])
        if not is_item(node) and isinstance(example(node), (*SYMBOLIC, int)):
            self.sources[node] = []
            return "size", fingerprint(example(node))
        if node.target is getattr and not tensors_in(example(node)):
            return node
        arguments = fx.map_arg((node.args, node.kwargs), self._read)
        return node.target, fingerprint(arguments)

    def _record(self, node: fx.Node, number: int) -> None:
        facts = self.flow.facts[node]
        same = returned_argument(node, facts.trace)
        self._numbers[node] = self._numbers[same] if same else number
        for tensor in tensors_in(example(node)):
            if (key := storage_key(tensor)) not in facts.reads:
                self._versions.setdefault(key, number)
                if not facts.trace and not is_unpacking(node):
                    self._foreign.add(key)
        for storage in facts.writes:
            self._write(node, storage, number)
        if node in self.flow.opaque:  # it may keep its arguments, to write to them another time
            self._shared |= facts.reads
            for storage in self._shared.union(self._foreign):
                self._versions[storage] = self._intern((node, storage))

    def _write(self, node: fx.Node, storage: Storage, number: int) -> None:
        if storage in self._foreign:
            for other in self.flow.aliases(storage, self._foreign):
                self._versions[other] = self._intern((node, other))
        else:
            sources = node.all_input_nodes
            position = next(i for i, source in enumerate(sources) if storage in storages(source))
            self._versions[storage] = self._intern((number, position, self._versions.get(storage)))

    def _form(self, trace: Trace, inputs: int) -> tuple[int, list[int]]:
        """A number for the ops of `trace`, and the positions of the arguments that they read."""
        if id(trace) not in self._forms:
            names: dict[Slot, Hashable] = {}
            used: list[int] = []

            def name(value: Any) -> Any:
                if isinstance(value, list | tuple):
                    return [name(item) for item in value]
                if not isinstance(value, Slot):
                    return value
                if value not in names and value.index < inputs:
                    names[value] = "argument", len(used)
                    used.append(value.index)
                # What is neither an argument nor a result is a literal, which only this call has.
                return names.setdefault(value, (id(trace), value.index))

            steps = []
            for position, step in enumerate(trace.steps):
                arguments = {key: name(x) for key, x in _value_arguments(step, trace).items()}
                steps.append((step.op, fingerprint(arguments)))
                for index, slot in enumerate(step.results):
                    names.setdefault(slot, (position, index))
            results = [(name(slot), trace.tensors[slot.index]) for slot in trace.results]
            self._forms[id(trace)] = self._intern((*steps, fingerprint(results))), used
        return self._forms[id(trace)]


def _value_arguments(step: Step, trace: Trace) -> dict[str, Any]:
    """The arguments of `step`, with only the layout of `x` for `ones_like(x)` and `x.new_ones`."""
    name = step.op.overloadpacket.__name__
    if name.endswith("_like") or name.startswith("new_"):
        return step.arguments | {"self": trace.tensors[step.arguments["self"].index]}
    return step.arguments


def returned_argument(node: fx.Node, trace: Trace | None) -> fx.Node | None:
    """The argument that an in-place op, or a cast with nothing to do, hands back."""
    if not trace or not isinstance(example(node), Tensor):
        return None
    arguments, index = tensor_arguments(node), trace.results[0].index
    return arguments[index] if index < len(arguments) else None
