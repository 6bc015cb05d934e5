"""Stops Dynamo from replacing a call by ops that give other bits.

Where the call itself cannot be a node, the graph breaks and Python makes it.
"""

from __future__ import annotations

import operator
import re
from typing import Any

import torch
from torch import fx

from fuserope.compat.hooks import FUNCTION_CALL, PathObserver, break_graph, variables
from fuserope.compat.tracing import unset_fake_temporarily

CONFIG = {
    "enable_dynamo_decompositions": False,  # of `add_`, `addcmul_`, `addcdiv_` and two foreach ops
    "use_numpy_random_stream": True,
    "record_runtime_overhead": False,  # two calls for a range in the profiler
}

_RANDOM = "Dynamo would freeze this draw of the `random` module, or round it to float32"
_ARITHMETIC = re.compile("i?(add|sub|mul|truediv|floordiv|mod|pow)")
_ROLLED_BACK = "id_to_variable", "store_attr_mutations", "attr_mutation_kinds", "keepalive"
_EXACT_IN_NUMPY = re.compile(
    "array|asarray|astype|copy|float32|float64|(zeros|ones|full)(_like)?|getitem|stack|concatenate"
    "|reshape|transpose|squeeze|expand_dims|flatten|repeat|tile|meshgrid"
    "|i?(add|sub|mul|truediv)|neg|abs|sqrt|floor|ceil|min|max"
)


def _call_function(
    original: Any, paths: PathObserver, self: Any, tx: Any, args: Any, kwargs: Any
) -> Any:
    if self.value is torch.addcdiv and len(args) == 3 and kwargs.keys() == {"value"}:
        return args[0].call_method(tx, "addcdiv", args[1:], kwargs)
    if self.value is torch.full and len(args) == 2 and "dtype" not in kwargs:
        fill = args[1]  # Dynamo would fill a tensor of the default dtype
        if isinstance(fill, variables.TensorVariable) and not _is_floating(fill):
            dtype = torch.full((), torch.zeros((), dtype=fill.dtype).item()).dtype
            kwargs = {**kwargs, "dtype": variables.ConstantVariable.create(dtype)}
    if self.value is torch.nn.functional.interpolate:
        given = dict(zip(("input", "size", "scale_factor", "mode"), args)) | kwargs
        if _is_floating(x := given["input"].realize()) and _is_widened_by_autocast(
            x, given.get("mode")
        ):
            widened = x.call_method(tx, "float", [], {})
            args, kwargs = (
                ([widened, *args[1:]], kwargs) if args else ([], {**kwargs, "input": widened})
            )
    return original(self, tx, args, kwargs)


def _is_widened_by_autocast(x: Any, mode: Any) -> bool:
    """Whether `interpolate` returns float32 for it. On fake tensors it bypasses autocast."""
    fake = _example(x)
    device = fake.device.type
    if fake.itemsize != 2 or device not in ("cpu", "cuda") or not torch.is_autocast_enabled(device):
        return False
    name = mode.as_python_constant() if mode else "nearest"
    op = f"upsample_{name}{fake.dim() - 2}d".replace("upsample_nearest-", "_upsample_nearest_")
    key = f"Autocast{device.upper()}"
    return hasattr(torch.ops.aten, op) and torch._C._dispatch_has_kernel_for_dispatch_key(
        f"aten::{op}", key
    )


def _is_floating(value: Any) -> bool:
    return isinstance(value, variables.TensorVariable) and _example(value).is_floating_point()


def _example(value: Any) -> Any:
    return value.as_proxy().node.meta["example_value"]


def _min_or_max(original: Any, paths: PathObserver, self: Any, tx: Any, a: Any, b: Any) -> Any:
    """Trace Python's `min` or `max` as a choice of one argument, where Dynamo would clamp."""
    if not (_is_floating(a) or _is_floating(b)):
        return original(self, tx, a, b)
    plain = type(a.realize()) is type(b.realize()) is variables.TensorVariable
    if not (plain and (a.dtype, a.device, a.ndim) == (b.dtype, b.device, b.ndim) and a.ndim == 0):
        break_graph(paths, f"the type of Python's `{self.fn.__name__}` depends on a tensor's value")
    wins = b.call_method(tx, "gt" if self.fn is max else "lt", [a], {})
    return b.call_method(tx, "where", [wins, a], {})


def _call_numpy(
    original: Any, paths: PathObserver, self: Any, tx: Any, args: Any, kwargs: Any
) -> Any:
    """A float that a ufunc computes from constants, as in `np.log(10000)`, is NumPy's own."""
    import numpy as np

    constants = not kwargs and all(x.is_python_constant() for x in args)
    if constants and isinstance(self.value, np.ufunc):
        result = self.value(*(x.as_python_constant() for x in args))
        if type(result) is np.float64:
            constant = variables.ConstantVariable.create(float(result))
            return original(variables.NumpyVariable(np.asarray), tx, [constant], {})
    return original(self, tx, args, kwargs)


