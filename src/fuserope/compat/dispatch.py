"""Cheap versions of the calls that every launch makes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from fuserope.compat.tracing import unset_fake_temporarily
from fuserope.compat.versions import private

_disable_current_modes = private("torch.utils._python_dispatch._disable_current_modes")
_empty_strided_cuda = private("torch._C._dynamo.guards._empty_strided_cuda", False)
_empty_strided_cpu = private("torch._C._dynamo.guards._empty_strided_cpu", False)

Allocator = Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor]


def allocator(device: torch.device) -> Allocator:
    """`empty_strided` without the dispatcher, as Inductor calls it. `device` must be current."""
    if device.type == "cuda" and torch.version.hip is None and _empty_strided_cuda:
        return _empty_strided_cuda
    if device.type == "cpu" and _empty_strided_cpu:
        return _empty_strided_cpu
    return lambda shape, strides, dtype: torch.empty_strided(
        shape, strides, dtype=dtype, device=device
    )


def current_index(device: torch.device) -> Callable[[], int | None]:
    """A function that gives the index of the current device of this kind."""
    return torch._C._cuda_getDevice if device.type == "cuda" else lambda: device.index


def mark_written(tensors: Sequence[torch.Tensor]) -> None:
    """Does for a kernel's writes what the dispatcher does for an in-place op."""
    if not torch.is_inference_mode_enabled() and any(map(torch.Tensor.is_inference, tensors)):
        raise RuntimeError(
            "Inplace update to inference tensor outside InferenceMode is not allowed"
        )
    torch.autograd.graph.increment_version(tensors)


def version_of(x: torch.Tensor) -> int | None:
    """How many writes autograd has counted. An inference tensor has no count."""
    return None if x.is_inference() else x._version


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


def uses_own_depthwise_kernel(x: Any, weight: Any, stride: int, dilation: int) -> bool:
    """Whether ATen runs this `conv1d` itself. Otherwise a library like cuDNN does."""
    settings = [stride], [0], [dilation], False, [0], len(weight)
    backend = torch._C._select_conv_backend(x, weight, None, *settings)
    return backend == torch._C._ConvBackend.CudaDepthwise2d  # type: ignore[attr-defined,no-any-return]


def is_watched() -> bool:
    """Whether a mode or a transform, such as `FlopCounterMode` or `vmap`, must see each op."""
    return bool(torch._C._len_torch_dispatch_stack() or torch._C._are_functorch_transforms_active())


def _same_addresses(tensors: list[torch.Tensor], addresses: list[int], places: list[int]) -> bool:
    return all(tensors[place].data_ptr() == addresses[place] for place in places)


same_addresses = private("torch._C._tensors_data_ptrs_at_indices_equal", _same_addresses)
is_autocasting = private("torch._C._is_any_autocast_enabled", lambda: True)
is_profiling = private("torch._C._autograd._profiler_enabled", lambda: True)
