"""Builds Triton kernels for a fixed signature, and launches them with little host time.

Triton's own `kernel[grid](...)` inspects every argument on every call. Here the caller decides the
specialisation once and keeps the result, so a launch is one call into the driver.
"""

from __future__ import annotations

import struct
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from fuserope.compat.caches import finish_triton_key
from fuserope.compat.launcher import static_launcher, with_more_shared_memory
from fuserope.kernels.launch import worker
from fuserope.kernels.target import Target, interpreting

MAX_PROGRAMS = 2**31 - 1

Launch = Callable[..., None]
"""Takes the number of programs, then the kernel's arguments other than its constants."""

# Triton's interpreter and its settings are global state.
_TRITON_LOCK = threading.RLock()
_LOADED: dict[tuple[str, int], Any] = {}


@dataclass(frozen=True)
class Kernel:
    """One specialisation of a `@triton.jit` function. The grid has one axis, the only long one."""

    function: Any
    signature: Mapping[str, str]
    """The Triton type of each run-time argument, in order, such as `*bf16` or `i32`."""
    aligned: frozenset[str]
    """The arguments known to be multiples of 16; for a pointer, of 16 bytes."""
    warps: int
    constants: Mapping[str, Any] = field(default_factory=dict)
    """Arguments that are compiled in. A launch omits those that follow all of `signature`."""
    shared: int = 0
    """The bytes of shared memory that its inline assembly uses, after Triton's own."""
    early: frozenset[str] = frozenset()
    """The pointers that it reads before its wait for the kernel ahead."""

    def compile(self, target: Target) -> Any:
        """Compile for `target`, which needs no GPU."""
        settings = self.signature, self.aligned, self.constants, self.warps, self.shared
        compiled = worker.build(self.function, *settings, target.backend, target.arch)
        return with_more_shared_memory(compiled, self.shared) if self.shared else compiled

    def load(self, device: torch.device) -> Launch:
        """Make the kernel ready to run. A launch needs `device` current, and takes its stream.

        Pointer arguments are tensors. Unless `interpreting()`, their addresses do too, and faster.
        """
        if interpreting():
            return self._interpret
        with torch.cuda.device(device), self.built(Target.of(device)) as compiled:
            return self._launcher(compiled)

    @contextmanager
    def built(self, target: Target) -> Iterator[Any]:
        """Like `compile`, but a damaged entry in Triton's cache is passed over."""
        import triton

        finish_triton_key()
        with _TRITON_LOCK, ExitStack() as stack:
            try:
                compiled = self.compile(target)
            except (OSError, ValueError):
                compiled = None
            if compiled is None or _is_truncated(compiled.kernel):
                stack.enter_context(triton.knobs.cache.scope())
                triton.knobs.cache.dir = stack.enter_context(tempfile.TemporaryDirectory())
                compiled = self.compile(target)
            yield compiled

    def _trailing(self) -> dict[str, Any]:
        names = self.function.arg_names
        last = max(map(names.index, self.signature), default=-1)
        return {name: self.constants[name] for name in names[last + 1 :]}

    def _launcher(self, compiled: Any) -> Launch:
        names = self.function.arg_names
        passed = [position for position, name in enumerate(names) if name in self.signature]
        types = [self.signature[names[position]] for position in passed]
        device = torch.cuda.current_device()

        def by_triton(programs: int, *args: Any) -> None:
            given = {**self.constants, **dict(zip((names[position] for position in passed), args))}
            _loaded(compiled, device)[programs, 1, 1](*map(given.get, names))

        early = [n for n, position in enumerate(passed) if names[position] in self.early]
        launch = static_launcher(compiled, types, device, by_triton, early)
        if launch is None:
            kept, constants = _loaded(compiled, device), self._trailing().values()
            return lambda programs, *args: kept[programs, 1, 1](*args, *constants)
        if passed == list(range(len(passed))):
            return launch
        return lambda programs, *args: launch(programs, *[args[position] for position in passed])

    def _interpret(self, programs: int, *args: Any) -> None:
        import numpy  # Triton's interpreter is written in it

        with _TRITON_LOCK, numpy.errstate(all="ignore"):
            self.function[(programs,)](*args, **self._trailing())


def _loaded(compiled: Any, device: int) -> Any:
    """Load the binary for good. Triton would unload it while a CUDA graph may still launch it."""
    kept = _LOADED.setdefault((compiled.hash, device), compiled)
    kept[1, 1, 1]  # loads the binary
    return kept


def _is_truncated(binary: bytes) -> bool:
    """An ELF file ends with its tables. A driver that is given less of it may crash."""
    if len(binary) < 64:
        return True
    segments, sections = struct.unpack_from("<QQ", binary, 32)
    segment_size, segment_count, section_size, section_count = struct.unpack_from("<4H", binary, 54)
    ends = segments + segment_size * segment_count, sections + section_size * section_count
    return len(binary) < max(ends)


def function_from_source(source: str, name: str) -> Any:
    with _TRITON_LOCK:
        return worker.define(source, name, keeps_text=interpreting())
