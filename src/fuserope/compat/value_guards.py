"""Guards on values that Python needs while Dynamo traces, and that only tensors can tell."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from fuserope.compat.artifacts import is_packaging
from fuserope.compat.symbols import expression, has_guards
from fuserope.compat.tracing import python_source
from fuserope.compat.versions import signature_mismatch

NEEDED = (
    "torch._dynamo.guards:GuardBuilder.add_python_lambda_leaf_guard_to_root"
    "(self, code_parts, verbose_code_parts, closure_vars)",
    "torch._dynamo.source:GlobalStateSource",
)


class GuardedValue(NamedTuple):
    """A tensor's `tolist()`, which a few ops compute from the inputs of the graph."""

    value: Any
    inputs: Sequence[fx.Node]
    """Placeholders, and nodes that give sizes."""
    recipe: fx.GraphModule
    steps: Sequence[fx.Node]
    """The nodes of Dynamo's graph that `recipe` copies."""
    waits: bool
    """Whether reading it waits for a GPU."""


def can_install_guards() -> bool:
    """A guard that runs Python cannot be saved."""
    return has_guards() and not is_packaging() and not signature_mismatch(*NEEDED)


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def guard_value(shapes: Any, seen: GuardedValue) -> None:
    """Keep the compiled frame for calls that give the same value.

    All versions of a frame share one read-back, and a CUDA graph's capture gets none.
    """
    arguments = ", ".join(_source(shapes, node) for node in seen.inputs)
    name = "___foreseen_" + hashlib.sha256((seen.recipe.code + arguments).encode()).hexdigest()[:12]
    run, expected, waits = seen.recipe.forward, seen.value, seen.waits

    def holds(frame: dict[str, Any], *inputs: Any) -> bool:
        if waits and is_capturing():
            return False
        if name not in frame:  # Dynamo makes this dictionary anew for each call
            frame[name] = run(*inputs).tolist()
        return bool(frame[name] == expected)

    if seen.inputs:
        install_guard(
            name, holds, f"L, {arguments}", f"fuserope expects {expected} from {arguments}"
        )


def guard_capturing() -> None:
    install_guard("___is_capturing", is_capturing, "", "a CUDA graph is being captured")


def install_guard(name: str, check: Callable[..., bool], arguments: str, text: str) -> None:
    """Keep the frame being compiled for the calls in which `check(arguments)` is true."""
    from torch._dynamo import guards, source

    scope = {**guards._get_closure_vars(), name: check}
    call = f"{name}({arguments})"
    create = functools.partial(_add_check, call=call, text=text, scope=scope)
    guards.install_guard(source.GlobalStateSource().make_guard(create))


def _add_check(builder: Any, guard: Any, call: str, text: str, scope: dict[str, Any]) -> None:
    builder.add_python_lambda_leaf_guard_to_root([call], [text], closure_vars=scope)


def _source(shapes: Any, node: fx.Node) -> str:
    """Code that gives the value of `node`, from the frame's variables."""

    def text(number: Any) -> str:
        if isinstance(number, tuple):
            return f"({''.join(f'{text(item)}, ' for item in number)})"
        symbols = sorted(expression(number).free_symbols, key=str)
        sources = ", ".join(shapes.var_to_sources[symbol][0].name for symbol in symbols)
        formula = python_source(expression(number))
        return f"(lambda {', '.join(map(str, symbols))}: {formula})({sources})"

    value = node.meta["example_value"]
    return node.meta["grapharg"].source.name if isinstance(value, torch.Tensor) else text(value)
