"""Unmodified library models, checked from outside with the profiler."""

import pytest

from support.check_models import Options, faults
from support.marks import INDUCTOR, every_other
from support.zoo import CASES

VARIED = ["qwen3", "flux", "wan", "deepseek_v3", "timm_eva02", "dinov3", "qwen_image"]


@pytest.mark.parametrize("name", every_other(CASES))
def test_fused_with_eagers_bits(name, device):
    assert not list(faults(CASES[name], Options(device=device)))


@pytest.mark.parametrize("name", every_other(VARIED))
@pytest.mark.parametrize("change", [{"dtype": "float32"}, {"dynamic": True}], ids=str)
def test_in_float32_and_with_dynamic_shapes(name, change, device):
    assert not list(faults(CASES[name], Options(device=device, **change)))


@pytest.mark.parametrize("name", ["llama", "qwen3"])
def test_decode_step(name, device):
    assert not list(faults(CASES[name], Options(device=device, decode=True)))


def test_under_inductor(device):
    options = Options(options=INDUCTOR, device=device, close=True)
    assert not list(faults(CASES["qwen3"], options))
