"""Calls what the program has compiled with another backend, rather than tracing into it.

Its bits are that backend's. `torch.compile(flex_attention)` is the usual case: only Inductor has
its kernel, and the traced op runs the dense formula.
"""

from __future__ import annotations

import inspect
from typing import Any

import torch

from fuserope.compat.hooks import (
    FUNCTION_CALL,
    PathObserver,
    break_graph,
    current_stack,
    unwrap,
    variables,
)

_CAUSE = "this calls code that is compiled with another backend, which computes its own bits"


def _is_foreign(paths: PathObserver, function: Any) -> bool:
    """Whether `function` is a result of `torch.compile` that may change the bits."""
    if not (inspect.isfunction(function) and hasattr(function, "get_compiler_config")):
        return False
    callback = inspect.getclosurevars(function).nonlocals.get("callback")
    return not (callback and paths.is_exact(*unwrap(callback)))


def _call_wrapper(stock: Any, paths: PathObserver, self: Any, *args: Any) -> Any:
    if _is_foreign(paths, self.wrapper_obj):
        break_graph(paths, _CAUSE)
    return stock(self, *args)


def _call_method(stock: Any, paths: PathObserver, self: Any, tx: Any, *args: Any) -> Any:
    owner = (
        self.obj.value_type if isinstance(self.obj, variables.UserDefinedObjectVariable) else None
    )
    if _is_foreign(paths, inspect.getattr_static(owner, self.fn.__name__, None)):
        # Dynamo has unwrapped the method, and would call the plain one after a graph break.
        break_graph(paths, _CAUSE, skip_frame=tx.parent is None)
    return stock(self, tx, *args)


def _call_module(stock: Any, paths: PathObserver, self: Any, *args: Any) -> Any:
    module = self.value
    if _is_foreign(paths, module._compiled_call_impl) or _is_foreign(paths, type(module).forward):
        break_graph(paths, _CAUSE)
    return stock(self, *args)


def _wrap_module(stock: Any, paths: PathObserver, self: Any, module: Any) -> Any:
    if isinstance(module, torch._dynamo.OptimizedModule) and _is_foreign(paths, module.forward):
        paths.note_break(current_stack(), _CAUSE)
        self.install_guards(torch._dynamo.guards.GuardBuilder.TYPE_MATCH)
        return variables.misc.DelayGraphBreakVariable(source=self.source, msg=_CAUSE)
    return stock(self, module)


def _call_function(stock: Any, paths: PathObserver, self: Any, *args: Any) -> Any:
    if self.value is torch.compile:
        break_graph(paths, "this calls `torch.compile`, whose backend computes its own bits")
    return stock(self, *args)


_VARIABLES, _CALL = "torch._dynamo.variables", "call_function(self, tx, args, kwargs)"
HOOKS = {
    f"{_VARIABLES}.functions:WrapperUserFunctionVariable.{_CALL}": _call_wrapper,
    f"{_VARIABLES}.functions:UserMethodVariable.{_CALL}": _call_method,
    f"{_VARIABLES}.nn_module:UnspecializedNNModuleVariable.{_CALL}": _call_module,
    f"{_VARIABLES}.builder:VariableBuilder.wrap_module(self, value)": _wrap_module,
    FUNCTION_CALL: _call_function,
}
