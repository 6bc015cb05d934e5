"""Inductor's C++ toolchain, with its cache of built libraries."""

from __future__ import annotations

import ctypes


def build(source: str) -> ctypes.CDLL:
    from torch._inductor.codecache import CppCodeCache
    from torch._inductor.cpp_builder import is_gcc

    # Inductor writes its own vector code, and so turns GCC's vectoriser off.
    flags = ("-ftree-loop-vectorize", "-fno-math-errno") if is_gcc() else ()
    return CppCodeCache.load(source, extra_flags=flags)
