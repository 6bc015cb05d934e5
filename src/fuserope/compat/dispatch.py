"""Cheap versions of the calls that every launch makes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch._C._dynamo import guards
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.utils._python_dispatch import _disable_current_modes

Allocator = Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor]


def allocator(device: torch.device) -> Allocator:
    """`empty_strided` without the dispatcher, as Inductor calls it. `device` must be current."""
    if device.type == "cuda" and torch.version.hip is None:
        return guards._empty_strided_cuda  # type: ignore[attr-defined,no-any-return]
    return lambda shape, strides, dtype: torch.empty_strided(
        shape, strides, dtype=dtype, device=device
    )


def cuda_accessors() -> tuple[Callable[[], int], Callable[[int], int]]:
    """Functions that give the current device's index, and a device's current raw stream."""
    return torch._C._cuda_getDevice, torch._C._cuda_getCurrentRawStream


def autocast_off() -> AbstractContextManager[Any]:
    return torch._C._DisableAutocast()  # type: ignore[return-value]


@contextmanager
def real_execution() -> Iterator[None]:
    """Run real kernels in the middle of a compilation, unseen by any mode or by autograd."""
    with (
        unset_fake_temporarily(),
        _disable_current_modes(),
        torch._C.DisableTorchFunction(),
        torch.no_grad(),
    ):
        yield
