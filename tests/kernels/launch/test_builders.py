"""Workers start only from a real interpreter, and one that hangs does not hold up the compile."""

import os
import signal
import sys
from dataclasses import replace

import pytest
import torch

from fuserope.kernels.launch import builders, pool
from fuserope.kernels.target import Target

from support import spellings
from support.plans import cuda_plan, programs

TARGET = Target("cuda", 90)


@pytest.fixture(autouse=True)
def no_idle_workers():
    pool.end_idle()
    yield
    pool.end_idle()


@pytest.fixture
def started(monkeypatch, tmp_path):
    """The workers that were started. They answer each job at once."""
    pytest.importorskip("triton")
    (script := tmp_path / "worker.py").write_text(
        "import sys\nfor _ in sys.stdin: print(flush=True)"
    )
    processes, spawn = [], pool._spawn
    monkeypatch.setattr(pool.worker, "__file__", str(script))
    monkeypatch.setattr(pool, "_spawn", lambda: processes.append(spawn()) or processes[-1])
    return processes


@pytest.fixture(scope="module")
def program():
    tensors = torch.ones(4, 16, 64), torch.ones(16, 32), torch.ones(16, 32)
    return programs(cuda_plan(spellings.rotate_half, *tensors), TARGET)[0]


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (sys, "frozen", True),
        (sys, "executable", "/opt/app/server"),
        (sys, "executable", None),
        (pool.worker, "__file__", "/opt/app/library.zip/worker.pyc"),
    ],
)
def test_no_worker_starts_in_an_app(owner, name, value, program, started, monkeypatch):
    monkeypatch.setattr(owner, name, value, raising=False)
    with builders.Builders() as batch:
        batch.start(program, TARGET).result()
    assert not started


def test_a_worker_that_hangs_is_killed_with_its_children(program, started, monkeypatch, tmp_path):
    (tmp_path / "worker.py").write_text("import os, time; os.fork(); time.sleep(600)")
    monkeypatch.setattr(builders, "MAX_SECONDS", 0.5)
    with builders.Builders() as batch:
        batch.start(program, TARGET).result(timeout=300)  # ends once no process holds the pipe
        batch.start(replace(program, source="another"), TARGET).result(timeout=300)
    assert [process.returncode for process in started] == [-signal.SIGKILL]


def build(program):
    with builders.Builders() as batch:
        batch.start(program, TARGET).result(timeout=300)


def test_the_next_graph_gets_the_same_worker_unless_that_has_died(program, started):
    build(program)
    build(program)
    (first,) = started
    first.kill()
    first.wait()
    build(program)
    assert [process.poll() for process in started] == [-signal.SIGKILL, None]


def test_an_idle_worker_ends(program, started, monkeypatch):
    monkeypatch.setattr(pool, "IDLE_SECONDS", 0.01)
    build(program)
    assert started[0].wait(timeout=300) == -signal.SIGKILL


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_process_leaves_the_workers_to_its_parent(program, started):
    build(program)
    if not (child := os.fork()):
        pool.end_idle()
        os._exit(len(pool._idle) + builders.triton_key.cache_info().currsize)
    assert os.waitpid(child, 0)[1] == 0 and pool.take() is started[0]
    pool.end(started[0])


@pytest.mark.parametrize(("folder", "count"), [("missing", 2), (".", 0)])
def test_workers_start_ahead_only_with_empty_caches(folder, count, started, monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(builders, "compile_threads", lambda: 3)
    monkeypatch.setattr(builders, "cache_folder", lambda: tmp_path / folder)
    builders.warm_up()
    builders.warm_up()
    assert len(started) == count
