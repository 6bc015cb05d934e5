"""Kernels that fail, at compile time or later, and caches under stress."""

import os
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch

import fuserope
from fuserope.kernels.cache import LruCache
from fuserope.kernels.codegen.triton_arithmetic import TritonArithmetic
from fuserope.kernels.launch.binaries import Kernel
from fuserope.testing import assert_refuses

from support.programs import rope

pytestmark = pytest.mark.usefixtures("fresh_verdicts")


def three_layers(x, cos, sin):
    for _ in range(3):
        x = rope(x, cos, sin).tanh()
    return x


def arguments(device, tokens=5):
    return [torch.randn(*lead, tokens, 8, device=device) for lead in ((3,), (), ())]


def raising(error):
    def fail(*args, **kwargs):
        raise error

    return fail


def flip_a_sign(monkeypatch):
    wide = TritonArithmetic._from_entry
    monkeypatch.setattr(
        TritonArithmetic,
        "_from_entry",
        lambda self, op, *rest: wide(self, op.replace("add", "sub"), *rest),
    )


FAULTS = {
    "build": lambda patch: patch.setattr(Kernel, "load", raising(RuntimeError("no assembler"))),
    "launch": lambda patch: patch.setattr(Kernel, "load", lambda *_: raising(RuntimeError("lost"))),
    "result": flip_a_sign,
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_kernel_is_dropped_with_one_warning(fault, kernel_device, monkeypatch):
    FAULTS[fault](monkeypatch)
    reason = "mismatch" if fault == "result" else "kernel_failed"
    with pytest.warns(RuntimeWarning, match="fuserope") as caught:
        for _ in range(2):
            report = assert_refuses(three_layers, *arguments(kernel_device), reason=reason)
    glue = fault != "result"  # it is tried on the same nodes, and a failure to run is a miss too
    assert [miss.reason for miss in report.missed] == [reason] * (3 + glue)
    assert sum("fuserope" in str(warning.message) for warning in caught) == 1


@pytest.fixture
def errors(monkeypatch):
    """Every launch raises the first error in this list, if there is one."""
    found, load = [], Kernel.load

    def failing(*given):
        launch = load(*given)
        return lambda *args: (raising(found[0]) if found else launch)(*args)

    monkeypatch.setattr(Kernel, "load", failing)
    return found


def test_a_later_failure_falls_back_for_good(kernel_device, errors):
    args, compiled = arguments(kernel_device), torch.compile(three_layers, backend="fuserope")
    compiled(*args)
    errors.append(RuntimeError("lost"))
    with pytest.warns(RuntimeWarning, match="PyTorch ops replace it"):
        assert torch.equal(compiled(*args), three_layers(*args))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert torch.equal(compiled(*args), three_layers(*args))


def test_running_out_of_memory_is_no_reason_to_fall_back(kernel_device, errors):
    args, compiled = arguments(kernel_device), torch.compile(three_layers, backend="fuserope")
    compiled(*args)
    errors.append(torch.OutOfMemoryError("full"))
    for _ in range(2):
        with pytest.raises(torch.OutOfMemoryError):
            compiled(*args)


def test_a_new_token_count_builds_no_kernel(kernel_device, monkeypatch):
    compiled = torch.compile(three_layers, backend="fuserope", dynamic=True)
    compiled(*arguments(kernel_device))
    monkeypatch.setattr(Kernel, "load", load := mock.Mock())
    with torch.compiler.set_stance("fail_on_recompile"):
        for tokens in (2, 16, 17, 256, 1001):
            args = arguments(kernel_device, tokens)
            assert torch.equal(compiled(*args), three_layers(*args))
    assert not load.called


def test_threads_share_one_compiled_function(kernel_device):
    compiled = torch.compile(three_layers, backend="fuserope", dynamic=True)
    with fuserope.record() as report:
        compiled(*arguments(kernel_device))
    assert len(report.fused) == 3
    jobs = [arguments(kernel_device, 2 + number % 7) for number in range(24)]
    # torch 2.11 turns this setting off and on around each call, and threads can leave it off.
    with (
        torch._dynamo.config.patch(assume_static_by_default=True),
        ThreadPoolExecutor(4) as threads,
    ):
        results = list(threads.map(lambda args: compiled(*args), jobs))
    assert all(torch.equal(got, three_layers(*args)) for got, args in zip(results, jobs))


def test_the_cache_drops_the_least_recently_used():
    cache = LruCache(2)
    for key in "abac":
        cache.get_or_make(key, key.upper)
    assert [cache.get(key) for key in "abc"] == ["A", None, "C"]


@pytest.mark.gpu
def test_truncated_cache_files_are_rebuilt(tmp_path):
    script = """
import torch
from fuserope.testing import assert_fuses
from support.programs import rope
assert_fuses(rope, *(torch.randn(4, 5, 8, device="cuda") for _ in range(3)), count=1)
"""
    paths = [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH", "")]
    settings = {"TRITON_CACHE_DIR": str(tmp_path), "PYTHONPATH": os.pathsep.join(paths)}
    for _ in range(2):
        subprocess.run([sys.executable, "-c", script], env=os.environ | settings, check=True)
        files = list(tmp_path.rglob("*.cubin"))
        assert files
        for path in files:
            os.truncate(path, path.stat().st_size // 2)
