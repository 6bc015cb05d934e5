"""The backward pass of a fused region has eager's bits."""

import pytest
import torch
import torch.nn.functional as F

import fuserope
from fuserope.kernels.exact.verify import difference

from support import spellings
from support.compare import reasons
from support.marks import INDUCTOR, every_other
from support.programs import rms, rope
from support.spellings import EXTENTS, NORMS, ROTATIONS, rotate_half


def fused(function, args, **settings):
    compiled = torch.compile(function, backend="fuserope", **settings)
    with fuserope.record() as report:
        compiled(*args)
    assert len(report.fused) == 1 and all(miss.reason == "left_outside" for miss in report.missed)
    return compiled


def leaves(device, dtype, *shapes):
    return [torch.randn(shape).to(device, dtype).requires_grad_() for shape in shapes]


def gradients(function, args, seeds=None):
    outputs = function(*args)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    generator = torch.Generator().manual_seed(1)
    seeds = seeds or [torch.randn(y.shape, generator=generator).bfloat16().to(y) for y in outputs]
    inputs = [x for x in args if x.requires_grad]
    return torch.autograd.grad(outputs, inputs, seeds, materialize_grads=True)


def assert_same_gradients(function, args, **settings):
    got = gradients(fused(function, args, **settings), args)
    assert not difference(got, gradients(function, args))


@pytest.fixture(autouse=True)
def backward_is_fused(caplog):
    with caplog.at_level("INFO", "fuserope"):
        yield
    assert not [x for x in caplog.get_records("call") if "runs unfused" in x.getMessage()]


def region(turn=rotate_half, norm=spellings.library_rms, extent=spellings.everything):
    def function(q, k, w, cos, sin):
        return tuple(extent(turn, norm(x, w), cos, sin) for x in (q, k))

    return function


def two_streams(q, k, w, cos, sin):
    x = torch.cat((F.rms_norm(q[:, :1], w.shape, w), F.rms_norm(k, w.shape, w.flip(0))), 2)
    return rotate_half(x, cos.repeat(2, 1), sin.repeat(2, 1))


def shared_key(q, k, w, cos, sin):
    return torch.cat((q, rotate_half(k * w, cos, sin).expand(-1, 2, -1, -1)), -1)


def across_heads(q, k, w, cos, sin):
    flat = F.rms_norm(q.transpose(1, 2).flatten(2), (16,), w.repeat(2))
    return spellings.assigned(flat.unflatten(2, (2, 8)), cos[:, None], sin[:, None])


def norm_afterwards(q, k, w, cos, sin):
    return F.layer_norm(rotate_half(q, cos, sin), w.shape, w) * 0.3


def complex128(q, k, w, cos, sin):
    z = torch.view_as_complex((q * w).unflatten(-1, (-1, 2)))
    return torch.view_as_real(z * torch.complex(cos, sin))


def on_a_copy(x, cos, sin):
    """Eager cannot differentiate a product whose factor is overwritten afterwards."""
    return rotate_half(x.clone(), cos, sin)


REGIONS = {
    **{turn.__name__: region(turn=turn) for turn in ROTATIONS},
    **{norm.__name__: region(norm=norm) for norm in NORMS},
    **{extent.__name__: region(turn=on_a_copy, extent=extent) for extent in EXTENTS},
    **{f.__name__: f for f in (two_streams, shared_key, across_heads, norm_afterwards, complex128)},
}
SHAPES = (2, 2, 3, 8), (2, 1, 3, 8), (8,), (3, 4), (3, 4)


@pytest.mark.parametrize("name", every_other(REGIONS))
def test_every_spelling(name, device):
    dtype = torch.float64 if name == "complex128" else torch.bfloat16
    assert_same_gradients(REGIONS[name], leaves(device, dtype, *SHAPES))


# The other half, so that `make test` differentiates every region.
@pytest.mark.parametrize("name", every_other(REGIONS, start=1))
def test_backward_kernels(name, kernel_device):
    assert_same_gradients(REGIONS[name], leaves(kernel_device, torch.float32, *SHAPES))


@pytest.mark.parametrize("name", ["matrix_columns", "matrix_sum"])
def test_a_dynamic_table_width_that_a_guard_ties_to_the_head_size(name, kernel_device):
    args = leaves(kernel_device, torch.float32, *SHAPES)
    assert_same_gradients(REGIONS[name], args, dynamic=True)


def every_other_token(x, cos, sin):
    return rope(x[:, ::2], cos, sin)


def every_other_row(x, cos, sin):
    return rope(x, cos[::2], sin[::2])


