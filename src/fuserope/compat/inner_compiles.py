"""Calls what the program has compiled with another backend, rather than tracing into it.

In the uncompiled program that code has the other backend's bits.
"""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

import torch

from fuserope.compat import flex_attention
from fuserope.compat.hooks import (
    FUNCTION_CALL,
    PathObserver,
    break_graph,
    current_stack,
    unwrap,
    value_of,
    variables,
)

_CAUSE = "this calls code that is compiled with another backend, which computes its own bits"


def _is_foreign(paths: PathObserver, function: Any) -> bool:
    """Whether `function` is a result of `torch.compile` that may change the bits."""
    if not (inspect.isfunction(function) and hasattr(function, "get_compiler_config")):
        return False
    return not paths.is_exact(*_backend_of(function))


def _backend_of(function: Any) -> tuple[Any, Mapping[str, Any]]:
    return unwrap(inspect.getclosurevars(function).nonlocals.get("callback"))


def _call_wrapper(
    original: Any, paths: PathObserver, self: Any, tx: Any, args: Any, kwargs: Any
) -> Any:
    if not _is_foreign(paths, self.wrapper_obj):
        return original(self, tx, args, kwargs)
    backend, function = _backend_of(self.wrapper_obj)[0], self.wrapper_obj.__wrapped__
    if function in flex_attention.FUNCTIONS and type(backend) is torch._TorchCompileInductorWrapper:
        inner = variables.UserFunctionVariable(function)
        settings = {"options": backend.config, "dynamic": backend.dynamic}
        return flex_attention.trace_compiled(tx, inner, args, kwargs, **settings)
    for owner in [*self.self_args(), *args][:1]:
        _check_method(paths, tx, owner.realize(), getattr(function, "__name__", ""))
    break_graph(paths, _CAUSE)


def _call_method(original: Any, paths: PathObserver, self: Any, tx: Any, *args: Any) -> Any:
    subject = self.im_self if hasattr(self, "im_self") else self.obj  # renamed in torch 2.16
    _check_method(paths, tx, subject, self.get_function().__name__)
    return original(self, tx, *args)


def _check_method(paths: PathObserver, tx: Any, owner: Any, name: str) -> None:
    """After a graph break, Dynamo would call the plain method, or forget its object."""
    kind = owner.value_type if isinstance(owner, variables.UserDefinedObjectVariable) else None
    if _is_foreign(paths, inspect.getattr_static(kind, name, None)):
        break_graph(paths, _CAUSE, skip_frame=tx.parent is None)


def _call_module(original: Any, paths: PathObserver, self: Any, *args: Any) -> Any:
    module = self.value
    if _is_foreign(paths, module._compiled_call_impl) or _is_foreign(paths, type(module).forward):
        break_graph(paths, _CAUSE)
    return original(self, *args)


def _build(
    original: Any,
    paths: PathObserver,
    tx: Any,
    value: Any,
    source: Any = None,
    *args: Any,
    **kw: Any,
) -> Any:
    """Dynamo unwraps a compiled function that is an attribute of an object."""
    unwrapped = getattr(source, "member", None) == "_torchdynamo_inline"
    if unwrapped and _is_foreign(paths, wrapper := value_of(tx.output, source.base)):
        value, source = wrapper, source.base
    return original(tx, value, source, *args, **kw)


def _wrap_module(original: Any, paths: PathObserver, self: Any, module: Any) -> Any:
    if isinstance(module, torch._dynamo.OptimizedModule) and _is_foreign(paths, module.forward):
        paths.note_break(current_stack(), _CAUSE)
        self.install_guards(torch._dynamo.guards.GuardBuilder.TYPE_MATCH)
        return variables.misc.DelayGraphBreakVariable(source=self.source, msg=_CAUSE)
    return original(self, module)


def _call_function(original: Any, paths: PathObserver, self: Any, *args: Any) -> Any:
    if self.value is torch.compile:
        break_graph(paths, "this calls `torch.compile`, whose backend computes its own bits")
    return original(self, *args)


_VARIABLES, _CALL = "torch._dynamo.variables", "call_function(self, tx, args, kwargs)"
HOOKS = {
    f"{_VARIABLES}.functions:WrapperUserFunctionVariable.{_CALL}": _call_wrapper,
    f"{_VARIABLES}.functions:UserMethodVariable.{_CALL}": _call_method,
    f"{_VARIABLES}.nn_module:UnspecializedNNModuleVariable.{_CALL}": _call_module,
    f"{_VARIABLES}.builder:VariableBuilder.wrap_module(self, value)": _wrap_module,
    f"{_VARIABLES}:VariableTracker.build(tx, value, source)": _build,
    FUNCTION_CALL: _call_function,
}
