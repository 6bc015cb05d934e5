"""Worker processes compile kernels into Triton's disk cache, ahead of their use."""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import torch

from fuserope.compat.caches import compile_threads, triton_key
from fuserope.kernels.codegen.code import Program
from fuserope.kernels.launch import worker
from fuserope.kernels.launch.executable import signature_of
from fuserope.kernels.target import HAS_TRITON, Target

MAX_WORKERS = 16
MAX_SECONDS = 60
"""For one kernel. Once a worker has run out of time, no further build is started."""


def has_threads() -> bool:
    """Whether Python's pools still take work. They stop with the main thread; a server may not."""
    return threading.main_thread().is_alive()


def _can_spawn() -> bool:
    """Whether `sys.executable` can run a worker. In a frozen or embedding app it cannot."""
    is_python = Path(sys.executable or "").name.lower().startswith("python")
    return is_python and not getattr(sys, "frozen", False) and Path(worker.__file__).is_file()


def warm_up() -> None:
    """Starts to compute Triton's cache key, which the first kernel would have to wait for."""
    if HAS_TRITON and torch.cuda.is_initialized() and has_threads():
        triton_key()


class Builders(ExitStack):
    """A pool of workers. What it fails to build is built in this process, when it is needed."""

    def __init__(self) -> None:
        super().__init__()
        self.count = min(compile_threads(), MAX_WORKERS)
        self._threads = ThreadPoolExecutor(self.count)
        self._processes: dict[int, subprocess.Popen[str]] = {}
        self._builds: dict[str, Future[None]] = {}
        self._working = _can_spawn()
        self.callback(self._stop)

    def start(self, program: Program, target: Target) -> Future[None]:
        """Start a build. Its future ends when the kernel is cached, or the pool has given up."""
        if program.source not in self._builds:
            signature, aligned = signature_of(program)
            settings = signature, sorted(aligned), dict[str, int](), program.warps
            job = json.dumps([program.source, program.name, *settings, target.backend, target.arch])
            self._builds[program.source] = self._threads.submit(self._build, job)
        return self._builds[program.source]

    def _build(self, job: str) -> None:
        if not self._working:
            return
        thread = threading.get_ident()
        with suppress(OSError), ExitStack() as stack:
            if thread not in self._processes or self._processes[thread].poll() is not None:
                self._processes[thread] = _spawn()
            process = self._processes[thread]
            assert process.stdin and process.stdout
            timer = threading.Timer(MAX_SECONDS, self._give_up, [process])
            timer.start()
            stack.callback(timer.cancel)
            print(job, file=process.stdin, flush=True)
            process.stdout.readline()

    def _give_up(self, process: subprocess.Popen[str]) -> None:
        """Kills the worker, and its children, which may hold its pipes open."""
        self._working = False
        if sys.platform != "win32" and process.returncode is None:
            with suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
        process.kill()

    def _stop(self) -> None:
        self._working = False
        for process in list(self._processes.values()):
            self._give_up(process)
        self._threads.shutdown(cancel_futures=True)
        for process in self._processes.values():  # one may have been starting just then
            self._give_up(process)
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
        start_new_session=True,
    )
