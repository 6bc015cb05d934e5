"""A region grows through a custom op that has been defined, if the definition is right."""

import functools
import itertools
import os
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

import fuserope
from fuserope.passes import definitions
from fuserope.testing import assert_fuses, assert_glue

from support.programs import rope


def norm(x, weight, eps):
    return F.rms_norm(x, weight.shape, weight, eps)


@torch.library.custom_op("tests::own_norm", mutates_args=())
def own_norm(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    return norm(x, weight, eps)


def doubled(out, x):
    out.copy_(x * 2)


@torch.library.custom_op("tests::scale_into", mutates_args=("out",))
def scale_into(out: torch.Tensor, x: torch.Tensor) -> None:
    doubled(out, x)


own_norm.register_fake(lambda x, weight, eps: torch.empty_like(x))


@pytest.fixture(autouse=True)
def no_definitions(monkeypatch):
    monkeypatch.setattr(definitions, "DEFINITIONS", {})


def layer(x, weight, cos, sin):
    return rope(own_norm(x, weight, 1e-5), cos, sin)


def arguments(device="cpu"):
    return [torch.randn(shape, device=device) for shape in ((3, 5, 8), (8,), (5, 8), (5, 8))]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("op", [own_norm, torch.ops.tests.own_norm])
def test_the_norm_joins_the_rotation(op, dynamic, device):
    fuserope.define(op, norm)
    report = assert_fuses(layer, *arguments(device), count=1, dynamic=dynamic)
    assert "RMSNorm" in report.fused[0].norm and not report.missed and not report.outside


@pytest.mark.parametrize(
    "function", [lambda x, weight, eps: norm(x, weight, 2 * eps), lambda x, weight: x]
)
def test_a_wrong_definition_leaves_the_op(function):
    fuserope.define(own_norm, function)
    report = assert_fuses(layer, *arguments(), count=1)
    assert "own_norm" in report.graphs[0].after and not report.fused[0].norm
    assert any("differs from its definition" in miss.detail for miss in report.missed)


@torch.library.custom_op("tests::own_rope", mutates_args=())
def own_rope(
    q: torch.Tensor, k: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    return rope(q, cos, sin), rope(k, cos, sin)


own_rope.register_fake(lambda q, k, *_: (torch.empty_like(q), torch.empty_like(k)))


def test_a_rotation_inside_an_op_is_found(device):
    def attention(x, weight, cos, sin):
        return own_rope(norm(x, weight, 1e-6), x + 1, cos, sin)

    fuserope.define(own_rope, lambda q, k, *tables: (rope(q, *tables), rope(k, *tables)))
    assert assert_fuses(attention, *arguments(device), count=1).fused[0].norm


def test_an_op_that_writes(device):
    def function(x, *_):
        scale_into(out := torch.empty_like(x), x + 1)
        return out.relu()

    fuserope.define(scale_into, doubled)
    assert_glue(function, *arguments(device), count=1, outside=0)


@pytest.mark.parametrize(
    ("op", "function"), [(norm, norm), (torch.ops.aten.relu, F.relu), (own_norm, 3)]
)
def test_bad_arguments(op, function):
    with pytest.raises(TypeError, match="define needs"):
        fuserope.define(op, function)


_NUMBERS = itertools.count()


def model_with(function):
    """Calls a new op, whose body and definition are both `function`."""
    name, schema = f"tests::defined{next(_NUMBERS)}", "(Tensor x) -> Tensor"
    op = torch.library.custom_op(name, lambda x: function(x), mutates_args=(), schema=schema)
    op.register_fake(torch.empty_like)
    fuserope.define(op, function)
    return lambda x: op(x) * x + op(x + 1)


def stays(report):
    return any("` stays, because" in miss.detail for miss in report.missed)


BRANCHING = {
    "if": lambda x: x / x.shape[0] if x.shape[0] > 4 else x * 2,
    "int": lambda x: x * len(range(x.shape[0])),
    "pieces": lambda x: x * len(x.split(4)),
}


@pytest.mark.parametrize("way", ["dynamic", "marked", "rewrite"])
@pytest.mark.parametrize("name", BRANCHING)
def test_a_branch_on_a_size_is_guarded_or_the_op_stays(name, way):
    model, first = model_with(BRANCHING[name]), torch.randn(3, 8)
    with fuserope.record() as report:
        if way == "rewrite":
            run = fuserope.rewrite(make_fx(model, tracing_mode="symbolic")(first))
        else:
            run = torch.compile(model, backend="fuserope", dynamic=way == "dynamic" or None)
        if way == "marked":
            torch._dynamo.mark_dynamic(first, 0)
        for x in first, torch.randn(9, 8):
            assert torch.equal(run(x), model(x))
    assert stays(report) == (way != "dynamic")


def test_a_definition_without_a_branch_serves_all_sizes():
    model = model_with(lambda x: x.reshape(x.shape[0], -1, 4).flip(-1).flatten(1) / x.shape[0])
    run = torch.compile(model, backend="fuserope")
    with fuserope.record() as report:
        for rows in 3, 9:
            torch._dynamo.mark_dynamic(x := torch.randn(rows, 8), 0)
            assert torch.equal(run(x), model(x))
    assert len(report.graphs) == 1 and not stays(report)


FACTOR, TABLE, CONFIG = 2.0, {"factors": [2.0]}, SimpleNamespace(factor=2.0)


def scaled(x):
    return x * FACTOR


def from_a_closure():
    factor = 2.0

    def change(_):
        nonlocal factor
        factor = 3.0

    return lambda x: x * factor, change


READERS = {
    "global": (scaled, lambda patch: patch.setitem(globals(), "FACTOR", 3.0)),
    "callee": (
        lambda x: sum([scaled(y) for y in [x]]),
        lambda p: p.setitem(globals(), "FACTOR", 3),
    ),
    "item": (lambda x: x * TABLE.get("factors")[0], lambda p: p.setitem(TABLE, "factors", [3.0])),
    "attribute": (lambda x: x * CONFIG.factor, lambda patch: patch.setattr(CONFIG, "factor", 3.0)),
    "partial": (
        functools.partial(lambda table, x: x * table["factors"][0], TABLE),
        lambda patch: patch.setitem(TABLE, "factors", [3.0]),
    ),
    "closure": from_a_closure(),
}


@pytest.mark.parametrize("name", READERS)
def test_python_state_is_guarded_or_the_op_stays(name, monkeypatch):
    function, change = READERS[name]
    model, x = model_with(function), torch.randn(3, 8)
    run, before = torch.compile(model, backend="fuserope"), model(x)
    with fuserope.record() as unguarded:
        rewritten = fuserope.rewrite(make_fx(model, tracing_mode="fake")(x))
    with fuserope.record() as report:
        assert all(torch.equal(run(x), before) for _ in range(2))
        change(monkeypatch)
        assert not torch.equal(model(x), before)
        assert torch.equal(run(x), model(x)) and torch.equal(rewritten(x), model(x))
    assert len(report.graphs) == 2 and not stays(report) and stays(unguarded)


CALLS = []


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * int(os.environ.get("TESTS_FACTOR", "2")),
        lambda x: x * vars(CONFIG)["factor"],
        lambda x: x * (2 if torch.compiler.is_compiling() else 3),
        lambda x: CALLS.append(1) or x * 2,
    ],
)
def test_the_op_stays_if_no_guard_can_follow_its_definition(function):
    model, x = model_with(function), torch.randn(3, 8)
    with fuserope.record() as report:
        assert torch.equal(torch.compile(model, backend="fuserope")(x), model(x))
    assert stays(report)
