"""Unknown effects, exceptions, dynamic integers and deep graphs change no result."""

import contextlib
import itertools
import sys

import pytest
import torch

from fuserope.ir import values
from fuserope.ir.plan import Layout, Output, Plan
from fuserope.ir.sizes import symbol
from fuserope.kernels.custom_ops.runner import Operands, Runner
from fuserope.testing import assert_fuses, assert_refuses

from support.compare import assert_as_eager, reasons
from support.decode_steps import concatenated, conv_inputs, delta_inputs, plain
from support.programs import rope
from support.varlen import longest, packed, stand_in

HIDDEN = []


@torch.compiler.allow_in_graph
def unknown(x):
    if type(x) is torch.Tensor:  # not while tracing
        HIDDEN[0].mul_(2)
    return x + 1


def assign_data(x, angles):
    angles.data = angles * 2
    return x


def set_(x, angles):
    angles.set_(angles * 2)
    return x


@pytest.mark.parametrize("effect", [assign_data, set_, lambda x, angles: unknown(x)])
def test_no_table_is_hoisted_across_an_unknown_write(effect):
    def function(x, angles):
        x = effect(rope(x, angles.cos(), angles.sin()), angles)
        return rope(x, angles.cos(), angles.sin())

    def scenario(run):
        HIDDEN[:] = [torch.rand(4, 8)]
        return run(torch.randn(3, 4, 8), HIDDEN[0])

    assert not assert_as_eager(scenario, function).hoisted


def test_no_rotation_moves_past_an_unknown_write():
    def function(q, k, cos, sin, other):
        q = rope(q, cos, sin)
        other = unknown(other)
        return q, rope(k, cos, sin), other

    def scenario(run):
        HIDDEN[:] = [torch.rand(4, 8)]
        return run(*(torch.randn(4, 8) for _ in range(2)), HIDDEN[0], *torch.randn(2, 4, 8))

    assert len(assert_as_eager(scenario, function).fused) == 2


@torch.library.custom_op("tests::picky", mutates_args=())
def picky(x: torch.Tensor, n: int) -> torch.Tensor:
    if n > 5:
        raise ValueError("too long")
    return x + n


picky.register_fake(lambda x, n: torch.empty_like(x))


def excepting(x, cu, log):
    for _ in range(2):
        n = longest(cu)
        try:
            x = picky(x, n)
        except ValueError:
            x = -x * 2
    return x


def suppressing(x, cu, log):
    for _ in range(2):
        with contextlib.suppress(ValueError):
            x = picky(x, longest(cu))
    return x


def finishing(x, cu, log):
    for _ in range(2):
        try:
            x = picky(x, longest(cu))
        finally:
            log.add_(1)
    return x


def dividing(x, cu, log):
    log.add_(1)
    return picky(x, 100 // (longest(cu) - 7))


def indexing(x, cu, log):
    log.add_(1)
    return picky(x, cu[cu].max().item())


def drawing(x, cu, log):
    return picky(x + torch.rand(()), cu[cu].max().item())


@pytest.mark.parametrize(
    "function", [excepting, suppressing, finishing, dividing, indexing, drawing]
)
def test_handlers_run_and_earlier_effects_happen(function):
    def scenario(run):
        log, result = torch.zeros(()), None
        with contextlib.suppress(ValueError, ZeroDivisionError, IndexError):
            result = run(*packed(3, 7), log)
        return result, log, torch.rand(())

    assert_as_eager(scenario, function)


def test_a_decorator_that_cleans_up_does_not_stop_the_hoist():
    def restoring(function):
        def wrapper(*args, **kwargs):
            try:
                return function(*args, **kwargs)
            finally:
                HIDDEN.clear()

        return wrapper

    @restoring
    def tower(x, cu):
        return stand_in(stand_in(x, cu, longest(cu)), cu, longest(cu))

    assert assert_as_eager(lambda run: run(*packed(3, 7)), tower).hoisted


@pytest.mark.parametrize("integers", [(-20, -3, 4, -9), (3, -20, 20, -2)])
def test_a_dynamic_slice_of_any_sign(integers, kernel_device):
    def function(x, cos, sin, start):
        count = x[:, start:].shape[1]
        x[:, start:] = rope(x[:, start:], cos[:count], sin[:count])

    def scenario(run):
        pools = [torch.randn(7, 9, 8, device=kernel_device) for _ in integers]
        for pool, start in zip(pools, integers):
            run(pool[2:5], *torch.randn(2, 12, 8, device=kernel_device).clone(), start)
        return pools

    report = assert_as_eager(scenario, function, dynamic=True)
    assert report.fused and "mismatch" not in reasons(report)


@pytest.mark.parametrize("start", [-1, 5])
def test_no_kernel_is_launched_for_sizes_that_leave_its_tensors(start, kernel_device):
    part = values.narrow(values.tensor_input(0, (8,), torch.float32), 0, symbol(0), 4)
    layouts = [Layout((size,), (1,), torch.float32) for size in (8, 4)]
    plan = Plan(kernel_device, (layouts[0],), 0, 1, (Output(part, layouts[1]),))
    runner, x = Runner("slice", plan), torch.arange(8.0, device=kernel_device)
    assert runner(x, 4).tolist() == [4, 5, 6, 7]
    with pytest.raises(values.Unsupported, match="outside a tensor"):
        runner.checked(Operands(x.device, plan.inputs, (start,), ()))


def test_an_empty_batch_is_no_decode_step():
    assert not assert_refuses(concatenated, *conv_inputs("cpu", batch=0)).missed


def many_views(x):
    for _ in range(sys.getrecursionlimit() // 2):
        x = x.transpose(0, 1).transpose(0, 1)
    return x


@pytest.mark.slow
def test_chains_longer_than_pythons_stack():
    def function(x, angles, q, *rest):
        cos, again = angles.cos(), many_views(angles.cos())
        return rope(many_views(x), cos, angles) + again, many_views(plain(many_views(q), *rest))

    report = assert_fuses(function, *torch.randn(2, 4, 8), *delta_inputs("cpu"), count=2)
    assert report.hoisted


def test_graphs_with_exponentially_many_paths():
    """Following each path would never end."""

    def features(angles):
        cos, sin = angles.cos(), angles.sin()
        for _ in range(60):
            cos, sin = cos * cos - sin * sin, 2 * cos * sin
        return torch.cat([cos, sin], -1)

    def function(x, angles, weight):
        power = x.roll(4, -1)
        for _ in itertools.repeat(None, 55):
            power = power * power
        return features(angles) @ weight + features(angles) @ (weight * 2), x * angles + power * x

    assert_refuses(function, *torch.rand(2, 4, 8), torch.randn(16, 8))


def test_a_view_that_stays_outside_keeps_the_value_behind_it_outside(device):
    def function(x, w, cos, sin):
        x = (x * 2).mul_(w)
        with torch.no_grad():
            part = x[..., :4]
        return torch.cat([rope(part.clone(), cos, sin), x[..., 4:]], -1)

    args = [torch.randn(shape, device=device) for shape in ((3, 5, 8), (8,), (5, 4), (5, 4))]
    assert_fuses(function, *args, count=1)
