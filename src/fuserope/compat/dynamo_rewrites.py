"""Stops Dynamo from replacing a call by ops that give other bits.

Where the call itself cannot be a node, the graph breaks and Python makes it.
"""

from __future__ import annotations

import re
from typing import Any

import torch

from fuserope.compat.hooks import FUNCTION_CALL, PathObserver, break_graph, variables

CONFIG = {"enable_dynamo_decompositions": False, "use_numpy_random_stream": True}
"""The first would split `add_`, `addcmul_`, `addcdiv_` and two foreach ops."""

_RANDOM = "Dynamo would freeze this draw of the `random` module, or round it to float32"
_EXACT_IN_NUMPY = re.compile(
    "array|asarray|astype|copy|float32|float64|(zeros|ones|full)(_like)?|getitem|stack|concatenate"
    "|reshape|transpose|squeeze|expand_dims|flatten|repeat|tile|meshgrid"
    "|i?(add|sub|mul|truediv)|neg|abs|sqrt|floor|ceil|min|max"
)


def _call_function(
    stock: Any, paths: PathObserver, self: Any, tx: Any, args: Any, kwargs: Any
) -> Any:
    if self.value is torch.addcdiv and len(args) == 3 and kwargs.keys() == {"value"}:
        return args[0].call_method(tx, "addcdiv", args[1:], kwargs)
    if self.value is torch.full and len(args) == 2 and "dtype" not in kwargs:
        fill = args[1]  # Dynamo would fill a tensor of the default dtype
        if isinstance(fill, variables.TensorVariable) and not _is_floating(fill):
            dtype = torch.full((), torch.zeros((), dtype=fill.dtype).item()).dtype
            kwargs = {**kwargs, "dtype": variables.ConstantVariable.create(dtype)}
    return stock(self, tx, args, kwargs)


def _is_floating(value: Any) -> bool:
    is_tensor = isinstance(value, variables.TensorVariable)
    return is_tensor and value.as_proxy().node.meta["example_value"].is_floating_point()


def _min_or_max(stock: Any, paths: PathObserver, self: Any, tx: Any, a: Any, b: Any) -> Any:
    """Python returns one of its arguments, with that one's type. Dynamo would clamp."""
    if not (_is_floating(a) or _is_floating(b)):
        return stock(self, tx, a, b)
    plain = type(a.realize()) is type(b.realize()) is variables.TensorVariable
    if not (plain and (a.dtype, a.device, a.ndim) == (b.dtype, b.device, b.ndim) and a.ndim == 0):
        break_graph(paths, f"the type of Python's `{self.fn.__name__}` depends on a tensor's value")
    wins = b.call_method(tx, "gt" if self.fn is max else "lt", [a], {})
    return b.call_method(tx, "where", [wins, a], {})


def _call_numpy(stock: Any, paths: PathObserver, self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """A float that a ufunc computes from constants, as in `np.log(10000)`, is NumPy's own."""
    import numpy as np

    constants = not kwargs and all(x.is_python_constant() for x in args)
    if constants and isinstance(self.value, np.ufunc):
        result = self.value(*(x.as_python_constant() for x in args))
        if type(result) is np.float64:
            constant = variables.ConstantVariable.create(float(result))
            return stock(variables.NumpyVariable(np.asarray), tx, [constant], {})
    return stock(self, tx, args, kwargs)


def _init_array(stock: Any, paths: PathObserver, self: Any, proxy: Any, **options: Any) -> None:
    stock(self, proxy, **options)
    prefix, _, name = getattr(proxy.node.target, "__name__", "").partition("wrapped_")
    if name and not prefix and not _EXACT_IN_NUMPY.fullmatch(name) and _is_floating(self):
        break_graph(paths, f"Dynamo would compute NumPy's `{name}` with torch's ops")


def _is_random_function(stock: Any, paths: PathObserver, self: Any) -> bool:
    if stock(self):
        break_graph(paths, _RANDOM)
    return False


def _use_generator(stock: Any, paths: PathObserver, *args: Any, **kwargs: Any) -> None:
    break_graph(paths, _RANDOM)


def _never(stock: Any, paths: PathObserver, *args: Any) -> bool:
    return False


def _inline(stock: Any, paths: PathObserver, self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """A nested region's op would get its backward pass from a trace of its own."""
    return args[0].call_function(tx, args[1:], kwargs)


_VARIABLES = "torch._dynamo.variables"
HOOKS = {
    FUNCTION_CALL: _call_function,
    f"{_VARIABLES}:BuiltinVariable._call_min_max_binary(self, tx, a, b)": _min_or_max,
    f"{_VARIABLES}:NumpyVariable.call_function(self, tx, args, kwargs)": _call_numpy,
    f"{_VARIABLES}:NumpyNdarrayVariable.__init__(self, proxy)": _init_array,
    f"{_VARIABLES}:UserDefinedObjectVariable.is_supported_random(self)": _is_random_function,
    f"{_VARIABLES}:RandomVariable.__init__": _use_generator,
    f"{_VARIABLES}:RandomVariable.is_supported_random_obj(val)": _never,
    # These would switch an optimizer to `capturable=True`, which has other formulas.
    f"{_VARIABLES}.optimizer:OptimizerVariable._set_capturable(self, tx)": _never,
    f"{_VARIABLES}.optimizer:OptimizerVariable.move_step_if_cpu(self)": _never,
    f"{_VARIABLES}.higher_order_ops:InvokeSubgraphHigherOrderVariable._call_function"
    "(self, tx, args, kwargs)": _inline,
}
