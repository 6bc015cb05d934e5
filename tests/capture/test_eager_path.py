"""transformers gives attention the same operands under `fuserope_eager` as uncompiled."""

import sys
import types

import pytest
import torch
from transformers import AutoConfig, AutoModel, StaticCache, masking_utils

import fuserope

from support.check_programs import profiled

SIZES = {"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 64, "vocab_size": 50}


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def build(family, device):
    config = AutoConfig.for_model(family, num_attention_heads=4, num_key_value_heads=2, **SIZES)
    return AutoModel.from_config(config, dtype=torch.bfloat16).to(device).eval()


def batch(device, tokens=6, padding=0):
    ids = torch.randint(1, 50, (2, tokens), device=device)
    mask = torch.ones_like(ids)
    mask[0, :padding] = 0
    return {"input_ids": ids, "attention_mask": mask}


def observe(model, inputs):
    with profiled(record_shapes=True) as profiler:
        result = model(**inputs)[0]
    calls = (e for e in profiler.events() if e.name == "aten::scaled_dot_product_attention")
    return result, [call.input_shapes[:4] for call in calls]


def assert_like_eager(compiled, model, make):
    torch.manual_seed(0)
    compiled(**make())
    results = []
    for run in (compiled, model):
        torch.manual_seed(0)
        results.append(observe(run, make()))
    (got, ours), (want, theirs) = results
    assert ours == theirs and ours and torch.equal(got, want)


@pytest.mark.parametrize("family", ["qwen3", "bert"])
def test_padded_and_unpadded_batches_alternate(family, device):
    model = build(family, device)
    compiled = torch.compile(model, backend="fuserope_eager", fullgraph=True, dynamic=True)
    with fuserope.record() as report:
        for tokens, padding in [(6, 0), (6, 2), (9, 0), (7, 1), (5, 0)]:
            assert_like_eager(compiled, model, lambda: batch(device, tokens, padding))  # noqa: B023
    assert len(report.graphs) == 2 and not report.missed


def test_the_guards_read_back_no_more_than_eager(monkeypatch):
    model, reads, tolist = build("llama", "cpu"), [], torch.Tensor.tolist
    compiled = torch.compile(model, backend="fuserope_eager")
    for padding in (0, 2):
        compiled(**batch("cpu", padding=padding))
    monkeypatch.setattr(torch.Tensor, "tolist", lambda x: reads.append(x) or tolist(x))
    for inputs in (batch("cpu", padding=padding) for padding in (0, 2, 0)):
        reads.clear()
        compiled(**inputs)
        with profiled() as profiler:
            model(**inputs)
        assert len(reads) == sum(event.name == "aten::is_nonzero" for event in profiler.events())


def test_a_mask_that_changes_in_place_is_read_again():
    model, inputs = build("llama", "cpu"), batch("cpu")
    compiled = torch.compile(model, backend="fuserope_eager")
    for _ in range(2):
        assert_like_eager(compiled, model, lambda: inputs)
        inputs["attention_mask"].data[0, 0] = 0


@pytest.mark.parametrize("case", ["no mask", "packed", "static prefill", "static decode"])
def test_other_calls(case, device):
    model = build("llama", device)

    def make():
        ids, cache = batch(device)["input_ids"], StaticCache(config=model.config, max_cache_len=16)
        if case == "static decode":
            model(ids, past_key_values=cache)
            ids = ids[:, :1]
        if case == "packed":
            positions = torch.arange(6, device=device)[None] % 4
            return {"input_ids": ids, "position_ids": positions, "use_cache": False}
        return (
            {"input_ids": ids, "use_cache": False}
            if case == "no mask"
            else {"input_ids": ids, "past_key_values": cache}
        )

    assert_like_eager(torch.compile(model, backend="fuserope_eager", fullgraph=True), model, make)


def test_a_mask_from_the_middle_of_the_graph_breaks_it_rather_than_change_the_path():
    def mask(x, weight):
        return masking_utils.sdpa_mask(1, 4, 4, attention_mask=x @ weight > -1e9), x + 1

    args = torch.randn(1, 4), torch.nn.Parameter(torch.randn(4, 4))
    assert torch.compile(mask, backend="fuserope_eager")(*args)[0] is None


def test_other_backends_are_left_alone():
    model = build("llama", "cpu")
    compiled = torch.compile(model, backend="eager")
    compiled(**batch("cpu"))
    assert observe(compiled, batch("cpu"))[1][0][3] == [2, 1, 6, 6]


def test_the_report_says_when_the_patch_is_off():
    options = {"fuserope.capture": False}
    run = fuserope.explain(build("llama", "cpu"), backend="fuserope_eager", options=options)
    assert [miss.reason for miss in run(**batch("cpu")).missed] == ["other_path"]


@pytest.mark.gpu
def test_a_users_cuda_graph_reads_nothing_back_and_follows_the_mask():
    model, inputs = build("llama", "cuda"), batch("cuda")
    compiled = torch.compile(model, backend="fuserope_eager")
    compiled(**inputs), model(**batch("cuda", padding=1))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = compiled(**inputs)[0]
    inputs["attention_mask"][0, :2] = 0
    graph.replay()
    assert torch.equal(result, model(**inputs)[0])


@pytest.mark.parametrize("backend", ["fuserope_eager", "fuserope"])
def test_the_counters_of_a_static_cache_share_one_launch(backend, kernel_device):
    model = build("llama", kernel_device).float()
    caches = [StaticCache(config=model.config, max_cache_len=16) for _ in range(2)]
    ids = batch(kernel_device)["input_ids"]
    for cache in caches:
        model(ids, past_key_values=cache)
    with fuserope.record() as report:
        got = torch.compile(model, backend=backend)(ids[:, :1], past_key_values=caches[0])[0]
    torch.testing.assert_close(got, model(ids[:, :1], past_key_values=caches[1])[0])
    assert [int(layer.cumulative_length) for layer in caches[0].layers] == [7, 7]
    assert [r.formula.count("add_") for r in report.glue if "add_" in r.formula] == [2]


def test_a_model_file_is_told_that_a_compile_is_no_export(monkeypatch):
    module = types.ModuleType("transformers.models.some")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    scope = vars(module)
    scope["is_torchdynamo_exporting"] = lambda: torch.compiler.is_compiling()  # as before 2.14
    exec("def solve(x): return x.cos() if is_torchdynamo_exporting() else x.sin()", scope)
    x = torch.randn(4)
    assert torch.equal(torch.compile(scope["solve"], backend="fuserope_eager")(x), x.sin())
