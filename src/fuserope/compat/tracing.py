"""Fake tensors, dispatch modes and symbolic sizes."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import sympy
import torch
from torch import fx

from fuserope.compat.versions import private

FakeTensor: Any = private("torch._subclasses.fake_tensor.FakeTensor")
FakeTensorMode: Any = private("torch._subclasses.fake_tensor.FakeTensorMode")
HigherOrderOperator: Any = private("torch._ops.HigherOrderOperator")
OpOverload: Any = private("torch._ops.OpOverload")
OpOverloadPacket: Any = private("torch._ops.OpOverloadPacket")
TorchDispatchMode: Any = private("torch.utils._python_dispatch.TorchDispatchMode")
enable_python_dispatcher = private("torch._dispatch.python.enable_python_dispatcher")
unset_fake_temporarily = private("torch._subclasses.fake_tensor.unset_fake_temporarily")
pytree = private("torch.utils._pytree")
_is_functorch_wrapped = private("torch._C._functorch.is_functorch_wrapped_tensor")
_recompile = private("torch.fx._lazy_graph_module._LazyGraphModule.force_recompile", False)
_sympy_interp = private("torch.utils._sympy.interp.sympy_interp")
_PythonPrinter = private("torch.utils._sympy.printers.PythonPrinter")
_PythonAnalysis: Any = private("torch.utils._sympy.reference.PythonReferenceAnalysis")


def storage_key(tensor: torch.Tensor) -> int:
    """A number that is equal for two live tensors exactly when they share memory."""
    return tensor.untyped_storage()._cdata if torch._C._has_storage(tensor) else id(tensor)


def graph_modules(root: torch.nn.Module) -> list[torch.fx.GraphModule]:
    """`root`, and the bodies of its higher-order ops."""
    return [module for module in root.modules() if isinstance(module, torch.fx.GraphModule)]


def has_address(tensor: torch.Tensor) -> bool:
    """Whether the real tensor that this fake one stands for has a `data_ptr`."""
    plain = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_meta)
    return plain and torch._C._has_storage(tensor) and not _is_functorch_wrapped(tensor)


def compiled_forward(module: fx.GraphModule) -> Any:
    """The `forward` of `module`, generated now. Dynamo's modules would wait for the first call."""
    if _recompile:
        _recompile(module)
    return module.forward


@contextmanager
def without_guards(mode: FakeTensorMode) -> Iterator[None]:
    """Enter `mode` so that nothing run inside changes what the compiled graph is valid for."""
    log = logging.getLogger(FakeTensor.__module__)
    with ExitStack() as stack:
        stack.callback(setattr, log, "disabled", log.disabled)
        log.disabled = True  # it prints a traceback for each op that fails, even in a trial
        if mode.shape_env is not None:
            stack.enter_context(mode.shape_env.suppress_guards())
            stack.enter_context(mode.shape_env.ignore_fresh_unbacked_symbols())
        stack.enter_context(torch._C.DisableTorchFunction())
        stack.enter_context(mode)
        yield


def set_strides(fake: Any, strides: Sequence[Any]) -> None:
    """Change a fake tensor in place, unseen by autograd."""
    with without_guards(fake.fake_mode), torch._C._AutoDispatchBelowADInplaceOrView():
        torch.ops.aten.as_strided_.default(fake, fake.shape, strides, fake.storage_offset())


def python_source(expr: sympy.Expr | int) -> str:
    """A size expression as Python code over its symbols' names and the `math` module."""
    return str(_PythonPrinter().doprint(sympy.sympify(expr)))


def _as_node(function: Any, arity: int) -> Any:
    def apply(*args: Any) -> Any:
        proxy = next((x for x in args if isinstance(x, fx.Proxy)), None)
        if proxy is None:
            return function(*args[:arity])
        return proxy.tracer.create_proxy("call_function", function, args[:arity], {})

    return staticmethod(apply)


class _NodeAnalysis(_PythonAnalysis):
    """These functions cannot take a proxy."""

    ceil_to_int, floor_to_int = _as_node(math.ceil, 1), _as_node(math.floor, 1)
    trunc_to_int, round_to_int = _as_node(math.trunc, 1), _as_node(round, 1)
    minimum, maximum = _as_node(torch.sym_min, 2), _as_node(torch.sym_max, 2)


def size_node(graph: fx.Graph, expr: sympy.Expr, symbols: Mapping[sympy.Symbol, fx.Node]) -> Any:
    """Add nodes that compute `expr` at the graph's insertion point. Returns the last, or an int."""
    tracer = fx.proxy.GraphAppendingTracer(graph)
    proxies: Any = {symbol: fx.Proxy(symbols[symbol], tracer) for symbol in expr.free_symbols}
    result = _sympy_interp(_NodeAnalysis, proxies, expr)
    return result.node if isinstance(result, fx.Proxy) else result
