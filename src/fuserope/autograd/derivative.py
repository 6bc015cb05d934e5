"""A region's backward pass, as the ops that autograd itself runs for its nodes.

    h = x + d; y = h * w          grad_h = given_h + given_y * w; grad_w = (given_y * h).sum(0)

It computes again what it needs from the region's inputs, and from results that it may save.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from fuserope.compat.retracing import Retracer, edges_into
from fuserope.compat.symbols import expression
from fuserope.compat.tracing import size_node, storage_key
from fuserope.graph.examples import example, substitute
from fuserope.regions.original import Original

aten = torch.ops.aten
_SIZES = (
    aten.sym_size.int,
    aten.sym_stride.int,
    aten.sym_numel.default,
    aten.sym_storage_offset.default,
)


@dataclass(frozen=True)
class Derivative:
    original: Original
    needs_grad: Sequence[bool]
    outputs: Sequence[int]
    apart: Collection[int]
    """The inputs that may get gradients from elsewhere first. Each use gives them its own."""
    saveable: Collection[int]
    """The outputs that no one writes to later."""

    def run(
        self,
        args: Sequence[Any],
        incoming: Sequence[Tensor | None],
        saved: Mapping[int, Tensor] = {},
    ) -> tuple[list[Tensor], list[tuple[int, Tensor | None]]]:
        """The region's results, and each gradient with the input that it goes to.

        With `saved` outputs, the inputs that lead only to those may hold anything.
        """
        leaves = [x.detach().requires_grad_(on) for x, on in zip(args, self.needs_grad)]
        results = self.original([*leaves, *args[len(leaves) :]], saved)
        ends = [results[number] for number in self.outputs]
        edges = edges_into(ends, leaves)
        shares: dict[tuple[int, int], Tensor | None] = {}

        def note(key: int, made: Sequence[Tensor | None], _: Any) -> None:
            shares.update(((key, position), share) for position, share in enumerate(made))

        for node in {node for node, _, slot in edges if slot in self.apart}:
            node.register_hook(partial(note, id(node)))
        slots = sorted({slot for *_, slot in edges})
        roots, given = zip(*((x, g) for x, g in zip(ends, incoming) if g is not None))
        sums = torch.autograd.grad(roots, [leaves[n] for n in slots], given, allow_unused=True)
        found: list[tuple[int, Tensor | None]] = [
            *((slot, total) for slot, total in zip(slots, sums) if slot not in self.apart),
            *((slot, shares.get((id(node), at))) for node, at, slot in edges if slot in self.apart),
        ]
        return results, found

    def graph(
        self, retracer: Retracer, args: Sequence[Any], incoming: Sequence[Tensor | None]
    ) -> tuple[fx.GraphModule, list[int]]:
        """Also returns the input that each of its results goes to.

        It takes the retracer's sizes, the region's tensors, the gradients that are present, and
        the `saveable` outputs.
        """
        count, sizes, targets = len(self.needs_grad), retracer.sizes, list[int]()

        def backward(*flat: Any) -> list[Any]:
            tensors, given = flat[len(sizes) :][:count], iter(flat[len(sizes) + count :])
            present = [g if g is None else next(given) for g in incoming]
            results, found = self.run([*tensors, *args[count:]], present)
            targets.extend(slot for slot, _ in found)
            return [*(results[n] for n in self.saveable), *(gradient for _, gradient in found)]

        flat = [*sizes, *args[:count], *(g for g in incoming if g is not None)]
        module = retracer.trace(backward, flat)
        _cut(module.graph, len(self.saveable))
        return fx.GraphModule(module, module.graph), targets


def _cut(graph: fx.Graph, saved: int) -> None:
    """The first results become arguments, and what only they or their sizes need is erased."""
    output, inputs = graph.output_node(), graph.find_nodes(op="placeholder")
    results: Any = output.args[0]
    output.args = (list(results[saved:]),)
    symbols = {expression(example(x)): x for x in inputs if isinstance(example(x), torch.SymInt)}
    for node in list(graph.nodes):
        if node.target is aten.detach.default:  # autograd's own, which hides a second derivative
            node.replace_all_uses_with(node.all_input_nodes[0])
        elif node.target in _SIZES:
            with graph.inserting_before(node):
                size = size_node(graph, expression(example(node)), symbols)
            for user in list(node.users):
                substitute(user, node, size)
            if isinstance(size, fx.Node):
                size.meta["val"] = example(node)
    last = inputs[-1]
    for number, result in enumerate(results[:saved]):
        with graph.inserting_after(last):
            last = graph.placeholder(f"saved{number}")
        last.meta = dict(result.meta)
        result.replace_all_uses_with(last)
    graph.eliminate_dead_code()


def saved_by_eager(eager: Original, args: Sequence[Any], needs_grad: Sequence[bool]) -> set[int]:
    """The inputs that autograd keeps for the original nodes."""
    saved: set[int] = set()
    tensors = [x.detach().requires_grad_(needed) for x, needed in zip(args, needs_grad)]
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.add(storage_key(x)), lambda x: x):
        eager([*tensors, *args[len(tensors) :]])
    return {slot for slot, x in enumerate(tensors) if storage_key(x) in saved}
