"""Every reason code has a program that triggers it, and the printed report shows the fault.

The faulty line of each program ends in `# fault`.
"""

import inspect
import random
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fuserope
from fuserope import Reason
from fuserope.compat import dynamo_patch
from fuserope.deploy import inductor_wins
from fuserope.ir.remarks import ADVISORY
from fuserope.kernels import reference
from fuserope.kernels.custom_ops import runner
from fuserope.passes import pipeline
from fuserope.runtime import analysis
from fuserope.testing import assert_fuses, assert_refuses

from support.marks import INDUCTOR
from support.stacks import inputs

MISTAKES = []
"""Programs of `(x, cos, sin)`, each with its reason and with words that its report must have."""


def mistake(reason, words):
    def register(function):
        MISTAKES.append(pytest.param(function, reason, words, id=function.__name__))
        return function

    return register


def rotate_half(x):
    lo, hi = x.chunk(2, -1)
    return torch.cat((-hi, lo), -1)


@mistake("not_a_rotation", "both products read the same channel")
def halves_not_swapped(x, cos, sin):
    lo, hi = x.chunk(2, -1)
    turned = torch.cat((-lo, hi), -1)  # fault
    return x * cos + turned * sin


@mistake("not_a_rotation", "both products read the same channel")
def one_half_twice(x, cos, sin):
    lo = x[..., :4]
    hi = x[..., :4]  # fault
    turned = torch.cat((-hi, lo), -1)
    return x * cos + turned * sin


@mistake("not_a_rotation", "channel 0 is paired with both 1 and 4")
def split_as_neighbours_but_joined_as_halves(x, cos, sin):
    even, odd = x[..., ::2], x[..., 1::2]
    turned = torch.cat((-odd, even), -1)  # fault
    return x * cos + turned * sin


@mistake("not_a_rotation", "different tensors")
def query_in_the_keys_line(x, c, s):
    q = F.linear(x, c.t() @ c)
    k = F.linear(x, s.t() @ s)
    return k * c + rotate_half(q) * s  # fault


@mistake("not_a_rotation", "no sum gives the other")
def query_in_the_keys_line_of_a_packed_projection(x, cos, sin):
    q, k = F.linear(x, x.new_ones(16, 8)).chunk(2, -1)
    return k * cos + rotate_half(q) * sin  # fault


@mistake("not_a_rotation", "already rotated")
def variable_overwritten_too_early(x, cos, sin):
    (lo, hi), cos, sin = x.chunk(2, -1), cos[:, :4], sin[:, :4]
    lo = lo * cos - hi * sin
    hi = hi * cos + lo * sin  # fault
    return torch.cat((lo, hi), -1)


@mistake("not_a_rotation", "not of the form")
def view_overwritten_too_early(x, cos, sin):
    lo, hi, cos, sin = x[..., :4], x[..., 4:], cos[:, :4], sin[:, :4]
    x[..., :4] = lo * cos - hi * sin
    x[..., 4:] = hi * cos + lo * sin  # fault
    return x


@mistake("not_a_rotation", "not of the form")
def misplaced_parenthesis(x, cos, sin):
    turned = rotate_half(x)
    return (x * cos + turned) * sin  # fault


@mistake("unsupported_op", "`rms_norm` is inside the rotation")
def norm_in_one_product(x, cos, sin):
    normed = F.rms_norm(x, (8,))
    return normed * cos + rotate_half(x) * sin  # fault


@mistake("unsupported_op", "`clamp` is inside the rotation, and only moves")
def clamp_with_tables_under_other_names(x, c, s):
    turned = rotate_half(x).clamp(-5, 5)  # fault
    return x * c + turned * s


@mistake("unsupported_op", "no rule for aten::nan_to_num")
def op_without_a_rule(x, cos, sin):
    cross = torch.nan_to_num(rotate_half(x) * sin)  # fault
    return x * cos + cross


@mistake("unsupported_tensor", "int64")
def integers(x, cos, sin):
    x, cos, sin = x.long(), cos.long(), sin.long()
    return x * cos + rotate_half(x) * sin  # fault


def scattered_pairs(channels):
    order = random.Random(0).sample(range(channels), channels)
    return [order[order.index(channel) ^ 1] for channel in range(channels)]


PARTNERS = scattered_pairs(256)


