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
_NON_BLOCKING = 1
Launcher = Callable[..., None]


class _Early(threading.local):
    active = False


_early = _Early()


@contextmanager
def early_launches() -> Iterator[None]:
    """Our kernels may start before the one ahead has ended, and then wait for it themselves.

    Such a launch costs more host time, so it is for the recording of a CUDA graph.
    """
    _early.active = True
    try:
        yield
    finally:
        _early.active = False


def static_launcher(
    compiled: Any, types: Iterable[str], device: int, watched: Launcher
) -> Launcher | None:
    """Launches through torch's own launcher, which needs no C compiler. None where it cannot.

    The result takes the number of programs, then arguments of the Triton `types`. torch's launcher
    calls none of Triton's launch hooks, so `watched` takes over while a profiler has set one.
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

    def launch(programs: int, *args: Any) -> None:
        # Each is a chain of hooks, unless the user has assigned a function or None.
        enter, leave = runtime.launch_enter_hook, runtime.launch_exit_hook
        if getattr(enter, "calls", enter) or getattr(leave, "calls", leave):
            watched(programs, *args)
        elif waits and _early.active:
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


def create_stream() -> int:
    """A new stream of the current device, which does not wait for the default one."""
    handle = ctypes.c_void_p()
    if error := _driver().cuStreamCreate(ctypes.byref(handle), _NON_BLOCKING):
        raise RuntimeError(f"cuStreamCreate has failed with error {error}")
    return handle.value or 0


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
