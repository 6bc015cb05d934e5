"""torch's cache folder and compile settings, and what else decides the bits of ATen's kernels."""

from __future__ import annotations

import functools
import hashlib
import importlib.util
import os
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import torch

_KERNEL_PACKAGES = "cutlass", "tvm_ffi"
"""With these installed, torch replaces some of ATen's kernels."""
_KERNEL_SWITCHES = (
    "PYTORCH_SUM",
    "TORCH_DISABLE_NATIVE",
    "PYTORCH_JIT",
    "TRITON_LIBDEVICE",
    "TRITON_PTXAS",
)


@functools.cache
def source_digest() -> str:
    """Keys every cache by this package's code, so that an upgrade never runs a stale result."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def cache_folder() -> Path | None:
    """None if the user has turned torch's caches off."""
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    if torch.compiler.config.force_disable_caches:
        return None
    return Path(os.environ.get("TORCHINDUCTOR_CACHE_DIR") or default_cache_dir(), "fuserope")


@functools.cache
def triton_key() -> Future[str]:
    """Triton hashes its library of some 400 MB before it first looks into its cache.

    A call begins that in another thread. Never wait for it: a forked process lacks that thread.
    """
    from torch._inductor.runtime import triton_compat

    return ThreadPoolExecutor(1).submit(triton_compat.triton_key)


def compile_threads() -> int:
    from torch._inductor import config

    return int(config.compile_threads or config.decide_compile_threads())


@functools.cache
def surroundings(device: torch.device) -> str:
    import triton

    gpu = torch.cuda.get_device_properties(device)
    versions = source_digest(), torch.__version__, torch.version.git_version, triton.__version__
    packages = [bool(importlib.util.find_spec(name)) for name in _KERNEL_PACKAGES]
    switches = sorted(item for item in os.environ.items() if item[0].startswith(_KERNEL_SWITCHES))
    return repr((*versions, gpu.name, gpu.multi_processor_count, packages, switches))
