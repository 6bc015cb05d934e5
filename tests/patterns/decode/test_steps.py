import functools
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch.profiler import ProfilerActivity, profile
from torch.testing import assert_close

import fuserope
from fuserope.ir.primitives import PRIMITIVES
from fuserope.kernels.custom_ops import prepare
from fuserope.kernels.launch.binaries import Kernel
from fuserope.testing import assert_fuses, assert_refuses

from support.decode_steps import (
    CONV_STEPS,
    DELTA_STEPS,
    concatenated,
    conv_inputs,
    delta_inputs,
    gated_norm,
    normed,
    plain,
    recur,
)
from support.marks import INDUCTOR, with_and_without_inductor
from support.variants import with_formulas

every_step = pytest.mark.parametrize("step", DELTA_STEPS + CONV_STEPS)
both_steps = pytest.mark.parametrize("step", [normed, concatenated])


def inputs_of(step, device, **sizes):
    return (delta_inputs if step in DELTA_STEPS else conv_inputs)(device, **sizes)


def eager_ops(function, args):
    """The ops that a compiled call runs outside any other op."""
    compiled = torch.compile(function, backend="fuserope")
    compiled(*args)
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        compiled(*args)
    ops = [event for event in profiler.events() if "::" in event.name]
    return [event.name for event in ops if event.cpu_parent not in ops]


def assert_as_eager(function, *args, **options):
    """Eager's bits, whether or not anything is fused."""
    ours, theirs = ([x.clone() for x in args] for _ in range(2))
    with fuserope.record() as report:
        got = torch.compile(function, backend="fuserope", **options)(*ours)
    assert_close((got, ours), (function(*theirs), theirs), rtol=0, atol=0, check_stride=True)
    assert not [
        miss
        for miss in report.missed
        if miss.reason in ("internal_error", "mismatch", "kernel_failed")
    ]
    return report


@every_step
def test_each_spelling_is_one_call_with_eagers_bits(step, device):
    report = assert_fuses(step, *inputs_of(step, device), count=1)
    assert "in place" in report.fused[0].layout


@every_step
def test_each_spelling_as_one_kernel(step, kernel_device):
    report = with_formulas(assert_fuses, step, *inputs_of(step, kernel_device), count=1)
    assert report.fused[0].kernel_source.count("program = tl.program_id") == 1


@both_steps
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_kernels_round_where_eager_does(step, dtype, kernel_device):
    assert_fuses(step, *inputs_of(step, kernel_device, dtype=dtype), count=1)


@both_steps
def test_nothing_else_runs(step, device):
    (name,) = eager_ops(step, inputs_of(step, device, dtype=torch.bfloat16))
    assert name.startswith("fuserope::gated_delta" if step is normed else "fuserope::causal_conv")


def test_the_gated_norm_is_in_the_same_call(device):
    (name,) = eager_ops(gated_norm, delta_inputs(device, dtype=torch.bfloat16))
    assert name.startswith("fuserope::gated_delta")


def across_heads(*args):
    return F.rms_norm(plain(*args).flatten(1), [4 * 24])


def along_the_values(*args):
    return plain(*args), args[-1].sum(-1)


@pytest.mark.parametrize("step", [across_heads, along_the_values])
def test_a_sum_that_no_program_can_take_stays_outside(step, kernel_device, monkeypatch):
    def as_on_a_gpu(request, lowered):
        operands = request.operands._replace(device=torch.device("cuda"))
        check(request._replace(operands=operands), lowered)

    check = prepare.check_delegation
    monkeypatch.setattr(prepare, "check_delegation", as_on_a_gpu)
    (fused,) = with_formulas(assert_fuses, step, *delta_inputs(kernel_device), count=1).fused
    assert "in place" in fused.layout and not fused.norm


@both_steps
def test_under_inductor(step, device):
    report = assert_fuses(step, *inputs_of(step, device), count=1, options=INDUCTOR)
    assert "in place" in report.fused[0].layout


