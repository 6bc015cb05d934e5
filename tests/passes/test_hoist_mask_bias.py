"""A boolean mask becomes a bias once, and attention's other operands stay as they are."""

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel

import fuserope

from support.check_programs import profiled
from support.marks import with_and_without_inductor
from support.varlen import hoists


def model(q, k, v, mask):
    for _ in range(3):
        keys, values = (x[:, :, None].expand(-1, -1, 3, -1, -1).flatten(1, 2) for x in (k, v))
        q = F.scaled_dot_product_attention(q, keys, values, mask)
    return q


def arguments(device):
    q, k, v = (torch.randn(2, heads, 5, 16, device=device).bfloat16() for heads in (6, 2, 2))
    return q, k, v, torch.ones(5, 5, device=device).tril().bool()


def test_only_the_bias_is_shared(device):
    args, compiled = arguments(device), torch.compile(model, backend="fuserope")
    with fuserope.record() as report:
        assert torch.equal(compiled(*args), model(*args))
    graph = report.graphs[0].after
    assert "enable_gqa=True" not in graph and "is_causal=True" not in graph and not report.missed
    with profiled(record_shapes=True) as profiler:
        compiled(*args)
    events = [e for e in profiler.events() if e.name == "aten::scaled_dot_product_attention"]
    assert len(events) == 3
    assert not [child for e in events for child in e.cpu_children if child.name == "aten::where"]


@with_and_without_inductor
def test_the_report_has_the_hoist(options, device):
    report = fuserope.explain(model, options=options)(*arguments(device))
    assert hoists(report) == {"mask (as a bias)": 2}


def test_an_exported_program_keeps_its_mask():
    """It may run with another attention kernel, which needs another bias."""
    graph = make_fx(model, tracing_mode="fake", pre_dispatch=True)(*arguments("cpu"))
    with fuserope.record() as report:
        calls = [x for x in fuserope.rewrite(graph).graph.nodes if "scaled_dot" in str(x.target)]
    assert [call.args[3].op for call in calls] == ["placeholder"] * 3 and not report.hoisted


KERNELS = {
    "cpu": (SDPBackend.FLASH_ATTENTION, SDPBackend.MATH),
    "cuda": (SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION),
}


@pytest.mark.parametrize("step", [1, -1])
def test_another_attention_kernel_gets_another_graph(step, device):
    """In a row that is all hidden, the result depends on the number that hides it."""

    def two_layers(x, mask):
        for _ in range(2):
            x = F.scaled_dot_product_attention(x, x, x, attn_mask=mask)
        return x

    x = torch.randn(2, 4, 16, 64, device=device, dtype=torch.bfloat16)
    mask = torch.ones(2, 1, 16, 16, device=device).tril().bool()
    mask[0, :, :, :5] = False
    compiled = torch.compile(two_layers, backend="fuserope")
    with fuserope.record() as report:
        for kernel in 2 * KERNELS[device][::step]:
            with sdpa_kernel(kernel):
                assert torch.equal(compiled(x, mask), two_layers(x, mask))
    assert len(report.graphs) == 2 and report.hoisted
