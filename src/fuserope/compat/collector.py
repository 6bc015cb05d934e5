"""Keeps Python's collector of cycles from slowing a compile."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_NEVER = 2**31 - 1


@contextmanager
def without_full_gc() -> Iterator[None]:
    """Defer full garbage collections, which walk every library and free little."""
    before = gc.get_threshold()
    gc.set_threshold(*before[:2], _NEVER)
    try:
        yield
    finally:
        if before[2] != _NEVER:  # or an outer call restores it, perhaps in another thread
            gc.set_threshold(*before)
