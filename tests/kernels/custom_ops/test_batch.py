"""Kernels are built side by side and checked at the end, and verdicts outlive the process."""

import logging
import subprocess
import sys
from concurrent.futures import Future

import pytest
import torch

from fuserope.compat.caches import triton_key
from fuserope.kernels.custom_ops import batch
from fuserope.kernels.custom_ops.runner import Runner
from fuserope.kernels.exact import verify
from fuserope.kernels.launch import builders, pool
from fuserope.kernels.launch.executable import kernel_of
from fuserope.kernels.target import Target
from fuserope.testing import assert_fuses, assert_glue, assert_refuses

from support.plans import programs, runner_of
from support.programs import rope
from support.variants import forget_verdicts


def model(x, cos, sin):
    return (rope(x, cos, sin).cumsum(0) * cos + 1).cumsum(0)


def arguments(device):
    return [torch.randn(shape, device=device) for shape in ((3, 5, 8), (5, 8), (5, 8))]


@pytest.fixture
def deferred(monkeypatch, fresh_verdicts):
    monkeypatch.setattr(batch, "_builds_ahead", lambda device: True)


def test_the_report_has_the_checked_kernels(deferred, kernel_device, monkeypatch, caplog):
    monkeypatch.setattr(batch, "QUIET_SECONDS", 0)
    with caplog.at_level(logging.INFO, "fuserope"):
        report = assert_fuses(model, *arguments(kernel_device), count=1)
    assert all("@triton.jit" in x.kernel_source for x in (report.fused[0], report.glue[0]))
    assert "checked 2 of 2 kernels" in caplog.text


def test_a_kernel_that_fails_late_leaves_the_others_fused(deferred, kernel_device, monkeypatch):
    check = Runner._difference
    monkeypatch.setattr(
        Runner, "_difference", lambda r, *x: "wrong" if r.plan.kind == "rope" else check(r, *x)
    )
    with pytest.warns(RuntimeWarning, match="keeps its PyTorch ops"):
        assert assert_refuses(model, *arguments(kernel_device), reason="mismatch").glue


def test_a_kernel_for_other_sizes_is_not_built_again(deferred, kernel_device, monkeypatch):
    started, start = [], builders.Builders.start
    monkeypatch.setattr(builders.Builders, "start", lambda *x: started.append(x) or start(*x))
    counts = []
    for rows in (5, 7):
        x = torch.randn(rows, 8, device=kernel_device)
        assert_glue(lambda x: x * x + x, x, dynamic=True, count=1)
        counts.append(len(started))
    assert counts[0] == counts[1] > 0


def test_a_verdict_is_kept_and_a_damaged_one_is_made_again(fresh_verdicts, monkeypatch, tmp_path):
    checks, compare, file = [], verify._compare, verify._file
    monkeypatch.setattr(verify, "_compare", lambda *x: checks.append(x) or compare(*x))
    monkeypatch.setattr(verify, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(verify, "_file", lambda x: file(x._replace(device=torch.device("cuda"))))

    def checks_in_a_new_process(version="1"):
        monkeypatch.setattr(verify, "versions", lambda device: version)
        forget_verdicts()
        checks.clear()
        assert_glue(model, *arguments("cpu"))
        return len(checks)

    assert [checks_in_a_new_process() for _ in range(2)] == [2, 0]
    for path in tmp_path.iterdir():
        path.write_bytes(path.read_bytes()[:-3])
    assert [checks_in_a_new_process(version) for version in "112"] == [2, 0, 2]


@pytest.mark.parametrize("hashed", [False, True])
def test_a_builder_fills_the_cache_that_this_process_reads(hashed, monkeypatch, tmp_path):
    triton, key = pytest.importorskip("triton"), Future()
    if hashed:  # not Triton's own, so the two meet only if the builder has taken it over
        key.set_result("another key")
        monkeypatch.setattr(triton.runtime.cache, "triton_key", key.result)
    monkeypatch.setattr(pool, "triton_key", lambda: key)
    monkeypatch.setattr(pool, "keep", pool.end)
    pool.end_idle()
    (region,), target = assert_fuses(rope, *arguments("cpu")).fused, Target("cuda", 90)
    (program,) = programs(runner_of(region).plan, target)
    with triton.knobs.cache.scope(), builders.Builders() as workers:
        triton.knobs.cache.dir = str(tmp_path)
        workers.start(program, target).result()
        built = list(tmp_path.rglob("*.cubin"))
        kernel_of(program).compile(target)
    assert len(built) == 1 and built == list(tmp_path.rglob("*.cubin"))


@pytest.mark.parametrize("on_a_gpu", [False, True])
def test_triton_is_hashed_ahead_only_once_a_gpu_is_in_use(on_a_gpu, monkeypatch):
    triton = pytest.importorskip("triton")
    triton_key.cache_clear()
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_initialized", lambda: on_a_gpu)
        patch.setattr(builders, "AHEAD", 0)
        builders.warm_up()
    assert triton_key.cache_info().currsize == on_a_gpu
    assert triton_key().result() == triton.runtime.cache.triton_key()


LATE_THREAD = """
import threading, torch
from fuserope.kernels.custom_ops import batch
from fuserope.testing import assert_glue

def serve():
    threading.main_thread().join()
    print(len(assert_glue(lambda x: x * x + x, torch.randn(4, 8, device={device!r})).glue))

batch.runs_kernels, batch.compile_threads = lambda device: True, lambda: 2
threading.Thread(target=serve).start()
"""


def test_a_thread_that_outlives_the_main_one_still_gets_kernels(device):
    command = [sys.executable, "-c", LATE_THREAD.format(device=device)]
    assert subprocess.check_output(command, text=True).split() == ["1"]
