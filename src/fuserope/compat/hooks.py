"""What the hooks that keep a trace on the uncompiled program's path have in common.

A hook stands in for a method of Dynamo while one of our frames is traced. It gets the original,
the frame's `PathObserver`, and then the method's own arguments.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from types import CodeType
from typing import Any, NoReturn, Protocol

import torch
from torch import fx

from fuserope.compat.frames import Frame, stack_of
from fuserope.compat.tracing import HigherOrderOperator
from fuserope.compat.value_guards import GuardedValue
from fuserope.compat.versions import private

exc, variables = private("torch._dynamo.exc"), private("torch._dynamo.variables")
FUNCTION_CALL = (
    "torch._dynamo.variables:TorchInGraphFunctionVariable.call_function(self, tx, args, kwargs)"
)
SIDE_EFFECT = "torch._dynamo.side_effects:SideEffects.check_allowed_side_effect(self, item)"


class PathObserver(Protocol):
    def reports_not_tracing(self, stack: Sequence[Frame], about_export: bool) -> bool:
        """Whether the innermost frame, which asks if it is being traced, hears "no"."""

    def has_asked(self, code: CodeType) -> bool:
        """Whether this function has heard "no"."""

    def is_on_path(self, frame: Frame) -> bool:
        """Whether the current line of such a function depends on that answer."""

    def evaluate(self, condition: fx.Node) -> GuardedValue | None:
        """The value of a tensor, if it follows from the call's arguments."""

    def is_random(self, node: fx.Node) -> bool:
        """Whether it draws from a generator."""

    def note_break(self, stack: Sequence[Frame], cause: str) -> None:
        """The graph breaks here, where it would not for another backend."""

    def is_exact(self, backend: Any, options: Mapping[str, Any]) -> bool:
        """Whether this backend keeps the uncompiled program's bits."""


def current_stack() -> list[Frame]:
    root = torch._dynamo.symbolic_convert.InstructionTranslator.current_tx()
    return list(stack_of(root.output.current_tx))


def may_break(tx: Any) -> bool:
    return not (tx.output.root_tx.one_graph or tx.output.root_tx.error_on_graph_break)


def break_graph(paths: PathObserver, cause: str, skip_frame: bool = False) -> NoReturn:
    """Leave the current instruction to Python, or with `skip_frame` the whole function."""
    paths.note_break(current_stack(), cause)
    raise exc.Unsupported(cause, "fuserope", skip_frame)


def value_of(output: Any, source: Any) -> Any:
    """The real object that one of Dynamo's sources stands for."""
    frame = {"L": output.local_scope, "G": output.global_scope}
    return eval(source.name, frame, torch._dynamo.guards._get_closure_vars())


def higher_order_op(function: Callable[..., Any]) -> Any:
    """Registers an op that calls `function`, so that graphs which use it can be saved."""
    try:
        name = function.__name__
        return type(name, (HigherOrderOperator,), {"__call__": staticmethod(function)})(name)
    except ImportError:
        return function


def last_call(tracer: Any, op: Any) -> fx.Node:
    """The node that Dynamo has just made for `op`."""
    node: fx.Node = next(x for x in reversed(tracer.graph.nodes) if x.target is op)
    return node


def unwrap(compiler: Any) -> tuple[Any, Mapping[str, Any]]:
    """The backend inside the wrappers of Dynamo, DDP and `torch.compile`, and its options."""
    options: Mapping[str, Any] = {}
    while True:
        if isinstance(compiler, torch._TorchCompileWrapper):
            options, compiler = compiler.kwargs.get("options", {}), compiler.compiler_fn
        elif inner := getattr(getattr(compiler, "__self__", None), "backend_compile_fn", None):
            compiler = inner
        elif hasattr(compiler, "_torchdynamo_orig_backend"):
            compiler = compiler._torchdynamo_orig_backend
        else:
            return compiler, options


@contextmanager
def setting(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    """Give a context variable a value for the length of the block."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
