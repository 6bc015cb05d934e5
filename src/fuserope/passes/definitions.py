"""Replaces a custom op by the user's definition of it, if both give the same bits.

Before:  y = torch.ops.my.double(x)          After:  y = aten.mul(x, 2)
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, fx

from fuserope.compat.symbols import is_guarded_graph, size_conditions
from fuserope.compat.tracing import OpOverload, OpOverloadPacket, pytree
from fuserope.compat.value_guards import can_install_guards, install_guard
from fuserope.conditions import Conditions
from fuserope.graph.examples import example, tensors_in
from fuserope.graph.flow import Flow
from fuserope.graph.operands import concrete, real_zeros
from fuserope.graph.source_lines import missed
from fuserope.graph.trace import Mode, Tracer, fingerprint
from fuserope.ir.remarks import Reason
from fuserope.kernels.exact import samples
from fuserope.kernels.exact.verify import Run, verify
from fuserope.passes.context import Context
from fuserope.passes.inline import guard_branches, inline
from fuserope.runtime.python_state import State, Unreadable, state_of

DEFINITIONS: dict[str, Callable[..., Any]] = {}
"""By the op's name, because a worker may get a definition before it has imported the op."""
_ADVICE = {
    Reason.MISMATCH: "Make the function round and add as the op does, or do not define the op.",
    Reason.UNSUPPORTED_OP: "Let the function depend only on the op's arguments, with no branch on "
    "a dynamic size.",
}


def define(op: Any, function: Callable[..., Any]) -> None:
    """Say what a custom op computes, in plain PyTorch, so that regions can grow through it.

    `function` takes the op's arguments, and returns and writes what the op does. It is compared
    with the op while compiling; where a bit differs, the op stays and the report says so.
    """
    op = getattr(op, "_opoverload", op)  # what `torch.library.custom_op` returns
    if isinstance(op, OpOverloadPacket) and len(op.overloads()) == 1:
        op = getattr(op, op.overloads()[0])
    if not isinstance(op, OpOverload) or op.namespace in ("aten", "prims", "fuserope"):
        raise TypeError(f"define needs one overload of a custom op of `torch.ops`, not {op!r}")
    if not callable(function):
        raise TypeError(f"define needs a function, not {type(function).__name__}")
    DEFINITIONS[op.name()] = function


def definitions_digest() -> list[Any]:
    """All that the definitions depend on, equally in every process."""
    return [(name, _state_if_readable(DEFINITIONS[name])) for name in sorted(DEFINITIONS)]


def _state_if_readable(function: Callable[..., Any]) -> State | None:
    with suppress(Unreadable):
        return state_of(function)
    return None


def inline_definitions(flow: Flow, context: Context) -> None:
    """Inline each defined op, unless it needs a gradient: its backward pass is its own."""
    inlined = set()
    for node in list(flow.graph.nodes) if DEFINITIONS else ():
        steps = flow.facts[node].steps if node in flow.facts else ()
        if len(steps) != 1 or steps[0].op.name() not in DEFINITIONS or flow.is_tracked(node):
            continue
        if refusal := _inline(flow, node, op := steps[0].op):
            reason, why = refusal
            detail = f"`{op.name()}` stays, because {why}"
            context.remarks.append(missed(node, reason, detail, _ADVICE[reason]))
        else:
            inlined.add(op.name())
    for name in sorted(inlined) if _can_guard_state(flow) else ():
        _guard_state(name, DEFINITIONS[name])


def _can_guard_state(flow: Flow) -> bool:
    return is_guarded_graph(flow.graph) and can_install_guards()


def _guard_state(name: str, function: Callable[..., Any]) -> None:
    expected, text = state_of(function), f"the definition of {name} reads the same Python state"
    install_guard(
        f"___defined_{id(function)}", lambda: _state_if_readable(function) == expected, "", text
    )


def _inline(flow: Flow, node: fx.Node, op: OpOverload) -> tuple[Reason, str] | None:
    """Replace the call and guard its branches on sizes, or return why it stays."""
    mode, given = flow.facts[node].mode, fx.map_arg((node.args, node.kwargs), example)
    function = _with_defaults(op, definition := DEFINITIONS[op.name()])
    try:
        state = state_of(definition)
    except Unreadable as error:
        return Reason.UNSUPPORTED_OP, f"its definition uses `{error}`, which cannot be guarded"
    if state.variables and not _can_guard_state(flow):
        why = f"its definition reads `{state.variables[0]}`, and this graph cannot guard that"
        return Reason.UNSUPPORTED_OP, why
    try:
        problem = _difference(op, function, state, given, mode)
    except Exception as error:
        problem = f"one of them raises {error!r}"
    if problem:
        return Reason.MISMATCH, f"it differs from its definition: {problem}"
    if _state_if_readable(definition) != state:
        return Reason.UNSUPPORTED_OP, "a call changes the Python state that its definition reads"
    fake = tensors_in(pytree.tree_leaves(given))[0]
    with size_conditions(fake) as conditions:  # A cached trace would hide them.
        trace = Tracer().trace(node, mode, instead=function)
    if trace and (needed := guard_branches(flow, conditions, fake)):
        why = f"its definition needs {needed}, and this graph cannot guard that"
        return Reason.UNSUPPORTED_OP, why
    if not (trace and inline(flow, node, trace)):
        return Reason.MISMATCH, "it differs from its definition, which is not made of plain ops"
    return None


def _with_defaults(op: OpOverload, function: Callable[..., Any]) -> Callable[..., Any]:
    """The function gets every argument of the op, by position if it can be passed so."""

    def call(*args: Any, **kwargs: Any) -> Any:
        parameters = op._schema.arguments[len(args) :]
        rest = {p.name: kwargs.get(p.name, p.default_value) for p in parameters}
        positional = [rest.pop(p.name) for p in parameters if not p.kwarg_only]
        return function(*args, *positional, **rest)

    return call


def _difference(
    op: OpOverload, function: Callable[..., Any], state: State, given: Any, mode: Mode
) -> str:
    leaves, structure = pytree.tree_flatten(given)
    fakes = tensors_in(leaves)

    def draw(seed: int) -> list[Tensor]:
        return samples.noise_like(list(map(real_zeros, fakes)), seed)

    def with_writes(run: Callable[..., Any]) -> Run:
        def call(tensors: list[Tensor]) -> list[Tensor]:
            rest = iter(tensors)
            real = [next(rest) if isinstance(x, Tensor) else concrete(x) for x in leaves]
            args, kwargs = pytree.tree_unflatten(real, structure)
            written = tensors if op._schema.is_mutable else []
            with mode.without_autograd():
                results = tensors_in(run(*args, **kwargs))
            return [x.clone(memory_format=torch.contiguous_format) for x in (*results, *written)]

        return call

    conditions = Conditions.now((op, state, fingerprint(given), mode), fakes[0].device)
    return verify(conditions, with_writes(function), with_writes(op), draw, persist=False)