def _call_operator(
    original: Any, paths: PathObserver, self: Any, tx: Any, args: Any, kwargs: Any
) -> Any:
    """Treat a NumPy float as a Python number, as torch does. Dynamo would make it a tensor."""
    name = getattr(self.fn, "__name__", "")
    if len(args) != 2 or not _ARITHMETIC.fullmatch(name):
        return original(self, tx, args, kwargs)
    operands = [x.realize() for x in args]
    for number, tensor in (operands, operands[::-1]):
        if _is_numpy_float(number) and _is_torch_tensor(tensor):
            if (known := _example(number).constant) is not None:
                with unset_fake_temporarily():
                    constant = variables.ConstantVariable.create(known.item())
                args = [constant if x is number else x for x in operands]
                continue
            args = [tensor, number] if name in ("add", "mul") else operands
            if not (args[0] is tensor and _is_floating(tensor) and tensor.ndim) or "pow" in name:
                break_graph(paths, "Dynamo would promote or round this NumPy float as a tensor")
    return original(self, tx, args, kwargs)


def _is_numpy_float(value: Any) -> bool:
    return type(value) is variables.NumpyNdarrayVariable and value.ndim == 0 and _is_floating(value)


def _is_torch_tensor(value: Any) -> bool:
    return type(value) is variables.TensorVariable


def _init_array(original: Any, paths: PathObserver, self: Any, proxy: Any, **options: Any) -> None:
    original(self, proxy, **options)
    prefix, _, name = getattr(proxy.node.target, "__name__", "").partition("wrapped_")
    if name and not prefix and not _EXACT_IN_NUMPY.fullmatch(name) and _is_floating(self):
        break_graph(paths, f"Dynamo would compute NumPy's `{name}` with torch's ops")


def _is_random_function(original: Any, paths: PathObserver, self: Any) -> bool:
    if original(self):
        break_graph(paths, _RANDOM)
    return False


def _use_generator(original: Any, paths: PathObserver, *args: Any, **kwargs: Any) -> None:
    break_graph(paths, _RANDOM)


def _call_cached(original: Any, paths: PathObserver, self: Any, tx: Any, *args: Any) -> Any:
    """Break the graph at a cached function that draws random numbers: Dynamo ignores the cache."""
    graph = tx.output.current_tracer.graph
    known = len(graph.nodes) if hasattr(self.wrapper_obj, "cache_info") else None
    result = original(self, tx, *args)
    if known is not None and any(map(paths.is_random, list(graph.nodes)[known:])):
        break_graph(paths, "Dynamo would ignore the cache of this function, and draw new numbers")
    return result


def _trace_body(original: Any, paths: PathObserver, function: Any, tx: Any, *args: Any) -> Any:
    """After the body of `cond` and its like, Dynamo goes on with a copy of its table of side
    effects. Objects that still refer to the old table would lose their later assignments."""
    table = tx.output.side_effects
    result = original(function, tx, *args)
    restored, tx.output.side_effects = vars(tx.output.side_effects), table
    vars(table).update({name: restored[name] for name in _ROLLED_BACK if name in restored})
    return result


def _create_proxy(original: Any, paths: PathObserver, *args: Any, **kwargs: Any) -> Any:
    """FX prints a graph as Python source, which must mean what the nodes do."""
    proxy = original(*args, **kwargs)
    node = proxy.node
    node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), _printable)
    if node.target is operator.pow and repr(node.args[0]).startswith("-"):
        node.target = pow  # `-1 ** x` would negate the power
    elif node.target is operator.imatmul:
        node.target = operator.matmul  # `x @= y` would give the product to later readers of `x`
    return proxy


def _printable(x: Any) -> Any:
    has_signed_zero = type(x) is complex and 0 in (x.real, x.imag) and "-" in repr(x)
    return _SignedComplex(x) if has_signed_zero else x


class _SignedComplex(complex):
    """Python prints `-1j` as `(-0-1j)`, and reads that back with another sign of the zero."""

    def __repr__(self) -> str:
        return f"complex({self.real}, {self.imag})"


def _never(original: Any, paths: PathObserver, *args: Any) -> bool:
    return False


def _inline(original: Any, paths: PathObserver, self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """Inline a nested compile region, whose op would get a backward pass of its own."""
    return args[0].call_function(tx, args[1:], kwargs)


_VARIABLES = "torch._dynamo.variables"
HOOKS = {
    FUNCTION_CALL: _call_function,
    "torch._dynamo.output_graph:SubgraphTracer.create_proxy": _create_proxy,
    f"{_VARIABLES}:BuiltinVariable._call_min_max_binary(self, tx, a, b)": _min_or_max,
    f"{_VARIABLES}:BuiltinVariable.call_function(self, tx, args, kwargs)": _call_operator,
    f"{_VARIABLES}.functions:WrapperUserFunctionVariable.call_function(self, tx)": _call_cached,
    f"{_VARIABLES}:higher_order_ops.trace_hop_function(f, tx)": _trace_body,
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
