"""Kernels are built side by side and checked at the end, and verdicts outlive the process."""

import logging

import pytest
import torch

from fuserope.kernels.custom_ops import batch, prepare
from fuserope.kernels.exact import samples, verdicts
from fuserope.kernels.exact.formula_choice import FormulaChoice
from fuserope.kernels.launch.builders import Builders
from fuserope.kernels.launch.executable import kernel_of
from fuserope.kernels.target import Target
from fuserope.testing import assert_fuses, assert_glue, assert_refuses

from support.programs import rope


def model(x, cos, sin):
    return (rope(x, cos, sin).cumsum(0) * cos + 1).cumsum(0)


def arguments(device):
    return [torch.randn(shape, device=device) for shape in ((3, 5, 8), (5, 8), (5, 8))]


@pytest.fixture
def deferred(monkeypatch, fresh_verdicts):
    monkeypatch.setattr(batch, "_builds_ahead", lambda request: True)


def test_the_report_has_the_checked_kernels(deferred, kernel_device, monkeypatch, caplog):
    monkeypatch.setattr(batch, "QUIET_SECONDS", 0)
    with caplog.at_level(logging.INFO, "fuserope"):
        report = assert_fuses(model, *arguments(kernel_device), count=1)
    assert all("@triton.jit" in x.kernel_source for x in (report.fused[0], report.glue[0]))
    assert "checked 2 of 2 kernels" in caplog.text


def test_a_kernel_that_fails_late_leaves_the_others_fused(deferred, kernel_device, monkeypatch):
    check = prepare._difference
    monkeypatch.setattr(
        prepare, "_difference", lambda r, *x: "wrong" if r.plan.kind == "rope" else check(r, *x)
    )
    with pytest.warns(RuntimeWarning, match="keeps its PyTorch ops"):
        assert assert_refuses(model, *arguments(kernel_device), reason="mismatch").glue


def test_a_verdict_is_kept_and_a_damaged_one_is_made_again(fresh_verdicts, monkeypatch, tmp_path):
    checks, compare = [], samples.compare
    monkeypatch.setattr(samples, "compare", lambda *x: checks.append(x) or compare(*x))
    monkeypatch.setattr(verdicts, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(verdicts, "_is_kept", lambda device: True)

    def checks_in_a_new_process(version="1"):
        monkeypatch.setattr(verdicts, "surroundings", lambda device: version)
        prepare._prepared.clear()
        checks.clear()
        assert_glue(model, *arguments("cpu"))
        return len(checks)

    assert [checks_in_a_new_process() for _ in range(2)] == [2, 0]
    for file in tmp_path.iterdir():
        file.write_bytes(file.read_bytes()[:-3])
    assert [checks_in_a_new_process(version) for version in "112"] == [2, 0, 2]


def test_a_builder_fills_the_cache_that_this_process_reads(monkeypatch, tmp_path):
    triton = pytest.importorskip("triton")
    requests, stock, target = [], prepare.prepare, Target("cuda", 90)
    monkeypatch.setattr(prepare, "prepare", lambda *x: requests.append(x[0]) or stock(*x))
    assert_fuses(rope, *arguments("cpu"))
    (program,) = FormulaChoice(False, ()).lower(requests[0].plan, (), target).programs
    with triton.knobs.cache.scope(), Builders() as builders:
        triton.knobs.cache.dir = str(tmp_path)
        builders.start(program, target).result()
        built = list(tmp_path.rglob("*.cubin"))
        kernel_of(program).compile(target)
    assert len(built) == 1 and built == list(tmp_path.rglob("*.cubin"))
