"""The C++ loops that large regions get on the CPU."""

import pytest
import torch

from fuserope.kernels.codegen import cpp
from fuserope.testing import assert_fuses

from support.marks import every_other
from support.programs import rope
from support.spellings import compose

LEFT_TO_INDUCTOR = {"scattered", "taken_along", "torch.float16", "gathered", "masked"}


def in_cpp(report):
    return ["#pragma omp" in record.kernel_source for record in report.fused]


def normed(x, cos, sin):
    return rope(torch.rms_norm(x, (72,)), cos, sin)


def arguments(tokens, dtype=torch.bfloat16):
    return [torch.randn(*lead, tokens, 72).to(dtype) for lead in ((4,), (), ())]


@pytest.mark.parametrize("seed", every_other(range(400, 424)))
def test_random_programs(seed, monkeypatch):
    monkeypatch.setattr(cpp, "MIN_ELEMENTS", 0)
    program = compose(seed, "cpu")
    while not program.rotates or LEFT_TO_INDUCTOR & set(program.description.split()):
        program = compose(seed := seed + 100, "cpu")
    print(program.description)
    settings = {"backend": "fuserope", "dynamic": seed % 4 == 0}
    assert in_cpp(assert_fuses(program.function, *program.args, **settings)) == [True]


@pytest.mark.parametrize(
    ("tokens", "dtype", "expected"),
    [(300, torch.float64, True), (3, torch.bfloat16, False), (300, torch.float16, False)],
)
def test_small_and_float16_regions_go_to_inductor(tokens, dtype, expected):
    report = assert_fuses(normed, *arguments(tokens, dtype), backend="fuserope")
    assert in_cpp(report) == [expected] and not report.fused[0].exact


def test_other_lengths_and_special_values():
    compiled = torch.compile(normed, backend="fuserope", dynamic=True)
    compiled(*arguments(300))
    args = arguments(7)
    args[0][0, 0, 0], args[0][1, 1, 1], args[1][2, 2] = torch.nan, torch.inf, -torch.inf
    with torch.compiler.set_stance("fail_on_recompile"):
        torch.testing.assert_close(compiled(*args), normed(*args), equal_nan=True)