@mistake("unsupported_indexing", "strided pieces")
def pairs_in_no_order(x, cos, sin):
    x, cos, sin = x.repeat(1, 1, 1, 32).tanh(), cos.repeat(1, 32), sin.repeat(1, 32)
    turned = x[..., PARTNERS]  # fault
    return x * cos + turned * sin


@mistake("mutation", "overwrites a tensor")
def write_between_the_products(x, cos, sin):
    turned = rotate_half(x)
    x.clamp_(-1, 1)  # fault
    return x * cos + turned * sin


@mistake("intermediate_used", "the rotation needs its result")
def table_scaled_by_an_intermediate(x, cos, sin):
    turned = rotate_half(x)
    peak = turned.abs().amax()  # fault
    return x * cos + turned * (sin * peak)


@mistake("too_large", "over 64 nodes")
def long_chain(x, cos, sin):
    turned = rotate_half(x)
    for _ in range(70):
        turned = -turned
    return x * cos + turned * sin  # fault


def assert_shows_the_fault(report, source):
    lines, first = inspect.getsourcelines(source)
    ((number, code),) = [(first + n, x.strip()) for n, x in enumerate(lines) if "# fault" in x]
    assert re.search(
        rf"(test_reasons\.py:{number}\s+|line {number}: ){re.escape(code)}", str(report)
    )


@pytest.mark.parametrize(("function", "reason", "words"), MISTAKES)
def test_the_printed_report_leads_to_the_mistake(function, reason, words):
    report = assert_refuses(function, *inputs(), reason=reason)
    assert {miss.reason for miss in report.missed} == {reason}
    assert words in " ".join(str(report).split())
    assert_shows_the_fault(report, function)
    assert all(
        miss.advice and f" {miss.node}:" in report.graphs[0].before for miss in report.missed
    )


def test_a_rotation_of_the_wrong_dimension_is_fused_as_written_and_shows():
    def across_heads(x, cos, sin):
        lo, hi = x.chunk(2, 1)
        return x * cos + torch.cat((-hi, lo), 1) * sin

    report = assert_fuses(across_heads, torch.randn(1, 4, 5, 8), *inputs()[1:], count=1)
    assert "halves along dimension -3" in str(report)


def residual_after_a_rope(x, cos, sin):
    return x + (x * cos + rotate_half(x) * sin)


def quaternion_conjugate(x, cos, sin):
    q = x[..., :4]
    return q + torch.cat((q[..., :1], -q[..., 1:]), -1)


def perpendicular(x, cos, sin):
    point = x[..., :2]
    return point + 0.1 * torch.cat((-point[..., 1:], point[..., :1]), -1)


def concatenated_relu(x, cos, sin):
    lo = x[..., :4]
    return x + torch.cat((lo, -lo), -1).relu()


@pytest.mark.parametrize(
    "function", [residual_after_a_rope, quaternion_conjugate, perpendicular, concatenated_relu]
)
def test_other_sums_near_a_signed_swap_make_no_noise(function):
    assert not fuserope.explain(function)(*inputs()).missed


def explain(model, *args):
    return fuserope.explain(model)(*(args or inputs()))


def sound(x, cos, sin):
    return x * cos + rotate_half(x) * sin  # fault


def crash(*args, **kwargs):
    raise RuntimeError("out of order")


def refused_with_a_warning():
    with pytest.warns(RuntimeWarning, match="keeps its PyTorch ops"):
        return assert_refuses(sound, *inputs()), sound


def kernel_failed(monkeypatch):
    monkeypatch.setattr(runner, "runs_kernels", lambda device: True)
    monkeypatch.setattr(runner, "Executable", crash)
    return refused_with_a_warning()


def mismatch(monkeypatch):
    """On the CPU, the plan's PyTorch ops stand for the kernel."""
    run = reference.Reference.__call__
    monkeypatch.setattr(reference.Reference, "__call__", lambda *args: [-x for x in run(*args)])
    return refused_with_a_warning()


def internal_error(monkeypatch):
    monkeypatch.setattr(pipeline, "overwrite_inputs", crash)
    return assert_refuses(sound, *inputs(), reason="internal_error"), sound


