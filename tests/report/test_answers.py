"""The answers at the top of the report, and the order of the page."""

import html
import re

import pytest
import torch
import torch.nn.functional as F

import fuserope
from fuserope.ir.remarks import Location, Missed, Reason
from fuserope.report.measurements import Comparison, Compile, Cost, Difference, OpTime
from fuserope.report.recording import count_call

HERE = Location("model.py", 7)


def both(report):
    """The text and the page, as words."""
    page = html.unescape(re.sub(r"(?s)<style>.*</style>|<[^>]*>", " ", report._repr_html_()))
    return [" ".join(x.split()) for x in (str(report), page)]


def assert_in_order(report, *parts):
    for words in both(report):
        assert re.search(".*".join(map(re.escape, parts)), words), words


def comparison(ours, eager=(), device="cpu", difference=None):
    costs = Cost(0.030, 4_000_000, tuple(eager)), Cost(0.020, 3_000_000, tuple(ours))
    return Comparison(not difference, 3, 5, 0, difference, True, "", device, *costs)


def gated(x):
    return F.silu(x) * x


def test_a_model_without_rope_opens_with_its_regions_and_the_four_answers():
    report = fuserope.explain(gated)(torch.ones(4))
    assert_in_order(report, "fuserope: 1 fused", "output", "speed", "replays", "compiles", "glue")
    assert not report.fused and "RoPE" not in str(report)


def test_speed_and_memory_stand_beside_eagers_and_the_costliest_kind_comes_first():
    report = fuserope.Report()
    ours = [OpTime("aten::cat", "other ops", 2, 0.001), OpTime("aten::mm", "products", 4, 0.012)]
    report.comparison = comparison(ours, [OpTime("aten::mm", "products", 4, 0.013)], "cuda:0")
    assert_in_order(
        report,
        *("1.50× as fast as eager", "20.0 ms against 30.0 ms", "3.0 MB against 4.0 MB"),
        *("eager 13.0 ms mm ×4", "idle GPU", "eager 17.0 ms", "cat ×2"),
    )
    report.comparison = comparison([], device="cuda:0")  # the profiler saw no kernel
    assert "idle" not in str(report)


def test_replays_are_counted_with_the_reasons_of_the_other_calls():
    with fuserope.record() as report:
        for why_not, count in {"it is new": 1, None: 9, "its sizes change": 2}.items():
            for _ in range(count):
                count_call(HERE, why_not)
    count_call(HERE, None)
    summary = "9 of 12 calls replayed a CUDA graph"
    assert_in_order(report, summary, "2 did not, because its sizes change", "1 did not, because it")
    assert [call["count"] for call in report.to_dict()["calls"]] == [1, 9, 2]


def test_a_graph_that_cannot_be_recorded_says_why_at_the_top():
    report = fuserope.Report()
    report.missed.append(Missed(HERE, "", Reason.NO_CUDA_GRAPH, "", "it needs gradients", ""))
    assert_in_order(report, "no call replayed", "model.py:7: it needs gradients", "compiles")


def test_each_recompile_has_its_guard_and_its_time():
    compiled = torch.compile(gated, backend="fuserope")
    with fuserope.record() as report:
        for x in (torch.ones(4), torch.ones(4), torch.ones(5)):
            compiled(x)
        assert len(report.compiles) == 2
        torch.compile(lambda x: x + 1, backend="eager")(x)
        compiled(x.double())
    first, resized, retyped = report.compiles
    assert not first.why and "expected 4, actual 5" in resized.why and "dtype" in retyped.why
    assert (first.name, first.location.line) == ("gated", gated.__code__.co_firstlineno)
    assert all(0 < x.seconds < 600 for x in report.compiles)
    assert_in_order(report, "compiles 3 in", "2 recompiles took", "gated at test_answers.py")
    assert report.to_dict()["compiles"][1]["why"] == resized.why


def test_a_recompile_is_seen_if_the_first_compile_was_not_but_explain_starts_afresh():
    compiled = torch.compile(gated, backend="fuserope")
    compiled(torch.ones(4))
    with fuserope.record() as report:
        compiled(torch.ones(5))
    assert "size mismatch" in report.compiles[0].why
    for _ in range(2):
        assert [x.why for x in fuserope.explain(gated)(torch.ones(6)).compiles] == [""]


def test_the_recompile_limit_comes_first_and_an_id_is_not_shown():
    def scaled(x, kind):
        return x * len(kind.__name__)

    compiled = torch.compile(scaled, backend="fuserope")
    with torch._dynamo.config.patch(recompile_limit=3), fuserope.record() as report:
        for kind in (int, float, str, bytes, list):
            compiled(torch.ones(2), kind)
    assert [x.gave_up for x in report.compiles] == [False, False, False, True]
    assert_in_order(report, "hit Dynamo's recompile limit", "×2", "guard: the identity of kind")


def test_more_compiles_than_dynamo_remembers():
    size = torch._dynamo.utils._compilation_metrics.maxlen
    torch._dynamo.utils.set_compilation_metrics_limit(2)
    try:
        with fuserope.record() as report:
            for n in range(1, 5):
                torch.compile(torch.cumsum, backend="fuserope", dynamic=False)(torch.ones(n), 0)
    finally:
        torch._dynamo.utils.set_compilation_metrics_limit(size)
    assert len(report.compiles) == 4


@pytest.fixture
def twelve_regions():
    def widths(*xs):
        return [gated(x).cumsum(0) for x in xs]

    return fuserope.explain(widths)(*(torch.ones(2, n) for n in (3, 14, *range(4, 14))))


def test_the_page_ranks_regions_by_cost_and_folds_the_tail(twelve_regions):
    def rank():
        page = report._repr_html_()
        tail = page.rindex("<summary>4 more</summary>")
        places = {x.op: page.index(f"Kernel of {x.op}") for x in report.glue}
        return sorted((op for op in places if places[op] < tail), key=places.get)

    report = twelve_regions
    ops = [record.op for record in report.glue]
    assert rank() == [ops[1], *ops[:4:-1]]
    times = [OpTime(f"fuserope::{op}", "fused regions", 1, 1 / n) for n, op in enumerate(ops, 1)]
    report.comparison = comparison(times)
    assert rank() == ops[:8]


def test_names_in_the_answers_stay_text():
    markup, report = "<em>&amp;</em>", fuserope.Report()
    ops = [OpTime(markup, "other ops", 1, 0.001)]
    report.comparison = comparison(ops, difference=Difference(markup, markup, markup))
    report.calls[HERE, markup] += 1
    report.compiles.append(Compile(markup, Location(markup, 1), 1.0, markup))
    assert "<em>" not in report._repr_html_() and both(report)[1].count(markup) == 7