@pytest.mark.parametrize(
    "sizes",
    [
        {"batch": 1, "heads": 1},
        {"batch": 3, "heads": 1},
        {"batch": 1, "heads": 6, "groups": 3},
        {"heads": 2, "groups": 2, "keys": 24, "values": 24},
        {"batch": 4, "keys": 4, "values": 4},
    ],
)
@pytest.mark.interpreted
def test_sizes_that_could_be_confused(sizes, device):
    assert_fuses(normed, *delta_inputs(device, **sizes), count=1)


@pytest.mark.parametrize(
    "sizes", [{"batch": 1, "columns": 3}, {"tokens": 3}, {"channels": 4}, {"columns": 8}]
)
@pytest.mark.interpreted
def test_windows(sizes, device):
    assert_fuses(concatenated, *conv_inputs(device, **sizes), count=1)


@both_steps
@with_and_without_inductor
def test_one_graph_serves_every_batch_size(step, options, device):
    compiled = torch.compile(step, backend="fuserope", dynamic=True, options=options)
    tolerance = {} if options else {"rtol": 0, "atol": 0}
    with fuserope.record() as report:
        for batch in (3, 2, 13):
            ours = inputs_of(step, device, batch=batch)
            theirs = [x.clone() for x in ours]
            assert_close((compiled(*ours), ours[-1]), (step(*theirs), theirs[-1]), **tolerance)
    assert len(report.fused) == 1


def test_other_sizes_and_numbers_are_guarded():
    def scaled(scale, *args):
        return normed(*args) * scale, args[0].float().size(0)

    compiled = torch.compile(scaled, backend="fuserope", dynamic=True)
    for scale, sizes in [
        (0.5, {}),
        (0.3, {}),
        (0.3, {"values": 10}),
        (0.3, {"batch": 5, "heads": 6}),
    ]:
        ours = delta_inputs("cpu", **sizes)
        theirs = [x.clone() for x in ours]
        assert_close(
            (compiled(scale, *ours), ours), (scaled(scale, *theirs), theirs), rtol=0, atol=0
        )


def test_a_head_size_that_is_marked_dynamic_keeps_its_nodes():
    args = delta_inputs("cpu")
    for tensor in (args[2], args[5]):
        torch._dynamo.mark_dynamic(tensor, tensor.ndim - 1)
    with fuserope.record() as report:
        torch.compile(plain, backend="fuserope")(*args)
    assert [miss.reason for miss in report.missed] == ["unsupported_tensor"]


def test_the_last_token_of_a_growing_sequence_needs_no_new_graph():
    def last(text, *args):
        return concatenated(text[:, -1:].mT, *args)

    compiled = torch.compile(last, backend="fuserope", dynamic=True)
    with fuserope.record() as report:
        for tokens in (5, 6, 9):
            x, *ours = conv_inputs("cpu", tokens=tokens)
            theirs = [x.clone() for x in ours]
            assert torch.equal(compiled(x.mT, *ours), last(x.mT, *theirs))
    assert len(report.fused) == 1


def test_layers_of_one_cache_share_an_op(device):
    def layers(q, k, v, gate, beta, cache):
        for layer in range(3):
            out, new = recur(q, k, v, gate, beta, cache[layer])
            cache[layer].copy_(new)
            v = out.tanh()
        return v

    *tokens, state = delta_inputs(device)
    report = assert_fuses(layers, *tokens, torch.stack([state, -state, state / 2]), count=3)
    assert len({fused.op for fused in report.fused}) == 1
    assert "in place" in report.fused[0].layout


def each_token(q, k, tokens, gate, beta, state):
    outputs, new = [], state
    for v in tokens.unbind():
        out, new = recur(q, k, v, gate, beta, new)
        outputs.append(out)
    state.copy_(new)
    return outputs


def token_inputs(tokens, device):
    q, k, v, *rest = delta_inputs(device, heads=2, keys=8, values=6)
    return q / 2, k / 2, torch.randn(tokens, *v.shape, device=device), *rest


@pytest.mark.parametrize(("tokens", "calls"), [(8, 1), (26, 2)])
def test_the_tokens_of_one_state_share_a_call(tokens, calls):
    assert_fuses(each_token, *token_inputs(tokens, "cpu"), count=calls)


