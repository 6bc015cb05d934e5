"""Starts the processes that compile kernels, and keeps them for the next graph."""

from __future__ import annotations

import atexit
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

from fuserope.compat.caches import triton_key
from fuserope.kernels.launch import worker

IDLE_SECONDS = 20
"""A model with graph breaks or compiled blocks brings its next graph sooner than this."""

_idle: dict[subprocess.Popen[str], threading.Timer] = {}


def can_spawn() -> bool:
    """Whether `sys.executable` can run a worker. In a frozen or embedding app it cannot."""
    is_python = Path(sys.executable or "").name.lower().startswith("python")
    return is_python and not getattr(sys, "frozen", False) and Path(worker.__file__).is_file()


def start_ahead(count: int) -> None:
    """Has `count` workers import and hash Triton while they have nothing to build."""
    with suppress(OSError):
        for _ in range(count - len(_idle)):
            keep(_spawn())


def take() -> subprocess.Popen[str]:
    """A worker, which the caller must `keep` or `end`."""
    for process in list(_idle):
        if _claim(process):
            if process.poll() is None:
                return process
            end(process)
    return _spawn()


def keep(process: subprocess.Popen[str]) -> None:
    _idle[process] = timer = threading.Timer(IDLE_SECONDS, _retire, [process])
    timer.daemon = True
    timer.start()


def kill(process: subprocess.Popen[str]) -> None:
    """With its children, which may hold its pipes open."""
    if sys.platform != "win32" and process.returncode is None:
        with suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
    process.kill()


def end(process: subprocess.Popen[str]) -> None:
    kill(process)
    with suppress(OSError):
        process.communicate()


@atexit.register
def end_idle() -> None:
    for process in list(_idle):
        _retire(process)


def _claim(process: subprocess.Popen[str]) -> bool:
    """Of the threads that want an idle worker, one gets it."""
    if timer := _idle.pop(process, None):
        timer.cancel()
    return bool(timer)


def _retire(process: subprocess.Popen[str]) -> None:
    if _claim(process):
        end(process)


def _spawn() -> subprocess.Popen[str]:
    known = [key.result()] if (key := triton_key()).done() else []
    return subprocess.Popen(
        [sys.executable, worker.__file__, *known],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        text=True,
        start_new_session=True,
    )


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_idle.clear)
