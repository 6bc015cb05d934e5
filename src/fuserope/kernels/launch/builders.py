"""Worker processes compile kernels into Triton's disk cache, ahead of their use."""

from __future__ import annotations

import json
import subprocess
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress

import torch

from fuserope.compat.caches import cache_folder, compile_threads, triton_key
from fuserope.kernels.codegen.code import Program
from fuserope.kernels.launch import pool
from fuserope.kernels.launch.executable import signature_of
from fuserope.kernels.target import HAS_TRITON, Target

MAX_WORKERS = 16
AHEAD = 8
"""About as many kernels as a transformer block has."""
MAX_SECONDS = 60
"""For one kernel. Once a worker has run out of time, no further build is started."""


def has_threads() -> bool:
    """Whether Python's pools still take work. They stop with the main thread; a server may not."""
    return threading.main_thread().is_alive()


def hash_triton() -> bool:
    """Starts on Triton's cache key if a GPU is in use, and returns whether one is."""
    if in_use := HAS_TRITON and torch.cuda.is_initialized() and has_threads():
        triton_key()
    return in_use


def warm_up() -> None:
    """Starts what the first kernel would wait for. Workers are needed only with empty caches."""
    if hash_triton() and pool.can_spawn() and not ((kept := cache_folder()) and kept.exists()):
        pool.start_ahead(min(compile_threads() - 1, AHEAD))


class Builders(ExitStack):
    """Hands kernels to workers. What they fail to build is built in this process, when needed."""

    def __init__(self) -> None:
        super().__init__()
        self._threads = ThreadPoolExecutor(min(compile_threads(), MAX_WORKERS))
        self._busy: set[subprocess.Popen[str]] = set()
        self._builds: dict[str, Future[None]] = {}
        self._working = pool.can_spawn()
        self.callback(self._stop)

    def start(self, program: Program, target: Target) -> Future[None]:
        """Start a build. Its future ends when the kernel is cached, or the pool has given up."""
        import triton

        if program.source not in self._builds:
            signature, aligned = signature_of(program)
            settings = signature, sorted(aligned), dict[str, int](), program.warps, program.shared
            kernel = program.source, program.name, *settings, target.backend, target.arch
            job = json.dumps([triton.knobs.cache.dir, *kernel])
            self._builds[program.source] = self._threads.submit(self._build, job)
        return self._builds[program.source]

    def _build(self, job: str) -> None:
        if not self._working:
            return
        with suppress(OSError):
            self._busy.add(process := pool.take())
            timer, built = threading.Timer(MAX_SECONDS, self._give_up, [process]), False
            timer.start()
            try:
                assert process.stdin and process.stdout
                print(job, file=process.stdin, flush=True)
                built = self._working and bool(process.stdout.readline())
            finally:
                timer.cancel()
                self._busy.remove(process)
                (pool.keep if built else pool.end)(process)

    def _give_up(self, process: subprocess.Popen[str]) -> None:
        self._working = False
        pool.kill(process)

    def _stop(self) -> None:
        self._working = False
        for process in list(self._busy):
            pool.kill(process)
        self._threads.shutdown(cancel_futures=True)
