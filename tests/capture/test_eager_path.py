"""Code that asks whether it is traced takes its uncompiled path."""

import logging
import sys
import types

import pytest
import torch
from transformers import AutoConfig, AutoModel, StaticCache, masking_utils

import fuserope

from support.check_programs import profiled
from support.compare import assert_as_eager, reasons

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
    compiled = torch.compile(model, backend="fuserope", fullgraph=True, dynamic=True)
    with fuserope.record() as report:
        for tokens, padding in [(6, 0), (6, 2), (9, 0), (7, 1), (5, 0)]:
            assert_like_eager(compiled, model, lambda: batch(device, tokens, padding))  # noqa: B023
    assert len(report.graphs) == 2 and not report.missed


def test_the_guards_read_back_no_more_than_eager(monkeypatch):
    model, reads, tolist = build("llama", "cpu"), [], torch.Tensor.tolist
    compiled = torch.compile(model, backend="fuserope")
    for padding in (0, 2):
        compiled(**batch("cpu", padding=padding))
    monkeypatch.setattr(torch.Tensor, "tolist", lambda x: reads.append(x) or tolist(x))
    for inputs in (batch("cpu", padding=padding) for padding in (0, 2, 0)):
        reads.clear()
        compiled(**inputs)
        with profiled() as profiler:
            model(**inputs)
        assert len(reads) == sum(event.name == "aten::is_nonzero" for event in profiler.events())


def test_a_guard_reads_back_only_after_the_others_have_passed(monkeypatch):
    model, reads, tolist = build("llama", "cpu"), [], torch.Tensor.tolist
    compiled = torch.compile(model, backend="fuserope")
    compiled(**(inputs := batch("cpu")))
    model.norm.register_forward_hook(lambda *_: None)
    monkeypatch.setattr(torch.Tensor, "tolist", lambda x: reads.append(x) or tolist(x))
    with torch.compiler.set_stance("eager_on_recompile"):
        compiled(**inputs)
    assert not reads


@pytest.mark.gpu
def test_the_guards_on_a_small_mask_share_one_copy(monkeypatch):
    compiled, copies = torch.compile(build("llama", "cuda"), backend="fuserope"), []
    compiled(**(inputs := batch("cuda", 6, 2)))
    cpu = torch.Tensor.cpu
    monkeypatch.setattr(torch.Tensor, "cpu", lambda x: copies.append(x) or cpu(x))
    with torch.compiler.set_stance("fail_on_recompile"):
        compiled(**inputs)
    assert len(copies) == 1


def test_a_mask_that_changes_in_place_is_read_again():
    model, inputs = build("llama", "cpu"), batch("cpu")
    compiled = torch.compile(model, backend="fuserope")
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

    assert_like_eager(torch.compile(model, backend="fuserope", fullgraph=True), model, make)


def test_a_mask_from_the_middle_of_the_graph_breaks_it_rather_than_change_the_path():
    def mask(x, weight):
        return masking_utils.sdpa_mask(1, 4, 4, attention_mask=x @ weight > -1e9), x + 1

    args = torch.randn(1, 4), torch.nn.Parameter(torch.randn(4, 4))
    assert torch.compile(mask, backend="fuserope")(*args)[0] is None


def test_other_backends_are_left_alone():
    model = build("llama", "cpu")
    compiled = torch.compile(model, backend="eager")
    compiled(**batch("cpu"))
    assert observe(compiled, batch("cpu"))[1][0][3] == [2, 1, 6, 6]


@pytest.mark.slow
def test_the_path_is_kept_with_the_capture_off():
    model = build("llama", "cpu")
    compiled = torch.compile(model, backend="fuserope", options={"fuserope.capture": False})
    assert_like_eager(compiled, model, lambda: batch("cpu"))


@pytest.mark.gpu
def test_a_users_cuda_graph_reads_nothing_back_and_follows_the_mask():
    model, inputs = build("llama", "cuda"), batch("cuda")
    compiled = torch.compile(model, backend="fuserope")
    compiled(**inputs), model(**batch("cuda", padding=1))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = compiled(**inputs)[0]
    inputs["attention_mask"][0, :2] = 0
    graph.replay()
    assert torch.equal(result, model(**inputs)[0])


def test_the_counters_of_a_static_cache_share_one_launch(kernel_device):
    model = build("llama", kernel_device).float()
    caches = [StaticCache(config=model.config, max_cache_len=16) for _ in range(2)]
    ids = batch(kernel_device)["input_ids"]
    for cache in caches:
        model(ids, past_key_values=cache)
    with fuserope.record() as report:
        got = torch.compile(model, backend="fuserope")(ids[:, :1], past_key_values=caches[0])[0]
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
    assert torch.equal(torch.compile(scope["solve"], backend="fuserope")(x), x.sin())


def test_a_users_function_hears_that_it_is_not_traced():
    def model(x):
        if torch.compiler.is_compiling() or torch.compiler.is_exporting():
            return x.cos()
        return x.sin() if (x > 0).all() or torch._dynamo.is_compiling() else x.tan()

    scenario = lambda run: [run(torch.rand(4) - shift) for shift in (0, 1, 0)]  # noqa: E731
    assert len(assert_as_eager(scenario, model, fullgraph=True).graphs) == 2


