"""The edits that the hoisting passes share."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import Any

from torch import Tensor, fx

from fuserope.compat.tracing import without_guards
from fuserope.graph.equal_values import EqualValues
from fuserope.graph.examples import call, example, set_example, tensors_in
from fuserope.graph.flow import Flow, Storage, storages
from fuserope.graph.trace import Mode


def equal_groups(values: EqualValues) -> list[list[fx.Node]]:
    """The nodes that compute a value more than once, in graph order."""
    groups: dict[Hashable, list[fx.Node]] = defaultdict(list)
    for node in values.flow.graph.nodes:
        tensors = tensors_in(example(node))
        # A shared value would tie the backward passes of separate outputs together.
        if values.is_repeatable(node) and not any(x.requires_grad for x in tensors):
            groups[values.final(node), values.flow.facts[node].mode.inference].append(node)
    return [group for group in groups.values() if len(group) > 1]


def merge(values: EqualValues, groups: Iterable[list[fx.Node]]) -> None:
    """Let the first tensor of each group stand in for the others, and erase what falls idle.

    Only finished tensors are shared: no write follows, and the caller never gets hold of them.
    """
    flow = values.flow
    returned = flow.facts[flow.graph.output_node()].reads
    moves = []
    for group in groups:
        kept = [x for x in group if isinstance(example(x), Tensor) and not storages(x) & returned]
        for node in kept[1:]:
            if storages(node) == storages(kept[0]) and _writers(flow, node):
                continue
            finished = max(_writers(flow, node) + _writers(flow, kept[0]), default=node)
            moves += [(user, node, kept[0]) for user in node.users if user > finished]
    for user, node, first in sorted(moves, key=lambda move: move[0]):
        facts = flow.facts[user]
        # A nested graph or a foreign op may not expect two of its arguments to overlap.
        if facts.trace or not storages(first) & facts.reads - storages(node):
            user.replace_input_with(node, first)
            _follow(flow, user)
    erase_idle(values, {node for _, node, _ in moves})


def replace_value(flow: Flow, old: fx.Node, new: fx.Node) -> None:
    for user in sorted(old.replace_all_uses_with(new)):
        _follow(flow, user)


def erase_idle(values: EqualValues, nodes: Iterable[fx.Node]) -> None:
    """Erase those of `nodes` whose results nothing needs, and then their sources likewise."""
    flow, pending = values.flow, sorted(nodes)
    while pending:
        node = pending.pop()
        if node not in flow.facts:
            continue
        idle = [node] if not node.users and flow.facts[node].pure else _idle_buffer(values, node)
        for dead in sorted(idle, reverse=True):
            if dead.op.startswith("call"):
                pending += dead.all_input_nodes
                flow.erase(dead)


def insert(
    flow: Flow, like: fx.Node, op: str, target: Any, args: Any, kwargs: Any = None
) -> fx.Node:
    """Add a call before `like`, with the same mode and source line."""
    with flow.graph.inserting_before(like):
        node = flow.graph.create_node(op, target, args, kwargs)
    for key in ("stack_trace", "nn_module_stack", "source_fn_stack"):
        if key in like.meta:
            node.meta[key] = like.meta[key]
    mode = flow.facts[like].mode
    _evaluate(node, mode)
    flow.add(node, mode)
    return node


def _evaluate(node: fx.Node, mode: Mode) -> None:
    args, kwargs = fx.map_arg((node.args, node.kwargs), example)
    fake: Any = next(x for other in node.graph.nodes for x in tensors_in(example(other)))
    with without_guards(fake.fake_mode), mode.without_autograd():
        set_example(node, call(node, args, kwargs))


def _follow(flow: Flow, node: fx.Node) -> None:
    """Update the flow for a node with a new argument. A view now shows another storage."""
    pending = [node]
    while pending:
        facts = flow.facts[node := heapq.heappop(pending)]
        reads = frozenset[Storage]().union(*map(storages, node.all_input_nodes))
        if facts.pure and storages(node) & facts.reads - reads:
            _evaluate(node, facts.mode)
            for user in node.users:
                heapq.heappush(pending, user)
        flow.refresh(node)


def _writers(flow: Flow, node: fx.Node) -> list[fx.Node]:
    return [writer for storage in storages(node) for writer in flow.writers.get(storage, ())]


def _idle_buffer(values: EqualValues, node: fx.Node) -> set[fx.Node]:
    """The nodes that create, view and fill the storage of `node`, if nothing else reads it."""
    flow, own = values.flow, storages(node)
    creator = flow.creators.get(next(iter(own))) if len(own) == 1 else None
    if not creator or not flow.facts[creator].trace or not flow.writers.get(next(iter(own))):
        return set()
    members, pending = set(), [creator]
    while pending:
        member = pending.pop()
        writes = flow.facts[member].writes
        if not values.is_repeatable(member) or storages(member) | writes != own:
            return set()
        members.add(member)
        pending += [user for user in member.users if user not in members]
    return members
