"""The memory that all CUDA graphs of a device share, and its bound."""

from __future__ import annotations

import functools
import threading
import weakref
from typing import Any

import torch

from fuserope.compat.cuda_graphs import stream_handle

MAX_SHARE = 1 / 4
"""Of the memory that no tensor uses. Code outside our calls cannot make the pool give way."""


class Pool:
    """Its recordings overwrite each other's memory, so one replay ends before the next begins."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.lock = device, threading.RLock()
        self.owners = weakref.WeakSet[Any]()
        """Each has a dict of `recordings`."""
        self.handle: Any = None
        self.bytes = 0
        self.latest = torch.cuda.current_stream(device)

    def recordings(self) -> list[Any]:
        return [made for owner in self.owners for made in owner.recordings.values()]

    def renew(self) -> None:
        """torch releases a pool with its last graph."""
        self.handle, self.bytes = torch.cuda.graph_pool_handle(), 0

    def take_turn(self) -> None:
        if stream_handle(self.device) != self.latest.cuda_stream:
            (stream := torch.cuda.current_stream()).wait_stream(self.latest)
            self.latest = stream

    def is_too_large(self) -> bool:
        free, total = torch.cuda.mem_get_info(self.device)
        allowed = total * torch.cuda.get_per_process_memory_fraction(self.device)
        ours = min(free + torch.cuda.memory_reserved(self.device), allowed)
        return self.bytes > MAX_SHARE * (ours - torch.cuda.memory_allocated(self.device))

    def release(self) -> bool:
        """Drop all recordings, so that the allocator can free them. False if there were none."""
        with self.lock:
            held = bool(self.recordings())
            for owner in self.owners:
                owner.recordings.clear()
            return held


pool_of = functools.cache(Pool)
