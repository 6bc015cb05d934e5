"""The assertions must fail when they should. A sabotaging pass supplies the wrong results."""

import random

import pytest
import torch
from torch import nn

from fuserope.passes import pipeline
from fuserope.testing import assert_exact, assert_fuses, assert_refuses

from support.stacks import Stack, inputs, rolled_rope, rope

INDUCTOR = {"fuserope.exact": False}


@pytest.fixture
def sabotage(monkeypatch):
    """Has the compiled graph return `change(result, first_input)` as its first result."""

    def install(change):
        def run(flow, context):
            graph = flow.graph
            output, first = graph.output_node(), graph.find_nodes(op="placeholder")[0]
            result, *rest = output.args[0]
            with graph.inserting_before(output):
                output.args = ((graph.call_function(change, (result, first)), *rest),)

        monkeypatch.setattr(pipeline, "overwrite_inputs", run)  # the last pass

    return install


def double(x):
    return x * 2


hidden = torch.compiler.disable(double)


def one_ulp_up(y, x):
    y[0, 1, 2, 3] = y[0, 1, 2, 3].nextafter(torch.tensor(torch.inf))
    return y


def test_counts():
    model = Stack(rope, rope)
    assert len(assert_fuses(model, *inputs()).fused) == 2
    assert_fuses(model, *inputs(), count=2)
    with pytest.raises(AssertionError, match="expected 3 fused calls, got 2"):
        assert_fuses(model, *inputs(), count=3)
    with pytest.raises(AssertionError, match="expected no fused call, got 2"):
        assert_refuses(model, *inputs())


def test_a_failure_shows_the_nearest_miss():
    with pytest.raises(AssertionError, match="expected at least 1 fused call, got 0") as failure:
        assert_fuses(rolled_rope, *inputs())
    assert "not_a_rotation" in str(failure.value) and "x.roll(1, -1)" in str(failure.value)


def test_reasons():
    assert_refuses(rolled_rope, *inputs(), reason="not_a_rotation")
    with pytest.raises(AssertionError, match="reason mutation, got not_a_rotation"):
        assert_refuses(rolled_rope, *inputs(), reason="mutation")
    with pytest.raises(AssertionError, match="reason mutation, got none"):
        assert_refuses(double, torch.ones(2), reason="mutation")


def test_a_crash_is_no_refusal(monkeypatch):
    monkeypatch.setattr(pipeline, "fuse", lambda flow, context: 1 / 0)
    with pytest.raises(AssertionError, match="only because fuserope failed"):
        assert_refuses(double, torch.ones(2))
    assert_refuses(double, torch.ones(2), reason="internal_error")


@pytest.mark.parametrize("check", [assert_fuses, assert_refuses])
@pytest.mark.parametrize("fn", [lambda x: x, lambda x: hidden(x)])
def test_capturing_no_graph_is_a_failure(check, fn):
    with pytest.raises(AssertionError, match="captured no graph"):
        check(fn, torch.ones(2))


def test_one_ulp_fails_unless_there_is_a_tolerance(sabotage):
    sabotage(one_ulp_up)
    with pytest.raises(AssertionError, match=r"bit for bit\) in 1 of 80 .* at \[0, 1, 2, 3\]"):
        assert_fuses(rope, *inputs())
    assert_fuses(rope, *inputs(), tolerance=1e-6)


WRONG = {
    r"first at \[0, 0\]: -0.0, but in eager 0.0": lambda y, x: y.where(y != 0, -y),
    r"first at \[0, 1\]: 0.0, but in eager nan": lambda y, x: y.where(y == y, 0),
    r"first at \[1, 0\]: nan, but in eager inf": lambda y, x: y.where(~y.isinf(), torch.nan),
    "output has dtype torch.float64, but in eager torch.float32": lambda y, x: y.double(),
    r"output has shape \(4,\)": lambda y, x: y.flatten(),
    r"output has strides \(1, 2\), but in eager \(2, 1\)": lambda y, x: y.T.contiguous().T,
    "output has requires_grad True": lambda y, x: y.requires_grad_(),
    r"output has the memory of args\[0\]": lambda y, x: x.copy_(y),
    r"args\[0\] differs .* at \[1, 1\]: 2.0, but in eager 1.0": lambda y, x: (x.mul_(2), y)[1],
}


