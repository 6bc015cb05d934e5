"""Later training steps launch kernels without the dispatcher, and reuse the memory of logits."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import grad
from torch.utils._python_dispatch import TorchDispatchMode

from fuserope.kernels.custom_ops import cpu_loops
from fuserope.kernels.custom_ops.runner import Runner
from fuserope.runtime import analysis

from support.compare import assert_as_eager
from support.gradients import is_fused, leaves


@pytest.fixture(autouse=True)
def sites_on_the_cpu(monkeypatch):
    """C++ loops stand in for a GPU's kernels."""
    monkeypatch.setattr(cpu_loops, "LARGE_ELEMENTS", 0)
    monkeypatch.setattr(analysis, "runs_kernels", lambda device: True)


def cubic(x, w):
    return ((x * 1.5 + 1) * x - 2) * x * w


def test_later_steps_skip_the_op(device, monkeypatch):
    def scenario(run):
        return [grad(run(*args).square().sum(), args) for args in (leaves(device) for _ in "abc")]

    assert is_fused(assert_as_eager(scenario, cubic))
    compiled, calls = torch.compile(cubic, backend="fuserope"), []
    scenario(compiled)
    monkeypatch.setattr(Runner, "__call__", lambda *args: calls.append(args))
    scenario(compiled)
    assert not calls


def test_a_saved_tensor_that_gets_other_strides_or_another_shape(device):
    def scenario(run):
        grad(run(*(args := leaves(device))).square().sum(), args)
        losses = [run(*args).square().sum() for _ in range(2)]
        args[0].data = args[0].data.t().contiguous().t()
        found = grad(losses[0], args)
        args[0].data = args[0].data[:2]
        with pytest.raises(RuntimeError):
            grad(losses[1], args)
        return found

    assert is_fused(assert_as_eager(scenario, cubic))


@pytest.mark.parametrize("tracked", [False, True])
def test_an_input_whose_sign_is_pending(tracked, device):
    def scenario(run):
        z, w = torch.randn(6, 8, dtype=torch.cfloat, device=device), leaves(device)[1]
        with torch.set_grad_enabled(tracked):
            return [run(z.conj().imag, w) for _ in range(3)]

    assert_as_eager(scenario, cubic)


def scores(x, w):
    return (F.linear(x, w).float() * 3 + 1).square()


@pytest.mark.parametrize("retain_graph", [False, True])
def test_a_gradient_takes_the_memory_of_a_product_that_nothing_needs(retain_graph, device):
    def scenario(run):
        for _ in range(3):
            args = [leaves(device, dtype=torch.bfloat16)[0] for _ in range(2)]
            node = (y := run(*args)).grad_fn
            if saved := getattr(node, "saved_tensors", None):
                start = saved[0].data_ptr()
                node.register_hook(lambda made, _, at=start: reuse.append(made[0].data_ptr() == at))
            loss = y.square().sum()
            found = grad(loss, args, retain_graph=retain_graph)
        return found, retain_graph and grad(loss, args)

    reuse = []
    assert is_fused(assert_as_eager(scenario, scores))
    assert reuse[2] != retain_graph


def test_a_product_that_is_returned_keeps_its_values(device):
    def function(x, w):
        return ((product := F.linear(x, w)).float() * 3 + 1).square(), product.detach()

    def scenario(run):
        for _ in range(3):
            y, product = run(*(args := [leaves(device, dtype=torch.bfloat16)[0] for _ in "xw"]))
            found = grad(y.square().sum(), args)
        return found, product

    assert is_fused(assert_as_eager(scenario, function))


class Listing(TorchDispatchMode):
    made = ()

    def __torch_dispatch__(self, op, types, args, kwargs=None):
        if isinstance(result := op(*args, **kwargs or {}), torch.Tensor):
            self.made += ((result.shape, result.dtype),)
        return result


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_a_loss_goes_backward_in_one_call_without_float32_logits(reduction, device):
    def loss(x, w, targets):
        return F.cross_entropy(F.linear(x, w).float(), targets, reduction=reduction)

    def scenario(run):
        for _ in range(3):
            args = [leaves(device, rows, torch.bfloat16)[0] for rows in (4, 300)]
            y = run(*args, torch.tensor([7, -100, 299, 0], device=device))
            found = grad(y, args)
        y = run(*args, torch.tensor([7, -100, 299, -100], device=device))
        with Listing() as listing:
            found += grad(y, args)
        wide.append(((4, 300), torch.float32) in listing.made)
        return found

    wide = []
    assert is_fused(assert_as_eager(scenario, loss))
    assert wide == [True, False]


def masked(x, ids, mask):
    return torch.where(mask[:, :8], (x * 1.5 + 1) * x, x) * x


def log_probs(x, ids, mask):
    return (x * 1.5).log_softmax(-1).gather(-1, ids[:, 4:6]) * 2


@pytest.mark.parametrize("function", [masked, log_probs])
def test_a_saved_mask_or_index_that_is_a_slice(function, device):
    def scenario(run):
        x, ids = leaves(device)[0], torch.randint(8, (6, 16), device=device)
        return [grad(run(x, ids, ids > 3).square().sum(), x) for _ in range(3)]

    assert is_fused(assert_as_eager(scenario, function))
