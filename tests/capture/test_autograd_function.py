"""A traced `autograd.Function`, or `cond`, has the gradients of the one that the program wrote."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd.function import once_differentiable

from support.compare import assert_as_eager


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x * x

    @staticmethod
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        return gradient * 3 * x * x


class CubeOnce(Cube):
    backward = staticmethod(once_differentiable(Cube.backward))


def second_gradient(run):
    x = torch.randn(64, requires_grad=True)
    (first,) = torch.autograd.grad(run(x).sum(), x, create_graph=True)
    first.square().sum().backward()
    return first, x.grad


def test_its_backward_pass_can_be_differentiated():
    assert_as_eager(second_gradient, lambda x: Cube.apply(x).sin(), fullgraph=True)


def test_unless_it_forbids_that():
    compiled = torch.compile(lambda x: CubeOnce.apply(x).sin(), backend="fuserope", fullgraph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        second_gradient(compiled)


def test_a_write_to_a_saved_tensor_raises():
    x = torch.randn(4, requires_grad=True) * 1
    y = torch.compile(lambda x: Cube.apply(x) + 1, backend="fuserope", fullgraph=True)(x)
    x.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_hooks_see_its_saved_tensors():
    def scenario(run):
        x = torch.randn(64, requires_grad=True)
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.bfloat16, torch.Tensor.float):
            return torch.autograd.grad(run(x).sum(), x)

    assert_as_eager(scenario, lambda x: Cube.apply(x) + 1, fullgraph=True)


def test_autocast_does_not_reach_its_backward_pass(device):
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return (x @ x).float()

        @staticmethod
        def backward(ctx, gradient):
            y = gradient @ ctx.saved_tensors[0]
            return y * (torch.ones(8, dtype=y.dtype, device=y.device) / 3) + y

    def scenario(run):
        x = torch.randn(8, 8, device=device, requires_grad=True)
        with torch.autocast(device, torch.bfloat16):
            y = run(x)
        return torch.autograd.grad(y.square().sum(), x)

    assert_as_eager(scenario, lambda x: Product.apply(x) + 1, fullgraph=True)


def test_its_forward_pass_is_never_recorded():
    weight = torch.randn(4, requires_grad=True)

    class Scale(Cube):
        @staticmethod
        def forward(ctx, x):
            return x * weight

    assert_as_eager(lambda run: run(torch.randn(4)).requires_grad, lambda x: Scale.apply(x) + 1)


def test_the_branches_of_cond():
    def model(x):
        return torch.cond(x.sum() > -99, lambda x: F.silu(x) * x, lambda x: x.cos(), (x,))

    def scenario(run):
        y = run(x := torch.randn(64, requires_grad=True))
        return y, torch.autograd.grad(y.sum(), x)

    assert_as_eager(scenario, model, fullgraph=True)