@pytest.mark.parametrize("message", WRONG)
def test_each_kind_of_difference_is_named(sabotage, message):
    sabotage(WRONG[message])
    with pytest.raises(AssertionError, match=message):
        assert_refuses(double, torch.tensor([[0.0, torch.nan], [torch.inf, 1.0]]))


@pytest.mark.parametrize("wrong", [1.01, torch.nan, torch.inf])
def test_the_tolerance_has_a_limit(sabotage, wrong):
    sabotage(lambda y, x: y * wrong)
    with pytest.raises(AssertionError, match=r"tolerance 0\.001"):
        assert_refuses(double, torch.ones(3), tolerance=1e-3)


def test_under_inductor_the_tolerance_follows_the_dtype(monkeypatch):
    def off_by_a_percent(self, graph, *args, **kwargs):
        return lambda *inputs: [y * 1.01 for y in graph(*inputs)]

    monkeypatch.setattr("fuserope.compat.backends.Inductor.compile", off_by_a_percent)
    assert_refuses(double, torch.ones(3).bfloat16(), options=INDUCTOR)
    with pytest.raises(AssertionError, match="tolerance 2e-05"):
        assert_refuses(double, torch.ones(3), options=INDUCTOR)
    with pytest.raises(AssertionError, match="bit for bit"):
        assert_exact(double, torch.ones(3).bfloat16(), options=INDUCTOR)


def test_with_inductor_and_random_numbers():
    def dropped(x, cos, sin):
        return nn.functional.dropout(rope(x, cos, sin))

    args, state = inputs(), torch.get_rng_state()
    assert_fuses(dropped, *args, count=1, options=INDUCTOR)
    assert torch.equal(torch.get_rng_state(), state)


class Cache:
    def __init__(self):
        self.keys = [torch.zeros(3)]


def test_tensors_inside_objects_are_compared(sabotage):
    def append(x, cache):
        cache.keys.append(x * 2)

    sabotage(lambda y, x: y + 1)
    with pytest.raises(AssertionError, match=r"kwargs\['cache'\]\.keys\[1\] differs"):
        assert_refuses(append, torch.ones(3), kwargs={"cache": Cache()})


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(3), persistent=False)

    def forward(self, x):
        self.calls += 1
        return x * self.calls


def test_a_modules_state_is_compared(sabotage):
    sabotage(lambda y, calls: (calls.add_(1), y)[1])
    with pytest.raises(AssertionError, match=r"self\.calls differs"):
        assert_refuses(Counting(), torch.ones(3))


def test_the_callers_tensors_stay_as_they_are():
    x, captured, cache, module = torch.ones(3), torch.zeros(3), Cache(), Counting()

    def mutate(x, cache):
        cache.keys[0].add_(1)
        return module(x.mul_(2)) + captured.add_(1)

    assert_refuses(mutate, x, cache)
    assert_refuses(module, x)
    assert_refuses(module.forward, x)
    assert x.tolist() == [1, 1, 1]
    assert not (captured.any() or cache.keys[0].any() or module.calls.any())


def test_copies_keep_strides_aliasing_and_autograd():
    seen = []

    @torch.compiler.disable
    def look(part, whole):
        shared = part.untyped_storage().data_ptr() == whole.untyped_storage().data_ptr()
        seen.append((part.stride(), part.storage_offset(), shared, whole.is_leaf))

    def fn(part, whole):
        look(part, whole)
        return whole * 2

    whole = torch.randn(4, 6, requires_grad=True) + 1
    assert_refuses(fn, whole[1:, ::2], whole)
    assert seen == [((6, 2), 6, True, False)] * 2


@pytest.mark.parametrize(
    ("check", "arguments", "message"),
    [
        (assert_fuses, {"count": -1}, "count must be"),
        (assert_fuses, {"count": True}, "count must be"),
        (assert_fuses, {"tolerance": -1}, "tolerance must be"),
        (assert_fuses, {"backend": "eager"}, "backend must be"),
        (assert_refuses, {"reason": "mutations"}, "unknown reason 'mutations'.*mutation,"),
    ],
)
def test_bad_arguments(check, arguments, message):
    with pytest.raises(ValueError, match=message):
        check(rope, *inputs(), **arguments)


def test_an_argument_that_cannot_be_copied():
    with pytest.raises(TypeError, match="run as copies"):
        assert_refuses(double, (x for x in ()))


def test_exact_needs_nothing_fused():
    assert assert_exact(Stack(rope, rope), *inputs()).fused
    assert not assert_exact(lambda x: hidden(x), torch.ones(2)).graphs


