"""Which regions `InductorPass` leaves to Inductor."""

import pytest
import torch
import torch.nn.functional as F
from torch._inductor import config

import fuserope
from fuserope.deploy import inductor_wins
from fuserope.testing import assert_fuses, assert_refuses

from support.marks import INDUCTOR
from support.programs import rms, rope


@pytest.fixture
def args(kernel_device, monkeypatch):
    monkeypatch.setattr(inductor_wins, "LARGE_ELEMENTS", 3 * 20 * 8)
    return [torch.randn(*lead, 20, 8, device=kernel_device) for lead in ((3,), (), ())]


def channels_first(x, cos, sin):
    return rope(x.mT.cumsum(0).contiguous().mT, cos, sin)


def odd_halves(*args):
    return rope(*(x[..., :6].repeat(1, 1, 3).cumsum(0).half() for x in args))


def summed(*args):
    return rope(*args).sum(-1)


def elu_after(*args):
    return F.elu(rope(*args))


def silu_before(x, cos, sin):
    return rope(F.silu(x), cos, sin)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (channels_first, "not adjacent"),
        (odd_halves, "odd number"),
        (elu_after, "`elu`"),
        (silu_before, "`silu`"),
        (summed, "`sum`"),
    ],
)
def test_a_region_is_left_with_a_remark(function, words, args):
    report = assert_refuses(function, *args, options=INDUCTOR, reason="left_to_inductor")
    assert [words in miss.detail for miss in report.missed] == [True]
    assert_fuses(function, *args, options=INDUCTOR, count=1)


def stored_anyway(*args):
    y = rope(*args)
    return F.elu(y), y


def needed_again(x, cos, sin):
    y = F.silu(x)
    return rope(y, cos, sin), y.cumsum(0)


KEPT = {
    "plain": (rope, {}),
    "result stored anyway": (stored_anyway, {}),
    "input needed again": (needed_again, {}),
    "norm": (lambda x, *tables: elu_after(rms(x), *tables), {}),
    "small": (lambda x, *tables: elu_after(x[1:], *tables), {}),
    "strict": (elu_after, {"fuserope.strict": True}),
    "without Inductor": (elu_after, {"fuserope.exact": True}),
}


@pytest.mark.parametrize("name", KEPT)
def test_other_regions_are_fused(name, args):
    function, options = KEPT[name]
    report = assert_fuses(function, *args, options=INDUCTOR | options)
    assert len(report.fused) == 1 and not report.missed


def test_an_exact_pass_leaves_none(args):
    options = {"post_grad_custom_post_pass": fuserope.InductorPass({"fuserope.exact": True})}
    with fuserope.record() as report, config.patch(force_disable_caches=True):
        torch.testing.assert_close(
            torch.compile(elu_after, options=options)(*args), elu_after(*args)
        )
    assert len(report.fused) == 1 and not report.missed


def own_tables(x, positions, frequencies):
    angles = positions[..., None].float() * frequencies
    cos, sin = (torch.cat(table.unbind(1), -1) for table in (angles.cos(), angles.sin()))
    return rope(x, cos, sin)


def test_learned_frequencies_keep_their_gradient(args):
    x, positions = args[0], torch.randint(9, (20, 2), device=args[0].device)
    frequencies = torch.rand(4, device=x.device, requires_grad=True)
    compiled = torch.compile(own_tables, backend="fuserope", options=INDUCTOR)
    with fuserope.record() as report:
        results = [
            function(x, positions, frequencies).square().sum()
            for function in (own_tables, compiled)
        ]
    want, got = (torch.autograd.grad(result, frequencies) for result in results)
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-3)
    assert len(report.fused) == 1
