import runpy
from pathlib import Path

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fuserope

from support.marks import INDUCTOR, with_and_without_inductor
from support.varlen import (
    compile_and_compare,
    device_read_backs,
    hoists,
    longest,
    outer_ops,
    packed,
    stalls,
    stand_in,
)

NEW_MAXIMA = [(5, 7), (2, 10), (11, 1), (6, 6)]


def tower(x, cu_seqlens):
    for _ in range(3):
        x = stand_in(x.tanh(), cu_seqlens, longest(cu_seqlens))
    return x


@with_and_without_inductor
def test_one_graph_and_one_read_back_for_every_maximum(options, device):
    calls = [packed(*lengths, device=device) for lengths in NEW_MAXIMA]
    compiled, report = compile_and_compare(tower, *calls, options=options)
    assert len(report.graphs) == (2 if options else 1)
    assert hoists(report) == {"read-back (item)": 2}
    assert "max().item()" in report.hoisted[0].location.code
    assert outer_ops(compiled, *calls[0])["aten::item"] == 1


@pytest.mark.parametrize(
    "settings", [{}, {"fullgraph": True}, {"dynamic": True}], ids=lambda x: "".join(x) or "default"
)
def test_other_spellings(settings):
    def model(x, cu_seqlens):
        for _ in range(3):
            x = stand_in(x, cu_seqlens, max(int(cu_seqlens.diff().amax()), 1) + 1)
        return x

    compiled, report = compile_and_compare(model, packed(5, 7), packed(3, 9), **settings)
    assert len(report.graphs) == 1
    assert outer_ops(compiled, *packed(5, 7))["aten::item"] == 1


def test_the_read_back_comes_before_the_first_layer():
    def model(x, lengths):
        x = x.exp()
        cu_seqlens = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
        return tower(x, cu_seqlens)

    compiled, _ = compile_and_compare(model, args := (packed(5, 7)[0], torch.tensor([5, 7])))
    order = list(outer_ops(compiled, *args))
    assert order.index("aten::item") < order.index("aten::exp")


def test_a_write_between_layers_gives_a_second_read_back():
    def model(x, cu_seqlens):
        x = tower(x, cu_seqlens)
        cu_seqlens[1:-1].sub_(2)
        return tower(x, cu_seqlens)

    compiled, _ = compile_and_compare(model, packed(5, 7))
    assert outer_ops(compiled, *packed(5, 7))["aten::item"] == 2


def test_two_cu_seqlens_keep_their_own_maxima():
    def model(x, windows, images):
        for cu_seqlens in (windows, images, windows, images):
            x = stand_in(x, cu_seqlens, longest(cu_seqlens))
        return x

    compiled, _ = compile_and_compare(model, args := (*packed(3, 3, 6), packed(12)[1]))
    assert outer_ops(compiled, *args)["aten::item"] == 2


def test_a_copy_from_the_cpu_is_not_read_back():
    """The meta device holds no data, so only a maximum computed on the host can be right."""

    def model(x, on_host):
        for layer in range(4):
            cu_seqlens = on_host.to("meta", torch.int64)
            if layer == 2:
                cu_seqlens = cu_seqlens.to("meta", torch.int32).to("meta") * 2
            x = stand_in(x, on_host, longest(cu_seqlens))
        return x

    x, ends = packed(5, 7)
    expected = x
    for maximum in (7, 7, 14, 7):
        expected = stand_in(expected, ends, maximum)
    assert torch.equal(torch.compile(model, backend="fuserope")(x, ends), expected)


def test_lengths_from_a_python_list():
    def model(x, cu_seqlens):
        for _ in range(2):
            x = stand_in(x, cu_seqlens, longest(torch.tensor([0, 5, 12], device=x.device)))
        return x

    _, report = compile_and_compare(model, packed(5, 7))
    assert hoists(report) == {"read-back (item)": 1}


def test_a_source_that_changes_after_the_copy_is_not_used():
    def model(x, on_host):
        cu_seqlens = on_host.to("meta")
        on_host[1:-1].add_(1)
        return stand_in(x, on_host, longest(cu_seqlens))

    with pytest.raises(RuntimeError, match="meta tensors"):
        torch.compile(model, backend="fuserope")(*packed(5, 7))


class FlashStyle(torch.autograd.Function):
    """Takes `max_seqlen` and keeps it for the backward op, as flash-attn does."""

    @staticmethod
    def forward(ctx, x, cu_seqlens, max_seqlen):
        ctx.save_for_backward(cu_seqlens)
        ctx.max_seqlen = max_seqlen
        return torch.ops.tests.attention(x, cu_seqlens, max_seqlen)

    @staticmethod
    def backward(ctx, gradient):
        return torch.ops.tests.attention(gradient, *ctx.saved_tensors, ctx.max_seqlen), None, None


