"""The backends take `torch.compile`'s arguments, and work with or without Triton."""

import subprocess
import sys
from unittest import mock

import pytest
import torch
from torch._inductor import config
from torch._inductor.graph import GraphLowering

import fuserope
from fuserope import backend as backends
from fuserope.kernels.codegen import cpp
from fuserope.testing import assert_fuses

from support.programs import rms, rope

BACKENDS = ["fuserope", "fuserope_eager"]


def arguments(device="cpu"):
    return [torch.randn(*lead, 5, 8, device=device) for lead in ((3,), (), ())]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"options": {"fuserope.exactly": True}}, "fuserope.exact, fuserope.strict"),
        ({"options": {"fuserope.exact": "yes"}}, "must be True or False"),
        ({"options": {"no_such_option": 1}}, "no_such_option"),
        ({"mode": "fastest"}, "fastest"),
    ],
)
def test_bad_settings_are_named(settings, words, backend):
    with pytest.raises(Exception, match=words):
        torch.compile(rope, backend=backend, **settings)(*arguments())


def test_other_options_reach_inductor():
    seen = []
    options = {"post_grad_custom_post_pass": seen.append, "fuserope.strict": True}
    assert_fuses(rope, *arguments(), backend="fuserope", options=options)
    assert len(seen) == 1


@pytest.mark.parametrize("backend", BACKENDS)
def test_fullgraph_rejects_a_graph_break(backend):
    def broken(x):
        torch._dynamo.graph_break()
        return x + 1

    with pytest.raises(torch._dynamo.exc.Unsupported):
        torch.compile(broken, backend=backend, fullgraph=True)(torch.ones(2))


@pytest.mark.parametrize("dynamic", [False, True])
def test_inference_mode(dynamic, device):
    with torch.inference_mode():
        args = arguments(device)
        report = assert_fuses(lambda x, *tables: rope(rms(x), *tables), *args, dynamic=dynamic)
    assert report.fused[0].norm


def test_an_upgrade_does_not_hit_torchs_caches(monkeypatch, tmp_path):
    def hits():
        torch.compiler.reset()
        torch._dynamo.utils.counters.clear()
        torch.compile(rope, backend="fuserope")(*arguments())
        return torch._dynamo.utils.counters["inductor"]["fxgraph_cache_hit"]

    monkeypatch.setattr(backends, "source_digest", lambda: f"{tmp_path} before")
    assert [hits(), hits()] == [0, 1]
    monkeypatch.setattr(backends, "source_digest", lambda: f"{tmp_path} after")
    assert hits() == 0


def test_the_cpu_path_needs_no_triton():
    script = """
import sys
sys.modules["triton"] = None
import torch, fuserope
def rope(x, cos, sin):
    return x * cos + x.roll(4, -1) * sin
fuserope.testing.assert_fuses(rope, *(torch.randn(3, 8) for _ in range(3)), count=1)
x, state = torch.randn(2, 4, 1), torch.zeros(2, 4, 3)
assert fuserope.ops.causal_conv1d(x, state, torch.ones(4, 4)).equal(x)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_the_public_names():
    names = "InductorPass Reason Report define explain ops record rewrite testing"
    assert fuserope.__all__ == names.split()


def test_fusing_does_not_tip_inductor_into_channels_last():
    def tower(image, weight, cos, sin):
        x = torch.conv2d(image, weight).flatten(2)[0, :, :40].reshape(-1, 5, 8)
        for _ in range(36):
            x = rope(x, cos, sin).tanh()
        return x

    def decisions(backend):
        def decide(gm, **kwargs):
            made.append(stock(gm, **kwargs))
            return made[-1]

        made, stock = [], GraphLowering.decide_layout_opt
        with mock.patch.object(GraphLowering, "decide_layout_opt", staticmethod(decide)):
            config.patch(force_disable_caches=True)(torch.compile(tower, backend=backend))(*args)
        return set(made)

    args = torch.randn(1, 128, 7, 7), torch.randn(128, 128, 1, 1), *arguments()[1:]
    with torch.backends.mkldnn.flags(enabled=False), mock.patch.object(cpp, "MIN_ELEMENTS", 0):
        assert decisions("inductor") == decisions("fuserope") == {False}
