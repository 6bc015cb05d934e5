"""Replaces a node by one node for each ATen op of a trace."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from fuserope.compat.symbols import (
    SYMBOLIC,
    expression,
    guard_sizes,
    is_guarded_graph,
    marked_dynamic,
)
from fuserope.compat.tracing import FakeTensor, pytree
from fuserope.graph.examples import example, tensors_of
from fuserope.graph.flow import Flow, storages
from fuserope.graph.operands import free_symbols
from fuserope.graph.trace import Slot, Trace, fingerprint, is_unpacking, tensor_arguments
from fuserope.passes.editor import Editor

aten = torch.ops.aten


def inline(
    flow: Flow,
    node: fx.Node,
    trace: Trace,
    given: Sequence[fx.Node] = (),
    editor: Editor | None = None,
) -> bool:
    """Returns False, with nothing changed, if the trace needs a value that the graph lacks.

    `given` has the nodes of the first slots, if those are not the node's arguments.
    """
    editor, single = editor or Editor(flow), isinstance(example(node), Tensor)
    numbers = {expression(example(x)): x for x in node.all_input_nodes if _is_number(example(x))}
    leaves = pytree.tree_leaves([step.arguments for step in trace.steps])
    sizes = [x for x in leaves if _is_number(x) and expression(x) not in numbers]
    plain = all(isinstance(x, FakeTensor) for x in trace.tensors) and not trace.random
    if not (plain and free_symbols(*sizes) <= editor.symbols.keys()):
        return False
    if not (single or all(map(is_unpacking, node.users))):
        return False
    add = partial(editor.insert, node)

    def scalar(x: Any) -> Any:
        return (numbers.get(expression(x)) or editor.size(node, x)) if _is_number(x) else x

    slots = replay(trace, given or tensor_arguments(node), add, scalar)

    taken, results = set(flow.facts[node].reads), []
    for slot, wanted in zip(trace.results, tensors_of(node)):
        result = slots[slot.index]
        if storages(result) & taken or fingerprint(example(result)) != fingerprint(wanted):
            layout = (list(map(scalar, part)) for part in (wanted.shape, wanted.stride()))
            blank = add(aten.new_empty_strided.default, (result, *layout))
            result = add(aten.copy.default, (blank, result))
        taken |= storages(result)
        results.append(result)
    for old in [node] if single else list(node.users):
        editor.replace(old, results[0 if single else old.args[1]])  # type: ignore[index]
        if not single:
            flow.erase(old)
    flow.erase(node)
    return True


def guard_branches(flow: Flow, conditions: Sequence[sympy.Basic], fake: Tensor) -> str:
    """Guard all that a trace has assumed of sizes, or else return a condition that cannot be."""
    pinned = marked_dynamic(flow.graph)
    for condition in conditions:
        if not is_guarded_graph(flow.graph) or condition.free_symbols & pinned:
            return str(condition)
    for condition in conditions:
        guard_sizes(condition, fake)
    return ""


def replay(
    trace: Trace, given: Sequence[fx.Node], add: Callable[..., fx.Node], scalar: Callable
) -> dict[int, fx.Node]:
    """Make a node with `add` for each op of `trace`, on the tensors `given`.

    Returns the node of each slot, and at -1 that of the last op. `scalar` converts other values.
    """
    slots = dict(enumerate(given))
    for step in trace.steps:
        named = pytree.tree_map(
            lambda x: slots[x.index] if isinstance(x, Slot) else scalar(x), step.arguments
        )
        parameters = [p for p in step.op._schema.arguments if not p.kwarg_only]
        positional = [named.pop(p.name) for p in parameters]
        while positional and _is_default(parameters[len(positional) - 1], positional[-1]):
            positional.pop()  # as the dispatcher does; Inductor's `add` takes no positional alpha
        slots[-1] = made = add(step.op, positional, named)
        for place, slot in enumerate(step.results):
            several = not isinstance(example(made), Tensor)
            slots[slot.index] = add(operator.getitem, (made, place)) if several else made
    return slots


def _is_default(parameter: Any, given: Any) -> bool:
    return parameter.has_default_value() and fingerprint(given) == fingerprint(
        parameter.default_value
    )


def _is_number(x: Any) -> bool:
    return isinstance(x, SYMBOLIC)
