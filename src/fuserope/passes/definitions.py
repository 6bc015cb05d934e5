"""Puts what a user has said that an op computes in its place, if that is true.

Before:  y = torch.ops.my.double(x)          After:  y = aten.mul(x, 2)
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import CodeType
from typing import Any

import torch
from torch import Tensor, fx

from fuserope.compat.tracing import OpOverload, OpOverloadPacket, pytree
from fuserope.conditions import Conditions
from fuserope.graph.examples import example, tensors_in
from fuserope.graph.flow import Flow
from fuserope.graph.operands import concrete
from fuserope.graph.source_lines import missed
from fuserope.graph.trace import Mode, fingerprint
from fuserope.ir.remarks import Reason
from fuserope.kernels.exact import samples
from fuserope.kernels.exact.verify import Run, verify
from fuserope.passes.context import Context
from fuserope.passes.inline import inline

_FUNCTIONS: dict[OpOverload, Callable[..., Any]] = {}
_ADVICE = "Make the function round and add as the op does, or remove the call of `fuserope.define`."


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
    _FUNCTIONS[op] = function


def definitions_digest() -> list[Any]:
    codes = ((op, getattr(function, "__code__", None)) for op, function in _FUNCTIONS.items())
    return sorted((op.name(), repr(_content(code))) for op, code in codes)


def _content(code: Any) -> Any:
    """Of a function's code or of one of its constants, equally in every process."""
    if isinstance(code, CodeType):
        return code.co_code, code.co_names, [*map(_content, code.co_consts)]
    return sorted(map(repr, code)) if isinstance(code, frozenset) else code


def inline_definitions(flow: Flow, context: Context) -> None:
    """An op that needs a gradient stays, because its backward pass is its own."""
    for node in list(flow.graph.nodes) if _FUNCTIONS else ():
        facts = flow.facts.get(node)
        steps = facts.trace.steps if facts and facts.trace else ()
        if not (facts and len(steps) == 1 and steps[0].op in _FUNCTIONS) or flow.is_tracked(node):
            continue
        op, given = steps[0].op, fx.map_arg((node.args, node.kwargs), example)
        function = _with_defaults(op, _FUNCTIONS[op])
        try:
            problem = _difference(op, function, given, facts.mode)
        except Exception as error:
            problem = f"one of them raises {error!r}"
        trace = None if problem else flow.tracer.trace(node, facts.mode, instead=function)
        if not (trace and inline(flow, node, trace)):
            problem = problem or "the definition is not made of plain ops on its arguments"
            detail = f"`{op.name()}` stays, because it differs from its definition: {problem}"
            context.remarks.append(missed(node, Reason.MISMATCH, detail, _ADVICE))


@functools.cache
def _with_defaults(op: OpOverload, function: Callable[..., Any]) -> Callable[..., Any]:
    """The function gets every argument of the op, by position if it can be passed so."""

    def call(*args: Any, **kwargs: Any) -> Any:
        parameters = op._schema.arguments[len(args) :]
        rest = {p.name: kwargs.get(p.name, p.default_value) for p in parameters}
        positional = [rest.pop(p.name) for p in parameters if not p.kwarg_only]
        return function(*args, *positional, **rest)

    return call


def _difference(op: OpOverload, function: Callable[..., Any], given: Any, mode: Mode) -> str:
    leaves, structure = pytree.tree_flatten(given)
    layouts: list[Any] = [
        (*concrete((x.shape, x.stride())), x.dtype, x.device) for x in tensors_in(leaves)
    ]

    def draw(seed: int) -> list[Tensor]:
        blanks = [torch.empty_strided(n, s, dtype=t, device=d).zero_() for n, s, t, d in layouts]
        return samples.noise_like(blanks, seed)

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

    conditions = Conditions.now((op, function, fingerprint(given), mode), layouts[0][-1])
    return verify(conditions, with_writes(function), with_writes(op), draw, persist=False)
