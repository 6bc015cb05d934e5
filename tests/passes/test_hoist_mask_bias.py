"""The operands that attention gets in a user's own model."""

import re

import pytest
import torch
import torch.nn.functional as F
from einops import repeat

import fuserope

from support.check_programs import profiled

REPEATS = {
    "expand": lambda x: x[:, :, None].expand(-1, -1, 3, -1, -1).flatten(1, 2),
    "interleave": lambda x: x.repeat_interleave(3, 1),
    "by token": lambda x: x.transpose(1, 2).repeat_interleave(3, 2).transpose(1, 2),
    "stack": lambda x: torch.stack([x] * 3, 2).flatten(1, 2),
    "index": lambda x: x[:, torch.arange(6, device=x.device) // 3],
    "einops": lambda x: repeat(x, "b h s d -> b (h g) s d", g=3),
}


def arguments(device, tokens=5, dtype=torch.float32):
    shapes = (2, 6, tokens, 16), (2, 2, 5, 16), (2, 2, 5, 16)
    return [torch.randn(shape, device=device, dtype=dtype) for shape in shapes]


def after(function, *args, backend="fuserope", **settings):
    with fuserope.record() as report:
        got = torch.compile(function, backend=backend, **settings)(*args)
    tolerance = 0 if "eager" in backend else 2e-2 if got.itemsize == 2 else 1e-5
    torch.testing.assert_close(got, function(*args), rtol=tolerance, atol=tolerance)
    assert not report.missed
    return re.sub("#.*", "", report.graphs[0].after)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", REPEATS)
def test_repeated_heads_are_not_copied(name, dynamic, device):
    def layer(q, k, v):
        return F.scaled_dot_product_attention(q, REPEATS[name](k), REPEATS[name](v))

    graph = after(layer, *arguments(device, dtype=torch.bfloat16), dynamic=dynamic)
    assert "enable_gqa=True" in graph and "flatten(" not in graph and "interleave(" not in graph


def test_heads_in_another_order_or_changed_meanwhile_stay():
    def tiled(q, k, v):
        return F.scaled_dot_product_attention(q, k.repeat(1, 3, 1, 1), v.repeat(1, 3, 1, 1))

    def changed(q, k, v):
        k = k.clone()
        keys, values = map(REPEATS["interleave"], (k, v))
        k.zero_()
        return F.scaled_dot_product_attention(q, keys, values) + k.sum()

    for layer in (tiled, changed):
        assert "enable_gqa=True" not in after(layer, *arguments("cpu"))


@pytest.mark.parametrize(("diagonal", "causal"), [(1, True), (2, False)])
def test_a_causal_mask_becomes_a_flag(diagonal, causal, device):
    def layer(q, k, v):
        mask = torch.full((5, 5), -torch.inf, device=q.device).triu(diagonal)
        return F.scaled_dot_product_attention(q[:, :2], k, v, mask)

    assert ("is_causal=True" in after(layer, *arguments(device))) == causal


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "ours"), [(torch.bfloat16, True), (torch.float32, False)])
def test_one_token_reads_the_cache_as_it_is(dtype, ours):
    def layer(q, k, v, mask):
        return F.scaled_dot_product_attention(q, *map(REPEATS["expand"], (k, v)), mask)

    mask = torch.arange(5, device="cuda").view(1, 1, 1, 5) < 3
    graph = after(layer, *arguments("cuda", 1, dtype), mask)
    assert ("attend_one_token" in graph) == ours and "expand(" not in graph


def test_with_eagers_bits_only_the_bias_is_shared(device):
    def model(q, k, v, mask):
        for _ in range(3):
            q = F.scaled_dot_product_attention(q, *map(REPEATS["expand"], (k, v)), mask)
        return q

    args = *arguments(device, dtype=torch.bfloat16), torch.ones(5, 5, device=device).tril().bool()
    graph = after(model, *args, backend="fuserope_eager")
    assert "enable_gqa=True" not in graph and "is_causal=True" not in graph
    compiled = torch.compile(model, backend="fuserope_eager")
    compiled(*args)
    with profiled(record_shapes=True) as profiler:
        compiled(*args)
    events = [e for e in profiler.events() if e.name == "aten::scaled_dot_product_attention"]
    assert len(events) == 3
    assert not [child for e in events for child in e.cpu_children if child.name == "aten::where"]
