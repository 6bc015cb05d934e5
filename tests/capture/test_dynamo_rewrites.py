"""Calls that Dynamo would replace, or trace into, have the uncompiled program's bits."""

import functools
import math
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from transformers import AutoModel, LlamaConfig

import fuserope
from fuserope.testing import assert_exact

from support.compare import assert_as_eager, reasons

FACTORS = {
    "add_": lambda a, b, c, k: a.clone().add_(b, alpha=k),
    "addcmul_": lambda a, b, c, k: a.clone().addcmul_(b, c, value=k),
    "addcdiv_": lambda a, b, c, k: a.clone().addcdiv_(b, c, value=k),
    "addcdiv": lambda a, b, c, k: torch.addcdiv(a, b, c, value=k),
    "foreach lerp": lambda a, b, c, k: (torch._foreach_lerp_([a := a.clone()], [b], k), a)[1],
    "max": lambda a, b, c, k: a.bfloat16() / max(b[0].bfloat16() * 0, k),
}


@pytest.mark.parametrize("name", FACTORS)
def test_a_factor_that_changes_or_is_a_tensor(name, device):
    def scenario(run):
        tensors = torch.randn(3, 512, device=device)
        return [run(*tensors, factor) for factor in (0.3, 0.7, torch.tensor(0.3))]

    assert_as_eager(scenario, FACTORS[name], options={"fuserope.capture": False})


def test_min_and_max_of_tensors_keep_pythons_treatment_of_nan():
    def scenario(run):
        values = torch.tensor([1.0, torch.nan, 2.0])
        return [torch.stack(run(a, b)).nan_to_num(7) for a in values for b in values]

    assert_as_eager(scenario, lambda a, b: (min(a, b), max(a, b)), fullgraph=True)


def test_full_takes_its_dtype_from_the_value():
    scenario = lambda run: [run(torch.tensor(x)) for x in (3, True, 0.5)]  # noqa: E731
    assert_as_eager(scenario, lambda value: torch.full((2,), value))


def rebound_product(x):
    old = new = x * 2
    new @= x
    return old + new


MISPRINTED = {
    "negative base": lambda x: (-1) ** x.long() * (-0.5) ** x + 1,
    "power of a size": lambda x: x * (-1) ** len(x),
    "product in place": rebound_product,
    "signed zero": lambda x: torch.view_as_real(torch.complex(x, -x) * -1j).signbit(),
}


@pytest.mark.parametrize("name", MISPRINTED)
def test_operators_that_fx_would_misprint(name):
    x = torch.arange(4.0).view(2, 2)
    assert_exact(MISPRINTED[name], x, fullgraph=True, dynamic="size" in name)


GENERATOR = random.Random()


def shuffled(x):
    random.shuffle(order := [0, 1, 2, 3])
    return x[order]


DRAWS = {
    "random": lambda x: x * random.random(),
    "uniform": lambda x: x * random.uniform(1, 2) ** 0.3,
    "shuffle": shuffled,
    "sample": lambda x: x[random.sample(range(4), 2)] * random.randint(1, 9),
    "own generator": lambda x: x * GENERATOR.random(),
    "new generator": lambda x: x * random.Random(1).random(),
    "numpy": lambda x: x * np.random.rand(),
}


@pytest.mark.parametrize("name", DRAWS)
def test_random_numbers_of_python(name):
    def scenario(run):
        random.seed(0), np.random.seed(0), GENERATOR.seed(0)
        return [run(torch.arange(4.0).double()) for _ in range(3)], random.random()

    assert_as_eager(scenario, DRAWS[name])


def test_numpy_computes_its_own_floats():
    def table(x):
        angles = np.linspace(0, 30, 500) ** 1.7
        return x * torch.from_numpy(np.exp(np.sin(angles)) / angles.sum())

    assert "graph_break" in reasons(assert_as_eager(lambda run: run(torch.ones(500)), table))


def test_numpy_on_constants_and_sizes_stays_in_the_graph():
    def scale(x):
        return x * np.prod(x.shape) * np.log(10000) / np.sqrt(x.shape[-1])

    assert_as_eager(lambda run: run(torch.randn(4, 7)), scale, fullgraph=True)


