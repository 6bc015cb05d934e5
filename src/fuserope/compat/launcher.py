"""The shortest way from Python to a compiled kernel."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch

_CODES = {"i32": "i", "i64": "l", "fp32": "f", "fp64": "d"}
_SCRATCH = ("global_scratch_size", "profile_scratch_size")
_STATIC = getattr(torch._C, "_StaticCudaLauncher", None)

Launcher = Callable[..., None]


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
    if _STATIC is None or torch.version.hip or any(scratch):
        return None
    codes = "".join("O" if kind[0] == "*" else _CODES[kind] for kind in types) + "O" * len(scratch)
    file = next(path for name, path in compiled.metadata_group.items() if name.endswith(".cubin"))
    warps, shared, unused = metadata.num_warps, metadata.shared, (None,) * len(scratch)
    function, run = _load(file, metadata.name, shared, device), _STATIC._launch_kernel
    stream = torch._C._cuda_getCurrentRawStream

    def launch(programs: int, *args: Any) -> None:
        # Each is a chain of hooks, unless the user has assigned a function or None.
        enter, leave = runtime.launch_enter_hook, runtime.launch_exit_hook
        if getattr(enter, "calls", enter) or getattr(leave, "calls", leave):
            watched(programs, *args)
        else:
            run(function, programs, 1, 1, warps, shared, codes, args + unused, stream(device))

    return launch


@functools.lru_cache(1024)
def _load(file: str, name: str, shared: int, device: int) -> int:
    """The binary is never unloaded, because a captured CUDA graph may still refer to it."""
    assert _STATIC is not None
    return _STATIC._load_kernel(file, name, shared, device)[-3]
