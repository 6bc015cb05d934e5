"""`explain(compare=True)`. A sabotaging pass supplies the wrong bits."""

import copy
import functools
import itertools
import json
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fuserope
from fuserope.comparison import compare as comparing
from fuserope.passes import pipeline
from fuserope.testing import copies

from support import zoo
from support.marks import INDUCTOR


def compare(fn, *args, **compile_kwargs):
    return fuserope.explain(fn, compare=True, **compile_kwargs)(*args)


def words(report):
    return " ".join(str(report).split())


@pytest.fixture(autouse=True)
def few_rounds(monkeypatch):
    monkeypatch.setattr(comparing, "ENOUGH_SECONDS", 0)


@pytest.fixture
def sabotage(monkeypatch):
    """Has `change` applied to the result of each compiled `torch.cumsum`."""

    def install(change=one_ulp_up):
        def run(flow, context):
            for node in flow.graph.find_nodes(op="call_function", target=torch.cumsum):
                node.target = lambda *args: change(torch.cumsum(*args))

        monkeypatch.setattr(pipeline, "overwrite_inputs", run)  # the last pass

    return install


def one_ulp_up(y):
    return y + (y.detach().nextafter(torch.tensor(torch.inf)) - y.detach())


def summed(x):
    return torch.cumsum(x, -1)


def same(x):
    return x


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Block(nn.Module):
    def __init__(self, inner=same, before=same, after=same):
        super().__init__()
        self.proj, self.inner = nn.Linear(8, 8), Apply(inner)
        self.before, self.after = before, after

    def forward(self, x):
        return self.after(F.silu(self.inner(self.proj(self.before(x)))) + x)


def blocks(**middle):
    return nn.Sequential(Block(), Block(**middle), Block()).requires_grad_(False)


def test_an_exact_model(device, tmp_path):
    report = compare(blocks().to(device), torch.randn(4, 8, device=device))
    found = report.comparison
    assert found.exact and found.eager_repeats and found.difference is None
    assert (found.calls, found.gradients) == (3, 0) and found.tensors >= 8
    assert found.device.startswith(device) and len(report.compiles) == len(report.graphs) == 1
    lines = str(report).splitlines()
    assert lines[0].startswith("fuserope: 3 fused") and lines[1].startswith("  output    exact")
    assert f"{found.eager.seconds / found.compiled.seconds:.2f}× as fast as eager" in lines[2]
    report.save(tmp_path)
    saved = json.loads((tmp_path / "report.json").read_text())["comparison"]
    assert saved["exact"] and saved["compiled"]["seconds"] == found.compiled.seconds


def test_without_compare_nothing_is_called_exact():
    report = fuserope.explain(blocks())(torch.randn(4, 8))
    assert report.glue and report.comparison is None
    assert "not compared" in str(report) and "exact" not in str(report)


@pytest.mark.parametrize(
    ("middle", "module", "where"),
    [
        ({"inner": summed}, "1.inner", "first in the result of 1.inner"),
        ({"before": summed}, "1", "first in 1, before it calls 1.proj"),
        ({"after": summed}, "1", "first in the result of 1"),
    ],
)
def test_the_first_module_with_other_bits_is_named(sabotage, middle, module, where):
    sabotage()
    model = blocks(**middle).append(Apply(summed))
    report = compare(model, torch.randn(4, 8))
    found = report.comparison
    assert not found.exact and found.eager_repeats
    assert (found.difference.module, found.difference.where) == (module, where)
    assert "NOT exact: output differs from eager" in words(report) and where in words(report)
    assert not any(x._forward_hooks or x._forward_pre_hooks for x in model.modules())


def test_a_difference_outside_all_modules(sabotage):
    sabotage()
    model = blocks()
    difference = compare(lambda x: summed(model(x)), torch.randn(4, 8)).comparison.difference
    assert difference.module is None and "all modules agree" in difference.where
    assert compare(summed, torch.randn(4, 8)).comparison.difference.where == ""


