import functools
import gc
import threading
import weakref

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter

import fuserope

from support.stacks import Stack, inputs, lines_of, rolled_rope, rope

explain = functools.partial(fuserope.explain, backend="fuserope_eager")


def test_records_name_the_line_and_the_module():
    report = explain(Stack(rope, rolled_rope, rope))(*inputs())
    assert [record.module for record in report.fused] == ["layers.0", "layers.2"]
    assert all(record.location.line in lines_of(rope) for record in report.fused)
    (miss,) = report.missed
    assert (miss.module, miss.reason) == ("layers.1", "not_a_rotation")
    assert miss.location.file == rolled_rope.__code__.co_filename
    assert miss.location.line in lines_of(rolled_rope)
    assert f"    {miss.node}:" in report.graphs[0].before


def test_the_default_backend_is_the_one_with_inductor(monkeypatch):
    compiled = []

    def compile_graph(self, module, *args):
        compiled.append(module.code)
        return module.forward

    monkeypatch.setattr("fuserope.compat.backends.Inductor.compile", compile_graph)
    (record,) = fuserope.explain(rope)(*inputs()).fused
    (code,) = compiled
    assert record.op in code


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
    report = explain(lambda x: model(x) * x.cos() + x * x.sin())(torch.randn(3, 2, 8))
    assert report.graphs and not (report.fused or report.missed or report.hoisted)
    assert report.diff() == ""
    assert "Nothing in these graphs looks like RoPE" in str(report)


@pytest.mark.parametrize("how", ["wrapped", "in place", "function"])
def test_a_model_that_is_compiled_already(how):
    model = rope if how == "function" else Stack(rope)
    if how == "in place":
        model.compile(backend="fuserope_eager")
    else:
        model = torch.compile(model, backend="fuserope_eager")
    model(*inputs())
    assert len(explain(model)(*inputs()).fused) == 1


def test_compile_arguments_reach_torch():
    static, dynamic = (explain(rope, dynamic=on)(*inputs()) for on in (False, True))
    assert "f32[1, 2, 5, 8]" in static.graphs[0].before
    assert "f32[1, 2, 5, 8]" not in dynamic.graphs[0].before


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
        torch.compile(rope, backend="fuserope_eager")(*inputs(4))
    assert "f32[1, 2, 4, 8]" in report.graphs[0].before
    assert "f32[1, 2, 6, 8]" in explain(rope)(*inputs(6)).graphs[0].before


def branching_rope(x, cos, sin):
    if x.sum() > 0:
        x = -x
    return rope(x, cos, sin)


def test_a_graph_break_in_a_layer_loop_is_named_every_time():
    model = Stack(*[branching_rope] * 3)
    for _ in range(2):
        report = explain(model)(*inputs())
        (miss,) = report.missed
        assert miss.reason == "graph_break"
        assert miss.location.code == "if x.sum() > 0:"
        assert miss.location.line in lines_of(branching_rope)
        assert "Data-dependent branching" in miss.detail
        assert report.fused and report.to_dict()["missed"][0]["graph"] is None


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
    with pytest.raises(ValueError, match="'fuserope' or 'fuserope_eager', not 'inductor'"):
        fuserope.explain(rope, backend="inductor")
    with pytest.raises(TypeError, match="a module or a function, not str"):
        fuserope.explain("model")


def test_record_collects_what_compiles_inside_it_and_nothing_else():
    good, bad = (torch.compile(fn, backend="fuserope_eager") for fn in (rope, rolled_rope))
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
    compiled = torch.compile(rope, backend="fuserope_eager")
    compiled(*inputs())
    with fuserope.record() as report:
        compiled(*inputs())
    assert "first call only" in str(report)
