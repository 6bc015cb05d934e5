"""Graphs from `make_fx`, export and AOTAutograd are fused as Dynamo's are."""

import pytest
import torch
import torch.nn.functional as F
from functorch.compile import make_boxed_func
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.fx.experimental.proxy_tensor import make_fx

import fuserope
from fuserope.backend import fuserope as compile_graph

from support import spellings
from support.programs import rms, rope


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(8))

    def forward(self, q, k, cos, sin):
        q, k = rms(q, self.weight), F.layer_norm(k, (8,), self.weight)
        return rope(q, cos, sin).flatten(0, 1), rope(k, cos, sin)


def arguments(tokens=5):
    return tuple(torch.randn(*lead, tokens, 8) for lead in ((3,), (3,), (), ()))


def rewritten(module, args):
    with fuserope.record() as report:
        run = compile_graph(module, args)
    return run, report


def assert_equal(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0)


@torch.no_grad()
@pytest.mark.parametrize("mode", ["real", "symbolic"])
@pytest.mark.parametrize("functional", [False, True])
@pytest.mark.parametrize(
    "spelling",
    [spellings.rotate_half, spellings.assigned, spellings.accumulated, spellings.complex_product],
)
def test_make_fx(spelling, functional, mode):
    def tables(tokens):
        return torch.randn(3, tokens, 8), torch.randn(tokens, 4), torch.randn(tokens, 4)

    def function(x, cos, sin):
        torch._check(x.shape[-1] == 8), torch._check(cos.shape[-1] == 4)
        return spelling(x, cos, sin)

    traced = torch.func.functionalize(function) if functional else function
    run, report = rewritten(make_fx(traced, tracing_mode=mode)(*tables(5)), tables(5))
    assert len(report.fused) == 1 and not report.missed, report
    args = tables(7 if mode == "symbolic" else 5)
    assert_equal(run(*args), function(*args))


@pytest.mark.interpreted
@pytest.mark.parametrize("decomposed", [False, True])
def test_export_with_a_dynamic_size(decomposed):
    model, tokens = nn.Sequential(), torch.export.Dim("tokens", min=2)
    model.add_module("attention", Attention())
    model.forward = lambda q, k, cos, sin: model.attention(q, k, cos, sin)
    shapes = {1: tokens}, {1: tokens}, {0: tokens}, {0: tokens}
    program = torch.export.export(model, arguments(), dynamic_shapes=shapes)
    module = (program.run_decompositions() if decomposed else program).module()
    with torch.no_grad():
        _, report = rewritten(module, arguments())
        args = arguments(11)
        assert_equal(module(*args), model(*args))
    (fused,) = report.fused
    assert fused.module == "attention" and "RMSNorm" in fused.norm and "LayerNorm" in fused.norm


def test_an_exported_model_keeps_its_gradients():
    model, args = Attention(), arguments()
    module = torch.export.export(model, args).module()
    assert rewritten(module, args)[1].fused
    got, want = (
        torch.autograd.grad(sum(y.sum() for y in m(*args)), m.weight) for m in (module, model)
    )
    torch.testing.assert_close(got, want)


@torch.no_grad()
def test_an_exported_block_keeps_its_autocast():
    class Mixed(nn.Module):
        def forward(self, x, cos, sin):
            with torch.autocast("cpu", torch.bfloat16):
                return spellings.matrix_einsum(x, cos, sin)

    args = torch.randn(3, 5, 8), torch.randn(5, 4), torch.randn(5, 4)
    module = torch.export.export(Mixed(), args).module()
    assert rewritten(module, args)[1].fused
    assert_equal(module(*args), Mixed()(*args))


def test_a_size_that_no_guard_can_fix_is_refused():
    args = arguments()[1:]
    run, report = rewritten(make_fx(rope, tracing_mode="symbolic")(*args), args)
    assert not report.fused and [miss.reason for miss in report.missed] == ["unsupported_tensor"]
    wider = [x.repeat_interleave(2, -1) for x in args]
    assert_equal(run(*wider), rope(*wider))


@pytest.mark.parametrize("dynamic", [False, True])
def test_forward_and_backward_of_aot_autograd(dynamic):
    x, cos, sin = torch.randn(3, 5, 8, requires_grad=True), torch.randn(5, 4), torch.randn(5, 4)
    backend = aot_autograd(fw_compiler=lambda *given: make_boxed_func(compile_graph(*given)))
    compiled = torch.compile(spellings.two_line_halves, backend=backend, dynamic=dynamic)
    incoming = torch.randn_like(x)
    with fuserope.record() as report:
        got, want = (
            (y := f(x, cos, sin), torch.autograd.grad(y, x, incoming))
            for f in (compiled, spellings.two_line_halves)
        )
    assert_equal(got, want)
    assert len(report.fused) == 2, report


def test_a_near_miss_gets_its_remark():
    args = torch.randn(3, 5, 8), torch.randn(5, 4), torch.randn(5, 4)
    report = rewritten(make_fx(spellings.uneven_cut)(*args), args)[1]
    assert [miss.reason for miss in report.missed] == ["not_a_rotation"]
