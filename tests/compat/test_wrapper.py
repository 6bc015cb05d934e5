"""How Inductor's generated code calls a fused op. On the CPU, C++ loops stand in for kernels."""

import re

import pytest
import torch
from torch._inductor import config
from torch._inductor.utils import run_and_get_code

from fuserope.compat import wrapper
from fuserope.kernels.codegen import cpp
from fuserope.kernels.custom_ops.plan_op import PlanOp
from fuserope.kernels.launch.executable import Executable

from support.check_programs import PREFIX, profiled
from support.marks import every_other
from support.programs import rope


def arguments(device, tokens=5):
    return [torch.randn(*lead, tokens, 8, device=device) for lead in ((3,), (), ())]


@pytest.fixture
def full_calls(monkeypatch):
    """The arguments of the calls that were not replayed."""
    seen, run = [], Executable.run
    monkeypatch.setattr(cpp, "MIN_ELEMENTS", 0)

    def counted(kernels, args, *offered):
        seen.extend([args] * len(offered))  # the check at compile time is offered nothing
        return run(kernels, args, *offered)

    monkeypatch.setattr(Executable, "run", counted)
    return seen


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


@pytest.mark.parametrize("dynamic", every_other([True, False]))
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
    offered = set(" ".join(re.findall(r"= \(?(.*?)\)? if .*replay", code)).replace(",", "").split())
    assert offered & set(re.findall(r"(buf\d+) = .*# reuse", code))
    for op in PlanOp._defined.values() if fallen_back else ():
        monkeypatch.setattr(op, "_devices", {})
        monkeypatch.setattr(op.overload, "replay", lambda *_: False, raising=False)
    torch.testing.assert_close(compiled(*args), layers(*args))


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_repeated_call_is_replayed_on_new_data(dynamic, device, full_calls):
    def layers(x, cos, sin):
        for _ in range(3):
            x = rope(x.cumsum(0), cos, sin)
        return x

    compiled = torch.compile(layers, backend="fuserope", dynamic=dynamic)
    lengths = (5, 7, 5, 9, 7) if dynamic else (5, 5)
    for tokens in lengths:
        args = arguments(device, tokens)
        torch.testing.assert_close(compiled(*args), layers(*args))
    assert len(full_calls) <= len(set(lengths))
    with profiled() as profiler:
        compiled(*args)
    assert sum(event.name.startswith(PREFIX) for event in profiler.events()) == 3


@pytest.mark.parametrize("dynamic", [False, True])
def test_replays_keep_offsets_and_alignments_apart(dynamic, device, full_calls):
    def function(x, cos, sin):
        for start in (0, 4, 1):
            window = cos.cumsum(0)[:, start : start + 8]
            x = rope(x.cumsum(0), window, sin)
        return x

    compiled = torch.compile(function, backend="fuserope", dynamic=dynamic)
    for shift in (0, 1, 0, 4, 1):
        x, _, _ = arguments(device)
        cos, sin = torch.randn(5, 12, device=device), torch.randn(44, device=device)
        sin = sin[shift : shift + 40].view(5, 8)
        torch.testing.assert_close(compiled(x, cos, sin), function(x, cos, sin))
    assert full_calls


@pytest.mark.parametrize("limit", [1, 2**24])
def test_a_large_dead_buffer_is_not_kept_across_a_call(limit, device, full_calls, monkeypatch):
    def layers(x, cos, sin, up, down):
        for _ in range(2):
            x = (rope(x, cos, sin) @ up).tanh() @ down
        return x

    monkeypatch.setattr(wrapper, "LARGE_BYTES", limit)
    args = *arguments(device), torch.randn(8, 96, device=device), torch.randn(96, 8, device=device)
    with config.patch(force_disable_caches=True):
        got, (code,) = run_and_get_code(torch.compile(layers, backend="fuserope"), *args)
    torch.testing.assert_close(got, layers(*args), atol=1e-3, rtol=1e-3)
    assert len(re.findall(r"= empty_strided_\w+\(\(15, 96\)", code)) == (2 if limit == 1 else 1)
