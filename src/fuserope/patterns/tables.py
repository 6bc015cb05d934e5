"""Which nodes work on positions rather than on activations."""

from __future__ import annotations

import re
from collections.abc import Container, Hashable, Iterable

import torch
from torch import Tensor, fx

from fuserope.graph.equal_values import EqualValues
from fuserope.graph.examples import example, is_fractional, tensors_of
from fuserope.graph.flow import Flow, Storage, storages
from fuserope.graph.trace import fingerprint, tensor_arguments
from fuserope.graph.walk import reached

TRIGONOMETRY = {"cos", "sin", "polar"}
_PRODUCTS = {"mul", "addcmul"}
_LINEAR = {"addmm", "mm"}
_SUMS = {"add", "sub", "sum", "addcmul"}


def is_integral(node: fx.Node) -> bool:
    """Whether `node` returns tensors, all of integers or booleans."""
    tensors = tensors_of(node)
    return bool(tensors) and not any(map(is_fractional, tensors))


def allocates(flow: Flow, node: fx.Node) -> bool:
    """Whether `node` returns new memory. Views, and casts with nothing to do, do not."""
    return bool(storages(node) - flow.facts[node].reads)


def is_trigonometry(flow: Flow, node: fx.Node) -> bool:
    names, turns = set(flow.facts[node].ops), any(x.is_complex() for x in tensors_of(node))
    return bool(names & TRIGONOMETRY) or ("exp" in names and turns)


def embeddings(flow: Flow, tables: set[fx.Node]) -> set[fx.Node]:
    """The `tables` that only go, through others, into linear layers, as a time step does."""
    found: set[fx.Node] = set()
    for node in sorted(tables, reverse=True):
        ends = (
            u in found if u in tables else _LINEAR.intersection(flow.facts[u].ops)
            for u in node.users
        )
        if node.users and all(ends):
            found.add(node)
    return found


def table_work(values: EqualValues, repeated: set[fx.Node]) -> set[fx.Node]:
    """Those of the `repeated` nodes that are rotary tables, or steps towards one."""
    flow = values.flow
    tables: set[fx.Node] = set()
    for node in flow.graph.nodes:
        sources = [x for x in values.sources.get(node, ()) if tensors_of(x)]
        derived = any(x in tables for x in sources) and all(
            x in tables or is_integral(x) for x in sources
        )
        if derived or is_trigonometry(flow, node):
            tables.add(node)
    tables |= {x for x in repeated if any(_is_factor(flow, x, user) for user in x.users)}
    return upstream(values, tables & repeated, repeated)


def upstream(
    values: EqualValues, nodes: Iterable[fx.Node], within: Container[fx.Node]
) -> set[fx.Node]:
    """`nodes`, with all of `within` that they are computed from or filled in by."""
    filled: set[Storage] = set()

    def contributors(node: fx.Node) -> list[fx.Node]:
        fresh = storages(node) - filled
        filled.update(fresh)
        writers = [w for storage in fresh for w in values.flow.writers.get(storage, ())]
        return [x for n in (node, *writers) for x in values.sources.get(n, ()) if x in within]

    return set(reached(nodes, contributors))


def layer_buffer_name(node: fx.Node) -> Hashable:
    """One name for `layers.0.inv_freq` and `layers.1.inv_freq`; any other input keeps its own."""
    value = example(node)
    if "_modules_" not in node.name or not isinstance(value, Tensor):
        return node
    if isinstance(value, torch.nn.Parameter):
        return node
    return re.sub(r"\d+", "", node.name), fingerprint(value)


def _is_factor(flow: Flow, table: fx.Node, product: fx.Node) -> bool:
    """Whether `product` is a term of a rotation, with `table` as the operand that is broadcast."""
    value, result = example(table), example(product)
    if not (isinstance(value, Tensor) and isinstance(result, Tensor)) or is_integral(table):
        return False
    names = set(flow.facts[product].ops)
    if not names & _PRODUCTS or _spanned(value) >= _spanned(result) or not _has_channels(value):
        return False
    if result.is_complex() or "addcmul" in names:
        return True
    return any(
        _SUMS.intersection(flow.facts[user].ops)
        and all(_PRODUCTS.intersection(flow.facts[term].ops) for term in tensor_arguments(user))
        for user in product.users
    )


def _spanned(tensor: Tensor) -> int:
    """How many axes the values vary along. It never guards on a symbolic size."""
    layout = zip(fingerprint(tensor.shape)[1:], fingerprint(tensor.stride())[1:])  # type: ignore[index]
    return sum(size != 1 and stride != 0 for size, stride in layout)


def _has_channels(tensor: Tensor) -> bool:
    """Whether it varies along a row, as tables do. Masks and statistics do not."""
    return tensor.ndim > 0 and (fingerprint(tensor.shape[-1]) != 1 or tensor.ndim > 4)
