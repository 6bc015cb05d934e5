"""Autograd sees a fused call as it sees eager's nodes."""

import pytest
import torch
import torch.autograd.forward_ad as forward_ad
import torch.nn.functional as F

from support.compare import assert_as_eager, reasons
from support.programs import rms, rope
from support.varlen import outer_ops


def tensors(device, *shapes, grad=False):
    return [torch.randn(shape, device=device, requires_grad=grad) for shape in shapes]


@pytest.mark.parametrize("norm", [lambda x: x, lambda x: rms(x.double()).float()])
def test_a_rotation_that_is_written_back(norm, device):
    def function(x, w, cos, sin):
        q = x @ w
        q[..., :4] = rope(norm(q[..., :4]), cos, sin)
        return q

    def scenario(run):
        x, cos, sin = tensors(device, (3, 5, 8), (5, 4), (5, 4))
        (w,) = tensors(device, (8, 8), grad=True)
        return torch.autograd.grad(run(x, w, cos, sin).square().sum(), w)

    assert assert_as_eager(scenario, function).fused


def test_an_input_that_the_caller_overwrites_before_the_backward_pass(device):
    def scenario(run):
        (leaf,) = tensors(device, (3, 5, 8), grad=True)
        x = leaf * 2
        y = run(x, *tensors(device, (5, 8), (5, 8)))
        x.zero_()
        return torch.autograd.grad(y.sum(), leaf)

    report = assert_as_eager(scenario, lambda x, cos, sin: rope(rms(x.double()), cos, sin))
    assert report.fused[0].norm


def test_tangents_inside_the_graph(device):
    def function(x, cos, sin):
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(rope(forward_ad.make_dual(x, x * 2), cos, sin))[1]
        return rope(tangent, cos, sin)

    report = assert_as_eager(lambda run: run(*tensors(device, *[(4, 8)] * 3)), function)
    assert len(report.fused) == 1 and reasons(report) == {"gradient_differs"}


def test_a_view_taken_without_gradients(device):
    def function(x, cos, sin):
        with torch.no_grad():
            low, high = x.chunk(2, -1)
        return x * cos + torch.cat([-high, low], -1) * sin

    def scenario(run):
        (x,) = tensors(device, (3, 4, 8), grad=True)
        return torch.autograd.grad(run(x, *tensors(device, (4, 8), (4, 8))).sum(), x)

    assert reasons(assert_as_eager(scenario, function)) == {"gradient_differs"}


def normed_and_rotated(x, cos, sin):
    y = F.rms_norm(x, (8,))
    return y, rope(y, cos, sin)


def viewed_and_rotated(x, cos, sin):
    y = x.transpose(0, 1).transpose(0, 1)
    return y, rope(y, cos, sin)


def rotated_and_joined(x, cos, sin):
    y = rope(x, cos, sin)
    return y, torch.cat([y, x], 0)


@pytest.mark.parametrize("function", [normed_and_rotated, viewed_and_rotated, rotated_and_joined])
def test_the_gradient_of_a_returned_intermediate(function, device):
    def scenario(run):
        y, z = run(*tensors(device, (3, 4, 8), grad=True), *tensors(device, (4, 8), (4, 8)))
        return torch.autograd.grad(y.sum() + z.square().sum(), y)

    assert len(assert_as_eager(scenario, function).fused) == 1


def test_q_and_k_go_backward_one_after_the_other(device):
    def function(x, wq, wk, cos, sin):
        return rope(x @ wq, cos, sin), rope(x @ wk, cos, sin)

    def scenario(run):
        wq, wk = tensors(device, (8, 8), (8, 8), grad=True)
        x, cos, sin = tensors(device, (3, 4, 8), (4, 8), (4, 8))
        q, k = run(x, wq, wk, cos, sin)
        q.sum().backward()
        untouched = wk.grad is None
        k.sum().backward()
        return untouched, wq.grad, wk.grad

    assert len(assert_as_eager(scenario, function).fused) == 1


def test_q_and_k_that_meet_share_a_backward_call_and_a_missing_gradient_stays_none(device):
    def function(q, k, cos, sin):
        q, k = rope(q, cos, sin), rope(k, cos, sin)
        return q @ k.mT, k

    def scenario(run):
        q, k = tensors(device, (3, 4, 8), (3, 4, 8), grad=True)
        scores, cached = run(q, k, *tensors(device, (4, 8), (4, 8)))
        found = torch.autograd.grad(cached.sum(), (q, k), allow_unused=True, retain_graph=True)
        calls.append(outer_ops(scores.sum().backward))
        return found, q.grad, k.grad

    calls = []
    assert_as_eager(scenario, function)
    assert sum(n for name, n in calls[1].items() if "FusedRegionBackward" in name) == 1


def test_a_result_needs_a_gradient_through_an_empty_part():
    def function(x, cos, sin, prefix):
        return torch.cat([prefix, rope(x, cos, sin)], 0)

    def scenario(run):
        args = tensors("cpu", (3, 4, 8), (4, 8), (4, 8)) + tensors("cpu", (0, 4, 8), grad=True)
        return run(*args).requires_grad

    assert assert_as_eager(scenario, function).fused


