"""How many graphs a function gets, and which of them count towards Dynamo's limit."""

import contextlib
import itertools
import warnings

import pytest
import torch
from torch import nn
from torch._dynamo.exc import FailOnRecompileLimitHit
from torch._dynamo.testing import CompileCounter
from torch.nn.attention import SDPBackend, sdpa_kernel

import fuserope
from fuserope.compat import recompiles

from support.compare import reasons
from support.programs import rope_qk
from support.zoo import CASES

DTYPES = torch.float32, torch.float64, torch.bfloat16


@pytest.fixture(autouse=True)
def limit_of_two():
    patch = torch._dynamo.config.patch(recompile_limit=2, fail_on_recompile_limit_hit=True)
    with patch, torch.no_grad():
        yield


def graphs(function, calls, **settings):
    """How many serve the calls. Each result must be eager's."""
    compiled = torch.compile(function, backend="fuserope", **settings)
    with fuserope.record() as report:
        for args in calls:
            torch.testing.assert_close(compiled(*args), function(*args), rtol=0, atol=0)
    assert not {"internal_error", "other_path"} & reasons(report)
    return len(report.graphs)


def by_value(x, flags):
    if not torch.compiler.is_compiling():
        for flag in flags:
            x = x * 3 if flag else x + 1
    return x


def values(dtype, count=4):
    flags = itertools.product([False, True], repeat=2)
    return [(torch.ones(4, dtype=dtype), torch.tensor(x)) for x in flags][:count]


def by_size(x):
    if not torch.compiler.is_compiling():
        return x * 3 if len(x) < 4 else x + 1 if len(x) < 8 else -x
    return x


def attend(x):
    return nn.functional.scaled_dot_product_attention(x * x + x, x, x)


@pytest.mark.parametrize("fullgraph", [False, True])
def test_graphs_for_guarded_values_do_not_count(fullgraph):
    calls = [call for dtype in DTYPES[:2] for call in values(dtype)]
    assert graphs(by_value, calls * 2, fullgraph=fullgraph) == 8
    assert torch._dynamo.config.recompile_limit == 2


def test_graphs_for_sizes_that_the_uncompiled_path_tests_do_not_count():
    assert graphs(by_size, [(torch.ones(n),) for n in (2, 5, 9, 3, 6, 20)], dynamic=True) == 3


def test_graphs_for_what_the_uncompiled_path_reads_do_not_count():
    def by_name(x, name):
        if not torch.compiler.is_compiling():
            return x * len(name)
        return x

    assert graphs(by_name, [(torch.ones(2), "a" * n) for n in range(1, 5)]) == 4


def test_the_layers_of_a_library_model_share_a_graph():
    model, inputs = CASES["qwen3"].build(torch.bfloat16, "cpu")
    want = model(**inputs | {"use_cache": False})[0]
    for layer in model.layers:
        layer.compile(backend="fuserope")
    with fuserope.record() as report:
        assert torch.equal(model(**inputs | {"use_cache": False})[0], want)
    assert len(report.graphs) == 1 < len(model.layers)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_hook_on_all_modules_sees_the_wrappers_of_kernels():
    pytest.importorskip("kernels")

    def scale(module, args, result):
        return tuple(x * 3 for x in result) if type(module).__name__ == "Func" else None

    model, inputs = CASES["qwen3"].build(torch.bfloat16, "cpu")
    compiled = torch.compile(lambda: model(**inputs | {"use_cache": False})[0], backend="fuserope")
    plain = compiled()
    with nn.modules.module.register_module_forward_hook(scale):
        got, want = compiled(), model(**inputs | {"use_cache": False})[0]
    assert torch.equal(got, want) and not torch.equal(got, plain)


def test_graphs_for_the_head_sizes_of_kernels_do_not_count():
    calls = [[torch.randn(*lead, 5, n) for lead in ((2, 3), (2, 3), (), ())] for n in (8, 16, 32)]
    assert graphs(rope_qk, calls, dynamic=True) == 3


def test_the_width_of_a_norm_is_fixed_only_until_it_changes():
    def norm(x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True))

    assert graphs(norm, [(torch.randn(3, n),) for n in range(8, 40, 4)], dynamic=True) == 2


