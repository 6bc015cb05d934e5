"""A plan is data: it reads back equal, and its op can be defined from it alone."""

import copy
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fuserope
from fuserope.ir import plan_text
from fuserope.ir.plan_text import dump_op, dumps, load_op, loads
from fuserope.kernels.custom_ops.plan_op import plan_op

from support import decode_steps, spellings
from support.marks import every_other
from support.plans import runner_of
from support.programs import rms, rope

SCRIPT = """
import sys, torch
from fuserope.ir.plan_text import load_op
from fuserope.kernels.custom_ops.plan_op import plan_op
text, args, want, after = torch.load(sys.argv[1])
op = plan_op(*load_op(text))
got = op(*args)
torch.testing.assert_close([got, args], [want, after], rtol=0, atol=0)
"""


def cached(x, cos, sin, cache, position):
    cache.index_copy_(1, position, rope(rms(x[:, 1:]), cos[1:], sin[1:]))
    return rope(x, cos, sin)


def cases():
    x, cos, sin = torch.randn(3, 5, 8), torch.randn(5, 8), torch.randn(5, 8)
    return {
        "cache": (cached, x, cos, sin, torch.zeros(3, 9, 8), torch.arange(4)),
        "complex": (spellings.complex_product, x, cos[:, :4], sin[:, :4]),
        "constant index": (spellings.gathered, x, cos[:, :4], sin[:, :4]),
        "delta": (decode_steps.normed, *decode_steps.delta_inputs("cpu", groups=2)),
        "convolution": (decode_steps.concatenated, *decode_steps.conv_inputs("cpu")),
    }


def first_call(name, dynamic, monkeypatch):
    """The op that the case is compiled to, and its arguments."""
    function, *args = cases()[name]
    compiled = torch.compile(function, backend="fuserope", dynamic=dynamic)
    with fuserope.record() as report:
        compiled(*args)
    op, calls = runner_of(report.fused[0]), []
    bind = op.bind
    monkeypatch.setattr(op, "bind", lambda given: calls.append(copy.deepcopy(given)) or bind(given))
    compiled(*args)
    return op, calls[0]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", cases())
def test_a_plan_reads_back_equal(name, dynamic, monkeypatch):
    plan = first_call(name, dynamic, monkeypatch)[0].plan
    assert loads(dumps(plan)) == plan


@pytest.mark.interpreted
@pytest.mark.parametrize("name", every_other(["cache", "delta"]))
def test_another_process_defines_the_op_from_the_text(name, monkeypatch, tmp_path):
    op, args = first_call(name, True, monkeypatch)
    after = copy.deepcopy(args)
    torch.save((dump_op(op.plan), args, op(*after), after), tmp_path / "call.pt")
    subprocess.run([sys.executable, "-c", SCRIPT, tmp_path / "call.pt"], check=True)


@pytest.mark.parametrize(
    "text", ["", "[]", '[["print", 1]]', '[["torch", "float32"]]', '[["Plan"]]']
)
def test_a_damaged_text_is_an_error(text):
    with pytest.raises(ValueError):
        loads(text)


STORED = (Path(__file__).parent / "stored_op_1.json").read_text(encoding="utf-8")


def test_a_plan_of_version_1_runs():
    function, x, cos, sin, cache, position = cases()["cache"]
    theirs = cache.clone()
    got = plan_op(*load_op(STORED))(x, cos, sin, cache, position)
    assert torch.equal(got, function(x, cos, sin, theirs, position)) and torch.equal(cache, theirs)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (STORED[:-40], "truncated"),
        (STORED.replace('"version":1', '"version":2'), "version 2"),
        (STORED.replace('"rsqrt"', '"cbrt"'), "unknown primitive 'cbrt'"),
        (STORED.replace('"rope"', '"rope():print(1)#"'), "no name or number"),
        (STORED.replace('"float32"', '"save"'), "no dtype"),
        (STORED.replace('"name":"rope', '"name":"a b'), "damaged"),
    ],
    ids=range(6),
)
def test_a_stored_plan_is_validated(text, words):
    with pytest.raises(ValueError, match=words):
        load_op(text)


@pytest.mark.parametrize(("sound", "damaged"), [("1e-06", "1e-02"), ('"add"', '"sub"')])
def test_damage_is_refused_and_leaves_the_sound_plan_alone(sound, damaged):
    function, x, cos, sin, cache, position = cases()["cache"]

    def call(text):
        stored, written = torch.ops.fuserope.rope_stored_writing1, cache.clone()
        return stored(text, [x, cos, sin, position], [written], []), written

    want = function(x, cos, sin, theirs := cache.clone(), position), theirs
    for _ in range(2):
        with pytest.raises(ValueError, match="damaged"):
            call(STORED.replace(sound, damaged))
        assert all(map(torch.equal, call(STORED), want))


def doubling(first, next_row):
    """Each row names the one before it twice."""
    return [first, *(next_row({"row": n}) for n in range(60))]


SYMBOLS = [["size", "symbol", n] for n in range(12)]
PAST_A_LIMIT = {
    "length": lambda: " " * (plan_text.MAX_BYTES + 1),
    "rows": lambda: [["torch", "int8"]] * (plan_text.MAX_ROWS + 1),
    "nesting": lambda: [["Layout", [[[[[[1]]]]]]]],
    "integers": lambda: doubling(["size", "Mul", 9, 9], lambda x: ["size", "Mul", x, x]),
    "exponents": lambda: [["size", "Pow", 9, 9**9]],
    "terms": lambda: [
        *SYMBOLS,
        ["size", "Add", *({"row": n} for n in range(len(SYMBOLS)))],
        ["size", "Pow", {"row": len(SYMBOLS)}, plan_text.MAX_EXPONENT],
    ],
    "scalars": lambda: [["Plan", "cpu", [], 0, 2**40, [], [], "rope"]],
}


@pytest.mark.parametrize("limit", PAST_A_LIMIT)
def test_a_plan_past_a_limit_is_refused(limit):
    with pytest.raises(ValueError, match=f"past the limit of \\d+ on its {limit}"):
        loads(json.dumps(PAST_A_LIMIT[limit]()))


@pytest.mark.parametrize(
    "text",
    [
        "[" * 100_000,
        json.dumps(doubling(["Layout", [], [], []], lambda x: ["Layout", [x], [x], []])),
        json.dumps([["Output", {"row": 0}, {"row": 0}]]),
    ],
    ids=["brackets", "shared rows", "a row that names itself"],
)
def test_a_structure_without_end_is_refused(text):
    with pytest.raises(ValueError, match="damaged"):
        loads(text)