def test_a_difference_in_a_later_call(sabotage):
    calls = itertools.count(1)
    sabotage(lambda y: one_ulp_up(y) if next(calls) == 3 else y)
    found = compare(summed, torch.randn(4, 8)).comparison
    assert not found.exact and found.difference.what.startswith("in call 3, output differs")


@pytest.mark.parametrize("wrap", [lambda y: y.numpy(), lambda y: y.sum().item()])
def test_results_that_are_no_tensors_are_compared(sabotage, wrap):
    sabotage(lambda y: y + 1)
    hidden = torch.compiler.disable(wrap)
    assert not compare(lambda x: hidden(summed(x)), torch.randn(4, 8)).comparison.exact


def test_an_array_of_objects_is_not_compared_by_its_addresses():
    array = np.array([[1], None], object)
    assert compare(lambda x, _: x + 1, torch.ones(2), array).comparison.exact


@pytest.mark.slow
def test_under_inductor_the_advice_is_the_option():
    model = nn.Sequential(nn.Linear(64, 64), Apply(lambda x: x.sin() * 1.1 + x), nn.Tanh())
    model.bfloat16().requires_grad_(False)
    found = compare(model, torch.randn(32, 64).bfloat16(), options=INDUCTOR).comparison
    assert found.difference.module == "1" and "leave the option fuserope.exact on" in found.advice


CLOCK = itertools.count()


@torch.library.custom_op("test_compare::drift", mutates_args=())
def drift(x: torch.Tensor) -> torch.Tensor:
    return x + next(CLOCK)


drift.register_fake(torch.empty_like)


def test_eager_that_does_not_repeat_itself_is_not_blamed_on_the_compile():
    report = compare(blocks(inner=lambda x: drift(x)), torch.randn(4, 8))
    found = report.comparison
    assert not found.exact and not found.eager_repeats and found.difference.module == "1.inner"
    assert "eager does not repeat itself" in words(report) and "bug" not in words(report)
    assert "use_deterministic_algorithms(True)" in words(report)


def test_all_generators_give_both_sides_the_same_numbers_and_advance_once():
    def noisy(x):
        return F.dropout(x) * hidden()

    def seed():
        torch.manual_seed(1), random.seed(1), np.random.seed(1)

    hidden, x = torch.compiler.disable(lambda: random.random() + np.random.rand()), torch.ones(64)
    seed()
    assert compare(noisy, x).comparison.exact
    following = noisy(x)
    seed()
    noisy(x)
    assert torch.equal(noisy(x), following)


class Cache:
    """Has room for one call."""

    def __init__(self):
        self.slot, self.used, self.seen = torch.zeros(1, 8), 0, []

    def add(self, x):
        self.slot[self.used] += x
        self.used += 1
        self.seen.append(x * 2)
        return self.slot + 1


@pytest.mark.parametrize("how", ["argument", "method", "closure", "partial", "default"])
def test_every_run_starts_from_the_given_state_and_the_callers_advances_once(how):
    cache, x = Cache(), torch.randn(8)
    call = {
        "argument": (Cache.add, cache),
        "method": (cache.add,),
        "closure": (lambda x: cache.add(x),),
        "partial": (functools.partial(Cache.add, cache),),
        "default": (lambda x, cache=cache: cache.add(x),),
    }[how]
    report = compare(*call, x)
    assert report.comparison.exact and len(report.compiles) == 1
    assert cache.used == len(cache.seen) == 1 and torch.equal(cache.slot[0], x)


def test_a_write_that_reaches_an_original_is_an_error_after_one_call():
    model, total = Apply(lambda x: total.add_(x)), torch.zeros(8)
    model.total = total
    with pytest.raises(ValueError, match="written to an original tensor"):
        compare(model, torch.ones(8))
    assert torch.equal(total, torch.ones(8))