def test_a_table_that_only_an_unused_result_needs_is_overwritten(device):
    def function(x, cos, sin):
        cos = cos.clone()
        low, high = x.chunk(2, -1)
        product = low * sin
        y = torch.cat([low * cos - high * sin, high * cos + product], -1)
        total = y.detach().sum()
        cos.zero_()
        return total, product.exp()

    def scenario(run):
        (x,) = tensors(device, (3, 5, 8), grad=True)
        return torch.autograd.grad(run(x, *tensors(device, (5, 4), (5, 4)))[1].sum(), x)

    assert assert_as_eager(scenario, function).fused


def test_a_tensor_that_is_only_compared_passes_no_gradient_on():
    def masked(x, gate):
        return (x * 2).masked_fill(gate > 0, 1)

    x, gate = torch.randn(4), torch.randn(4, requires_grad=True)
    assert not torch.compile(masked, backend="fuserope")(x, gate).requires_grad


def test_an_input_that_only_an_unused_result_needs_may_be_overwritten():
    def both(x):
        clamped = x.clamp(-1, 2)
        return x + 1 + clamped.detach().sum() * 0, clamped * 2

    def gradient(function):
        x = torch.ones(4, requires_grad=True)
        first = function(given := x * 1)[0]
        given.detach().mul_(2)
        return torch.autograd.grad(first.sum(), x)[0]

    assert torch.equal(gradient(torch.compile(both, backend="fuserope")), gradient(both))


@pytest.mark.parametrize("start", [0, 1])
def test_a_write_to_an_input_stops_only_the_results_whose_gradient_needs_it(start):
    def function(x, w):
        shifted = (w * 2 + 1).flip(0)
        gated = shifted * x.sin()
        first = shifted.cumsum(0)
        return first, gated.cumsum(0) + first.exp()

    def scenario(run):
        x, w = tensors("cpu", (5, 8), (5, 8), grad=True)
        results = run(x, w)
        x.detach().mul_(2)
        if not start:
            return torch.autograd.grad(results[0].sum(), w)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            results[1].sum().backward()

    assert assert_as_eager(scenario, function).glue


def test_a_write_to_a_result_that_another_result_has_saved_raises_as_in_eager():
    def function(x, w):
        inner = x * 2 + 1
        result = inner * w
        return result, inner.neg_()

    def scenario(run):
        x, w = tensors("cpu", (5, 8), (8,), grad=True)
        result, inner = run(x, w)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            torch.autograd.grad(result.sum(), w, retain_graph=True)
        return torch.autograd.grad(inner.sum(), x)

    assert assert_as_eager(scenario, function).glue


@pytest.mark.parametrize("detached", [False, True])
def test_a_result_that_is_written_unseen_by_autograd_keeps_its_whole_gradient(detached):
    def function(x):
        inner = x * 2 + 1
        result = inner * 3 + x
        with torch.set_grad_enabled(detached):
            (inner.detach() if detached else inner).mul_(0.5)
        return result, inner

    def scenario(run):
        result, inner = run(*tensors("cpu", (5, 8), grad=True))
        return torch.autograd.grad(result.sum() + inner.sum(), inner)

    assert_as_eager(scenario, function)


def test_a_write_through_data_reaches_the_gradient_as_in_eager(device):
    def function(x, cos, sin):
        turn = torch.complex(cos, sin).conj()
        y = torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (-1, 2))) * turn)
        turn.data.add_(1)
        return y

    def scenario(run):
        (x,) = tensors(device, (3, 5, 8), grad=True)
        return torch.autograd.grad(run(x, *tensors(device, (5, 4), (5, 4))).square().sum(), x)

    assert "gradient_differs" in reasons(assert_as_eager(scenario, function))


def test_a_region_that_saves_nothing_is_passed_twice(device):
    def function(x):
        y = x.flip(-1) + 1
        return y.cumsum(0), y.cumsum(1)

    def scenario(run):
        (x,) = tensors(device, (5, 8), grad=True)
        return [torch.autograd.grad(y.sum(), x)[0] for y in run(x)]

    assert assert_as_eager(scenario, function).glue


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("overwritten", ["input", "intermediate", "result"])
def test_overwriting_what_eager_has_saved_raises_as_in_eager(overwritten, create_graph, device):
    def function(x, w):
        given = x.cumsum(0)
        inner = given * w + 1
        result = (inner * w).tanh()
        {"input": given, "intermediate": inner, "result": result}[overwritten].mul_(2)
        return result.cumsum(0)

    for run in (function, torch.compile(function, backend="fuserope")):
        y = run(*(args := tensors(device, (5, 8), (8,), grad=True)))
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            torch.autograd.grad(y.sum(), args, create_graph=create_graph)


def test_a_saved_argument_that_takes_a_result_raises_as_in_eager(device):
    def function(q, k, cos, sin):
        q, turned = (rope(F.layer_norm(x, (8,)), cos, sin) for x in (q, k))
        k.copy_(turned)
        return q

    for run in (function, torch.compile(function, backend="fuserope")):
        q, k = (x * 1 for x in tensors(device, (3, 5, 8), (3, 5, 8), grad=True))
        run(q, k, *tensors(device, (5, 8), (5, 8)))
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            k.sum().backward()


def test_a_result_can_be_written_in_place(device):
    def scenario(run):
        x, w = tensors(device, (5, 8), (8,), grad=True)
        return torch.autograd.grad(run(x, w).mul_(2).square().sum(), (x, w))

    assert assert_as_eager(scenario, lambda x, w: F.silu(x * w).transpose(0, 1) + x.T.exp()).glue
