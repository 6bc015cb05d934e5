"""Kernels sum in ATen's order. Float32 results show every last bit of the sum."""

import pytest
import torch
import torch.nn.functional as F

from fuserope.ir import values
from fuserope.ir.plan import Layout, Output, Plan
from fuserope.kernels.exact.orders import aten_order
from fuserope.kernels.launch.executable import Executable
from fuserope.kernels.lower import lower
from fuserope.testing import assert_fuses

from support import spellings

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


def assert_exact_in_one_kernel(function, *args, **options):
    """With `fuserope.exact` off, a region is exact only if the kernel has ATen's order."""
    report = assert_fuses(function, *args, count=1, options={"fuserope.exact": False}, **options)
    assert report.fused[0].exact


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
    compiled = torch.compile(function, backend="fuserope_eager", options={"fuserope.exact": False})
    for x in (args[0], *args[2:]):
        torch._dynamo.mark_dynamic(x, 0)
    assert torch.equal(compiled(*args), function(*args))
    with torch.compiler.set_stance("fail_on_recompile"):
        for rows in [2, 3, 4, 7, 8, 15, 16, 17] * 4:
            args = inputs(rows, width, torch.float32)[1]
            assert torch.equal(compiled(*args), function(*args)), rows


def simulated(x, order):
    """The sum of each row, added one term at a time as `order` says."""
    turns = -(-x.shape[1] // (order.threads * order.vector))
    padded = F.pad(x, (0, turns * order.threads * order.vector - x.shape[1]))
    reads = padded.unflatten(1, (turns, order.threads, order.vector))
    threads = sum(sum(reads.unbind(1)).unbind(-1))
    for distance in order.folds:
        threads = threads + threads.roll(-distance, 1)
    return threads[:, :1]


@pytest.mark.parametrize(("rows", "width"), [(40, 72), (3, 96), (40, 128), (3, 256), (20, 1664)])
def test_the_kernel_follows_the_order_that_it_is_given(rows, width, kernel_device):
    x = torch.randn(rows, width, device=kernel_device)
    layout = Layout(tuple(x.shape), x.stride(), x.dtype)
    source = values.tensor_input(0, layout.shape, x.dtype)
    total = values.make("sum", [source], [x.stride()], (rows, 1), x.dtype)
    plan = Plan(
        kernel_device, (layout,), 0, 0, (Output(total, Layout((rows, 1), (1, 1), x.dtype)),)
    )
    order = aten_order(total, rows)
    kernel = Executable(
        plan, lambda p, s, target, _: lower(p, s, {total: order}, target), lambda _: None
    )
    assert torch.equal(kernel.run([x])[0], simulated(x, order))
