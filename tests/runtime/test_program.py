"""Straight-line code. On the CPU, C++ loops stand in for kernels."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fuserope.kernels.custom_ops import runner
from fuserope.kernels.custom_ops.runner import Runner
from fuserope.runtime import analysis

from support.check_programs import PREFIX, profiled
from support.programs import rope


@pytest.fixture
def full_calls(monkeypatch, fresh_verdicts):
    seen, bind = [], Runner.bind
    for module in (runner, analysis):
        monkeypatch.setattr(module, "runs_kernels", lambda device: True)
    monkeypatch.setattr(Runner, "bind", lambda *args: seen.append(args) or bind(*args))
    return seen


def layer(x, cos, sin):
    q, k, v = x.cumsum(0).unflatten(-1, (3, 8)).unbind(-2)
    return rope(q, cos, sin), rope(k, cos, sin), v


def arguments(device, tokens=5):
    return [torch.randn(shape, device=device) for shape in ((3, tokens, 24), *[(tokens, 8)] * 2)]


@pytest.mark.parametrize("dynamic", [False, True])
def test_known_layouts_need_only_addresses(dynamic, device, full_calls):
    compiled = torch.compile(layer, backend="fuserope", dynamic=dynamic)
    for number, tokens in enumerate((5, 7, 7, 5)):
        args = arguments(device, tokens)
        full_calls.clear()
        torch.testing.assert_close(compiled(*args), layer(*args))
        assert bool(full_calls) == (number < 2)


def test_a_misaligned_argument_takes_the_full_call(device, full_calls):
    compiled, (x, cos, sin) = torch.compile(layer, backend="fuserope"), arguments(device)
    compiled(x, cos, sin)
    shifted = torch.randn(41, device=device)[1:].view(5, 8)
    torch.testing.assert_close(compiled(x, shifted, sin), layer(x, shifted, sin))


def test_profilers_and_modes_see_the_op(device, full_calls):
    compiled, args = torch.compile(layer, backend="fuserope"), arguments(device)
    compiled(*args)
    with profiled() as profiler:
        compiled(*args)
    assert sum(event.name.startswith(PREFIX) for event in profiler.events()) == 1

    class Watcher(TorchDispatchMode):
        @classmethod
        def ignore_compile_internals(cls):
            return True

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op.namespace)
            return op(*args, **kwargs or {})

    seen = []
    with Watcher():
        compiled(*args)
    assert "fuserope" in seen


def test_equal_layers_work_out_a_new_length_once(device, full_calls):
    def layers(x, cos, sin, short, long):
        for table in (short, short, short, long):
            x = rope(x.cumsum(0), cos, sin) * table[-8:]
        return x

    compiled = torch.compile(layers, backend="fuserope")
    tables = torch.randn(16, device=device), torch.randn(24, device=device)
    for tokens in (5, 6, 7):
        x, *rest = arguments(device, tokens)
        args = x[..., :8], *rest, *tables
        full_calls.clear()
        torch.testing.assert_close(compiled(*args), layers(*args))
    assert len(full_calls) == 2 * 2  # a full call binds twice
