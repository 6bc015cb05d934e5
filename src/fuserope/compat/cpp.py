"""Inductor's C++ toolchain, with its cache of built libraries."""

from __future__ import annotations

import ctypes
from collections.abc import Callable


def build(
    source: str, name: str, *, pointers: int, numbers: int = 0, sizes: int
) -> Callable[..., None]:
    """The function `name`. It takes a count of threads, then so many arguments of each kind."""
    from torch._inductor.codecache import CppCodeCache
    from torch._inductor.cpp_builder import is_gcc

    # Inductor writes its own vector code, and so turns GCC's vectoriser off.
    flags = ("-ftree-loop-vectorize", "-fno-math-errno") if is_gcc() else ()
    function = getattr(CppCodeCache.load(source, extra_flags=flags), name)
    function.restype = None
    function.argtypes = [
        ctypes.c_int,
        *[ctypes.c_void_p] * pointers,
        *[ctypes.c_double] * numbers,
        *[ctypes.c_int64] * sizes,
    ]
    return function
