"""The backends take `torch.compile`'s arguments, and work with or without Triton."""

import re
import subprocess
import sys

import pytest
import torch
from torch._inductor import config
from torch._inductor.utils import run_and_get_code

import fuserope
from fuserope import backend as backends
from fuserope.kernels.plan_op import PlanOp
from fuserope.testing import assert_fuses

from support.check_programs import PREFIX, profiled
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

    monkeypatch.setattr(backends, "_source_digest", lambda: f"{tmp_path} before")
    assert [hits(), hits()] == [0, 1]
    monkeypatch.setattr(backends, "_source_digest", lambda: f"{tmp_path} after")
    assert hits() == 0


@pytest.mark.parametrize("writes", [False, True])
def test_inductors_code_skips_the_dispatcher_unless_profiled(writes, kernel_device):
    def function(x, cos, sin, cache):
        result = rope(x, cos, sin)
        if writes:
            cache[:, 1:6] = rope(x, sin, cos)
        return result

    args, caches = arguments(kernel_device), torch.zeros(2, 3, 7, 8, device=kernel_device)
    ours, theirs = (cache.clone() for cache in caches)
    compiled = torch.compile(function, backend="fuserope")
    with config.patch(force_disable_caches=True):
        got, (code,) = run_and_get_code(compiled, *args, ours)
    assert torch.equal(got, function(*args, theirs)) and torch.equal(ours, theirs)
    assert code.count(".into(") == 1
    with profiled() as profiler:
        compiled(*args, ours)
    assert sum(event.name.startswith(PREFIX) for event in profiler.events()) == 1


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("fallen_back", [False, True])
def test_inductor_reuses_buffers_for_our_results(dynamic, fallen_back, kernel_device, monkeypatch):
    def layers(q, cos, sin):
        k, kept = q + 1, []
        for _ in range(4):
            q, k = rope(q.cumprod(0), cos, sin), rope(k.cumprod(0), cos, sin)
            kept.append(q[1:, :1].clone())
        return q, k, kept

    args = arguments(kernel_device)
    compiled = torch.compile(layers, backend="fuserope", dynamic=dynamic)
    with config.patch(force_disable_caches=True):
        _, (code,) = run_and_get_code(compiled, *args)
    offered = {name for names in re.findall(r"into\(\((.*?)\)", code) for name in names.split(", ")}
    assert offered & set(re.findall(r"(buf\d+) = .*# reuse", code))
    for op in PlanOp._defined.values() if fallen_back else ():
        monkeypatch.setattr(op, "_kernels", {})
    torch.testing.assert_close(compiled(*args), layers(*args))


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
    assert fuserope.__all__ == ["Reason", "Report", "explain", "ops", "record", "testing"]
