"""The strict option, the logger and torch's structured trace."""

import logging
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch._dynamo.exc import BackendCompilerFailed

import fuserope
from fuserope.graph.source_lines import missed
from fuserope.ir.remarks import ADVISORY
from fuserope.passes import pipeline

from support.marks import INDUCTOR, with_and_without_inductor
from support.stacks import Stack, inputs, rolled_rope, rope


def strict(model, options=None):
    return torch.compile(
        model, backend="fuserope", options={"fuserope.strict": True, **(options or {})}
    )


@with_and_without_inductor
def test_strict_turns_a_miss_into_an_error_with_its_line(options):
    with fuserope.record() as report, pytest.raises(BackendCompilerFailed) as failure:
        strict(Stack(rope, rolled_rope), options)(*inputs())
    (miss,) = report.missed
    for part in ("fuserope.strict", "not_a_rotation", f"stacks.py:{miss.location.line}"):
        assert part in str(failure.value)


def test_strict_passes_fused_code_and_code_without_rope():
    model, args = Stack(rope, lambda x, cos, sin: x.tanh()), inputs()
    assert torch.equal(strict(model)(*args), model(*args))


@pytest.mark.parametrize("reason", sorted(ADVISORY))
def test_strict_passes_advice(monkeypatch, reason):
    def advise(flow, context):
        context.remarks.append(missed(flow.graph.output_node(), reason, "slow", "hurry"))

    monkeypatch.setattr(pipeline, "fuse", advise)
    with fuserope.record() as report:
        strict(rope)(*inputs())
    assert [miss.reason for miss in report.missed] == [reason]


@pytest.mark.parametrize("on", [False, True])
def test_a_rewrite_that_inductor_rejects_is_reported_as_undone(monkeypatch, on):
    def compile_graph(self, module, inputs, post_pass=None, cached=True):
        if post_pass:
            raise RuntimeError("rejected")
        return module.forward

    monkeypatch.setattr("fuserope.compat.backends.Inductor.compile", compile_graph)
    run = fuserope.explain(rope, options=INDUCTOR | {"fuserope.strict": on})
    if on:
        with pytest.raises(BackendCompilerFailed, match="rejected"):
            run(*inputs())
    else:
        report = run(*inputs())
        assert [miss.reason for miss in report.missed] == ["internal_error"]
        assert not report.fused and report.diff() == ""


def test_the_logger_gets_one_line_for_each_graph(caplog):
    with caplog.at_level(logging.INFO, "fuserope"):
        torch.compile(Stack(rope, rolled_rope, rolled_rope), backend="fuserope")(*inputs())
    (line,) = [record.getMessage() for record in caplog.records if record.name == "fuserope"]
    assert "3 fused, 2 missed, 0 hoisted; not_a_rotation at " in line
    assert line.count("stacks.py:") == 1 and "\n" not in line


def test_torch_trace_gets_the_graphs_and_kernels(tmp_path):
    script = (
        "import torch, fuserope; from support.stacks import inputs, rope\n"
        "torch.compile(rope, backend='fuserope')(*inputs())"
    )
    paths = [Path(fuserope.__file__).parents[1], Path(__file__).parents[1]]
    extra = {"TORCH_TRACE": str(tmp_path), "PYTHONPATH": os.pathsep.join(map(str, paths))}
    subprocess.run([sys.executable, "-c", script], env=os.environ | extra, check=True)
    (trace,) = [path.read_text() for path in tmp_path.glob("*.log")]
    for name in ("report", "graph_before", "graph_after", "kernel_rope"):
        assert f'"name": "fuserope_{name}' in trace
    assert "= fuserope.rope" in trace and "@triton.jit" in trace
