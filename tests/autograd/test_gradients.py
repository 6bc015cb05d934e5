"""The backward that is derived from a plan."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import fuserope

from support import spellings
from support.marks import every_other
from support.programs import rms, rope, rope_qk
from support.spellings import EXTENTS, NORMS, ROTATIONS, rotate_half

# These cast to float32 inside, which finite differences in float64 cannot follow.
NARROWING = {
    spellings.imaginary_unit,
    spellings.by_var_mean,
    spellings.complex_product,
    spellings.round_then_weigh,
    spellings.one_plus_weight,
    spellings.layer_norm_by_hand,
}


def fused(function, args, backend="fuserope_eager", **options):
    compiled = torch.compile(function, backend=backend, **options)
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


def assert_same_gradients(function, args, **options):
    pairs = zip(gradients(fused(function, args, **options), args), gradients(function, args))
    for got, want in pairs:
        torch.testing.assert_close(got, want, rtol=2e-4, atol=2e-5 * float(want.abs().max()))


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
NARROW = sorted(f.__name__ for f in NARROWING)
WIDE = [name for name in REGIONS if name not in NARROW]


@pytest.mark.parametrize("name", every_other(WIDE))
def test_gradcheck(name, device):
    args = leaves(device, torch.float64, *SHAPES)
    compiled = fused(REGIONS[name], args)
    assert torch.autograd.gradcheck(compiled, args, fast_mode=True)


# The half that gradcheck leaves, so that `make test` differentiates every region.
@pytest.mark.parametrize("name", every_other(WIDE + NARROW, start=1))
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


@pytest.mark.parametrize("name", NARROW)
def test_regions_that_compute_in_float32(name):
    assert_same_gradients(REGIONS[name], leaves("cpu", torch.float32, *SHAPES))


@pytest.mark.parametrize("dynamic", every_other([True, False]))
def test_weight_gradients_over_many_rows_are_deterministic(dynamic, kernel_device):
    tokens = 3001 if kernel_device == "cuda" else 37
    args = leaves(kernel_device, torch.float32, (1, 4, tokens, 64), (1, 2, tokens, 64), (64,))
    args += [torch.randn(tokens, 32, device=kernel_device) for _ in range(2)]
    assert_same_gradients(region(), args, dynamic=dynamic)
    compiled = torch.compile(region(), backend="fuserope_eager", dynamic=dynamic)
    assert all(map(torch.equal, gradients(compiled, args), gradients(compiled, args)))


@pytest.mark.parametrize("turn", [rotate_half, spellings.adjacent, spellings.complex_product])
@pytest.mark.parametrize("norm", [spellings.library_rms, spellings.round_then_weigh])
def test_bfloat16_error_is_at_most_eagers(norm, turn, device):
    args = leaves(
        device, torch.bfloat16, (2, 4, 64, 128), (2, 2, 64, 128), (128,), (64, 64), (64, 64)
    )
    function = region(turn, norm)
    truth = gradients(function, [x.detach().double().requires_grad_() for x in args])
    ours, eagers = gradients(fused(function, args), args), gradients(function, args)
    for got, eager, want in zip(ours, eagers, truth):
        assert (got - want).norm() <= 1.1 * (eager - want).norm()


def test_the_forward_keeps_its_bits_and_saves_only_inputs(device):
    args, saved = leaves(device, torch.bfloat16, *SHAPES), []
    compiled = fused(region(), args)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        outputs = compiled(*args)
    assert all(map(torch.equal, outputs, region()(*args)))
    # An input that eager does not save is copied, in case the caller overwrites it.
    matches = [[n for n, x in enumerate(args) if torch.equal(x, y)] for y in saved]
    assert all(matches) and {n for found in matches for n in found} == set(range(len(args)))


@pytest.mark.parametrize("use", [lambda q, k: q.sum() + k.sum(), lambda q, k: k.square().mean()])
def test_stride_zero_and_missing_gradients(use, kernel_device):
    args = leaves(kernel_device, torch.float32, *SHAPES)
    got, want = (
        torch.autograd.grad(use(*f(*args)), args, materialize_grads=True)
        for f in (fused(region(), args), region())
    )
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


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
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


def test_second_derivatives():
    args = leaves("cpu", torch.float64, *SHAPES)
    assert torch.autograd.gradgradcheck(fused(region(), args), args, fast_mode=True)


@pytest.mark.parametrize("backend", ["fuserope_eager", "fuserope"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(reentrant, backend, device):
    def block(q, k, cos, sin):
        q, k = rope_qk(rms(q), rms(k), cos, sin)
        return (q @ k.mT).tanh()

    def function(*args):
        return checkpoint(block, *args, use_reentrant=reentrant)

    args = leaves(device, torch.float32, (2, 5, 8), (2, 5, 8), (5, 8), (5, 8))
    results = []
    for run in (fused(function, args, backend), function):
        run(*args).square().sum().backward()
        results.append([x.grad for x in args])
        for x in args:
            x.grad = None
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_autocast(device):
    def function(x, weight, cos, sin):
        with torch.autocast(device, torch.bfloat16):
            return rope(F.rms_norm(F.linear(x, weight), (16,)), cos, sin)

    args = leaves(device, torch.float32, (40, 16), (16, 16), (40, 16), (40, 16))
    compiled = fused(function, args)
    assert torch.equal(compiled(*args), function(*args))
    for got, want in zip(gradients(compiled, args), gradients(function, args)):
        assert (got - want).norm() < 0.01 * want.norm()
