import gc
import threading
import weakref
from unittest import mock

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter

import fuserope
from fuserope import explain

from support import zoo
from support.stacks import Stack, inputs, lines_of, rolled_rope, rope


def test_records_name_the_line_and_the_module():
    report = explain(Stack(rope, rolled_rope, rope))(*inputs())
    assert [record.module for record in report.fused] == ["layers.0", "layers.2"]
    assert all(record.location.line in lines_of(rope) for record in report.fused)
    (miss,) = report.missed
    assert (miss.module, miss.reason) == ("layers.1", "not_a_rotation")
    assert miss.location.file == rolled_rope.__code__.co_filename
    assert miss.location.line in lines_of(rolled_rope)
    assert f"    {miss.node}:" in report.graphs[0].before


@pytest.mark.parametrize(
    ("name", "modules"),
    [
        ("qwen3", ["layers.0.self_attn", "layers.1.self_attn"]),
        ("glm4", ["layers.0.self_attn", "layers.1.self_attn"]),
        ("flux", ["transformer_blocks.0.attn", "single_transformer_blocks.0.attn"]),
    ],
)
def test_library_models_are_reported_by_their_own_module_names(name, modules):
    model, kwargs = zoo.CASES[name].build()
    with torch.no_grad():
        report = explain(model)(**kwargs)
    assert [record.module for record in report.fused] == modules and not report.missed
    assert all("cos" in record.location.code for record in report.fused)
    assert "site-packages" not in str(report)


def test_a_graph_break_that_hides_a_rope_is_pointed_out():
    def debugged(x, cos, sin):
        straight = x * cos
        print(end="")
        return straight + x.flip(-1) * sin

    report = explain(debugged)(*inputs())
    assert not report.fused
    first, second = (graph.broken_at for graph in report.graphs)
    assert first.code == 'print(end="")' and second is None
    assert f"test_explain.py:{first.line}" in str(report)
    assert report.to_dict()["graphs"][0]["broken_at"]["line"] == first.line


def test_by_default_inductor_takes_no_part(monkeypatch):
    monkeypatch.setattr("fuserope.compat.backends.Inductor.compile", never := mock.Mock())
    assert len(explain(rope)(*inputs()).fused) == 1 and not never.called


def test_every_graph_is_covered():
    def two_graphs(x, *, cos, sin):
        x = rope(x, cos, sin)
        torch._dynamo.graph_break()
        return rope(x, cos, sin)

    x, cos, sin = inputs()
    report = explain(two_graphs)(x, cos=cos, sin=sin)
    assert (len(report.graphs), len(report.fused), report.missed) == (2, 2, [])
    for graph, record in zip(report.graphs, report.fused):
        assert graph.name.startswith("two_graphs")
        assert record.op in graph.after and record.op not in graph.before


def test_code_without_rope_makes_no_noise():
    model = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, norm_first=True)
    options = {"fuserope.glue": False}
    report = explain(lambda x: model(x) * x.cos() + x * x.sin(), options=options)(
        torch.randn(3, 2, 8)
    )
    assert report.graphs and not (report.fused or report.missed or report.hoisted)
    assert report.diff() == ""
    assert "Nothing in these graphs looks like RoPE" in str(report)


@pytest.mark.parametrize("how", ["module", "in place", "forward", "class", "function", "layer"])
def test_a_model_that_is_compiled_already(how):
    counter, model, args = CompileCounter(), Stack(rope), inputs()
    if how == "in place":
        model.compile(backend=counter)
    elif how == "forward":
        model.forward = torch.compile(model.forward, backend=counter)
    elif how == "class":
        forward = torch.compile(Stack.forward, backend=counter)
        model = type("Decorated", (Stack,), {"forward": forward})(rope)
    elif how == "layer":
        model.layers[0] = torch.compile(model.layers[0], backend=counter)
    else:
        model = torch.compile(rope if how == "function" else model, backend=counter)
    model(*args)
    assert len(explain(model)(*args).fused) == 1
    fuserope.testing.assert_fuses(model, *args, count=1)
    model(*args)
    assert counter.frame_count == 1
    model(*inputs(7))
    assert counter.frame_count == 2


def test_a_forward_that_is_kept_from_the_compiler_stays_so():
    model = Stack(rope, rope)
    model.layers[0].forward = torch.compiler.disable(model.layers[0].forward)
    assert [miss.reason for miss in explain(model)(*inputs()).missed] == ["graph_break"]


