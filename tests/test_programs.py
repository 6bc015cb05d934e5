"""Small programs: odd spellings, near misses, mutation, layouts, NaN and gradients."""

import pytest
import torch

from support.check_programs import check
from support.marks import INDUCTOR, every_other
from support.programs import CASES

TOO_SLOW_TO_INTERPRET = {"axis_above_65535"}
# Stock Inductor fails these two as well: it changes strides, and widens float16 arithmetic.
INDUCTOR_FAILS = {"strides_observed", "fp16_overflow_inside"}
# It also reorders random draws in torch 2.11, even with `fallback_random`.
INDUCTOR_FAILS |= {"random_twice"} if torch.__version__ < "2.14" else set()
# Compiling C++ is slow, so on CPU Inductor gets the cases that each exercise something else.
ON_CPU_INDUCTOR = {
    "complex_multiply",
    "written_back_in_place",
    "packed_qkv",
    "dynamic_shapes",
    "autocast",
    "backward",
    "checkpointed",
    "cu_seqlens_mutated_between_layers",
}


@pytest.mark.parametrize("name", CASES)
def test_it_has_eagers_bits(name, device):
    problem, _ = check(CASES[name], device)
    assert problem is None


@pytest.mark.parametrize("kernel_device", ["cpu"], indirect=True)
@pytest.mark.interpreted
@pytest.mark.parametrize("name", every_other(n for n in CASES if n not in TOO_SLOW_TO_INTERPRET))
def test_interpreted_kernels_have_eagers_bits(name, kernel_device):
    problem, _ = check(CASES[name], kernel_device)
    assert problem is None


@pytest.mark.parametrize(
    ("name", "device"),
    [(name, "cpu") for name in sorted(ON_CPU_INDUCTOR)]
    + [pytest.param(n, "cuda", marks=pytest.mark.gpu) for n in CASES if n not in INDUCTOR_FAILS],
)
def test_it_is_right_under_inductor(name, device):
    problem, _ = check(CASES[name], device, INDUCTOR)
    assert problem is None