def test_a_numpy_float_meets_a_tensor_as_a_python_number():
    def model(x, a):
        steps = torch.arange(64) * -(np.log(10000.0) / 64)
        return steps, a * x, x / a, a / x, x.abs() ** a, x.sum() * a

    scenario = lambda run: [run(torch.randn(64).bfloat16(), np.float64(a)) for a in (0.3, 0.5)]  # noqa: E731
    assert_as_eager(scenario, model)


def test_arithmetic_that_dynamo_fails_on_runs_uncompiled():
    scenario = lambda run: [run(torch.ones(2), a) for a in (0.3, 0.7)]  # noqa: E731
    assert_as_eager(scenario, lambda x, a: x * math.sqrt(a) + round(a) + a // 0.1 + a % 0.07)


@pytest.mark.filterwarnings("ignore:Dynamo detected a call")
def test_a_cached_random_tensor_is_drawn_once():
    def scenario(run):
        noise.cache_clear()
        return run(torch.ones(4)), run(torch.ones(4))

    noise = functools.lru_cache(lambda size: torch.randn(size))
    assert_as_eager(scenario, lambda x: x + noise(4))


@pytest.mark.parametrize("asserts", [False, True])
def test_the_program_handles_the_error_of_an_op(asserts):
    def model(x):
        try:
            if asserts:
                assert_positive(x)
            return torch.linalg.cholesky(x * x if asserts else x)
        except (RuntimeError, AssertionError):
            return x * 0

    exec("def assert_positive(x): assert x.sum() > 0", scope := {})  # not rewritten by pytest
    assert_positive = scope["assert_positive"]
    assert_as_eager(lambda run: [run(torch.eye(3) * sign) for sign in (1, -1)], model)


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.slow
def test_an_optimizer_keeps_its_formulas(foreach, device):
    def scenario(run):
        weight = nn.Parameter(torch.randn(256, device=device))
        optimizer = torch.optim.AdamW([weight], foreach=foreach)
        for _ in range(3):
            weight.grad = torch.randn_like(weight)
            run(optimizer)
        return weight, optimizer.param_groups[0]["capturable"]

    assert_as_eager(scenario, lambda optimizer: optimizer.step())


def test_a_nested_region_has_eagers_gradients():
    @torch.compiler.nested_compile_region
    def block(x):
        return F.dropout(F.silu(x) * F.layer_norm(x, (64,)), 0.3) + x

    def scenario(run):
        y = run(x := torch.randn(4, 64, dtype=torch.bfloat16, requires_grad=True))
        return y, torch.autograd.grad(y.square().sum(), x)

    assert_as_eager(scenario, lambda x: block(block(x)), fullgraph=True)


def test_an_assignment_after_cond_is_kept():
    class State:
        stage = 0

    def model(x, state):
        state.stage = 1
        x = torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,))
        state.stage = 2
        return x

    scenario = lambda run: (run(torch.ones(2), state := State()), state.stage)  # noqa: E731
    assert_as_eager(scenario, model, fullgraph=True)


def one_more(module, inputs):
    """A backend with other results."""
    return lambda *args: [x + 1 for x in module(*args)]


def inner_compiles():
    class Layer(nn.Module):
        def forward(self, x):
            return x.sin()

    class Holder:
        static = staticmethod(torch.compile(lambda x: x.sin(), backend=one_more))

    class Decorated(nn.Module):
        forward = torch.compile(lambda self, x: x.sin(), backend=one_more)

        @torch.compile(backend=one_more)
        def method(self, x):
            return x.sin()

    function, in_place, layer = torch.compile(lambda x: x.sin(), backend=one_more), Layer(), Layer()
    in_place.compile(backend=one_more)
    decorated, holder = Decorated(), Holder()
    holder.function = layer.function = function
    return {
        "function": function,
        "attribute": lambda x: holder.function(x),
        "attribute of a module": lambda x: layer.function(x),
        "static method": lambda x: holder.static(x),
        "of a class": lambda x: Holder.static(x),
        "partial": functools.partial(function),
        "module": torch.compile(layer, backend=one_more),
        "Module.compile": in_place,
        "forward": decorated,
        "method": lambda x: decorated.method(x),
        "in the call": lambda x: torch.compile(layer.forward, backend=one_more)(x),
    }


