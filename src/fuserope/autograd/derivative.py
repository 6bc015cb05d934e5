"""A region's backward pass, as the ops that autograd itself runs for its nodes.

    h = x + d; y = h * w          grad_h = given_h + given_y * w; grad_w = (given_y * h).sum(0)

It computes again what it needs from the region's inputs, and from results that it may save.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.autograd.graph import saved_tensors_hooks

from fuserope.compat.autograd import edges_into, plain_recording, running_node, version
from fuserope.compat.retracing import Retracer
from fuserope.compat.symbols import expression
from fuserope.compat.tracing import size_node, storage_key
from fuserope.graph.examples import example, substitute
from fuserope.graph.walk import next_nodes, reached

aten = torch.ops.aten
_SIZES = (
    aten.sym_size.int,
    aten.sym_stride.int,
    aten.sym_numel.default,
    aten.sym_storage_offset.default,
)
Gradients = Sequence[Tensor | None]


class Forward(NamedTuple):
    """A run of the region's nodes that autograd has recorded."""

    leaves: list[Tensor]
    results: list[Tensor]
    saved: list[Tensor]
    """The tensors that autograd has saved, in that order."""
    packed: list[Tensor]
    """For each of those, the detached alias that the backward pass gets."""
    versions: list[int]


class Survey(NamedTuple):
    """What autograd does for the region's nodes. Slots count the inputs, and then the outputs."""

    targets: list[int]
    """The input that each gradient goes to. Autograd adds those of one input in this order."""
    saved: set[int]
    """The slots whose memory it saves."""
    saves_intermediates: bool
    overwrites: bool
    """Whether the nodes write to a tensor that they have saved."""
    paths: dict[int, frozenset[int]]
    """For each input, the saved tensors that are read on its gradient's way. The longest first."""
    copied: list[int]
    """The gradients that another node gets too, so that a leaf's `grad` is a copy with its strides.

    Only those with an axis of size 1: on any other, autograd lets no other stride through.
    """
    ways: dict[int, set[tuple[int, int]]]
    """For each saved slot, the ways that read it: from a position in `outputs` to an input."""