def needs_gradient(monkeypatch):
    def step(x, state, weight):
        window = torch.cat((state, x), -1)
        state.copy_(window[..., 1:].detach())
        return F.conv1d(window, weight, groups=8)  # fault

    weight = torch.randn(8, 1, 4, requires_grad=True)
    return assert_refuses(step, torch.randn(2, 8, 1), torch.randn(2, 8, 3), weight), step


def graph_break(monkeypatch):
    def debugged(x, cos, sin):
        print(end="")  # fault
        return x * cos + rotate_half(x) * sin

    def layers(x, cos, sin):
        for _ in range(2):
            x = debugged(x, cos, sin)
        return x

    return explain(layers), debugged


def separate_buffers(monkeypatch):
    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("frequencies", torch.linspace(0, 1, 8))

        def forward(self, x):
            angles = torch.arange(x.shape[-2])[:, None] * self.frequencies
            cos, sin = angles.cos(), angles.sin()  # fault
            return (x * cos + rotate_half(x) * sin).tanh()

    return explain(nn.Sequential(Layer(), Layer()), inputs()[0]), Layer


def host_sync(monkeypatch):
    def layer(x, lengths):
        parts = x.tanh().split(lengths.tolist())  # fault
        return torch.cat([part.softmax(0) for part in parts])

    return explain(layer, torch.randn(5, 8), torch.tensor([2, 3])), layer


def left_to_inductor(monkeypatch):
    def attention(x, cos, sin):
        turned = x * cos + rotate_half(x) * sin
        return F.elu(turned)  # fault

    monkeypatch.setattr(inductor_wins, "LARGE_ELEMENTS", 0)
    monkeypatch.setattr(inductor_wins, "runs_kernels", lambda device: True)
    return fuserope.explain(attention, options=INDUCTOR)(*torch.randn(3, 5, 8)), attention


def left_outside(monkeypatch):
    def squashed(x, cos, sin):
        x = F.rms_norm(x, (8,))  # fault
        return sound(x.erfc(), cos, sin)

    return explain(squashed), squashed


def no_kernels(monkeypatch):
    return explain(sound, *(x.to("meta") for x in inputs())), sound


def gradient_differs(monkeypatch):
    def half_tracked(x, cos, sin):
        with torch.no_grad():
            lo, hi = x.chunk(2, -1)  # fault
        return x * cos + torch.cat((-hi, lo), -1) * sin

    x, cos, sin = inputs()
    return explain(half_tracked, x.requires_grad_(), cos, sin), half_tracked


def other_path(monkeypatch):
    def double(x):
        return x * 2  # fault

    monkeypatch.setattr(dynamo_patch, "_PATH_HOOKS", [("torch._dynamo:renamed", None)])
    with pytest.warns(RuntimeWarning, match="runs uncompiled"):
        return explain(double, inputs()[0]), double


def no_cuda_graph(monkeypatch):
    def on_the_host(x, cos, sin):
        return x + torch.ones(8, device="cpu")  # fault

    monkeypatch.setattr(analysis, "_graphed_device", lambda flow: torch.device("meta"))
    run = fuserope.explain(on_the_host, mode="reduce-overhead")
    return run(*inputs()), on_the_host


SITUATIONS = [
    no_cuda_graph,
    other_path,
    left_outside,
    no_kernels,
    gradient_differs,
    kernel_failed,
    mismatch,
    internal_error,
    needs_gradient,
    graph_break,
    separate_buffers,
    host_sync,
    left_to_inductor,
]
"""Each is named after its reason, and returns a report and the code that it is about."""


@pytest.mark.parametrize("situation", SITUATIONS)
def test_the_printed_report_leads_to_the_cause(situation, monkeypatch, fresh_verdicts):
    report, source = situation(monkeypatch)
    assert {miss.reason for miss in report.missed} == {situation.__name__}
    if source:
        assert_shows_the_fault(report, source)


def test_every_reason_is_triggered():
    triggered = {case.values[1] for case in MISTAKES} | {case.__name__ for case in SITUATIONS}
    assert triggered == {reason.value for reason in Reason}


def test_every_reason_is_documented():
    page = (Path(__file__).parents[2] / "docs/reasons.md").read_text(encoding="utf-8")
    rows = re.findall(r"(?m)^\| `(\w+)` \| (fails|passes) \|", page)
    expected = [(reason.value, "passes" if reason in ADVISORY else "fails") for reason in Reason]
    assert sorted(rows) == sorted(expected)
