"""Tensor subclasses that wrap plain tensors and say which, such as torchao's quantised weights."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar
from unittest import mock

import torch
from torch import Tensor

from fuserope.compat.versions import private

Mode = TypeVar("Mode")
is_wrapper = private("torch.utils._python_dispatch.is_traceable_wrapper_subclass")
_NOT_COMPILING: dict[str, Any] = {"_is_compiling_flag": False, "_IS_COMPILING": "fuserope.unset"}
"""`is_compiling` reads a flag, or in torch 2.16 a thread's value under the key that this names."""


def is_local_wrapper(tensor: Any) -> bool:
    """Whether it is one whose ops need no other process, and that is not nested."""
    remote = any(x.__module__.startswith("torch.distributed") for x in type(tensor).__mro__)
    return is_wrapper(tensor) and not (remote or tensor.is_nested)


def parts(tensor: Any) -> dict[str, Tensor]:
    """The plain tensors that hold its data, by the dotted names of their attributes."""
    if not is_wrapper(tensor):
        return {"": tensor}
    inner = ((name, getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0])
    return {
        f"{name}.{path}".rstrip("."): x
        for name, part in inner
        if isinstance(part, Tensor)
        for path, x in parts(part).items()
    }


def metadata(tensor: Any) -> Any:
    """What Dynamo guards besides its layout and its plain tensors. It may have no hash."""
    if not is_wrapper(tensor):
        return None
    names, context = tensor.__tensor_flatten__()
    return type(tensor), context, [(name, metadata(getattr(tensor, name))) for name in names]


def rebuilt(tensor: Any, make: Callable[[Tensor], Tensor], size: Callable[[Any], Any]) -> Any:
    """Another like it, around what `make` gives for each plain tensor. `size` converts sizes."""
    if not is_wrapper(tensor):
        return make(tensor) if isinstance(tensor, Tensor) else tensor
    names, context = tensor.__tensor_flatten__()
    inner = {name: rebuilt(getattr(tensor, name), make, size) for name in names}
    layout = size(tensor.shape), size(tensor.stride())
    return type(tensor).__tensor_unflatten__(inner, context, *layout)


@contextmanager
def as_uncompiled() -> Iterator[None]:
    """Let subclasses handle their calls, and hear that nothing is being compiled."""
    names = {name: x for name, x in _NOT_COMPILING.items() if hasattr(torch.compiler, name)}
    with mock.patch.multiple("torch.compiler", **names), torch._C._EnableTorchFunction():
        yield


def shows_integer_products(mode: type[Mode]) -> type[Mode]:
    """Lets a dispatch mode see the ops of `out_dtype`, by which torchao multiplies int8 tensors."""
    if module := private("torch._higher_order_ops.out_dtype:", False):

        def decomposed(active: Any, *args: Any) -> Any:
            with active:
                return module.out_dtype_dense(*args)

        module.out_dtype.py_impl(mode)(decomposed)
    return mode
