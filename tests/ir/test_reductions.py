"""One reduction node serves any axes and any combiner."""

import pytest
import torch

from fuserope.ir import values
from fuserope.ir.attributes import Combiner, Order
from fuserope.ir.plan import Layout, Output, Plan
from fuserope.ir.sizes import dense_strides
from fuserope.kernels.reference import Reference

from support.plans import run_unchecked

SHAPE = 2, 4, 8
X = values.tensor_input(0, SHAPE, torch.float32)
AXES = [(-1,), (0,), (1,), (1, 2), (0, 2), (2, 0), (0, 1, 2)]
EXPECTED = {
    Combiner.SUM: lambda x, axes: x.sum(axes, True),
    Combiner.SUM_OF_SQUARES: lambda x, axes: x.square().sum(axes, True),
    Combiner.MEAN: lambda x, axes: x.mean(axes, True),
    Combiner.SQUARED_DEVIATIONS: lambda x, axes: (x - x.mean(axes, True)).square().sum(axes, True),
    Combiner.COUNT: lambda x, axes: (x * 0 + 1).sum(axes, True),
    Combiner.MAX: lambda x, axes: x.amax(axes, True),
    Combiner.MAX_OR_NAN: lambda x, axes: x.amax(axes, True),
}


def plan_of(value):
    layouts = [Layout(x.shape, dense_strides(x.shape), x.dtype) for x in (X, value)]
    return Plan("cpu", (layouts[0],), 0, 0, (Output(value, layouts[1]),))


def small_integers():
    """Their sums are exact in any order."""
    return torch.randint(-4, 5, SHAPE).float()


@pytest.mark.parametrize("axes", AXES, ids=str)
@pytest.mark.parametrize("combiner", Combiner)
def test_a_reduction_takes_any_axes(combiner, axes):
    x, value = small_integers(), values.reduce(X, combiner, None, axes)
    want = EXPECTED[combiner](x, axes)
    assert value.shape == want.shape and values.row_length(value) == x.numel() // want.numel()
    assert torch.equal(Reference(plan_of(value))(x)[0], want)


@pytest.mark.parametrize("axes", AXES, ids=str)
def test_a_kernel_adds_the_axes_in_the_order_given(axes, kernel_device):
    """One thread adds all of a row, the last of the axes innermost."""
    x = torch.randn(SHAPE, device=kernel_device)
    value = values.reduce(X, Combiner.SUM, Order(1, 1, True, ()), axes)
    rows = x.movedim(axes, tuple(range(len(axes)))).flatten(0, len(axes) - 1)
    assert torch.equal(run_unchecked(plan_of(value), [x])[0], sum(rows).view(value.shape))
