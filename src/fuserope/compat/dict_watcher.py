"""Tells in constant time that none of many dicts has changed, with Python 3.12's dict watchers.

Their callback runs in the middle of a change, even while an error is pending, so it is in C.
"""

from __future__ import annotations

import ctypes
import functools
import sys
import sysconfig
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from fuserope.compat.cpp import compiler, library

_SOURCE = """
#include <cstddef>
#include <cstdint>
extern "C" {
void* PyTuple_New(std::ptrdiff_t);
int PyTuple_SetItem(void*, std::ptrdiff_t, void*);
void Py_IncRef(void*);
void Py_DecRef(void*);
void* PyObject_GenericGetDict(void*, void*);
int PyDict_AddWatcher(int (*)(int, void*, void*, void*));
int PyDict_Watch(int, void*);

static int watcher;
static std::uint64_t* changes;
static int count(int, void*, void*, void*) { ++*changes; return 0; }

int start(std::uint64_t* counter) { changes = counter; return watcher = PyDict_AddWatcher(count); }

void watch(void** dicts, std::ptrdiff_t size) {
  for (std::ptrdiff_t i = 0; i < size; i++) PyDict_Watch(watcher, dicts[i]);
}

void* if_unchanged(std::uint64_t seen, void** owners, void** items, std::ptrdiff_t size) {
  void* found = PyTuple_New(size);  // first, since it may collect garbage
  if (!found) return nullptr;
  for (; *owners && seen == *changes; owners += 2) {  // no watcher sees a new __dict__
    void* attributes = PyObject_GenericGetDict(owners[0], nullptr);
    *changes += attributes != owners[1];
    Py_DecRef(attributes);
  }
  for (std::ptrdiff_t i = 0; i < size; i++) {
    void* item = seen == *changes ? items[i] : items[size];
    Py_IncRef(item);
    PyTuple_SetItem(found, i, item);
  }
  return found;
}
}
"""
changes = ctypes.c_uint64()
"""Counts the changes to all dicts that have been watched, and their ends."""


@functools.cache
def _functions() -> ctypes.CDLL | None:
    """None before Python 3.12, without the GIL, without a compiler, and if no watcher is left."""
    if sys.version_info < (3, 12) or sysconfig.get_config_var("Py_GIL_DISABLED") or not compiler():
        return None
    try:
        made = library(_SOURCE, ctypes.PyDLL)
        made.start(ctypes.byref(changes))
    except (OSError, RuntimeError):
        return None
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(changes))  # dicts outlive this module
    made.watch.argtypes, made.watch.restype = (ctypes.c_void_p, ctypes.c_ssize_t), None
    made.if_unchanged.argtypes = ctypes.c_uint64, *[ctypes.c_void_p] * 2, ctypes.c_ssize_t
    made.if_unchanged.restype = ctypes.py_object
    return made


def can_watch() -> bool:
    return _functions() is not None


def watch(dicts: Sequence[dict[Any, Any]]) -> None:
    functions: Any = _functions()
    functions.watch(_addresses(dicts), len(dicts))


def borrowed(
    items: Sequence[object], owners: Sequence[object], seen: int
) -> Callable[[], tuple[Any, ...]]:
    """Gives the `items` of watched dicts while `changes` is still `seen`, and `None`s after that.

    A new `__dict__` of one of the `owners`, which are such items too, counts as a change. Nothing
    is kept alive.
    """
    functions: Any = _functions()
    pairs = _addresses(x for owner in owners for x in (owner, vars(owner)))
    arrays = pairs, _addresses([*items, None])
    return functools.partial(functions.if_unchanged, seen, *arrays, len(items))


def _addresses(objects: Iterable[object]) -> ctypes.Array[ctypes.c_void_p]:
    """With a null pointer at the end."""
    ids = list(map(id, objects))
    return (ctypes.c_void_p * (len(ids) + 1))(*ids)
