"""A short run of the fuzzer. `python -m fuzz` is the long one."""

import operator
from dataclasses import replace

import pytest

from fuserope.ir.primitives import PRIMITIVES
from fuserope.kernels.exact import samples

from fuzz.trial import program_of, trial
from support.marks import every_other

pytestmark = pytest.mark.filterwarnings("ignore")


def faults(seeds, device):
    programs = [program_of(seed, "all", device) for seed in seeds]
    outcomes = [(program, trial(program, "fuserope_eager")) for program in programs]
    assert any("fused" in outcome.tags for _, outcome in outcomes)
    return [f"seed {p.seed}: {outcome.fault}\n{p}" for p, outcome in outcomes if outcome.fault]


@pytest.mark.parametrize("first", every_other(range(0, 48, 12)))
def test_random_programs(first):
    assert not faults(range(first, first + 12), "cpu")


@pytest.mark.parametrize("first", every_other(range(100, 124, 12)))
def test_random_programs_through_kernels(first, kernel_device):
    assert not faults(range(first, first + 12), kernel_device)


def test_the_fuzzer_sees_a_wrong_result(monkeypatch, fresh_verdicts):
    monkeypatch.setattr(samples, "compare", lambda *_: None)
    monkeypatch.setitem(PRIMITIVES, "add", replace(PRIMITIVES["add"], reference=operator.sub))
    assert faults(range(200, 208), "cpu")
