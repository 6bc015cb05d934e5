import pytest
import torch

from fuserope.ir.decode import StepLayout
from fuserope.kernels.decode.orders import SumOrder, sum_order
from fuserope.kernels.launch.binaries import Kernel, function_from_source

SOURCE = """
import triton
import triton.language as tl
from fuserope.kernels.decode import intrinsics as aten

@triton.jit
def total(
    x, out, K: tl.constexpr, KEYS: tl.constexpr, THREADS: tl.constexpr, VECTORS: tl.constexpr
):
    key, column = tl.arange(0, KEYS)[:, None], tl.arange(0, 8)
    terms = tl.load(x + key * 8 + column[None, :], key < K, 0.0)
    tl.store(out + column, aten.ordered_sum(terms, THREADS, VECTORS))
"""


def thread_by_thread(terms, order):
    """Sums over the first dimension, as `SumOrder` describes it."""
    sums = terms.new_zeros(order.threads, 4, *terms.shape[1:])
    for key, term in enumerate(terms):
        if order.vectors:
            sums[key // 4 % order.threads, key % 4] += term
        else:
            sums[key % order.threads, key // order.threads % 4] += term
    totals = sums[:, 0] + sums[:, 1] + sums[:, 2] + sums[:, 3]
    while len(totals) > 1:
        totals = sum(totals.chunk(2))
    return totals[0]


@pytest.mark.parametrize(
    ("keys", "order"),
    [
        (2, SumOrder(1)),
        (24, SumOrder(1)),
        (96, SumOrder(4)),
        (96, SumOrder(64)),
        (256, SumOrder(32, True)),
    ],
)
def test_the_kernel_sums_in_the_stated_order(keys, order, kernel_device):
    terms, out = torch.randn(keys, 8, device=kernel_device), torch.empty(8, device=kernel_device)
    constants = {
        "K": keys,
        "KEYS": 1 << (keys - 1).bit_length(),
        "THREADS": order.threads,
        "VECTORS": order.vectors,
    }
    kernel = Kernel(
        function_from_source(SOURCE, "total"),
        {"x": "*fp32", "out": "*fp32"},
        frozenset(),
        2,
        constants,
    )
    kernel.load(terms.device)(1, terms, out)
    assert torch.equal(out, thread_by_thread(terms, order))


@pytest.mark.gpu
@pytest.mark.parametrize("keys", [4, 16, 24, 64, 96, 128, 192, 256])
def test_the_stated_order_is_atens(keys):
    for rows in (1, 2, 5, 15, 16, 300):
        for columns in (1, 6, 7, 32, 128):
            x = torch.randn(rows, keys, columns, device="cuda")
            order = sum_order(tuple(x.shape), StepLayout(tuple(x.shape), x.stride(), x.dtype), 1)
            assert order, x.shape
            assert torch.equal(x.sum(1).cpu(), thread_by_thread(x.cpu().transpose(0, 1), order)), (
                x.shape
            )
