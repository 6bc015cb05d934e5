"""The proof that a node is the key op of a decode step.

It decides only whether to fuse. What is then computed is the model's own expression.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any

from torch import Tensor, fx

from fuserope.compat.tracing import pytree
from fuserope.graph.examples import example
from fuserope.graph.node_info import numel
from fuserope.graph.operands import concrete, free_symbols
from fuserope.graph.rules import op_name
from fuserope.graph.trace import Slot
from fuserope.graph.translate import Translator
from fuserope.graph.walk import reached
from fuserope.ir.plan import MAX_COLUMNS
from fuserope.ir.sizes import Hints
from fuserope.ir.structure import history_inputs
from fuserope.ir.values import Unsupported
from fuserope.patterns.decode.alias_roots import AliasRoots
from fuserope.regions.region import Seed

MAX_EXAMINED = 96
_FACTORS = {"mul": ("self", "other"), "addcmul": ("tensor1", "tensor2"), "bmm": ("self", "mat2")}
_TELLING = {*_FACTORS, "convolution", "sum", "cat"}


def _steps(alias_roots: AliasRoots, node: fx.Node) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each ATen op of `node` with its arguments and its `result`."""
    trace = alias_roots.flow.facts[node].trace
    if not (trace and isinstance(example(node), Tensor)):
        return
    for step in (step for step in trace.steps if op_name(step.op) in _TELLING):
        given = {**step.arguments, "result": step.results[0]}
        yield op_name(step.op), pytree.tree_map_only(Slot, lambda x: trace.tensors[x.index], given)


def _upstream(alias_roots: AliasRoots, start: fx.Node) -> list[fx.Node]:
    """The nodes nearby that have a rule. It does not look behind a sum."""
    info = alias_roots.info

    def producers(node: fx.Node) -> list[fx.Node]:
        if node is not start and info.of(node).sums:
            return []
        own = alias_roots.roots(node)
        found = (x for x in info.producers(node) if alias_roots.root(x) in own)
        return [x for x in found if info.supported(x)]

    return list(itertools.islice(reached([start], producers), MAX_EXAMINED))


def gated_delta(alias_roots: AliasRoots, product: fx.Node) -> Seed | None:
    """The seed of a delta step: an outer `product` with a factor that sums over the state.

    The seed's ends are that product and that sum, and its source is the old state.
    """
    info = alias_roots.info
    if not (_is_outer_product(alias_roots, product) and info.supported(product)):
        return None
    size = numel(product)

    def matrices(node: fx.Node) -> list[fx.Node]:
        """The nodes of the state's size that `node` is computed from, and their roots."""

        def before(node: fx.Node) -> list[fx.Node]:
            found = info.producers(node) if info.supported(node) else []
            return [x for x in found if numel(x) == size]

        return list(itertools.islice(reached([node], before), 1, MAX_EXAMINED))

    def after(node: fx.Node) -> list[fx.Node]:
        users = alias_roots.accessors(alias_roots.root(node))
        return [x for x in users if x > node and info.supported(x) and numel(x) == size]

    factors = _upstream(alias_roots, product)
    joins = sorted(itertools.islice(reached([product], after), MAX_EXAMINED))
    for state_read in (x for x in factors if info.of(x).sums and 1 < numel(x) < size):
        states = {alias_roots.root(x) for x in matrices(state_read)}
        if join := next(
            (x for x in joins if states & set(map(alias_roots.root, matrices(x)))), None
        ):
            between = [x for x in _upstream(alias_roots, join) if x >= state_read]
            core = {product, state_read, join}
            for node in sorted(between):
                if not core.isdisjoint(info.producers(node)):
                    core.add(node)
            working = frozenset(x for x in core if not info.is_view(x))
            return Seed((product, state_read), min(states), working)
    return None


def _is_outer_product(alias_roots: AliasRoots, node: fx.Node) -> bool:
    for op, given in _steps(alias_roots, node):
        factors = [given[name] for name in _FACTORS.get(op, ())]
        if factors and all(isinstance(x, Tensor) for x in factors):
            *sizes, size = (math.prod(concrete(x.shape)) for x in (*factors, given["result"]))
            outer = op != "bmm" or concrete(factors[0].shape[2]) == 1
            if outer and all(1 < n < size for n in sizes):
                return 2 <= sum(n > 1 for n in concrete(example(node).shape)) <= 4
    return False


def causal_conv(alias_roots: AliasRoots, window_sum: fx.Node) -> Seed | None:
    """The seed of a convolution step: a sum over a window whose two ends are different tensors.

    The seed's source is the tensor that holds the oldest.
    """
    info = alias_roots.info
    if (dim := _window_dimension(alias_roots, window_sum)) is None or not info.supported(
        window_sum
    ):
        return None
    window = info.sources(window_sum)[0]
    work = (x for x in _upstream(alias_roots, window_sum) if not info.is_view(x))
    nodes, aliases = alias_roots.linked({window_sum, *(x for x in work if not info.of(x).sums)}, ())
    if any(_joins_many_tokens(alias_roots, node) for node in nodes):
        return None
    translator = Translator(alias_roots.flow, None, aliases)
    try:
        for node in nodes[:-1]:
            translator.run(node)
        slots = history_inputs(translator.value(window), dim, Hints(()))
    except Unsupported:
        return None
    return (
        Seed((window_sum,), translator.inputs[min(slots)], frozenset([window_sum]))
        if slots
        else None
    )


def _window_dimension(alias_roots: AliasRoots, node: fx.Node) -> int | None:
    """The dimension, counted from the end, along which `node` convolves or sums a window."""
    for op, given in _steps(alias_roots, node):
        if op == "convolution":
            return -1
        if op == "sum" and len(given.get("dim") or ()) == 1 and given["self"].dim() == 3:
            (dim,) = given["dim"]
            return dim % 3 - 3 if concrete(given["self"].shape[dim]) <= MAX_COLUMNS else None
    return None


def _joins_many_tokens(alias_roots: AliasRoots, node: fx.Node) -> bool:
    """Whether it appends a dynamic number of tokens, which makes it a prefill."""
    cats = (given for op, given in _steps(alias_roots, node) if op == "cat")
    later = ((x, cat["dim"]) for cat in cats for x in cat["tensors"][1:] if x.dim() > 1)
    return any(free_symbols(x.shape[dim]) for x, dim in later)
