"""torch's cache folder and compile settings."""

from __future__ import annotations

import functools
import hashlib
import os
import sys
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path

import torch


@functools.cache
def source_digest() -> str:
    """A hash of this package's code. It is in every cache key, so no stale result is run."""
    digest, root = hashlib.sha256(), Path(__file__).parents[1]
    for path in (sources := sorted(root.rglob("*.py")) or sorted(root.rglob("*.pyc"))):
        digest.update(path.read_bytes())
    if not sources:  # the code is inside an archive, or a frozen app
        for path in filter(Path.is_file, (*root.parents, Path(sys.executable or ""))):
            digest.update(repr((path.stat().st_size, path.stat().st_mtime_ns)).encode())
    return digest.hexdigest()


def cache_folder() -> Path | None:
    """Our folder in torch's cache. None if the user has turned torch's caches off."""
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    if torch.compiler.config.force_disable_caches:
        return None
    return Path(os.environ.get("TORCHINDUCTOR_CACHE_DIR") or default_cache_dir(), "fuserope")


@functools.cache
def triton_key() -> Future[str]:
    """Triton hashes its library of some 400 MB before it first looks into its cache.

    A call begins that in another thread.
    """
    from triton.runtime import cache

    return ThreadPoolExecutor(1).submit(cache.triton_key)


def finish_triton_key() -> None:
    """Waits for a hash that has begun, since Triton would start it over."""
    if triton_key.cache_info().currsize:
        wait([triton_key()])


if sys.platform != "win32":  # a forked process lacks the thread
    os.register_at_fork(after_in_child=triton_key.cache_clear)


def compile_threads() -> int:
    from torch._inductor import config

    return int(config.compile_threads or config.decide_compile_threads())
