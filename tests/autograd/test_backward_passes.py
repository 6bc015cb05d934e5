"""Higher-order, batched and repeated backward passes, hooks and checkpoints are as in eager."""

import gc
import weakref
from functools import partial

import pytest
import torch
import torch.autograd.forward_ad as forward_ad
import torch.nn.functional as F
from torch.autograd import grad
from torch.autograd.functional import hessian, jacobian
from torch.autograd.graph import save_on_cpu
from torch.utils.checkpoint import checkpoint

from fuserope.testing import assert_exact

from support.compare import assert_as_eager, reasons
from support.gradients import FUNCTIONS, gate, is_fused, leaves, narrowing, penalised, tanh
from support.programs import rms
from support.varlen import outer_ops

pytestmark = pytest.mark.filterwarnings("ignore:fuserope. a call runs the original")


@pytest.mark.parametrize("function", FUNCTIONS)
def test_higher_order_gradients(function, device, one_thread):
    def scenario(run):
        x, w = args = leaves(device)
        y = run(x, w)
        slopes = [grad(part.square().sum(), x, create_graph=True)[0] for part in y.chunk(2, -1)]
        bends = [grad(slope.square().sum(), x, create_graph=True)[0] for slope in slopes]
        (sum(bends).square().sum() + y.sum()).backward()
        return slopes, bends, x.grad, w.grad, penalised(run, args)

    assert is_fused(assert_as_eager(scenario, function))


@pytest.mark.parametrize("inside_checkpoint", [False, True])
def test_a_gradient_penalty_with_dynamic_sizes(inside_checkpoint, device, one_thread):
    def scenario(run):
        run = partial(checkpoint, run, use_reentrant=False) if inside_checkpoint else run
        return [penalised(run, leaves(device, rows, torch.bfloat16)) for rows in (6, 9)]

    assert is_fused(assert_as_eager(scenario, gate, dynamic=True))


def test_a_second_gradient_keeps_no_tensor_alive():
    compiled, (x, w) = torch.compile(gate, backend="fuserope"), leaves("cpu")
    penalised(compiled, (x, w))
    gc.disable()
    try:
        y = compiled(x * 1, w)
        node, (slope,) = weakref.ref(y.grad_fn), grad(y.square().sum(), x, create_graph=True)
        grad(slope.sum(), y, create_graph=True)
        del y, slope
        assert node() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("function", FUNCTIONS)
def test_batched_gradients(function, device, one_thread):
    def scenario(run):
        y, seeds = run(*(args := leaves(device))), torch.randn(3, 6, 8, device=device)
        return (
            grad(y, args, seeds, retain_graph=True, is_grads_batched=True),
            torch.vmap(lambda seed: grad(y, args, seed, retain_graph=True))(seeds),
            jacobian(run, tuple(args), vectorize=True),
            hessian(lambda *given: run(*given).square().sum(), tuple(args), vectorize=True),
            grad(
                jacobian(run, tuple(args), True, vectorize=True)[0].square().sum() + y.sum(), args
            ),
        )

    assert is_fused(assert_as_eager(scenario, function))


def test_a_gradient_with_a_tangent(device):
    def scenario(run):
        y = run(*(args := leaves(device)))
        with forward_ad.dual_level():
            seed = forward_ad.make_dual(torch.randn_like(y), torch.randn_like(y))
            return [tuple(forward_ad.unpack_dual(x)) for x in grad(y, args, seed)]

    assert is_fused(assert_as_eager(scenario, tanh))


@pytest.mark.parametrize("hooks", [narrowing, save_on_cpu])
def test_saved_tensor_hooks_get_eagers_tensors(hooks, device):
    def scenario(run):
        before = run(*(args := leaves(device)))
        with hooks():
            inside = run(*args)
            found = grad(before.sum(), args)
        calls.append(outer_ops(lambda: run(*args).sum().backward()))
        return found, grad(inside.sum(), args)

    calls = []
    assert "gradient_differs" in reasons(assert_as_eager(scenario, gate))
    assert any("FusedRegionBackward" in name for name in calls[1])


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("compiled_inside", [False, True])
def test_a_checkpoint_stays_fused_across_a_recompile(compiled_inside, reentrant, device):
    checkpointed = partial(checkpoint, use_reentrant=reentrant)

    def stage(x, w):
        return F.silu(w * rms(x)) + x

    def scenario(run):
        run = partial(checkpointed, run) if compiled_inside else run
        args = [
            [torch.randn(n, device=device).requires_grad_() for n in ((4, k), k)] for k in (8, 16)
        ]
        loss = torch.cat([run(*pair) for pair in args], -1).square().sum()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            loss.backward()
        calls.append(sum(event.name == "FusedRegionBackward" for event in profile.events()))
        return [x.grad for pair in args for x in pair]

    calls = []
    assert_as_eager(scenario, stage if compiled_inside else lambda *x: checkpointed(stage, *x))
    assert calls[1] >= 2


def test_one_result_after_the_other_needs_no_retain_graph(device):
    def function(x, w, z):
        scale = z.cumprod(0)
        shifted = (x + 1).flip(0) - 2
        return (total := shifted.cumsum(0)), total + (x.tanh() * scale * w).cumsum(0)

    def scenario(run):
        (x, w), (z, _) = leaves(device), leaves(device)
        for y in run(x, w, z):
            y.sum().backward()
        return x.grad, w.grad, z.grad

    assert is_fused(assert_as_eager(scenario, function))


@pytest.mark.parametrize("order", [(0, 2, 4), (4, 3, 1)])
def test_one_input_after_the_other_needs_no_retain_graph(order, device):
    def scenario(run):
        args = [leaves(device)[0] for _ in range(5)]
        loss = run(*args).sum()
        found = [grad(loss, args[n]) for n in order]
        with pytest.raises(RuntimeError, match="a second time"):
            grad(loss, args[3])
        return found

    assert is_fused(assert_as_eager(scenario, lambda a, b, c, d, e: a * b + c.tanh() * d + e))


def test_a_leaf_copies_the_gradient_that_it_copies_in_eager(device):
    """The copy has the leaf's strides on axes of size 1, and the original has the transpose's."""
    given = [torch.randn(1, 32, 1, device=device, requires_grad=True) for _ in range(3)]
    assert assert_exact(lambda x, w, b: ((x * w + b) / 3).mT, *given, backward=True).glue
