"""The shortest way from Python to a compiled kernel."""

from __future__ import annotations

import ctypes
import functools
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from fuserope.compat.versions import private

_CODES = {"i32": "i", "i64": "l", "fp32": "f", "fp64": "d"}
_SCRATCH = ("global_scratch_size", "profile_scratch_size")
_STATIC = private("torch._C._StaticCudaLauncher", False)
keep_busy = private("torch.cuda._sleep", lambda cycles: None)
"""Queues a kernel that spins for so many cycles."""

_C_TYPES: dict[str, Any] = {
    "i": ctypes.c_int32,
    "l": ctypes.c_int64,
    "f": ctypes.c_float,
    "d": ctypes.c_double,
    "O": ctypes.c_void_p,
}
_PROGRAMMATIC_STREAM_SERIALIZATION = 6
_PREFERRED_CARVEOUT = 9
_NON_BLOCKING = 1
Launcher = Callable[..., None]


class _Early(threading.local):
    is_constant: Callable[[int], object] | None = None


_early = _Early()


@contextmanager
def early_launches(is_constant: Callable[[int], object]) -> Iterator[None]:
    """Our kernels may start before the one ahead has ended, and then wait for it themselves.

    Such a launch costs more host time, so it is for the recording of a CUDA graph, which starts
    only after all earlier work has ended. `is_constant` tells the addresses that nothing in the
    graph writes. A kernel that reads any other before its wait is launched in the usual way.
    """
    _early.is_constant = is_constant
    try:
        yield
    finally:
        _early.is_constant = None


def with_more_shared_memory(compiled: Any, size: int) -> Any:
    """Has each launch of a kernel that Triton has `compiled` add at least `size` bytes.

    The sum is an odd multiple of 128. The loaders ask for over 48 KB only if it is more, and do not
    count the 128 static bytes of such a kernel.
    """
    from triton.compiler.compiler import make_backend

    total = compiled.metadata.shared + size
    compiled.metadata = compiled.metadata._replace(shared=total + (128 - total) % 256)
    compiled.packed_metadata = make_backend(compiled.metadata.target).pack_metadata(
        compiled.metadata
    )
    return compiled


def static_launcher(
    compiled: Any, types: Iterable[str], device: int, watched: Launcher, early: Sequence[int]
) -> Launcher | None:
    """Launches through torch's own launcher, which needs no C compiler. None where it cannot.

    The result takes the number of programs, then arguments of the Triton `types`. torch's launcher
    calls none of Triton's launch hooks, so `watched` takes over while a profiler has set one.
    `early` has the places of the pointers that the kernel reads before its wait.
    """
    from triton.knobs import runtime

    metadata = compiled.metadata
    scratch = [getattr(metadata, name) for name in _SCRATCH if hasattr(metadata, name)]
    if not _STATIC or torch.version.hip or any(scratch):
        return None
    codes = "".join("O" if kind[0] == "*" else _CODES[kind] for kind in types) + "O" * len(scratch)
    file = next(path for name, path in compiled.metadata_group.items() if name.endswith(".cubin"))
    warps, shared, unused = metadata.num_warps, metadata.shared, (None,) * len(scratch)
    function, run = _load(file, metadata.name, shared, device), _STATIC._launch_kernel
    stream = torch._C._cuda_getCurrentRawStream
    waits = "griddepcontrol.wait" in compiled.asm["ptx"]
    if early:  # so that the next kernel finds room beside it
        _driver().cuFuncSetAttribute(ctypes.c_void_p(function), _PREFERRED_CARVEOUT, 100)

    def launch(programs: int, *args: Any) -> None:
        # Each is a chain of hooks, unless the user has assigned a function or None.
        enter, leave = runtime.launch_enter_hook, runtime.launch_exit_hook
        if getattr(enter, "calls", enter) or getattr(leave, "calls", leave):
            watched(programs, *args)
        elif waits and (fixed := _early.is_constant) and all(fixed(args[n]) for n in early):
            _launch_early(function, programs, warps, shared, codes, args + unused, stream(device))
        else:
            run(function, programs, 1, 1, warps, shared, codes, args + unused, stream(device))

    return launch


@functools.lru_cache(1024)
def _load(file: str, name: str, shared: int, device: int) -> int:
    """Load a binary for good, because a captured CUDA graph may still refer to it."""
    return _STATIC._load_kernel(file, name, shared, device)[-3]


class _LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.c_void_p),
        ("count", ctypes.c_uint),
    )


def _launch_early(
    function: int,
    programs: int,
    warps: int,
    shared: int,
    codes: str,
    args: Sequence[Any],
    stream: int,
) -> None:
    """Launch with programmatic dependent launch, which torch's launcher does not offer."""
    if not programs:
        return
    numbers = (x.data_ptr() if isinstance(x, torch.Tensor) else x for x in args)
    values = [_C_TYPES[code](number) for code, number in zip(codes, numbers)]
    pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
    attribute = (ctypes.c_int64 * 9)(_PROGRAMMATIC_STREAM_SERIALIZATION, 1)
    shape = (programs, 1, 1), (32 * warps, 1, 1)
    config = _LaunchConfig(*shape, shared, stream, ctypes.addressof(attribute), 1)
    start = _driver().cuLaunchKernelEx
    if error := start(ctypes.byref(config), ctypes.c_void_p(function), pointers, None):
        raise RuntimeError(f"cuLaunchKernelEx has failed with error {error}")


def copy_bytes(target: int, source: int, size: int, device: int) -> bool:
    """Queues a copy between two addresses on the current stream. False if the driver refuses."""
    return not _memcpy()(target, source, size, torch._C._cuda_getCurrentRawStream(device))


@functools.cache
def _memcpy() -> Any:
    function = _driver().cuMemcpyDtoDAsync_v2
    function.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p
    return function


def create_stream() -> int:
    """A new stream of the current device, which does not wait for the default one."""
    handle = ctypes.c_void_p()
    if error := _driver().cuStreamCreate(ctypes.byref(handle), _NON_BLOCKING):
        raise RuntimeError(f"cuStreamCreate has failed with error {error}")
    return handle.value or 0


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
