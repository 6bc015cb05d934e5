"""Replays a graph's launches from a CUDA graph, in a way that the caller cannot tell.

A recording holds for one set of sizes and addresses, and is made when a thread meets that set for
the second time. Results are copied out at once. So no recording's memory outlives its replay, and
all on a device share one pool.
"""

from __future__ import annotations

import functools
import threading
from array import array
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from fuserope.compat.cuda_graphs import allocate_workspaces, private_stream, recording, unowned
from fuserope.compat.dispatch import is_watched, mark_written, same_addresses, version_of
from fuserope.conditions import MAX_ALIGNMENT, alignment
from fuserope.ir.remarks import Missed, Reason
from fuserope.ir.sizes import byte_length
from fuserope.report.recording import publish_late
from fuserope.runtime.pool import Pool, pool_of
from fuserope.runtime.results import Results
from fuserope.runtime.spec import RuntimeSpec

Run = Callable[..., Any]

MAX_RECORDINGS = 32
MAX_SIGHTINGS = 1024
PATIENCE = 32
"""Once all places are taken, other sizes or addresses must come this often to get one."""
_RECORDING = threading.Lock()


class _Recording:
    def __init__(self, run: Run, args: Sequence[Any], spec: RuntimeSpec, pool: Pool) -> None:
        assert spec.capturing
        count = max(map(len, spec.branches), default=1)
        streams = [private_stream(pool.device, number) for number in range(count)]
        for stream in streams:
            allocate_workspaces(stream)
        if not (others := pool.recordings()):
            pool.renew()
        self.graph, given, before = torch.cuda.CUDAGraph(), list(args), torch.cuda.memory_reserved()
        versions = {place: version_of(args[place]) for place in spec.capturing.written}
        with _RECORDING, recording(self.graph, pool.handle, streams[0]):
            for place in spec.capturing.copied:
                given[place] = _blank_like(args[place])
            returned = run(*given)
        del others  # they have kept the pool alive
        pool.bytes += torch.cuda.memory_reserved() - before
        self.buffers = [(place, unowned(given[place])) for place in spec.capturing.copied]
        self.results = Results(given, returned)
        self.written = [place for place, old in versions.items() if version_of(args[place]) != old]
        """The analysis names all that may be written. Autograd must hear only of those that are."""

    def replay(self, args: Sequence[Any], copies: list[Tensor]) -> Any:
        for place, buffer in self.buffers:
            buffer.copy_(args[place].detach())
        self.graph.replay()
        return self.results(args, copies)


def _alignment(x: Tensor) -> int:
    """No bit of an op on integers depends on it."""
    return alignment(x) if x.is_floating_point() or x.is_complex() else MAX_ALIGNMENT


def _blank_like(x: Tensor) -> Tensor:
    """Not `empty`: with deterministic algorithms on, the graph would fill it with NaN."""
    shift = _alignment(x) % MAX_ALIGNMENT
    memory = torch.UntypedStorage(shift + max(byte_length(x), 0), device=x.device)
    return x.new_empty(0).set_(memory, shift // x.itemsize, x.shape, x.stride())


class Replays:
    """`for_recording` makes the function that is recorded."""

    def __init__(self, run: Run, for_recording: Callable[[], Run], spec: RuntimeSpec) -> None:
        assert spec.capturing
        self.run, self.for_recording = run, functools.cache(for_recording)
        self.runtime, self.spec, self.broken = spec, spec.capturing, False
        self.recordings: OrderedDict[Hashable, _Recording] = OrderedDict()
        self.sightings: dict[Hashable, int] = {}
        self.too_large: set[Hashable] = set()
        """The sizes for which a recording has taken too much memory."""
        self.places = list(range(len(self.spec.bound)))
        self.latest: tuple[list[Any], bytes] = [0] * len(self.places), b""

    def __call__(self, *args: Any) -> Any:
        spec = self.spec
        with torch.cuda.device(spec.device.index):
            if self.broken or is_watched() or torch.cuda.is_current_stream_capturing():
                return self.run(*args)
            key, pool = self._key(args), pool_of(spec.device)
            with pool.lock:
                if found := self.recordings.get(key) or self._record(key, args, pool):
                    self.recordings.move_to_end(key)
                    pool.take_turn()
                    mark_written([args[n] for n in found.written])
                    try:
                        copies = found.results.allocate()
                    except torch.OutOfMemoryError:
                        del found  # the unrecorded run drops it
                    else:
                        return found.replay(args, copies)
        return self.run(*args)

    def _key(self, args: Sequence[Any]) -> tuple[Hashable, ...]:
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

    def _is_due(self, key: Hashable) -> bool:
        """cuBLAS and cuDNN set themselves up for each thread, which a capture does not allow."""
        if len(self.sightings) >= MAX_SIGHTINGS:
            self.sightings.clear()
        mine, full = (hash(key), threading.get_ident()), len(self.recordings) >= MAX_RECORDINGS
        self.sightings[mine] = self.sightings.get(mine, 0) + 1
        return self.sightings[mine] > (PATIENCE if full else 1) and bool(self.sightings.pop(mine))

    def _record(
        self, key: tuple[Hashable, ...], args: Sequence[Any], pool: Pool
    ) -> _Recording | None:
        if key[1:] in self.too_large or not self._is_due(key):
            return None
        pool.owners.add(self)
        try:
            self.recordings[key] = self._recorded(args, pool)
        except torch.OutOfMemoryError:
            pass
        except Exception as error:
            self.broken = True
            cause = str(error.__context__ or error).partition("\n")[0]
            detail = f"this graph runs without a CUDA graph, because recording it failed: {cause}"
            advice = "Look for an op that waits for the device, and move it out."
            publish_late(Missed(self.spec.location, "", Reason.NO_CUDA_GRAPH, "", detail, advice))
            return None
        if key not in self.recordings or pool.is_too_large():
            self.too_large.add(key[1:])
            pool.release()
        elif len(self.recordings) > MAX_RECORDINGS:
            self.recordings.popitem(last=False)
        return self.recordings.get(key)

    def _recorded(self, args: Sequence[Any], pool: Pool) -> _Recording:
        """During a capture, torch cannot give its cached memory back to make room."""
        with suppress(torch.OutOfMemoryError):
            return _Recording(self.for_recording(), args, self.runtime, pool)
        torch.cuda.empty_cache()
        return _Recording(self.for_recording(), args, self.runtime, pool)
