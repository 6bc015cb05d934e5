"""Independent copies of a call, with its strides, aliasing and `requires_grad` intact."""

from __future__ import annotations

import copy
import dis
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import CellType, CodeType, FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fuserope.compat.isolation import uncompiled, without_inplace_compiles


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
    with _copying(fn):
        twin = _copy_function(fn, memo)
    while True:
        with _copying(fn):
            call = Call(twin, *copy.deepcopy((args, dict(kwargs)), dict(memo)))
        yield call


@contextmanager
def _copying(fn: Callable[..., Any]) -> Iterator[None]:
    try:
        with without_inplace_compiles(fn), _CopyingNonLeaves():
            yield
    except Exception as error:
        raise TypeError(
            f"the function and its arguments are run as copies, but copy.deepcopy failed: {error}"
        ) from error


def captured(fn: Callable[..., Any]) -> dict[str, Any]:
    """The tensors and modules that a function names, in its closure or as globals."""
    if not isinstance(fn, FunctionType):
        return {}
    values = {name: fn.__globals__.get(name) for name in _global_names(fn.__code__)}
    cells = zip(fn.__code__.co_freevars, fn.__closure__ or ())
    values |= {name: cell.cell_contents for name, cell in cells if cell != CellType()}
    return {name: x for name, x in values.items() if isinstance(x, (Tensor, nn.Module))}


def _global_names(code: CodeType) -> Iterator[str]:
    yield from (op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL")
    for inner in code.co_consts:
        yield from _global_names(inner) if isinstance(inner, CodeType) else ()


def _copy_function(fn: Callable[..., Any], memo: dict[int, Any]) -> Callable[..., Any]:
    """Copy `fn` with the tensors and modules that it names. `deepcopy` shares a function."""
    state = copy.deepcopy(captured(fn), memo)
    if not state:
        return copy.deepcopy(fn, memo)
    assert isinstance(fn, FunctionType)
    cells = zip(fn.__code__.co_freevars, fn.__closure__ or ())
    closure = tuple(CellType(state[name]) if name in state else cell for name, cell in cells)
    replaced = {name: x for name, x in state.items() if name not in fn.__code__.co_freevars}
    scope = fn.__globals__ | replaced if replaced else fn.__globals__
    twin = FunctionType(fn.__code__, scope, fn.__name__, fn.__defaults__, closure)
    twin.__kwdefaults__ = fn.__kwdefaults__
    return functools.update_wrapper(twin, fn) if hasattr(fn, "__wrapped__") else twin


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
