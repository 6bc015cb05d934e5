"""Replays a graph's launches from a CUDA graph, in a way that the caller cannot tell.

A recording holds for one set of sizes and addresses, and is made when a thread meets that set for
the second time. Results are copied out at once. So no recording's memory outlives its replay, and
all on a device share one pool.
"""

from __future__ import annotations

import functools
import threading
import weakref
from array import array
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from fuserope.compat.cuda_graphs import recording, unowned
from fuserope.compat.dispatch import is_watched, same_addresses
from fuserope.ir.remarks import Missed, Reason
from fuserope.ir.sizes import byte_length
from fuserope.report.recording import publish_late
from fuserope.runtime.results import Results
from fuserope.runtime.spec import CudaGraphSpec

Run = Callable[..., Any]

MAX_RECORDINGS = 32
MAX_SIGHTINGS = 1024
PATIENCE = 32
"""Once all places are taken, other sizes or addresses must come this often to get one."""
ALIGNMENT = 256
"""cuBLAS and ATen pick their kernels by an address's alignment, up to this."""


class _Pool:
    """Its recordings overwrite each other's memory, so one replay ends before the next begins."""

    def __init__(self, device: torch.device) -> None:
        self.lock, self.users = threading.RLock(), weakref.WeakSet[Any]()
        self.handle: Any = None
        self.recorder = torch.cuda.Stream(device)
        self.latest = torch.cuda.current_stream(device)

    def take_turn(self) -> None:
        if (stream := torch.cuda.current_stream()) != self.latest:
            stream.wait_stream(self.latest)
            self.latest = stream


_pool = functools.cache(_Pool)
_RECORDING = threading.Lock()


class _Recording:
    def __init__(self, run: Run, args: Sequence[Any], spec: CudaGraphSpec, pool: _Pool) -> None:
        others = list(pool.users)  # they keep the pool alive meanwhile
        pool.handle = pool.handle if others else torch.cuda.graph_pool_handle()
        self.graph, given = torch.cuda.CUDAGraph(), list(args)
        with _RECORDING, recording(self.graph, pool.handle, pool.recorder):
            for place in spec.copied:
                given[place] = _blank_like(args[place])
            returned = run(*given)
        self.buffers = [(place, unowned(given[place])) for place in spec.copied]
        self.results = Results(given, returned)
        pool.users.add(self)

    def replay(self, args: Sequence[Any]) -> Any:
        for place, buffer in self.buffers:
            buffer.copy_(args[place].detach())
        self.graph.replay()
        return self.results(args)


def _alignment(x: Tensor) -> int:
    address = x.data_ptr() | ALIGNMENT if x.is_floating_point() or x.is_complex() else ALIGNMENT
    return address & -address


def _blank_like(x: Tensor) -> Tensor:
    shift = _alignment(x) % ALIGNMENT // x.itemsize
    memory = x.new_empty(shift + max(byte_length(x), 0) // x.itemsize)
    return memory.as_strided(x.shape, x.stride(), shift)


class Replays:
    """`for_recording` makes the function that is recorded."""

    def __init__(self, run: Run, for_recording: Callable[[], Run], spec: CudaGraphSpec) -> None:
        self.run, self.for_recording = run, functools.cache(for_recording)
        self.spec, self.broken = spec, False
        self.recordings: OrderedDict[Hashable, _Recording] = OrderedDict()
        self.sightings: dict[Hashable, int] = {}
        self.places = list(range(len(spec.bound)))
        self.latest: tuple[list[Any], bytes] = [0] * len(spec.bound), b""

    def __call__(self, *args: Any) -> Any:
        spec = self.spec
        with torch.cuda.device(spec.device.index):
            if self.broken or is_watched() or torch.cuda.is_current_stream_capturing():
                return self.run(*args)
            key, pool = self._key(args), _pool(spec.device)
            with pool.lock:
                if found := self.recordings.get(key) or self._record(key, args, pool):
                    self.recordings.move_to_end(key)
                    pool.take_turn()
                    torch.autograd.graph.increment_version([args[n] for n in spec.written])
                    return found.replay(args)
        return self.run(*args)

    def _key(self, args: Sequence[Any]) -> Hashable:
        spec, pick = self.spec, args.__getitem__
        return (
            self._addresses(list(map(pick, spec.bound))),
            *map(_alignment, map(pick, spec.copied)),
            *map(repr, map(pick, spec.numbers)),
            *(repr(args[place].item()) for place in spec.on_host),
            torch.is_inference_mode_enabled(),
        )

    def _addresses(self, tensors: list[Any]) -> bytes:
        """There are hundreds, which seldom change. Bytes keep their hash."""
        latest = self.latest
        if not same_addresses(tensors, latest[0], self.places):
            found = list(map(Tensor.data_ptr, tensors))
            self.latest = latest = found, array("Q", found).tobytes()
        return latest[1]

    def _record(self, key: Hashable, args: Sequence[Any], pool: _Pool) -> _Recording | None:
        """cuBLAS and cuDNN set themselves up for each thread, which a capture does not allow."""
        if len(self.sightings) >= MAX_SIGHTINGS:
            self.sightings.clear()
        mine, full = (hash(key), threading.get_ident()), len(self.recordings) >= MAX_RECORDINGS
        self.sightings[mine] = self.sightings.get(mine, 0) + 1
        if self.sightings[mine] <= (PATIENCE if full else 1):
            return None
        del self.sightings[mine]
        try:
            made = _Recording(self.for_recording(), args, self.spec, pool)
        except Exception as error:
            self.broken = True
            cause = str(error.__context__ or error).partition("\n")[0]
            detail = f"this graph runs without a CUDA graph, because recording it failed: {cause}"
            advice = "Look for an op that waits for the device, and move it out."
            publish_late(Missed(self.spec.location, "", Reason.NO_CUDA_GRAPH, "", detail, advice))
            return None
        self.recordings[key] = made
        if full:
            self.recordings.popitem(last=False)
        return made