def test_logging_and_compiler_hints_do_not_break_the_graph():
    def model(x):
        y = x @ x
        if not torch.compiler.is_compiling() and y.isnan().any():
            message = f"{y.abs().max().item()}"
            logging.getLogger(__name__).warning(message)
            torch._dynamo.mark_static_address(y)
        return y + 1

    assert not assert_as_eager(lambda run: run(torch.rand(4, 4)), model, fullgraph=True).missed


def test_a_branch_that_logs_and_writes_is_taken():
    def model(x):
        if not torch.compiler.is_compiling():
            logging.getLogger(__name__).debug(x.mul_(2))
        return x + 1

    assert_as_eager(lambda run: run(torch.rand(4)), model)


def checked(x, weight):
    y = x @ weight
    if not torch.compiler.is_compiling() and y.isnan().any():
        raise ValueError("not a number")
    return y + 1


def test_a_check_that_is_off_while_traced_still_raises():
    weight = torch.nn.Parameter(torch.rand(4, 4))
    compiled = torch.compile(checked, backend="fuserope")
    compiled(torch.rand(4), weight)
    with pytest.raises(ValueError, match="not a number"):
        compiled(torch.full((4,), torch.nan), weight)


def test_such_a_check_does_not_stand_in_the_way_of_one_graph():
    weight = torch.nn.Parameter(torch.rand(4, 4))
    assert_as_eager(lambda run: run(torch.rand(4), weight), checked, fullgraph=True)


def test_one_graph_is_refused_rather_than_change_the_path():
    def mask(x):
        return masking_utils.sdpa_mask(1, 4, 4, attention_mask=torch.rand_like(x) > 0.5)

    with pytest.raises(RuntimeError, match=r"fuserope cannot make one graph.*masking_utils"):
        torch.compile(mask, backend="fuserope", fullgraph=True)(torch.ones(1, 4))


def test_an_uncompiled_path_that_fails_on_fake_tensors_runs_uncompiled():
    @torch.compiler.allow_in_graph
    def through_numpy(x):
        return torch.from_numpy(x.numpy() * 3)

    def model(x):
        return x * 2 if torch.compiler.is_compiling() else through_numpy(x) + 1

    assert "graph_break" in reasons(assert_as_eager(lambda run: run(torch.rand(4)), model))


def test_a_bad_input_does_not_leave_the_function_uncompiled():
    def model(x):
        return halve(x).view(4)

    def halve(x):
        return x if torch.compiler.is_compiling() else x / 2

    compiled = torch.compile(model, backend="fuserope")
    with pytest.raises(RuntimeError, match="invalid for input"):
        compiled(torch.ones(3))
    with fuserope.record() as report:
        assert torch.equal(compiled(torch.ones(4)), model(torch.ones(4)))
    assert len(report.graphs) == 1 and not report.missed


@pytest.mark.parametrize("padded", [False, True])
def test_torchs_encoder_keeps_its_fast_path(padded, device):
    layer = torch.nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
    encoder = torch.nn.TransformerEncoder(layer, 2).to(device).eval()
    x, lengths = torch.randn(2, 10, 32, device=device), torch.tensor([[10], [6]], device=device)
    padding = torch.arange(10, device=device) >= lengths if padded else None

    def model(x):
        y = encoder(x, src_key_padding_mask=padding)
        return encoder.layers[0].self_attn(y, y, y)

    report = assert_as_eager(lambda run: run(x), model, fullgraph=not padded)
    assert ("graph_break" in reasons(report)) == padded


@pytest.mark.parametrize("tokens", [4, 100])
@pytest.mark.slow
def test_a_scan_keeps_its_order_and_a_long_one_is_not_unrolled(tokens):
    config = AutoConfig.for_model("mamba", vocab_size=50, hidden_size=16, num_hidden_layers=1)
    model, ids = AutoModel.from_config(config).eval(), torch.randint(50, (2, tokens))
    report = assert_as_eager(lambda run: run(ids, use_cache=False)[0], model)
    assert any("long loop" in miss.detail for miss in report.missed) == (tokens == 100)


def causal_mask(padding):
    mask = masking_utils.sdpa_mask(1, 4, 4, attention_mask=padding)
    return padding.float() if mask is None else mask[0, 0].float()


def test_padding_that_is_written_through_another_input_counts():
    def model(padding, slot):
        slot[0, 0] = False
        return causal_mask(padding)

    def scenario(run):
        first, second, shared = torch.ones(3, 1, 4, dtype=torch.bool).unbind()
        return run(first.clone(), second.clone()), run(shared, shared[:])

    assert_as_eager(scenario, model)


@pytest.mark.parametrize("checks_guards", [True, False])
def test_a_saved_artifact_keeps_the_path_and_checks_its_condition(checks_guards, tmp_path):
    full, padded = torch.tensor([[[True] * 4], [[False] + [True] * 3]]).unbind()
    with torch._dynamo.config.patch(enable_aot_compile=True):
        compiled = torch.compile(causal_mask, backend="fuserope", fullgraph=True)
        compiled.aot_compile(((full,), {})).save_compiled_function(str(tmp_path / "saved"))
    with open(tmp_path / "saved", "rb") as file:
        loaded = torch.compiler.load_compiled_function(file)
    if not checks_guards:
        loaded.disable_guard_check()
    assert torch.equal(loaded(full), causal_mask(full))
    with pytest.raises(RuntimeError, match="fuserope compiled the path"):
        loaded(padded)