@dataclass(frozen=True)
class Derivative:
    original: Callable[[Sequence[Any], Mapping[int, Tensor]], list[Tensor]]
    needs_grad: Sequence[bool]
    outputs: Sequence[int]
    shared: Collection[int]
    """The inputs that may get a gradient from elsewhere first, so that ours are not summed."""
    saveable: Sequence[int]
    """The outputs that no one writes to later."""

    def forward(
        self,
        args: Sequence[Any],
        outputs: Mapping[int, Tensor] = {},
        record: bool = False,
        on_unpack: Callable[[int], None] = lambda _: None,
    ) -> Forward:
        """Run the nodes. An input that leads only to the known `outputs` may hold anything.

        With `record`, list the saved tensors, and call `on_unpack` with the number of each that a
        backward pass reads.
        """
        saved, packed, versions = list[Tensor](), list[Tensor](), list[int]()

        def pack(x: Tensor) -> tuple[int, Tensor]:
            saved.append(x)
            versions.append(version(x))
            packed.append(x.detach())
            return len(saved) - 1, packed[-1]

        def unpack(item: tuple[int, Tensor]) -> Tensor:
            on_unpack(item[0])
            return item[1]

        with plain_recording(), saved_tensors_hooks(pack, unpack) if record else nullcontext():
            leaves = [x.detach().requires_grad_(on) for x, on in zip(args, self.needs_grad)]
            results = self.original([*leaves, *args[len(leaves) :]], outputs)
        found = Forward(leaves, results, saved.copy(), packed.copy(), versions)
        del saved[:], packed[:]  # the graph holds the hooks, so this would be a cycle
        return found

    def backward(
        self,
        forward: Forward,
        incoming: Gradients,
        of_saved: Mapping[int, Tensor] = {},
        create_graph: bool = False,
    ) -> Gradients:
        """Run autograd, and return a gradient for each of `Survey.targets`.

        `incoming` are the gradients of `outputs`, and `of_saved` those of saved tensors. Unless an
        input is `shared`, its first gradient is the sum of them all.
        """
        edges, shares = self._edges(forward), dict[tuple[int, int], Tensor | None]()

        def note(key: int, made: Gradients, _: Any) -> None:
            shares.update(((key, position), share) for position, share in enumerate(made))

        for node in {node for node, _, slot in edges if slot in self.shared}:
            node.register_hook(partial(note, id(node)))
        pairs = [(forward.results[n], g) for n, g in zip(self.outputs, incoming) if g is not None]
        roots, given = zip(*pairs, *((forward.saved[n], g) for n, g in of_saved.items()))
        leaves = {slot: forward.leaves[slot] for *_, slot in edges}
        with torch.autograd.set_multithreading_enabled(False):
            found = torch.autograd.grad(
                roots, [*leaves.values()], given, create_graph=create_graph, allow_unused=True
            )
        sums = dict(zip(leaves, found))
        return [
            shares.get((id(node), position)) if slot in self.shared else sums.pop(slot, None)
            for node, position, slot in edges
        ]

    def _edges(self, forward: Forward) -> list[tuple[Any, int, int]]:
        return edges_into([forward.results[n].grad_fn for n in self.outputs], forward.leaves)

    def survey(self, args: Sequence[Any], incoming: Gradients) -> Survey:
        """Watch a forward and a backward pass on fake tensors."""
        readers: dict[int, Any] = {}
        forward = self.forward(args, {}, True, lambda n: readers.update({n: running_node()}))
        edges, passed_on = self._edges(forward), set[tuple[int, int]]()

        def note(key: int, made: Gradients, _: Any) -> None:
            ids = list(map(id, made))
            passed_on.update((key, n) for n, x in enumerate(ids) if ids.count(x) > 1)

        for node in {node for node, *_ in edges}:
            node.register_hook(partial(note, id(node)))
        self.backward(forward, incoming)
        targets = [slot for *_, slot in edges]
        copied = [
            number
            for number, (node, position, slot) in enumerate(edges)
            if (id(node), position) in passed_on and targets.count(slot) == 1
            if any(type(size) is int and size == 1 for size in args[slot].shape)
        ]
        read = [forward.saved[number] for number in readers]
        memory, paths = set(map(storage_key, read)), defaultdict(set)
        behind = [set(reached([forward.results[n].grad_fn], next_nodes)) for n in self.outputs]
        ways = defaultdict[int, set[tuple[int, int]]](set)
        for number, node in readers.items():
            for *_, slot in edges_into([node], forward.leaves):
                paths[slot].add(number)
                starts = (n for n, nodes in enumerate(behind) if node in nodes)
                ways[storage_key(forward.saved[number])] |= {(n, slot) for n in starts}
        slots = list(enumerate((*forward.leaves, *forward.results)))
        return Survey(
            targets,
            {slot for slot, x in slots if storage_key(x) in memory},
            any(x.grad_fn for x in read),
            any(version(forward.saved[n]) != forward.versions[n] for n in readers),
            {slot: frozenset(paths[slot]) for slot in sorted(paths, key=lambda n: -len(paths[n]))},
            copied,
            {slot: ways[storage_key(x)] for slot, x in slots if storage_key(x) in memory},
        )

    def graph(self, retracer: Retracer, args: Sequence[Any], incoming: Gradients) -> fx.GraphModule:
        """Trace the backward pass, with the recomputation that it needs.

        The graph takes the retracer's sizes, the region's tensors, the gradients that are present,
        and the `saveable` outputs.
        """
        count, sizes = len(self.needs_grad), retracer.sizes

        def joint(*flat: Any) -> Any:
            tensors, given = flat[len(sizes) :][:count], flat[len(sizes) + count :]
            forward = self.forward([*tensors, *args[count:]], record=True)
            gradients = self.backward(forward, refilled(incoming, given))
            return [*(forward.results[n] for n in self.saveable), *gradients]

        module = retracer.trace(joint, [*sizes, *args[:count], *present(incoming)])
        return cut(module, len(self.saveable))


def present(tensors: Gradients) -> list[Tensor]:
    return [x for x in tensors if x is not None]


def refilled(tensors: Gradients, others: Iterable[Tensor]) -> Gradients:
    """Return `tensors` with `others` in the places of those that are present."""
    rest = iter(others)
    return [x if x is None else next(rest) for x in tensors]


def cut(module: fx.GraphModule, count: int) -> fx.GraphModule:
    """Turn the first `count` results into further arguments, and erase what only they need."""
    graph = module.graph
    output, inputs = graph.output_node(), graph.find_nodes(op="placeholder")
    results: Any = output.args[0]
    output.args, last = (list(results[count:]),), inputs[-1]
    for number, result in enumerate(results[:count]):
        with graph.inserting_after(last):
            last = graph.placeholder(f"saved{number}")
        last.meta = dict(result.meta)
        result.replace_all_uses_with(last)
    symbols = {expression(example(x)): x for x in inputs if isinstance(example(x), torch.SymInt)}
    for node in list(graph.nodes):
        if node.target in (aten.detach.default, aten.alias.default):  # from unpacking a tensor
            node.replace_all_uses_with(node.all_input_nodes[0])
        elif node.target is aten._conj.default and isinstance(node.args[0], complex):
            for user in list(node.users):  # the op takes no Python number
                substitute(user, node, node.args[0].conjugate())
        elif node.target in _SIZES:
            with graph.inserting_before(node):
                size = size_node(graph, expression(example(node)), symbols)
            for user in list(node.users):
                substitute(user, node, size)
            if isinstance(size, fx.Node):
                size.meta["val"] = example(node)
    graph.eliminate_dead_code()
    return fx.GraphModule(module, graph)
