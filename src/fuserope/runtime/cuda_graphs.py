"""Replays a graph's launches from a CUDA graph, in a way that the caller cannot tell.

A recording holds for one set of sizes and addresses. Results are copied out at once. So no
recording's memory outlives its replay, and all on a device share one pool.
"""

from __future__ import annotations

import functools
import threading
from array import array
from collections.abc import Callable, Sequence
from contextlib import suppress
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from fuserope.compat.autograd import in_dual_level
from fuserope.compat.cuda_graphs import (
    allocate_workspaces,
    copier,
    private_stream,
    recording,
    unowned,
)
from fuserope.compat.dispatch import current_index, is_watched, same_addresses, version_of
from fuserope.compat.launcher import early_launches
from fuserope.compat.value_guards import is_capturing
from fuserope.conditions import MAX_ALIGNMENT, alignment
from fuserope.ir.remarks import Missed, Reason
from fuserope.ir.sizes import byte_length
from fuserope.report.recording import count_call, publish_late
from fuserope.runtime.overlaps import OVERLAP, Spans, overlap_test
from fuserope.runtime.pool import Pool, pool_of
from fuserope.runtime.recordings import TOO_LARGE, Key, Recordings
from fuserope.runtime.results import Results
from fuserope.runtime.spec import RuntimeSpec
from fuserope.runtime.user_code import MAX_SETBACKS, UserCode

Run = Callable[..., Any]

