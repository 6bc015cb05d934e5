"""Kernels sum in ATen's order. Float32 results show every last bit of the sum."""

import itertools
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from fuserope.ir import values
from fuserope.ir.plan import Layout, Output, Plan
from fuserope.ir.primitives import PRIMITIVES
from fuserope.ir.primitives.formulas import SUMS
from fuserope.ir.sizes import Hints, dense_strides
from fuserope.kernels.exact.orders import aten_order
from fuserope.kernels.exact.probes import row_count
from fuserope.kernels.exact.samples import random_inputs
from fuserope.kernels.launch.executable import Executable
from fuserope.kernels.lower import lower
from fuserope.kernels.reference import Reference
from fuserope.kernels.target import Target
from fuserope.patterns.decode.pattern import GatedDelta
from fuserope.testing import assert_fuses

from support import spellings
from support.plans import cuda_plan
from support.variants import variants

WIDTHS = [64, 128, 256, 1536, 5120]
NORMS = [spellings.library_rms, spellings.round_then_weigh, spellings.layer_norm]


def normed_rope(norm, turn, dim):
    def function(x, w, cos, sin):
        return turn(norm(x, w).unflatten(-1, (-1, dim)), cos, sin)

    return function


def inputs(rows, width, dtype):
    dim = min(width, 256 if width == 256 else 128)
    shapes = (rows, width), (width,), (rows, 1, dim // 2), (rows, 1, dim // 2)
    return dim, [torch.randn(shape, device="cuda", dtype=dtype) for shape in shapes]


def assert_exact_in_one_kernel(function, *args):
    with variants() as seen:
        assert_fuses(function, *args, count=1)
    assert set(seen) == {"kernel"}


@pytest.mark.gpu
@pytest.mark.parametrize("turn", [spellings.rotate_half, spellings.adjacent])
@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("norm", NORMS)
def test_norms_have_atens_bits(norm, width, turn):
    dim, args = inputs(300, width, torch.float32)
    assert_exact_in_one_kernel(normed_rope(norm, turn, dim), *args)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("width", [16, 72, 80, 96, 256])
@pytest.mark.parametrize("norm", [spellings.sum_of_squares, spellings.l2, spellings.library_rms])
def test_other_widths_and_statistics(norm, width, dtype):
    dim, args = inputs(300, width, dtype)
    assert_exact_in_one_kernel(normed_rope(norm, spellings.rotate_half, dim), *args)


@pytest.mark.gpu
@pytest.mark.parametrize("width", [96, 256, 5120])
def test_a_kernel_checked_on_many_rows_keeps_its_bits_on_few(width):
    dim, args = inputs(300, width, torch.float32)
    function = normed_rope(spellings.round_then_weigh, spellings.rotate_half, dim)
    compiled = torch.compile(function, backend="fuserope")
    for x in (args[0], *args[2:]):
        torch._dynamo.mark_dynamic(x, 0)
    assert torch.equal(compiled(*args), function(*args))
    with torch.compiler.set_stance("fail_on_recompile"), variants() as seen:
        for rows in [2, 3, 4, 7, 8, 15, 16, 17] * 4:
            args = inputs(rows, width, torch.float32)[1]
            assert torch.equal(compiled(*args), function(*args)), rows
    assert set(seen) == {"kernel"}


def simulated(x, order):
    """The sum of each row, added one term at a time as `order` says."""
    sums = order.vector if order.vector > 1 else 4
    padded = F.pad(x, (0, -x.shape[-1] % (order.threads * sums)))
    if order.vector > 1:
        reads = padded.unflatten(-1, (-1, order.threads, sums))
    else:
        reads = padded.unflatten(-1, (-1, sums, order.threads)).mT
    threads = sum(sum(reads.unbind(-3)).unbind(-1))
    for distance in order.folds:
        threads = threads + threads.roll(-distance, -1)
    return threads[..., :1]


def sum_of(x):
    """The library op, and ATen's order for it."""
    source = values.tensor_input(0, tuple(x.shape), x.dtype)
    total = values.library("sum", [source], [x.stride()], (*x.shape[:-1], 1), x.dtype)
    return total, aten_order(total, row_count(total, Hints(())))


def in_orders(plan, choices, args):
    device = args[0].device
    lowered = lower(plan, (), choices, Target.of(device))
    return Executable(plan, lowered, device).bind(()).call(*args)


@pytest.mark.parametrize(
    "shape",
    [(40, 72), (3, 96), (40, 128), (3, 256), (20, 1664), (2, 24, 8), (9, 96, 16), (1, 200, 3)],
)
def test_the_kernel_follows_the_order_that_it_is_given(shape, kernel_device):
    x = torch.randn(shape, device=kernel_device).movedim(1, -1)
    total, order = sum_of(x)
    result = Output(total, Layout(total.shape, dense_strides(total.shape), x.dtype))
    plan = Plan(kernel_device, (Layout(tuple(x.shape), x.stride(), x.dtype),), 0, 0, (result,))
    assert torch.equal(in_orders(plan, {total: order}, [x])[0], simulated(x, order))


@pytest.mark.gpu
@pytest.mark.parametrize("keys", [4, 16, 24, 64, 96, 128, 192, 256])
def test_the_order_down_a_column_is_atens(keys):
    for matrices, columns in itertools.product((1, 2, 5, 15, 16, 300), (6, 7, 32, 128)):
        x = torch.randn(matrices, keys, columns, device="cuda")
        assert torch.equal(x.sum(1), simulated(x.mT, sum_of(x.mT)[1])[..., 0]), x.shape


def step_with_norms(q, k, v, state):
    k = k / (k * k).sum(-1, keepdim=True)
    new = state + k[..., None] * (v - (state * k[..., None]).sum(-2))[..., None, :]
    state.copy_(new)
    out = (new * q[..., None]).sum(-2)
    return out / (out * out).sum(-1, keepdim=True)


@pytest.mark.parametrize(("keys", "columns"), [(128, 128), (96, 20), (24, 72)])
def test_every_sum_of_a_decode_step_follows_its_order(keys, columns, kernel_device, monkeypatch):
    shapes = (keys,), (keys,), (columns,), (keys, columns)
    q, k, v, state = (torch.randn(2, 3, *shape) for shape in shapes)
    plan = cuda_plan(step_with_norms, q, k, v, state, pattern=GatedDelta)
    sums = [value for value in plan.values if value.op in SUMS]
    orders = {x: aten_order(x, row_count(x, Hints(()))) for x in sums}
    for op in SUMS:
        in_order = replace(PRIMITIVES[op], reference=lambda _, x: simulated(x, sum_of(x)[1]))
        monkeypatch.setitem(PRIMITIVES, op, in_order)
    ours, theirs = (random_inputs(plan, Hints(()), torch.device(kernel_device)) for _ in range(2))
    got, want = [*in_orders(plan, orders, ours), *ours], [*Reference(plan)(*theirs), *theirs]
    assert len(sums) == 4 and plan.writes and all(map(torch.equal, got, want))
