"""The CUDA graphs of one compiled graph, and the rule for which calls get one.

Recording costs a few calls' time, so it must be likely that the call comes again.
"""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Hashable, Iterable
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")

MAX_RECORDINGS = 32
MAX_SIGHTINGS = 1024
NEAR = 8
"""Once more sizes have come than can be kept, one must come again within so many calls."""
STREAK = 4
"""After so many replays in a row, as for the steps of a request, new addresses will stay too."""
TOO_LARGE = "a recording for these sizes takes too much memory"


class Key(NamedTuple):
    sizes: Hashable
    """With all else that picks a kernel."""
    addresses: bytes


class Recordings(Generic[T]):
    """A bounded cache, which drops the least recently used."""

    def __init__(self) -> None:
        self._made: OrderedDict[Key, tuple[T, int]] = OrderedDict()
        """Each with the number of the call that last used it."""
        self._seen: dict[Hashable, int] = {}
        """The number of the last call with a key, or with sizes in a thread."""
        self._sizes: set[Hashable] = set()
        self._calls, self._streak = 0, 0
        self._latest: Key | None = None
        self._previous_streak = 0
        self.too_large: set[Hashable] = set()
        """The sizes for which a recording has taken too much memory."""

    def values(self) -> Iterable[T]:
        return (made for made, _ in self._made.values())

    def clear(self) -> None:
        self._made.clear()

    def find(self, key: Key) -> T | None:
        """Count a call, and return its recording if it has one."""
        self._calls += 1
        if key != self._latest:
            self._latest, self._previous_streak, self._streak = key, self._streak, 0
        if not (found := self._made.get(key)):
            return None
        self._streak += 1
        self.add(key, found[0])
        return found[0]

    def add(self, key: Key, recording: T) -> None:
        self._made[key] = recording, self._calls
        self._made.move_to_end(key)
        if len(self._made) > MAX_RECORDINGS:
            self._made.popitem(last=False)

    def refusal(self, key: Key) -> str | None:
        """Why the call that `find` has just missed should not be recorded. None if it should."""
        if len(self._seen) >= MAX_SIGHTINGS:
            self._seen.clear()
        if len(self._sizes) <= MAX_RECORDINGS:
            self._sizes.add(key.sizes)
        mine = key.sizes, threading.get_ident()
        sizes_seen, key_seen = self._seen.get(mine), self._seen.get(key)
        self._seen[mine] = self._seen[key] = self._calls
        if key.sizes in self.too_large:
            return TOO_LARGE
        if not sizes_seen:  # cuBLAS and cuDNN set themselves up for each thread, outside a capture
            return "it is the first call with these sizes"
        if self._previous_streak >= STREAK:
            return None
        if len(self._sizes) > MAX_RECORDINGS and self._calls - sizes_seen > NEAR:
            return "its sizes change from call to call"
        if not key_seen:
            return "a weight or a tensor that it writes is at a new address"
        if len(self._made) >= MAX_RECORDINGS and next(iter(self._made.values()))[1] > key_seen:
            return f"all {MAX_RECORDINGS} recordings are in use"
        return None