_RECORDING = threading.Lock()
_WATCHED = "the Python code of a custom op or a subclass is being checked"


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
            read = {*spec.capturing.bound, *spec.capturing.copied} - {*spec.capturing.written}
            constants = Spans.of([given[place] for place in read])
            with early_launches(lambda address: constants.meet(address, 1)):
                returned = run(*given[: len(given) - len(spec.capturing.parts)])
        del others  # they have kept the pool alive
        pool.bytes += torch.cuda.memory_reserved() - before
        self.buffers = [(n, copier(given[n]), unowned(given[n])) for n in spec.capturing.copied]
        self.results = Results(given, returned, spec.capturing.counters)
        self.written = [place for place, old in versions.items() if version_of(args[place]) != old]
        """The analysis names all that may be written. Autograd must hear only of those that are."""
        plain = set(spec.capturing.written).intersection(spec.capturing.bound)
        self.writes = Spans.of([args[place] for place in plain])
        self.lengths = [(place, byte_length(args[place])) for place in spec.capturing.copied]

    def writes_to_a_copied(self, args: Sequence[Any]) -> bool:
        """The others lie where they did, so they overlap no more than when it was recorded."""
        return any(self.writes.meet(args[place].data_ptr(), n) for place, n in self.lengths)

    def replay(self, args: Sequence[Any], copies: list[Tensor]) -> Any:
        for place, copy, buffer in self.buffers:
            copy(buffer, args[place])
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
    """`run` serves the calls that do not replay, and guards them. `for_recording` makes the
    function that is recorded."""

    def __init__(
        self,
        run: Run,
        for_recording: Callable[[], Run],
        spec: RuntimeSpec,
        user_code: UserCode | None = None,
    ) -> None:
        assert spec.capturing
        self.user_code = user_code
        self.parts = [(place, attrgetter(name)) for place, name in spec.capturing.parts]
        self.run, self.for_recording = run, functools.cache(for_recording)
        self.runtime, self.spec, self.broken = spec, spec.capturing, ""
        self.recordings, self.overlaps = Recordings[_Recording](), overlap_test(spec.inputs or ())
        self.bound, self.current_index = list(self.spec.bound), current_index(self.spec.device)
        self.latest: tuple[list[Any], bytes, bytes] = [], b"", b""
        """The addresses in the last call: by position, packed, and their alignments."""

    def __call__(self, *args: Any) -> Any:
        if self.current_index() != self.spec.device.index:
            with torch.cuda.device(self.spec.device):
                return self(*args)
        if not (why_not := self._why_never()):
            given = [*args, *[part(args[place]) for place, part in self.parts]]
            with (pool := pool_of(self.spec.device)).lock:
                why_not, results = self._replay(key := self._key(given), given, pool)
        count_call(self.spec.location, why_not)
        if why_not is _WATCHED and self.user_code:
            return self.user_code.run_watched(key.sizes, args)
        return self.run(*args) if why_not else results

    def _why_never(self) -> str | None:
        if self.user_code and self.user_code.setbacks >= MAX_SETBACKS and not self.broken:
            self._give_up(self.user_code.problem, "Keep no Python state in that code.")
        if self.broken:
            return self.broken
        if is_watched() or in_dual_level():
            return "a dispatch mode, a transform or forward-mode AD is on"
        return "another CUDA graph is being captured" if is_capturing() else None

    def _replay(self, key: Key, args: Sequence[Any], pool: Pool) -> tuple[str | None, Any]:
        """Why it cannot replay, or else the results."""
        found = self.recordings.find(key) or self._record(key, args, pool)
        if isinstance(found, str):
            return found, None
        if found.writes_to_a_copied(args):
            return OVERLAP, None
        pool.take_turn()
        torch.autograd.graph.increment_version([args[n] for n in found.written])
        try:
            copies = found.results.allocate()
        except torch.OutOfMemoryError:  # the unrecorded run drops the recordings
            return "there is no memory for a copy of its results", None
        return None, found.replay(args, copies)

    def _key(self, args: list[Any]) -> Key:
        spec, pick = self.spec, args.__getitem__
        _, addresses, alignments = self._addresses(args)
        sizes = (
            alignments,
            *map(_alignment, map(pick, spec.copied)),
            *map(repr, map(pick, spec.numbers)),
            *[repr(args[place].item()) for place in spec.on_host],
            torch.is_inference_mode_enabled(),
            self.user_code and self.user_code.version(),
        )
        return Key(sizes, addresses)

    def _addresses(self, args: list[Any]) -> tuple[list[Any], bytes, bytes]:
        """There are hundreds, which seldom change. Bytes keep their hash."""
        latest = self.latest
        if not (latest[0] and same_addresses(args, latest[0], self.bound)):
            found = {place: args[place].data_ptr() for place in self.bound}
            remainders = bytes(address % MAX_ALIGNMENT for address in found.values())
            by_place = list(map(found.get, range(len(args))))
            self.latest = latest = by_place, array("Q", found.values()).tobytes(), remainders
        return latest

    def _record(self, key: Key, args: Sequence[Any], pool: Pool) -> _Recording | str:
        """A new recording, or why there is none."""
        if why_not := self.recordings.refusal(key):
            return why_not
        if self.overlaps(args):
            return OVERLAP
        if self.user_code and key.sizes not in self.user_code.cleared:
            return _WATCHED
        pool.owners.add(self)
        try:
            self.recordings.add(key, made := self._recorded(args, pool))
        except torch.OutOfMemoryError:
            made = None
        except Exception as error:
            cause = str(error.__context__ or error).partition("\n")[0]
            advice = "Look for an op that waits for the device, and move it out."
            return self._give_up(f"recording it failed: {cause}", advice)
        if made and not pool.is_too_large():
            return made
        self.recordings.too_large.add(key.sizes)
        pool.release()
        return TOO_LARGE

    def _give_up(self, why: str, advice: str) -> str:
        self.broken, detail = why, f"this graph runs without a CUDA graph, because {why}"
        publish_late(Missed(self.spec.location, "", Reason.NO_CUDA_GRAPH, "", detail, advice))
        return why

    def _recorded(self, args: Sequence[Any], pool: Pool) -> _Recording:
        """During a capture, torch cannot give its cached memory back to make room."""
        with suppress(torch.OutOfMemoryError):
            return _Recording(self.for_recording(), args, self.runtime, pool)
        torch.cuda.empty_cache()
        return _Recording(self.for_recording(), args, self.runtime, pool)
