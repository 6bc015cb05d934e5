"""What users have said their own ops compute, and whether that is so."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor

from fuserope.compat.dispatch import autocast_off, real_execution
from fuserope.compat.tracing import OpOverload, OpOverloadPacket, pytree
from fuserope.graph.examples import tensors_in
from fuserope.graph.flow import Flow
from fuserope.graph.operands import concrete
from fuserope.graph.source_lines import missed
from fuserope.graph.trace import fingerprint
from fuserope.ir.remarks import Missed, Reason
from fuserope.kernels.exact import samples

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
    return sorted(
        (op.name(), code and code.co_code.hex(), code and code.co_names) for op, code in codes
    )


class Definitions:
    """Serves the tracer of one graph."""

    def __init__(self) -> None:
        self._verdicts: dict[Hashable, str | None] = {}
        self._problems: dict[OpOverload, str] = {}

    def __call__(self, op: OpOverload, args: Any, kwargs: Any) -> Callable[..., Any] | None:
        """The function to trace in the place of this call on fake tensors, if any."""
        if not (function := _FUNCTIONS.get(op)):
            return None
        if (key := (op, fingerprint((args, kwargs)))) not in self._verdicts:
            try:
                self._verdicts[key] = _difference(op, function, (args, kwargs))
            except Exception as error:
                self._verdicts[key] = f"one of them raises {error!r}"
        if problem := self._verdicts[key]:
            self._problems[op] = problem
        return None if problem else function

    def remarks(self, root: Flow) -> Iterator[Missed]:
        for flow in root.walk() if self._problems else ():
            for node, facts in flow.facts.items():
                for op in {step.op for step in (facts.trace.steps if facts.trace else ())}:
                    if problem := self._problems.get(op):
                        detail = f"`{op.name()}` stays, because it differs from its definition"
                        yield missed(node, Reason.MISMATCH, f"{detail}: {problem}", _ADVICE)


def _difference(op: OpOverload, function: Callable[..., Any], given: Any) -> str | None:
    leaves, structure = pytree.tree_flatten(given)
    layouts: list[Any] = [
        (*concrete((x.shape, x.stride())), x.dtype, x.device) for x in tensors_in(leaves)
    ]

    def draw(seed: int) -> list[Tensor]:
        blanks = (torch.empty_strided(n, s, dtype=t, device=d).zero_() for n, s, t, d in layouts)
        return [
            samples.noise_like(x, torch.Generator(x.device).manual_seed(seed * 64 + place))
            for place, x in enumerate(blanks)
        ]

    def with_writes(run: Callable[..., Any]) -> samples.Run:
        def call(tensors: list[Tensor]) -> list[Tensor]:
            rest = iter(tensors)
            real = [next(rest) if isinstance(x, Tensor) else concrete(x) for x in leaves]
            args, kwargs = pytree.tree_unflatten(real, structure)
            written = tensors if op._schema.is_mutable else []
            return [x.contiguous() for x in (*tensors_in(run(*args, **kwargs)), *written)]

        return call

    with real_execution(), autocast_off():
        return samples.compare(with_writes(function), with_writes(op), draw, narrows=True)
