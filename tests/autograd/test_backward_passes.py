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
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import fuserope

from support.compare import assert_as_eager, reasons
from support.marks import every_other
from support.programs import rms, rope
from support.varlen import outer_ops

pytestmark = pytest.mark.filterwarnings("ignore:fuserope. a call runs the original")


def tanh(x, w):
    return torch.tanh(x * w + 1)


def gate(x, w):
    return F.silu(x * 1.5) * w * x


def block(x, w):
    h = x + (x @ w.diag()).tanh()
    normed = h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6) * w
    return h + F.gelu(normed @ w.diag()) * h.detach()


def rotation(x, w):
    return rope(F.layer_norm(x, w.shape, w), w.cos(), w.sin()).sigmoid()


def written(x, w):
    y = x * w
    y[:, :4] = rms(x[:, 4:]).exp()
    return y.relu_() * x


def linear(x, w):
    return x.flip(-1) + w - x


FUNCTIONS = every_other([tanh, written, block, linear, gate, rotation])


def leaves(device, rows=6, dtype=torch.float32):
    return [torch.randn(n, device=device, dtype=dtype, requires_grad=True) for n in ((rows, 8), 8)]


def is_fused(report):
    return bool(report.fused or report.glue)


def penalised(run, args):
    loss = run(*args).square().sum()
    (slope,) = grad(loss, args[0], create_graph=True)
    return slope, grad(loss + slope.square().sum(), args)


@pytest.fixture
def one_thread():
    """Each thread numbers its own nodes, so on a GPU eager's order would depend on its past."""
    with torch.autograd.set_multithreading_enabled(False):
        yield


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


def narrowing():
    return saved_tensors_hooks(torch.Tensor.bfloat16, torch.Tensor.float)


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
        with torch.profiler.profile() as profile:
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


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, w):
        return self.function(x, w)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_an_exported_program_has_eagers_gradients(function, device, one_thread, tmp_path, caplog):
    def scenario(run):
        torch.manual_seed(0)
        found = []
        for rows in (6, 1, 9):
            args = leaves(device, rows)
            with narrowing():
                hooked = run(*args)
            found += [grad(y.square().sum(), args) for y in (run(*args), hooked)]
        return found, penalised(run, args), jacobian(run, tuple(args), vectorize=True)

    sizes = {0: torch.export.Dim("rows")}, None
    program = torch.export.export(Module(function), tuple(leaves(device)), dynamic_shapes=sizes)
    with fuserope.record() as report:
        torch.export.save(fuserope.rewrite(program), tmp_path / "program.pt2")
    with caplog.at_level("INFO", "fuserope"):
        got = scenario(torch.export.load(tmp_path / "program.pt2").module())
    assert is_fused(report) and "runs unfused" not in caplog.text
    torch.testing.assert_close(got, scenario(function), rtol=0, atol=0)


def test_a_rewritten_graph_under_transforms_and_aot_autograd():
    x, w = args = leaves("cpu")
    rewritten = fuserope.rewrite(make_fx(tanh, tracing_mode="fake")(x.detach(), w.detach()))

    def scenario(run):
        compiled = torch.compile(run, backend="aot_eager", fullgraph=True)
        return (
            torch.func.grad(lambda x: run(x, w).sum())(x),
            torch.func.jvp(run, (x, w), (x.sin(), w.sin())),
            grad(compiled(x, w).sum(), args),
        )

    torch.testing.assert_close(scenario(rewritten), scenario(tanh), rtol=0, atol=0)


def test_a_stored_write_passes_its_gradient_to_the_target():
    def function(x, cos, sin, cache):
        cache[1:] = rope(x, cos, sin)
        return cache.cumsum(0)

    args = [torch.randn(n, 8) for n in (5, 5, 5, 6)]
    rewritten = fuserope.rewrite(make_fx(function, tracing_mode="fake")(*args))
    assert "stored_writing" in rewritten.code
    x = args[0].requires_grad_()
    got, want = (
        grad(f(*args[:3], args[3].clone()).square().sum(), x) for f in (rewritten, function)
    )
    assert torch.equal(*got, *want)