def trainer(model, lr=0.1, clear=False):
    optimizer = torch.optim.SGD(model.parameters(), lr=lr, momentum=0.9)
    update = torch.compiler.disable(lambda optimizer: optimizer.step())

    def step(x):
        optimizer.zero_grad()
        (loss := model(x).square().mean()).backward()
        update(optimizer)
        if clear:
            optimizer.zero_grad()
        return loss.detach()

    return step


@pytest.mark.parametrize("installed", [False, True])
def test_a_training_step_is_compared_with_its_gradients_and_taken_once(installed, monkeypatch):
    if installed:
        monkeypatch.setattr(copies, "_LIBRARIES", (*copies._LIBRARIES, __file__))
    model, x = Block(), torch.randn(4, 8)
    twin = copy.deepcopy(model)
    report = compare(trainer(model), x)
    assert report.comparison.exact and report.comparison.gradients == 2
    assert report.glue and "backward" not in [record.name for record in report.compiles]
    trainer(twin)(x)
    assert all(map(torch.equal, model.parameters(), twin.parameters()))


def test_a_wrong_gradient_shows_in_the_optimizers_state_and_is_not_blamed_on_eager(sabotage):
    sabotage(lambda y: y + (y - y.detach()))
    found = compare(trainer(Block(summed), lr=0, clear=True), torch.randn(4, 8)).comparison
    assert not found.exact and found.eager_repeats and "momentum_buffer" in found.difference.what


def test_the_time_is_split_by_kind_and_the_peak_is_what_a_call_adds(device):
    def layer(x, w):
        x = F.silu(x @ w) * 2
        return F.scaled_dot_product_attention(x, x, x).cumsum(-1)

    x, w = torch.randn(1, 2, 64, 32, device=device), torch.randn(32, 32, device=device)
    report = compare(layer, x, w)
    ours, eager = report.comparison.compiled, report.comparison.eager
    kinds = {(op.kind, op.count) for op in ours.ops if op.op != "aten::cumsum"}
    assert kinds == {("products", 1), ("attention", 1), ("fused regions", 1)}
    others = {op.op for op in eager.ops if op.kind == "other ops"}
    assert others == {"aten::silu", "aten::mul", "aten::cumsum"}
    (attention,) = (op.op for op in eager.ops if op.kind == "attention")
    assert attention.startswith("aten::_scaled_dot_product_")  # the kernel, such as cuDNN's
    assert all(2 * x.nbytes <= side.peak_bytes < 100 * x.nbytes for side in (ours, eager))


@pytest.mark.gpu
def test_with_cuda_graphs_the_calls_replay_and_the_ops_are_still_timed():
    report = compare(blocks().cuda(), torch.randn(4, 8).cuda(), mode="reduce-overhead")
    assert report.comparison.exact and report.comparison.compiled.ops
    assert any(why_not is None for _, why_not in report.calls)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3", "flux"])
def test_library_models(name):
    model, kwargs = zoo.CASES[name].build()
    with torch.no_grad():
        report = fuserope.explain(model, compare=True)(**kwargs)
    assert report.comparison.exact and report.fused and len(report.compiles) == len(report.graphs)


def test_a_compiled_model_is_compared_with_its_uncompiled_self(sabotage):
    sabotage()
    model = torch.compile(blocks(after=summed), backend="fuserope")
    assert compare(model, torch.randn(4, 8)).comparison.difference.module == "1"


def test_bad_input():
    x = torch.ones(8)
    with pytest.raises(TypeError, match="compare must be True or False, not 'yes'"):
        fuserope.explain(same, compare="yes")
    with pytest.raises(TypeError, match=r"copy\.deepcopy failed"):
        compare(same, (n for n in ()))
    with pytest.raises(ValueError, match="lazy modules"):
        compare(nn.LazyLinear(2), x)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        compare(nn.Linear(3, 3), x)
    with torch.profiler.profile(), pytest.raises(RuntimeError, match="already running"):
        compare(same, x)