@pytest.mark.parametrize(("tokens", "kernels"), [(3, 1), (7, 3)])
def test_three_tokens_of_one_state_share_a_kernel(tokens, kernels, kernel_device):
    report = with_formulas(assert_fuses, each_token, *token_inputs(tokens, kernel_device), count=1)
    assert report.fused[0].kernel_source.count("tl.program_id") == kernels


def returns_the_state(*args):
    return recur(*args)


def returns_the_old_state_too(*args):
    old = args[-1].clone()
    return plain(*args), old, args[-1]


def reads_the_state_before_the_write(*args):
    out, new = recur(*args)
    before = args[-1].cumsum(-1) + out.tanh()[:, :, None]
    args[-1].copy_(new)
    return before


def changes_an_input_midway(q, k, v, gate, beta, state):
    state = state * gate.exp()[..., None, None]
    gate.tanh_()
    k = k * 2
    v.cos_()
    return recur(q, k, v, gate, beta, state)


def stores_the_transpose(q, k, v, gate, beta, state):
    square = state[..., :16]
    out, new = recur(q, k, v[..., :16], gate, beta, square)
    square.copy_(new.mT)
    return out


def stores_into_the_next_row(q, k, v, gate, beta, state):
    out, new = recur(q[:-1], k[:-1], v[:-1], gate[:-1], beta[:-1], state[:-1])
    state[1:] = new
    return out


def takes_values_from_the_state(q, k, v, gate, beta, state):
    return plain(q, state[..., 0], state[:, :, 0], gate, beta, state)


def keeps_a_narrow_state(q, k, v, gate, beta, state):
    narrow = state.bfloat16().tanh()
    out, new = recur(q, k, v, gate, beta, narrow.float())
    narrow.copy_(new)
    return out, narrow


@pytest.mark.parametrize(
    "function",
    [
        returns_the_state,
        returns_the_old_state_too,
        reads_the_state_before_the_write,
        changes_an_input_midway,
        stores_the_transpose,
        stores_into_the_next_row,
        keeps_a_narrow_state,
    ],
)
@pytest.mark.interpreted
def test_other_uses_of_the_steps_memory_see_what_they_saw(function, device):
    assert assert_as_eager(function, *delta_inputs(device, batch=3)).fused


def test_inputs_that_are_parts_of_the_state(device):
    assert_as_eager(takes_values_from_the_state, *delta_inputs(device))


def test_a_window_that_is_returned(device):
    def functional(x, weight, bias, state):
        window = torch.cat([state, x], -1)
        return F.conv1d(window, weight[:, None], bias, groups=x.shape[1]), window[..., 1:]

    assert_fuses(functional, *conv_inputs(device), count=1)


def linear_attention(q, k, v, gate, beta, state):
    state.copy_(state * gate.exp()[..., None, None] + k[..., None] * v[..., None, :])
    return (state * q[..., None]).sum(-2)


def selective_scan(q, k, v, gate, beta, state):
    """Its step size comes from a product with a matrix that has the shape of a state."""
    step = (state[0, 0].tanh() * q[..., None]).sum(-2)
    state.copy_(state * gate[..., None, None] + k[..., None] * step[..., None, :])
    return (state * q[..., None]).sum(-2)


def mixes_channels(x, weight, bias, state):
    return F.conv1d(torch.cat([state, x], -1), weight[:, None].expand(-1, 2, -1), groups=20)


def prefill(x, weight, bias, state):
    return F.conv1d(x.repeat(1, 1, 9), weight[:, None], padding=3, groups=x.shape[1])


@pytest.mark.parametrize("function", [linear_attention, selective_scan, mixes_channels, prefill])
def test_look_alikes_are_left_alone(function):
    make = delta_inputs if function in (linear_attention, selective_scan) else conv_inputs
    report = assert_as_eager(function, *make("cpu"))
    assert not report.fused and not report.missed


def test_special_values_land_where_eager_puts_them(kernel_device):
    q, k, v, gate, beta, state = delta_inputs(kernel_device, keys=24)
    v[0, 0, 0], k[0, 1, 3], state[1, 0, 2, 5] = torch.inf, torch.nan, -torch.inf
    gate[1, 1], gate[1, 2], beta[1, 2], state[1, 3], v[1, 3] = -torch.inf, -95.0, -100.0, -0.0, -0.0
    assert_fuses(plain, q, k, v, gate, beta, state, count=1)