def test_graphs_for_hooks_do_not_count():
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)))

    def calls():
        for layer in model:
            yield (torch.ones(4),)
            layer.register_forward_hook(lambda *args: args[-1] * 3)

    assert graphs(lambda x: model(x), calls()) == 3


def test_graphs_for_settings_do_not_count():
    def calls():
        kernels = [sdpa_kernel(x) for x in (SDPBackend.MATH, SDPBackend.FLASH_ATTENTION)]
        for dtype in DTYPES[:2]:
            for setting in contextlib.nullcontext(), kernels.pop():
                with setting:
                    yield (torch.randn(1, 2, 4, 8, dtype=dtype),)

    assert graphs(attend, calls()) == 4


def test_graphs_that_any_backend_needs_still_count():
    calls = [call for dtype in DTYPES for call in values(dtype, 2)]
    assert graphs(by_value, calls[:4]) == 4
    with pytest.raises(FailOnRecompileLimitHit):
        graphs(by_value, calls[4:])


def test_another_backend_keeps_its_limit():
    compiled = torch.compile(lambda x: x + 1, backend=(counter := CompileCounter()))
    with pytest.raises(FailOnRecompileLimitHit):
        for shape in (2, 2), (3, 2), (3, 3):
            compiled(torch.ones(shape))
    assert counter.frame_count == 2


def test_a_graph_whose_size_has_become_dynamic_does_not_count():
    calls = [(torch.ones(n, dtype=dtype),) for dtype in DTYPES[:2] for n in (2, 3, 4)]
    assert graphs(lambda x: x + 1, calls) == 3


def test_past_the_last_extra_graph_only_the_calls_that_need_another_run_uncompiled(monkeypatch):
    monkeypatch.setattr(recompiles, "MAX_EXTRA", 1)
    compiled, calls = torch.compile(by_value, backend="fuserope"), values(torch.float32)
    with (
        fuserope.record() as report,
        pytest.warns(RuntimeWarning, match="`by_value` runs uncompiled"),
        torch._dynamo.config.patch(accumulated_recompile_limit=4),
    ):
        for args in calls * 4 + values(torch.float64, 1):
            assert torch.equal(compiled(*args), by_value(*args))
    assert len(report.graphs) == 3 and reasons(report) == {"other_path"}
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert graphs(by_value, calls[:2]) == 0


def test_with_fullgraph_no_call_runs_uncompiled(monkeypatch):
    monkeypatch.setattr(recompiles, "MAX_EXTRA", 1)
    assert graphs(by_value, values(torch.float32), fullgraph=True) == 4


def test_a_cache_is_dynamic_from_its_first_step():
    def step(x, cache):
        x = x + 1
        return x if cache is None else torch.cat([cache, x])

    calls = [(torch.ones(5, 3), None), *((torch.ones(1, 3), torch.ones(n, 3)) for n in (5, 6, 7))]
    assert graphs(step, calls) == 2


def test_a_length_that_begins_as_the_head_size_stays_dynamic():
    calls = [[torch.randn(*lead, n, 8) for lead in ((2, 3), (2, 3), (), ())] for n in (8, 5, 11)]
    assert graphs(rope_qk, calls, dynamic=True) == 1


class Scaled(nn.Module):
    def forward(self, x):
        return x * self.scale + x


def test_the_float_of_a_module_is_a_constant_until_it_changes():
    model, x = Scaled(), torch.randn(5)
    compiled = torch.compile(model, backend="fuserope", dynamic=True)
    with fuserope.record() as report:
        for model.scale in 0.3, 0.3, 0.7, 0.9, 1.1:
            assert torch.equal(compiled(x), model(x))
    assert [".item()" in graph.before for graph in report.graphs] == [False, True]


def test_the_zero_of_a_module_keeps_its_sign():
    model, x = Scaled(), -torch.zeros(5)
    compiled = torch.compile(model, backend="fuserope", dynamic=True)
    for model.scale in 0.0, -0.0:
        assert torch.equal(compiled(x).signbit(), model(x).signbit())
