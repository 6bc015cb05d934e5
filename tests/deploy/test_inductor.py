"""With `fuserope.exact` off, Inductor compiles the graph, and the regions keep eager's bits."""

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters
from torch._inductor import config

import fuserope
from fuserope.testing import assert_fuses

from support.decode_steps import concatenated, conv_inputs, delta_inputs, normed
from support.marks import INDUCTOR
from support.programs import rms, rope
from support.varlen import hoists


def arguments(device="cpu", dtype=torch.bfloat16):
    shapes = (3, 5, 32), (5, 32), (5, 32)
    return [torch.randn(shape, device=device, dtype=dtype) for shape in shapes]


def rms_norm(x, cos, sin):
    return rope(F.rms_norm(x, [32], cos[0]), cos, sin)


def layer_norm(x, cos, sin):
    return rope(F.layer_norm(x, [32], cos[0], sin[0]), cos, sin)


def complex_rope(x, cos, sin):
    pairs, turns = (torch.view_as_complex(t.float().unflatten(-1, (-1, 2))) for t in (x, cos))
    return torch.view_as_real(pairs * turns).flatten(-2).type_as(x)


def cache_write(x, cos, sin, cache, positions):
    cache.index_copy_(1, positions, rope(rms(x), cos, sin))


def cache_arguments(device, dtype):
    cache = torch.zeros(3, 9, 32, device=device, dtype=dtype)
    return *arguments(device, dtype), cache, torch.tensor([8, 0, 4, 2, 3], device=device)


REGIONS = {
    rms_norm: arguments,
    layer_norm: arguments,
    complex_rope: arguments,
    cache_write: cache_arguments,
    normed: delta_inputs,
    concatenated: conv_inputs,
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("function", REGIONS)
def test_a_region_has_eagers_bits(function, dtype, device):
    args = REGIONS[function](device, dtype=dtype)
    assert_fuses(function, *args, count=1, options=INDUCTOR, tolerance=0)


def two_layers(x, angles):
    for _ in range(2):
        x = rope(x, angles.cos(), angles.sin()).cumsum(0)
    return x


def test_a_frame_reports_the_hoists_and_then_the_pass():
    report = fuserope.explain(two_layers, options=INDUCTOR)(*arguments()[:2])
    first, second = report.graphs
    assert hoists(report) and all(x in first.remarks for x in report.hoisted)
    assert len(report.fused) == 2 and all(x in second.remarks for x in report.fused)


def test_a_report_is_whole_on_a_warm_cache():
    for _ in range(2):
        torch.compiler.reset()
        counters.clear()
        torch.compile(rope, backend="fuserope", options=INDUCTOR)(*arguments())
    assert counters["inductor"]["fxgraph_cache_hit"] == 1
    for _ in range(2):
        assert len(fuserope.explain(rope, options=INDUCTOR)(*arguments()).fused) == 1
        assert_fuses(rope, *arguments(), count=1, options=INDUCTOR)


@pytest.mark.parametrize("as_option", [False, True])
def test_a_users_own_pass_runs_after_ours(as_option):
    seen = []
    theirs = {"post_grad_custom_post_pass": lambda graph: seen.append(str(graph))}
    with config.patch({} if as_option else theirs):
        assert_fuses(rope, *arguments(), options=INDUCTOR | (theirs if as_option else {}))
    assert ["fuserope.rope" in graph for graph in seen] == [True]


def test_one_head_is_fused_although_its_fake_strides_are_not_eagers():
    def one_head(x, cos, sin):
        k = (cos[0] * rms(x[:, :, None])).transpose(1, 2)
        return rope(k, cos[None, None], sin[None, None])

    assert_fuses(one_head, *arguments(), count=1, options=INDUCTOR)
