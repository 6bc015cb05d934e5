"""Builds a C++ function with the system's compiler, and keeps the library in torch's cache folder.

Inductor's toolchain takes seconds to start, and its settings can turn on inexact arithmetic.
"""

from __future__ import annotations

import ctypes
import functools
import hashlib
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch

from fuserope.compat.caches import cache_folder

MAX_SECONDS = 120
_FLAGS = (
    *("-std=c++17", "-O3", "-fopenmp", "-shared", "-fPIC"),
    *("-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"),
)
_INSTRUCTIONS = {
    "AVX2": ("-mavx2", "-mfma"),
    "AVX512": ("-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mfma"),
}


@functools.cache
def compiler() -> str | None:
    """The path of the one that `CXX` names, or else of a usual one.

    Outside Linux there is none, since a second OpenMP library beside torch's can abort the process.
    """
    if sys.platform != "linux":
        return None
    names = [os.environ["CXX"]] if os.environ.get("CXX") else ["g++", "clang++", "c++"]
    return next(filter(None, map(shutil.which, names)), None)


def build(
    source: str, name: str, *, pointers: int, numbers: int, sizes: int
) -> Callable[..., None]:
    """The function `name`. It takes a count of threads, then so many arguments of each kind.

    Raises `OSError` if the compiler fails.
    """
    function = library(source)[name]
    function.restype = None
    function.argtypes = [
        ctypes.c_int,
        *[ctypes.c_void_p] * pointers,
        *[ctypes.c_double] * numbers,
        *[ctypes.c_int64] * sizes,
    ]
    return function


def library(source: str, load: Callable[[str], ctypes.CDLL] = ctypes.CDLL) -> ctypes.CDLL:
    instructions = _INSTRUCTIONS.get(torch.backends.cpu.get_cpu_capability(), ())
    command = [str(compiler()), *_FLAGS, *instructions, "-x", "c++", "-", "-o"]
    key = hashlib.sha256(repr((platform.machine(), command, source)).encode()).hexdigest()
    if folder := cache_folder():
        with suppress(OSError):
            return load(str(folder / f"{key}.so"))
        folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        file = Path(scratch, f"{key}.so")
        try:
            subprocess.run(
                [*command, file],
                input=source.encode(),
                capture_output=True,
                timeout=MAX_SECONDS,
                check=True,
            )
        except (subprocess.CalledProcessError, subprocess.TimeoutExpired) as error:
            raise OSError(f"{error} {error.stderr!r:.2000}") from None
        return load(str(file.replace(folder / file.name) if folder else file))
