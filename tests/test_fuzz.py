"""A short run of the fuzzer, and proof that it can fail. `python -m fuzz` is the long run."""

import operator
from dataclasses import replace

import pytest

from fuserope.ir.primitives import PRIMITIVES
from fuserope.kernels.custom_ops import runner

from fuzz.trial import MIX, program_of, trial
from support.marks import every_other

# Random programs provoke torch's own warnings. A kernel's failure is a RuntimeWarning.
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def faults(seeds, device):
    programs = [program_of(seed, MIX, device) for seed in seeds]
    outcomes = [(program, trial(program)) for program in programs if not program.large]
    assert any({"fused", "glue"} & {*outcome.tags} for _, outcome in outcomes)
    return [f"seed {p.seed}: {outcome.fault}\n{p}" for p, outcome in outcomes if outcome.fault]


@pytest.mark.parametrize("first", every_other([0, 10, 40, 50]))
def test_random_programs(first):
    assert not faults(range(first, first + 10), "cpu")


@pytest.mark.parametrize("first", every_other(range(100, 120, 10)))
def test_random_programs_through_kernels(first, kernel_device):
    assert not faults(range(first, first + 10), kernel_device)


def test_a_loss_whose_kernel_stores_only_statistics_of_dynamic_rows():
    program = program_of(11411, ["rows"], "cpu")
    assert "amax" in program.source and program.dynamic and not trial(program).fault


@pytest.fixture
def wrong_sums(monkeypatch, fresh_verdicts):
    monkeypatch.setitem(PRIMITIVES, "add", replace(PRIMITIVES["add"], reference=operator.sub))


def first_fault(kind):
    found = (trial(program_of(seed, [kind], "cpu")).fault for seed in range(200, 208))
    return next(filter(None, found), "")


def test_the_fuzzer_sees_a_wrong_result(wrong_sums, monkeypatch):
    monkeypatch.setattr(runner, "verify", lambda *_: "")
    assert "values" in first_fault("rope")


@pytest.mark.parametrize("kind", ["rope", "glue", "rows", "images"])
def test_the_fuzzer_sees_a_wrong_kernel_that_falls_back(wrong_sums, kind):
    assert "mismatch" in first_fault(kind)


def test_the_fuzzer_sees_a_kernel_that_raises_after_its_check(monkeypatch, fresh_verdicts):
    def failing(*args):
        raise OSError("planted")

    monkeypatch.setattr(runner.Runner, "bind", lambda *_: runner.Binding(failing))
    assert "a kernel failed" in first_fault("glue")
