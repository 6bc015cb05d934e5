"""Capturing a CUDA graph without disturbing the user's streams, graphs and workspaces."""

from __future__ import annotations

import functools
import gc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, fx

from fuserope.compat.launcher import copy_bytes, create_stream


def is_static_input(node: fx.Node) -> bool:
    """Whether Dynamo knows this input as a weight, a buffer, or marked as static."""
    marked = node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
    return bool(marked) or isinstance(node.meta.get("example_value"), torch.nn.Parameter)


@functools.cache
def private_stream(device: torch.device, number: int) -> torch.cuda.Stream:
    """A stream that only we use. One from torch's small pool might also be the user's."""
    if torch.version.hip:
        return torch.cuda.Stream(device)
    with torch.cuda.device(device):
        torch.cuda.mem_get_info()  # makes the device's context current in this thread
        return torch.cuda.ExternalStream(create_stream(), device)


@functools.cache
def _workspace_pool(device: torch.device) -> torch.cuda.MemPool:
    return torch.cuda.MemPool()


def allocate_workspaces(stream: torch.cuda.Stream) -> None:
    """Make cuBLAS take its scratch memory for `stream` from a pool that is never released.

    A graph holds that address, and anyone may tell torch to free all workspaces.
    """
    with torch.cuda.stream(stream), torch.cuda.use_mem_pool(_workspace_pool(stream.device)):
        x = torch.empty(8, 8, device=stream.device)
        torch.mm(x, x), torch.addmm(x[0], x, x)  # cuBLAS, and cuBLASLt


@contextmanager
def recording(graph: torch.cuda.CUDAGraph, pool: Any, stream: torch.cuda.Stream) -> Iterator[None]:
    """Capture into `graph`, without the wait and the emptied cache of `torch.cuda.graph`."""
    with ExitStack() as stack:
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)  # a cached cast is freed after the user's block
        if gc.isenabled():  # it could destroy another graph, which ends a capture
            gc.disable()
            stack.callback(gc.enable)
        stack.enter_context(torch.cuda.stream(stream))
        _begin(graph, pool)
        try:
            yield
        finally:
            _end(graph, pool, stream)


def _begin(graph: torch.cuda.CUDAGraph, pool: Any) -> None:
    with torch.inference_mode(False):  # the generator's state outlives this call
        graph.capture_begin(pool, capture_error_mode="thread_local")


def _end(graph: torch.cuda.CUDAGraph, pool: Any, stream: torch.cuda.Stream) -> None:
    try:
        graph.capture_end()
    except RuntimeError:
        # torch leaves the allocator and the generator in the middle of the failed capture.
        with suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(stream.device_index, pool)
        _begin(spare := torch.cuda.CUDAGraph(), None)
        torch.zeros(1, device=stream.device)
        spare.capture_end()
        raise


def copier(like: Tensor) -> Callable[[Tensor, Tensor], None]:
    """`copy_` into a tensor that is laid out `like` this, without the dispatcher if it can."""
    direct = like.is_cuda and like.is_contiguous() and not torch.version.hip
    shape, size, device = like.shape if direct else None, like.nbytes, like.get_device()

    def copy(target: Tensor, source: Tensor) -> None:
        dense = source.shape == shape and source.is_contiguous()
        if not (dense and copy_bytes(target.data_ptr(), source.data_ptr(), size, device)):
            target.copy_(source.detach())

    return copy


def stream_handle(device: torch.device) -> int:
    """Tells the current stream in less time than `torch.cuda.current_stream`."""
    return torch._C._cuda_getCurrentRawStream(device.index)


def unowned(x: Tensor) -> Tensor:
    """The same memory, which its pool may hand to other graphs once `x` is gone."""
    memory = x.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(
        memory.data_ptr(), x.device, memory.nbytes()
    )
    with torch.inference_mode(False):
        return x.new_empty(0).set_(storage, x.storage_offset(), x.shape, x.stride())