@pytest.mark.parametrize(
    ("function", "tokens", "rows"), [(every_other_token, 10, 5), (every_other_row, 5, 10)]
)
def test_token_counts_that_only_a_guard_makes_equal(function, tokens, rows, device):
    args = leaves(device, torch.float32, (3, tokens, 8), (rows, 8), (rows, 8))
    assert_same_gradients(function, args, dynamic=True)


@pytest.mark.parametrize("dynamic", every_other([True, False]))
def test_weight_gradients_over_many_rows(dynamic, kernel_device):
    tokens = 3001 if kernel_device == "cuda" else 37
    args = leaves(kernel_device, torch.float32, (1, 4, tokens, 64), (1, 2, tokens, 64), (64,))
    args += [torch.randn(tokens, 32, device=kernel_device) for _ in range(2)]
    assert_same_gradients(region(), args, dynamic=dynamic)


@pytest.mark.parametrize("turn", every_other([rotate_half, spellings.complex_product]))
@pytest.mark.parametrize("norm", [spellings.library_rms, spellings.round_then_weigh])
def test_real_widths(norm, turn, device):
    shapes = (2, 4, 64, 128), (2, 2, 64, 128), (128,), (64, 64), (64, 64)
    assert_same_gradients(region(turn, norm), leaves(device, torch.bfloat16, *shapes))


@pytest.mark.parametrize(
    "function",
    [lambda x, y, w: F.silu(x) * y, lambda x, y, w: w * rms(x + y)],
    ids=["gate", "norm"],
)
def test_a_backward_pass_is_one_fused_call(function, device):
    args = leaves(device, torch.float32, (300, 256), (300, 256), (256,))
    compiled = torch.compile(function, backend="fuserope")
    assert not difference(gradients(compiled, args), gradients(function, args))
    y = compiled(*args)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        y.backward(torch.ones_like(y))
    assert sum(event.name.startswith("fuserope::") for event in profile.events()) == 1


def test_a_region_saves_only_its_inputs(device):
    args = leaves(device, torch.bfloat16, *SHAPES)
    q, _ = fused(region(), args)(*args)
    saved = [x for x in q.grad_fn.saved_tensors if x.numel()]
    assert saved and all(any(torch.equal(x, y) for x in args) for y in saved)


@pytest.mark.parametrize("use", [lambda q, k: q.sum() + k.sum(), lambda q, k: k.square().mean()])
def test_stride_zero_and_missing_gradients(use, kernel_device):
    args = leaves(kernel_device, torch.float32, *SHAPES)
    got, want = (
        torch.autograd.grad(use(*f(*args)), args, materialize_grads=True)
        for f in (fused(region(), args), region())
    )
    assert not difference(got, want)


def test_incoming_gradients_are_not_overwritten(kernel_device):
    args = leaves(kernel_device, torch.float32, *SHAPES)
    seeds = [torch.randn_like(x) for x in args[:2]]
    before = [seed.clone() for seed in seeds]
    gradients(fused(region(), args), args, seeds)
    assert all(map(torch.equal, seeds, before))


def test_frozen_inputs(device):
    args = leaves(device, torch.float32, *SHAPES)
    args = [args[0], *(x.detach() for x in args[1:])]
    compiled = fused(region(), args)
    assert [y.requires_grad for y in compiled(*args)] == [True, False]
    got, want = (
        torch.autograd.grad(f(*args)[0].square().sum(), args[0]) for f in (compiled, region())
    )
    assert not difference(got, want)


def test_autocast(device):
    def function(x, weight, cos, sin):
        with torch.autocast(device, torch.bfloat16):
            return rope(F.rms_norm(F.linear(x, weight), (16,)), cos, sin)

    args = leaves(device, torch.float32, (40, 16), (16, 16), (40, 16), (40, 16))
    assert_same_gradients(function, args)


def test_a_backward_pass_inside_autocast_and_then_outside(device):
    args = leaves(device, torch.bfloat16, *SHAPES)
    function = region(norm=spellings.round_then_weigh)
    compiled = fused(function, args)
    for enabled in (True, False):
        results = [run(*args)[0].float().square().sum() for run in (compiled, function)]
        with torch.autocast(device, torch.bfloat16, enabled):
            assert not difference(*(torch.autograd.grad(y, args[::2]) for y in results))


@pytest.mark.slow
def test_inductor_differentiates_before_the_regions_are_fused(device):
    args = leaves(device, torch.float32, (3, 5, 8), (5, 8), (5, 8))
    with fuserope.record() as report:
        got = gradients(torch.compile(rope, backend="fuserope", options=INDUCTOR), args)
    assert not {"internal_error", "kernel_failed"} & reasons(report)
    torch.testing.assert_close(got, gradients(rope, args))
