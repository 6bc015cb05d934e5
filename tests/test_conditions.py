"""A verdict and a compiled graph hold only under the conditions that they were made in."""

from contextlib import contextmanager
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import fuserope
from fuserope.conditions import Conditions

CPU = torch.device("cpu")


@contextmanager
def changed(get, put, value):
    before = get()
    put(value)
    try:
        yield
    finally:
        put(before)


def attribute(owner, name, value):
    return partial(changed, partial(getattr, owner, name), partial(setattr, owner, name), value)


backends = torch.backends
SETTINGS = {
    "attention kernel": lambda: sdpa_kernel(SDPBackend.MATH),
    "cudnn": attribute(backends.cudnn, "enabled", False),
    "cudnn benchmark": attribute(backends.cudnn, "benchmark", True),
    "mkldnn": attribute(backends.mkldnn, "enabled", False),
    "mkldnn precision": attribute(backends.mkldnn.matmul, "fp32_precision", "bf16"),
    "fp16 accumulation": attribute(backends.cuda.matmul, "allow_fp16_accumulation", True),
    "threads": lambda: changed(
        torch.get_num_threads, torch.set_num_threads, torch.get_num_threads() + 1
    ),
    "deterministic": lambda: changed(
        torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms, True
    ),
}


def layer(x, weight):
    return F.silu(x @ weight) * x


@pytest.mark.parametrize("name", SETTINGS)
def test_a_setting_has_its_own_verdict_and_its_own_graph(name):
    args, compiled = torch.randn(2, 8, 8), torch.compile(layer, backend="fuserope")
    seen = set()
    with fuserope.record() as report:
        for _ in range(2):
            assert torch.equal(compiled(*args), layer(*args))
            seen.add(Conditions.now("subject", CPU))
            with SETTINGS[name]():
                assert torch.equal(compiled(*args), layer(*args))
                seen.add(Conditions.now("subject", CPU))
    assert len(seen) == len(report.graphs) == len(report.glue) == 2


def test_the_key_has_all_of_a_layout_and_none_of_the_values():
    memory = torch.randn(256)
    x = memory[:32].view(4, 1, 8)
    others = [
        x.view(torch.int32),
        x[:3],
        x.as_strided(x.shape, (1, 8, 4)),
        x.as_strided(x.shape, (8, 32, 1)),
        memory[1:33].view(x.shape),
    ]
    first = Conditions.now("subject", CPU, x)
    assert first not in [Conditions.now("subject", CPU, other) for other in others]
    assert first == Conditions.now("subject", CPU, memory[64:96].view(x.shape))
