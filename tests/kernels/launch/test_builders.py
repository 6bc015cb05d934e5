"""Workers start only from a real interpreter, and one that hangs does not hold up the compile."""

import signal
import sys
from dataclasses import replace

import pytest
import torch

from fuserope.kernels.launch import builders
from fuserope.kernels.target import Target

from support import spellings
from support.plans import cuda_plan, programs

TARGET = Target("cuda", 90)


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
        (builders.worker, "__file__", "/opt/app/library.zip/worker.pyc"),
    ],
)
def test_no_worker_starts_in_an_app(owner, name, value, program, monkeypatch):
    started = []
    monkeypatch.setattr(builders, "_spawn", lambda: started.append(1))
    monkeypatch.setattr(owner, name, value, raising=False)
    with builders.Builders() as pool:
        pool.start(program, TARGET).result()
    assert not started


def test_a_worker_that_hangs_is_killed_with_its_children(program, monkeypatch, tmp_path):
    pytest.importorskip("triton")
    (script := tmp_path / "worker.py").write_text("import os, time; os.fork(); time.sleep(600)")
    started, spawn = [], builders._spawn
    monkeypatch.setattr(builders.worker, "__file__", str(script))
    monkeypatch.setattr(builders, "MAX_SECONDS", 0.5)
    monkeypatch.setattr(builders, "_spawn", lambda: started.append(spawn()) or started[-1])
    with builders.Builders() as pool:
        pool.start(program, TARGET).result(timeout=300)  # ends once no process holds the pipe
        pool.start(replace(program, source="another"), TARGET).result(timeout=300)
    assert [process.returncode for process in started] == [-signal.SIGKILL]
