"""Builds kernels ahead of their use, in other processes. They meet this one in Triton's cache."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress

import torch

from fuserope.compat.caches import compile_threads, triton_key
from fuserope.kernels.codegen.code import Program
from fuserope.kernels.launch import worker
from fuserope.kernels.launch.executable import signature_of
from fuserope.kernels.target import HAS_TRITON, Target

MAX_WORKERS = 16


def has_threads() -> bool:
    """Python's pools take no work once the main thread has ended, though a server may go on."""
    return threading.main_thread().is_alive()


def warm_up() -> None:
    """Begins what the first kernel would wait for, even if Triton's cache has it."""
    if HAS_TRITON and torch.cuda.is_initialized() and has_threads():
        triton_key()


class Builders(ExitStack):
    """A build that fails here is simply done again where the kernel is needed, and raises there."""

    def __init__(self) -> None:
        super().__init__()
        self.count = min(compile_threads(), MAX_WORKERS)
        self._threads = ThreadPoolExecutor(self.count)
        self._processes: dict[int, subprocess.Popen[str]] = {}
        self._builds: dict[str, Future[None]] = {}
        self.callback(self._stop)

    def start(self, program: Program, target: Target) -> Future[None]:
        if program.source not in self._builds:
            signature, aligned = signature_of(program)
            settings = signature, sorted(aligned), dict[str, int](), program.warps
            job = json.dumps([program.source, program.name, *settings, target.backend, target.arch])
            self._builds[program.source] = self._threads.submit(self._build, job)
        return self._builds[program.source]

    def _build(self, job: str) -> None:
        thread = threading.get_ident()
        with suppress(OSError):
            if thread not in self._processes or self._processes[thread].poll() is not None:
                self._processes[thread] = _spawn()
            process = self._processes[thread]
            assert process.stdin and process.stdout
            print(job, file=process.stdin, flush=True)
            process.stdout.readline()

    def _stop(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        for process in self._processes.values():
            process.kill()
            with suppress(OSError):
                process.communicate()


def _spawn() -> subprocess.Popen[str]:
    import triton

    settings = {"PYTHONPATH": os.pathsep.join(sys.path), "TRITON_CACHE_DIR": triton.knobs.cache.dir}
    known = [key.result()] if (key := triton_key()).done() else []
    return subprocess.Popen(
        [sys.executable, worker.__file__, *known],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | settings,
        text=True,
    )