@pytest.mark.parametrize(
    ("options", "how"),
    [*(({}, x) for x in ("infer", "train", "checkpoint")), (INDUCTOR, "train")],
)
def test_through_an_autograd_function(options, how):
    def model(x, cu_seqlens):
        for _ in range(3):
            args = x, cu_seqlens, longest(cu_seqlens)
            if how == "checkpoint":
                x = checkpoint(FlashStyle.apply, *args, use_reentrant=False)
            else:
                x = FlashStyle.apply(*args)
        return x

    compiled = torch.compile(model, backend="fuserope", options=options)
    tolerance = {} if options else {"rtol": 0, "atol": 0}
    with fuserope.record() as report:
        for x, cu_seqlens in (packed(5, 7), packed(2, 10)):
            x.requires_grad_(how != "infer")
            results = [run(x, cu_seqlens) for run in (compiled, model)]
            torch.testing.assert_close(*results, **tolerance)
            if x.requires_grad:
                gradients = (torch.autograd.grad(y.sum(), x) for y in results)
                torch.testing.assert_close(*gradients, **tolerance)
    assert len(report.graphs) == (3 if options else 1)  # Inductor's are a forward and a backward
    assert hoists(report) == {"read-back (item)": 2}


USES_IN_PYTHON = {
    "if": lambda x, n: x + 1 if n > 6 else x - 1,
    "range": lambda x, n: sum(x * i for i in range(n)),
    "list index": lambda x, n: [x * i for i in range(12)][n],
    "dict key": lambda x, n: x * {1: 2, 7: 3}.get(n, 5),
    "slice": lambda x, n: x + x[:n].sum(0),
    "shape": lambda x, n: x + torch.ones(n, 3).sum(),
    "broadcast": lambda x, n: x + torch.ones(n if n == 1 else 12, 1, 1),
    "arithmetic": lambda x, n: x / n**0.5,
}


@pytest.mark.parametrize("use", USES_IN_PYTHON)
def test_python_uses_behave_as_before(use, capfd):
    def model(x, cu_seqlens):
        for _ in range(2):
            max_seqlen = longest(cu_seqlens)
            x = USES_IN_PYTHON[use](stand_in(x, cu_seqlens, max_seqlen), max_seqlen)
        return x

    _, report = compile_and_compare(model, packed(5, 7), packed(2, 10), packed(*[1] * 12))
    (remark,) = stalls(report)
    assert "max().item()" in remark.location.code and "before the loop" in remark.advice
    assert "data-dependent" not in capfd.readouterr().err


def test_a_shape_that_is_broadcast_when_the_value_is_one():
    def model(x, cu_seqlens):
        return torch.ops.aten.ones([longest(cu_seqlens), 1, 1]) + x

    _, report = compile_and_compare(model, packed(12), packed(*[1] * 12))
    assert "shape" in stalls(report)[0].detail


def test_one_unsafe_read_back_does_not_cost_the_others():
    def model(x, cu_seqlens):
        for _ in range(3):
            x = stand_in(x, cu_seqlens, longest(cu_seqlens))
        return x[: cu_seqlens[1].item()]

    _, report = compile_and_compare(model, packed(5, 7), packed(2, 10))
    assert hoists(report) == {"read-back (item)": 2}


def test_unrelated_read_backs_make_no_noise():
    def model(x, count):
        return x[: count.item()] * x.sum().item(), count[None].tolist()

    _, report = compile_and_compare(model, (torch.randn(5), torch.tensor(3)))
    assert not report.hoisted and not report.missed


def example_tower(**sizes):
    return runpy.run_path(str(Path(__file__).parents[2] / "examples/vision_tower.py"))[
        "VisionTower"
    ](**sizes)


@pytest.mark.gpu
@pytest.mark.parametrize("on_host", [False, True])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"mode": "reduce-overhead"},
        {"options": INDUCTOR},
        {"options": INDUCTOR | {"triton.cudagraphs": True}},
    ],
    ids=["exact", "cuda graphs", "inductor", "inductor's cuda graphs"],
)
@torch.no_grad()
def test_varlen_attn(settings, on_host):
    """A stale maximum would leave the tokens past it without attention."""
    model = example_tower(layers=3, heads=2, mlp_width=64).to("cuda", torch.bfloat16)
    compiled = torch.compile(model, backend="fuserope", **settings)
    with fuserope.record() as report:
        for rows in (16, 16, 16, 30, 30, 30, 16, 8):
            x, positions, ends = model.inputs((rows, 16), (32 - rows, 16))
            args = x, positions, ends.cpu() if on_host else ends
            ours, theirs = compiled(*args).float(), model(*args).float()
            if "options" not in settings:
                assert torch.equal(ours, theirs)
            assert ((ours - theirs).norm(dim=-1) / theirs.norm(dim=-1)).max() < 0.02
    assert len(report.graphs) == (2 if "options" in settings else 1)
    assert device_read_backs(compiled, *args) == (0 if on_host else 1)