@pytest.mark.parametrize("name", inner_compiles())
def test_code_that_is_compiled_with_another_backend_keeps_it(name):
    inner, x = inner_compiles()[name], torch.randn(4)
    with fuserope.record() as report:
        got = torch.compile(lambda x: inner(x * 2) * 3, backend="fuserope")(x)
    assert torch.equal(got, ((x * 2).sin() + 1) * 3) and "graph_break" in reasons(report)


def test_one_graph_is_refused_rather_than_drop_the_other_backend():
    inner = inner_compiles()["function"]
    with pytest.raises(RuntimeError, match=r"fuserope.*another backend"):
        torch.compile(lambda x: inner(x) * 3, backend="fuserope", fullgraph=True)(torch.ones(4))


def test_code_that_is_compiled_with_fuserope_joins_the_graph():
    inner = torch.compile(nn.Tanh(), backend="fuserope")
    assert_as_eager(lambda run: run(torch.randn(4)), lambda x: inner(x) * 3, fullgraph=True)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_flex_attention_runs_the_kernel_that_the_program_chose(compiled, device):
    attend = torch.compile(flex_attention) if compiled else flex_attention
    mask = create_block_mask(lambda b, h, q, k: q >= k, 1, 1, 160, 160, device=device)

    def model(x, slope):
        return attend(x * 2, x, -x, lambda s, b, h, q, k: s + slope[h] * (k - q), mask) + x

    x, slope = torch.randn(1, 2, 160, 16, device=device), torch.rand(2, device=device)
    assert_as_eager(lambda run: run(x, slope), model, fullgraph=True)


@pytest.mark.slow
def test_flex_attention_of_transformers(device):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4}
    config = LlamaConfig(vocab_size=64, num_hidden_layers=2, **sizes)
    model = AutoModel.from_config(config, attn_implementation="flex_attention").to(device).eval()
    tokens = torch.randint(64, (1, 300), device=device)
    with torch.no_grad():
        scenario = lambda run: [run(x, use_cache=False)[0] for x in (tokens, tokens[:, :200])]  # noqa: E731
        assert len(assert_as_eager(scenario, model, fullgraph=True).fused) == 4
        masks = torch.ones_like(tokens), (torch.arange(300, device=device) > 6)[None].long()
        scenario = lambda run: [run(tokens, x, use_cache=False)[0] for x in masks]  # noqa: E731
        assert_as_eager(scenario, model, fullgraph=True)


@pytest.mark.gpu
@pytest.mark.parametrize("checkpointed", [False, True])
def test_flex_attention_has_eagers_gradients(checkpointed, deterministic):
    sizes = {"hidden_size": 128, "intermediate_size": 64, "num_attention_heads": 4}
    config = LlamaConfig(vocab_size=64, num_hidden_layers=2, num_key_value_heads=2, **sizes)
    model = AutoModel.from_config(config, attn_implementation="flex_attention", dtype="bfloat16")
    model, tokens = model.cuda().train(), torch.randint(64, (2, 300), device="cuda")
    if checkpointed:
        model.gradient_checkpointing_enable()

    def scenario(run):
        y = run(tokens, use_cache=False)[0]
        return y, torch.autograd.grad(y.float().square().sum(), list(model.parameters()))

    assert assert_as_eager(scenario, model, fullgraph=True).fused


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear", "bicubic", "area"])
def test_interpolate_has_the_dtype_that_autocast_gives_it(mode, device):
    def model(x):
        with torch.autocast(device, torch.bfloat16):
            y = torch.nn.functional.interpolate(x, scale_factor=2.0, mode=mode)
        return y * 3 + 1, torch.ones(1, dtype=y.dtype)

    x = torch.randn(1, 2, 4, 4, device=device).bfloat16()
    assert assert_as_eager(lambda run: run(x), model, fullgraph=True).glue