def test_under_autocast_and_inference_mode(device):
    def mixed(*args):
        with torch.autocast(device, torch.bfloat16):
            return concatenated(*args)

    with torch.inference_mode():
        assert assert_as_eager(mixed, *conv_inputs(device)).fused


def test_a_step_that_needs_a_gradient_keeps_its_nodes():
    q, *rest = delta_inputs("cpu")
    rest[0].requires_grad_()
    assert_refuses(recur, q, *rest, reason="needs_gradient")
    assert_fuses(torch.no_grad()(recur), q, *rest, count=1)


def test_float64_keeps_its_nodes():
    assert_refuses(
        concatenated, *conv_inputs("cpu", dtype=torch.float64), reason="unsupported_tensor"
    )


def twice(*args):
    return [plain(*args[:5], state).tanh() for state in args[5:]]


def warnings_in(caught):
    return [str(warning.message) for warning in caught if "fuserope" in str(warning.message)]


def test_a_wrong_plan_is_caught_while_compiling(monkeypatch, recwarn, fresh_verdicts):
    monkeypatch.setitem(PRIMITIVES, "sub", replace(PRIMITIVES["sub"], reference=torch.add))
    args = delta_inputs("cpu")
    report = assert_refuses(twice, *args, -args[-1], reason="mismatch")
    assert len(report.missed) == 2 and len(warnings_in(recwarn)) == 1


def test_a_wrong_kernel_is_caught_while_compiling(kernel_device, monkeypatch, fresh_verdicts):
    def step(*args):
        """On the CPU, ATen computes all that comes before a sum."""
        return plain(*args) - args[2]

    monkeypatch.setitem(PRIMITIVES, "sub", replace(PRIMITIVES["sub"], triton={"any": "{} + {}"}))
    assert_refuses(step, *delta_inputs(kernel_device), reason="mismatch")


def test_a_kernel_that_cannot_be_built_is_dropped(
    kernel_device, monkeypatch, recwarn, fresh_verdicts
):
    def fail(*_):
        raise OSError("no compiler")

    monkeypatch.setattr(Kernel, "load", fail)
    assert_refuses(plain, *delta_inputs(kernel_device), reason="kernel_failed")
    (warning,) = warnings_in(recwarn)
    assert "no compiler" in warning


@pytest.mark.gpu
@pytest.mark.parametrize("values_first", [False, True])
@pytest.mark.parametrize(
    ("batch", "heads", "keys", "values"),
    [
        (1, 32, 128, 128),
        (64, 32, 128, 128),
        (1, 6, 96, 192),
        (3, 30, 96, 192),
        (1, 2, 256, 64),
        (2, 4, 64, 30),
    ],
)
def test_one_kernel_has_eagers_bits(batch, heads, keys, values, values_first):
    *tokens, state = delta_inputs("cuda", batch, heads, keys, values, torch.bfloat16, groups=2)
    report = assert_fuses(
        normed, *tokens, state.mT.contiguous().mT if values_first else state, count=1
    )
    source = report.fused[0].kernel_source
    assert source.count("tl.program_id") == 1 and "tl.sum" in source


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("step", "values"), [(gated_norm, 128), (gated_norm, 512), (across_heads, 24)]
)
def test_a_norm_after_the_step_never_sends_the_step_to_aten(step, values):
    report = assert_fuses(step, *delta_inputs("cuda", keys=128, values=values), count=1)
    assert "tl.sum" in report.fused[0].kernel_source
    assert ("RMSNorm" in report.fused[0].norm) == (values == 128)


@pytest.mark.gpu
@both_steps
@with_and_without_inductor
def test_one_launch_no_copy_and_no_wait(step, options):
    args = inputs_of(step, "cuda", dtype=torch.bfloat16)
    run = functools.partial(torch.compile(step, backend="fuserope", options=options), *args)
    run()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        torch.cuda.set_sync_debug_mode("error")
        try:
            run()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        torch.cuda.synchronize()
    assert len([event for event in profiler.events() if event.device_type.name == "CUDA"]) == 1
