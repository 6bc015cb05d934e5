"""The backend takes `torch.compile`'s arguments, and works with or without Triton."""

import subprocess
import sys
from unittest import mock

import pytest
import torch
from torch._inductor import config
from torch._inductor.graph import GraphLowering

import fuserope
from fuserope import backend
from fuserope.compat import backends as inductor_backends
from fuserope.testing import assert_fuses

from support.marks import INDUCTOR
from support.programs import rms, rope


def arguments(device="cpu"):
    return [torch.randn(*lead, 5, 8, device=device) for lead in ((3,), (), ())]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"options": {"fuserope.exactly": True}}, "fuserope.exact, fuserope.strict"),
        ({"options": {"fuserope.exact": "yes"}}, "must be True or False"),
        ({"options": {"no_such_option": 1}}, "no_such_option"),
        ({"options": INDUCTOR | {"no_such_option": 1}}, "no_such_option"),
        ({"mode": "fastest"}, "fastest"),
    ],
)
def test_bad_settings_are_named(settings, words):
    with pytest.raises(Exception, match=words):
        torch.compile(rope, backend="fuserope", **settings)(*arguments())


def test_the_second_name_is_the_same_backend():
    names = "fuserope", "fuserope_eager"
    assert {torch._dynamo.lookup_backend(name) for name in names} == {backend.fuserope}
    assert backend.fuserope_eager is backend.fuserope


def test_inductors_options_are_ignored_with_one_warning():
    backend._warn_of_ignored.cache_clear()
    options = {"post_grad_custom_post_pass": (never := mock.Mock())}
    with pytest.warns(RuntimeWarning, match="ignores.*post_grad_custom_post_pass") as caught:
        for _ in range(2):
            assert_fuses(rope, *arguments(), options=options)
    assert sum("ignores" in str(x.message) for x in caught) == 1 and not never.called


@pytest.mark.filterwarnings("error:fuserope")
@pytest.mark.parametrize(
    ("settings", "cuda_graphs"),
    [
        ({"mode": "default"}, False),
        ({"mode": "reduce-overhead"}, True),
        ({"mode": "max-autotune"}, True),
        ({"mode": "max-autotune-no-cudagraphs"}, False),
        ({"options": {"triton.cudagraphs": True}}, True),
    ],
)
def test_a_mode_says_whether_to_use_cuda_graphs(settings, cuda_graphs):
    with mock.patch.object(backend, "analyse", wraps=backend.analyse) as analyse:
        assert_fuses(rope, *arguments(), **settings)
    assert analyse.call_args.args[2] == cuda_graphs


def test_fullgraph_rejects_a_graph_break():
    def broken(x):
        torch._dynamo.graph_break()
        return x + 1

    with pytest.raises(torch._dynamo.exc.Unsupported):
        torch.compile(broken, backend="fuserope", fullgraph=True)(torch.ones(2))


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
        torch.compile(rope, backend="fuserope", options=INDUCTOR)(*arguments())
        return torch._dynamo.utils.counters["inductor"]["fxgraph_cache_hit"]

    monkeypatch.setattr(inductor_backends, "source_digest", lambda: f"{tmp_path} before")
    assert [hits(), hits()] == [0, 1]
    monkeypatch.setattr(inductor_backends, "source_digest", lambda: f"{tmp_path} after")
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

    def decisions(**settings):
        def decide(gm, **kwargs):
            made.append(stock(gm, **kwargs))
            return made[-1]

        made, stock = [], GraphLowering.decide_layout_opt
        with mock.patch.object(GraphLowering, "decide_layout_opt", staticmethod(decide)):
            config.patch(force_disable_caches=True)(torch.compile(tower, **settings))(*args)
        return set(made)

    args = torch.randn(1, 128, 7, 7), torch.randn(128, 128, 1, 1), *arguments()[1:]
    with torch.backends.mkldnn.flags(enabled=False):
        assert decisions() == decisions(backend="fuserope", options=INDUCTOR) == {False}