def test_compile_arguments_reach_torch():
    static, dynamic = (explain(rope, dynamic=on)(*inputs()) for on in (False, True))
    assert "fp32[1, 2, 5, 8]" in static.graphs[0].before
    assert "fp32[1, 2, 5, 8]" not in dynamic.graphs[0].before


def test_other_compiled_versions_keep_their_cache_and_their_recompile_budget():
    counter = CompileCounter()
    theirs = torch.compile(rope, backend=counter)
    theirs(*inputs())
    with torch._dynamo.config.patch(recompile_limit=2, fail_on_recompile_limit_hit=True):
        for tokens in range(2, 6):
            assert len(explain(rope)(*inputs(tokens)).fused) == 1
        theirs(*inputs())
        assert counter.frame_count == 1
        theirs(*(x.double() for x in inputs()))
        assert counter.frame_count == 2


def test_sizes_seen_by_explain_and_by_others_do_not_make_each_other_dynamic():
    explain(rope)(*inputs(3))
    with fuserope.record() as report:
        torch.compile(rope, backend="fuserope")(*inputs(4))
    assert "fp32[1, 2, 4, 8]" in report.graphs[0].before
    assert "fp32[1, 2, 6, 8]" in explain(rope)(*inputs(6)).graphs[0].before


def branching_rope(x, cos, sin):
    if x.sum() > 0:
        x = -x
    return rope(x, cos, sin)


def test_a_graph_break_in_a_layer_loop_is_named_every_time():
    model = Stack(*[branching_rope] * 3)
    for _ in range(2):
        report = explain(model)(*inputs())
        (miss,) = (miss for miss in report.missed if miss.reason != "left_outside")
        assert miss.reason == "graph_break"
        assert miss.location.code == "if x.sum() > 0:"
        assert miss.location.line in lines_of(branching_rope)
        assert "Data-dependent branching" in miss.detail
        assert report.fused and None in [miss["graph"] for miss in report.to_dict()["missed"]]


def test_a_break_under_nested_loops_is_named_once():
    def twice(*args):
        for _ in range(2):
            result = model(*args)
        return result

    model = Stack(branching_rope)
    assert [miss.reason for miss in explain(twice)(*inputs()).missed].count("graph_break") == 1


def test_a_function_that_dynamo_skips_under_explain_stays_compiled_for_others():
    def loop(x, stop):
        for _ in range(2):
            x = x + 1
            if stop:
                torch._dynamo.graph_break()
        return x

    runs = []
    theirs = torch.compile(loop, backend=lambda graph, _: lambda *x: runs.append(1) or graph(*x))
    theirs(torch.ones(2), False)
    report = explain(loop)(torch.ones(2), True)
    assert not report.graphs and [miss.reason for miss in report.missed] == ["graph_break"]
    theirs(torch.ones(2), False)
    assert len(runs) == 2


def test_an_error_in_the_model_passes_through_and_leaves_nothing_behind():
    limit = torch._dynamo.config.recompile_limit
    x, cos, sin = inputs()
    with pytest.raises(RuntimeError, match=r"broadcast|size of tensor"):
        explain(rope)(x, cos[:2], sin)
    assert torch._dynamo.config.recompile_limit == limit
    assert len(explain(rope)(x, cos, sin).fused) == 1


def test_a_report_keeps_no_tensor_alive():
    model, args = Stack(rope), inputs()
    report = explain(model)(*args)
    references = weakref.ref(model.layers[0].proj.weight), weakref.ref(args[0])
    del model, args
    gc.collect()
    assert report.fused and [reference() for reference in references] == [None, None]


def test_bad_arguments():
    with pytest.raises(ValueError, match="'fuserope', not 'inductor'"):
        fuserope.explain(rope, backend="inductor")
    with pytest.raises(TypeError, match="a module or a function, not str"):
        fuserope.explain("model")


def test_record_collects_what_compiles_inside_it_and_nothing_else():
    good, bad = (torch.compile(fn, backend="fuserope") for fn in (rope, rolled_rope))
    with fuserope.record() as outer:
        good(*inputs())
        with fuserope.record() as inner:
            good(*inputs())
            worker = threading.Thread(target=bad, args=inputs())
            worker.start()
            worker.join()
    good(*inputs(7))
    assert (len(outer.graphs), len(outer.fused), len(outer.missed)) == (2, 1, 1)
    assert (len(inner.graphs), len(inner.fused), len(inner.missed)) == (1, 0, 1)


def test_record_says_why_it_is_empty():
    compiled = torch.compile(rope, backend="fuserope")
    compiled(*inputs())
    with fuserope.record() as report:
        compiled(*inputs())
    assert "first call only" in str(report)
