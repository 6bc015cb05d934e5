"""Independent copies of a call, with its strides, aliasing and `requires_grad` intact."""

from __future__ import annotations

import copy
import dis
import sysconfig
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import CellType, CodeType, FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fuserope.compat.isolation import uncompiled, without_inplace_compiles

_LIBRARIES = tuple(map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))
_DEFAULTS = "__defaults__", "__kwdefaults__"
_TRAINED = Tensor, nn.Module, torch.optim.Optimizer
Select = Callable[[Callable[..., Any]], dict[str, Any]]


class Call(NamedTuple):
    fn: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]


def copied_calls(
    fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Iterator[Call]:
    """Yields calls of one copy of `fn`, each with a new copy of the arguments."""
    memo: dict[int, Any] = {}
    fn = uncompiled(fn)
    with copying(fn):
        twin = copy_function(fn, memo, captured)
    while True:
        with copying(fn):
            call = Call(twin, *copy.deepcopy((args, dict(kwargs)), dict(memo)))
        yield call


@contextmanager
def copying(fn: Callable[..., Any]) -> Iterator[None]:
    try:
        with without_inplace_compiles(fn), _CopyingNonLeaves():
            yield
    except Exception as error:
        raise TypeError(
            f"the function and its arguments are run as copies, but copy.deepcopy failed: {error}"
        ) from error


def is_plain_tensor(x: Any) -> bool:
    """Whether `x` is a strided tensor with memory of its own kind, and no subclass."""
    plain = type(x) in (Tensor, nn.Parameter) and x.layout == torch.strided
    return plain and not (x.is_nested or x.is_meta or x.is_quantized)


def captured(fn: Callable[..., Any]) -> dict[str, Any]:
    """The tensors and modules that a function names, in its closure or as globals."""
    return {name: x for name, x in _names(fn).items() if isinstance(x, (Tensor, nn.Module))}


def named_values(fn: Callable[..., Any]) -> dict[str, Any]:
    """All that a function names. For an installed one, what it decorates and what it can train."""
    code, wrapped = getattr(fn, "__code__", None), getattr(fn, "__wrapped__", fn)
    own = code and not code.co_filename.startswith((*_LIBRARIES, "<frozen"))
    return {
        name: x
        for name, x in _names(fn).items()
        if own or isinstance(x, _TRAINED) or (x is wrapped and x is not fn)
    }


def _names(fn: Callable[..., Any]) -> dict[str, Any]:
    if not isinstance(fn, FunctionType):
        return {}
    names = (name for name in _global_names(fn.__code__) if name in fn.__globals__)
    values = {name: fn.__globals__[name] for name in names}
    values |= {name: getattr(fn, name) for name in _DEFAULTS if getattr(fn, name)}
    cells = zip(fn.__code__.co_freevars, fn.__closure__ or ())
    return values | {name: cell.cell_contents for name, cell in cells if cell != CellType()}


def _global_names(code: CodeType) -> Iterator[str]:
    yield from (op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL")
    for inner in code.co_consts:
        yield from _global_names(inner) if isinstance(inner, CodeType) else ()


def copy_function(fn: Any, memo: dict[int, Any], select: Select) -> Any:
    """Copy `fn` with the selected ones of the values it names. `deepcopy` shares a function."""
    if id(fn) in memo or not (state := select(fn)):
        return copy.deepcopy(fn, memo)
    cells = dict(zip(fn.__code__.co_freevars, fn.__closure__ or ()))
    cells |= {name: memo.setdefault(id(cells[name]), CellType()) for name in state if name in cells}
    scope = fn.__globals__
    if state.keys() - {*cells, *_DEFAULTS}:
        # By its `__name__`, Dynamo would find the original globals.
        unnamed = {name: x for name, x in scope.items() if name != "__name__"}
        scope = memo.setdefault(id(scope), unnamed)
    twin = FunctionType(fn.__code__, scope, fn.__name__, fn.__defaults__, tuple(cells.values()))
    memo[id(fn)], twin.__kwdefaults__ = twin, fn.__kwdefaults__
    for name, x in state.items():
        if name in cells:
            cells[name].cell_contents = copy_function(x, memo, select)
        elif name in _DEFAULTS:
            setattr(twin, name, copy.deepcopy(x, memo))
        else:
            scope[name] = copy_function(x, memo, select)
    vars(twin).update({name: memo.get(id(x), x) for name, x in vars(fn).items()})
    return twin


class _CopyingNonLeaves(TorchFunctionMode):
    """`deepcopy` refuses a tensor that autograd computed, such as a projection's output."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not Tensor.__deepcopy__ or args[0].is_leaf:
            return func(*args, **(kwargs or {}))
        tensor, memo = args
        with torch.enable_grad():
            anchor = torch.zeros((), requires_grad=True)
            return _Computed.apply(anchor, [copy.deepcopy(tensor.detach(), memo)])


class _Computed(torch.autograd.Function):
    """Gives a tensor a history. The list keeps autograd from returning a view of it instead."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, held: list[Tensor]) -> Tensor:
        return held[0]

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, None]:
        return None, None