def in_third_call():
    calls = []

    def change(y, x):
        calls.append(None)
        return y + (len(calls) == 3)

    return change


def raising(y, x):
    raise IndexError("planted")


INEXACT = {
    r"output differs from eager \(bit for bit\)": lambda y, x: y.nextafter(y + 1),
    r"output has strides \(7, 1\), but in eager \(3, 1\)": lambda y, x: y.as_strided(
        (1, 3), (7, 1)
    ),
    "the cpu generator's state differs": lambda y, x: y + 0 * torch.rand(()),
    "the state of Python's generator": lambda y, x: y + 0 * random.random(),
    "in call 3, output differs": in_third_call(),
    r"the compiled call raises IndexError\('planted'\), but eager returns": raising,
}


@pytest.mark.parametrize("message", INEXACT)
def test_exact_sees(sabotage, message):
    sabotage(INEXACT[message])
    with pytest.raises(AssertionError, match=message):
        assert_exact(double, torch.ones(1, 3))


def test_exact_where_eager_raises(monkeypatch):
    args = lambda x, at: x[at], torch.ones(2), torch.tensor([2])
    with pytest.raises(IndexError):
        assert_exact(*args)
    monkeypatch.setattr("fuserope.backend.entry_point", lambda *_: lambda x, at: (x,))
    with pytest.raises(AssertionError, match="returns, but eager raises IndexError"):
        assert_exact(*args)


LINEAR = nn.Linear(3, 3)


def through_a_global(x):
    return nn.functional.dropout(LINEAR(x)) * 2


def test_exact_gradients_leave_the_callers_alone():
    x, states = torch.ones(2, 3, requires_grad=True), (torch.get_rng_state(), random.getstate())
    assert_exact(through_a_global, x, backward=True)
    assert x.grad is None and LINEAR.weight.grad is None
    assert torch.equal(torch.get_rng_state(), states[0]) and random.getstate() == states[1]


def with_other_gradient(y, x):
    return y + (x - x.detach()).sum()


@pytest.mark.parametrize(
    ("fn", "x", "name"),
    [
        (double, torch.ones(3, requires_grad=True), r"args\[0\]"),
        (double, torch.ones(3, requires_grad=True) + 1, r"args\[0\]"),
        (LINEAR, torch.ones(3), r"self\.weight"),
        (lambda x: LINEAR(x), torch.ones(3), r"LINEAR\.weight"),
    ],
)
def test_exact_sees_a_wrong_gradient(sabotage, fn, x, name):
    sabotage(with_other_gradient)
    assert_exact(fn, x)
    with pytest.raises(AssertionError, match=rf"{name}\.grad differs"):
        assert_exact(fn, x, backward=True)


def test_gradients_that_cannot_be_compared():
    with pytest.raises(ValueError, match="no result requires a gradient"):
        assert_exact(double, torch.ones(3), backward=True)
    with pytest.raises(ValueError, match="parameter that was not copied"):
        assert_exact(lambda x: through_a_global(x), torch.ones(3), backward=True)
    assert LINEAR.weight.grad is None


def test_the_reference_runs_other_backends_but_not_ours(sabotage):
    """A library's own `torch.compile` is a part of the uncompiled model."""
    theirs = torch.compile(double, backend=lambda graph, _: lambda x: (x * 3,))
    sabotage(lambda y, x: y + 1)
    with pytest.raises(AssertionError, match=r"7\.0, but in eager 6\.0"):
        assert_exact(lambda x: theirs(x) * 2, torch.ones(1))
    ours = torch.compile(lambda x: x * 2, backend="fuserope")
    with pytest.raises(AssertionError, match=r"3\.0, but in eager 2\.0"):
        assert_exact(lambda x: ours(x), torch.ones(1))


@pytest.mark.gpu
@pytest.mark.parametrize("backward", [False, True])
def test_exact_with_cuda_graphs(backward):
    model = nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.Dropout(), nn.SiLU()).cuda()
    with torch.set_grad_enabled(backward):
        assert_exact(model, torch.randn(8, 64).cuda(), backward=backward, mode="reduce-overhead")


def test_an_attribute_that_refuses_to_be_read_does_not_stop_the_comparison():
    """As those of Gemma 4's config that vary by layer."""

    class Config:
        @property
        def width(self):
            raise RuntimeError("it varies by layer")

    def scale(x, config):
        return x * 2

    vars(config := Config())["width"] = 8
    assert assert_exact(scale, torch.ones(2), config).graphs
