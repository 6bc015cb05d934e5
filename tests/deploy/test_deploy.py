"""Rewritten programs, the pass inside Inductor, and artifacts, here and in another process."""

import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._inductor import config
from torch.fx.experimental.proxy_tensor import make_fx

import fuserope
from fuserope.passes import definitions

from support.decode_steps import concatenated, conv_inputs, delta_inputs, gated_norm
from support.marks import every_other
from support.programs import rms, rope

TOKENS = torch.export.Dim("tokens", min=2, max=64)
SHAPES = {"x": {1: TOKENS}, "cos": {0: TOKENS}, "sin": {0: TOKENS}, "at": {0: TOKENS}}


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.project, self.weight = nn.Linear(8, 16), nn.Parameter(torch.randn(8))
        self.register_buffer("cache", torch.zeros(3, 70, 8))

    def forward(self, x, cos, sin, at):
        q, k = self.project(x).chunk(2, -1)
        q, k = (rope(rms(heads, self.weight), cos, sin) for heads in (q, k))
        self.cache.index_copy_(1, at, k.detach())
        return {"y": F.silu(q @ self.cache[:, :8]) * x}


def arguments(tokens=5, device="cpu"):
    floats = (torch.randn(*lead, tokens, 8, device=device) for lead in ((3,), (), ()))
    return *floats, torch.arange(tokens, device=device)


def fused_calls(graph):
    return [node.target.name() for node in graph.nodes if "fuserope" in str(node.target)]


def in_a_new_process(script, *paths, **environment):
    command = [sys.executable, "-c", f"import sys, torch, fuserope\n{script}", *map(str, paths)]
    subprocess.run(command, check=True, env=os.environ | environment)


@pytest.mark.parametrize("functional", [False, True])
def test_an_exported_program_is_exact_dynamic_and_left_alone(functional, device):
    model = Layer().to(device)
    program = torch.export.export(model, arguments(5, device), dynamic_shapes=SHAPES)
    program = program.run_decompositions({}) if functional else program
    before = str(program)
    with fuserope.record() as report:
        rewritten = fuserope.rewrite(program)
    assert isinstance(rewritten, torch.export.ExportedProgram) and str(program) == before
    assert len(report.fused) == 1 and report.glue and len(fused_calls(rewritten.graph)) >= 2
    for args in (arguments(9, device), arguments(5, device)):
        got, want = rewritten.module()(*args)["y"], model(*args)["y"]
        assert torch.equal(got, want)


def test_a_rewritten_graph_keeps_its_calling_convention_and_its_gradients():
    def function(x, tables):
        return {"y": rope(rms(x), *tables)}

    x, *tables, _ = arguments()
    rewritten = fuserope.rewrite(make_fx(function, tracing_mode="fake")(x, tables))
    assert isinstance(rewritten, torch.fx.GraphModule) and fused_calls(rewritten.graph)
    x.requires_grad_()
    got, want = (run(x, tables)["y"] for run in (rewritten, function))
    assert torch.equal(got, want)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in (got, want)))


@pytest.mark.parametrize(
    ("step", "make"), [(gated_norm, delta_inputs), (concatenated, conv_inputs)]
)
def test_a_rewritten_decode_step_updates_its_state(step, make, device):
    ours = make(device)
    theirs = [x.clone() for x in ours]
    rewritten = fuserope.rewrite(make_fx(lambda args: step(*args), tracing_mode="fake")(ours))
    (call,) = fused_calls(rewritten.graph)
    got, want = (rewritten(ours), ours), (step(*theirs), theirs)
    assert "_step" in call
    torch.testing.assert_close(got, want, rtol=0, atol=0)


def test_the_key_of_the_pass_follows_the_numbers_in_a_definition(monkeypatch):
    monkeypatch.setattr(definitions, "DEFINITIONS", {})
    keys = set()
    for function in (lambda q, cache: q * 2, lambda q, cache: q * 3):
        fuserope.define(paged_attention, function)
        keys.add(fuserope.InductorPass().uuid())
    assert len(keys) == 2


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: fuserope.rewrite(Layer()), "not Layer"),
        (lambda: fuserope.rewrite(torch.fx.symbolic_trace(lambda x: x + 1)), "no fake values"),
        (lambda: fuserope.InductorPass({"max_autotune": True}), "max_autotune"),
    ],
)
def test_bad_arguments_are_named(call, words):
    with pytest.raises((TypeError, ValueError), match=words):
        call()


def test_exporting_a_compiled_model_warns():
    with pytest.warns(RuntimeWarning, match="fuserope.rewrite"):
        torch.export.export(torch.compile(Layer(), backend="fuserope"), arguments())


@torch.no_grad()
def test_a_rewritten_program_rejects_another_dtype_after_a_good_call(device):
    class Rope(nn.Module):
        def forward(self, x, cos, sin):
            return rope(x, cos, sin)

    args = tuple(x.bfloat16() for x in arguments(device=device)[:3])
    rewritten = fuserope.rewrite(torch.export.export(Rope(), args)).module()
    assert torch.equal(rewritten(*args), rope(*args))
    with pytest.raises(ValueError, match=r"must be torch\.bfloat16.* and is torch\.float16"):
        rewritten(*(x.half() for x in args))


@torch.no_grad()
def test_a_program_and_its_package_load_in_a_new_process(device, tmp_path):
    model, args = Layer().to(device), arguments(7, device)
    program = fuserope.rewrite(torch.export.export(model, args, dynamic_shapes=SHAPES))
    paths = [tmp_path / name for name in ("program.pt2", "package.pt2", "call.pt")]
    torch.export.save(program, paths[0])
    torch._inductor.aoti_compile_and_package(program, package_path=str(paths[1]))
    torch.save((args := arguments(9, device), model(*args)), paths[2])
    script = """
args, want = torch.load(sys.argv[3])
with torch.no_grad():
    torch.testing.assert_close(torch.export.load(sys.argv[1]).module()(*args), want, rtol=0, atol=0)
    torch.testing.assert_close(torch._inductor.aoti_load_package(sys.argv[2])(*args), want)
"""
    in_a_new_process(script, *paths)


@torch.library.custom_op("tests::paged_attention", mutates_args=())
def paged_attention(q: torch.Tensor, cache: torch.Tensor) -> torch.Tensor:
    return (q + cache.sum()).contiguous()


paged_attention.register_fake(lambda q, cache: q.new_empty(q.shape))


def served(packed, weight, table, positions, slots, cache, early_reader=False):
    q, k, v = packed.view(len(packed), 6, 8).chunk(3, 1)
    cos, sin = table[positions, None].chunk(2, -1)
    old = cache + 0 if early_reader else None
    q, k = (rope(rms(x, weight), cos, sin) for x in (q, k))
    cache[0].view(-1, 2, 8)[slots] = k
    cache[1].view(-1, 2, 8)[slots] = v
    return paged_attention(q, cache), old


@torch.no_grad()
@pytest.mark.parametrize("early_reader", [False, True])
@pytest.mark.parametrize("dynamic", [False, True])
def test_the_pass_takes_the_writes_of_a_paged_cache_in(dynamic, early_reader, device):
    shapes = (5, 48), (8,), (20, 16), (2, 4, 4, 2, 8)
    *floats, cache = (torch.randn(shape, device=device) for shape in shapes)
    indices = [torch.tensor(x, device=device) for x in ([3, 1, 4, 1, 5], [9, 2, 6, 5, 3])]
    if dynamic:
        for x in (floats[0], *indices):
            torch._dynamo.mark_dynamic(x, 0)
    options, theirs = {"post_grad_custom_post_pass": fuserope.InductorPass()}, cache.clone()
    with fuserope.record() as report, config.patch(force_disable_caches=True):
        got = torch.compile(served, options=options)(*floats, *indices, cache, early_reader)
    want = served(*floats, *indices, theirs, early_reader)
    torch.testing.assert_close((got, cache), (want, theirs), rtol=1e-4, atol=1e-4)
    (call,) = report.fused
    assert call.norm and "in place" in call.layout and "index_put" not in report.graphs[0].after


SAVED = """
def rope(x, cos, sin, cache):
    low, high = x.chunk(2, -1)
    cache[1:] = (y := x * cos + torch.cat([-high, low], -1) * sin)
    return (y * y + 1).cumsum(0)

torch.manual_seed(0)
x, cos, sin, cache = (torch.randn(*n, 512, 64, device=sys.argv[3]) for n in ((4,), (), (), (5,)))
backend, path = "fuserope", sys.argv[2]
options = {"fuserope.exact": sys.argv[1] == "True"}
tolerance = dict(rtol=0, atol=0) if options["fuserope.exact"] else {}
theirs = cache.clone()

def check(run):
    got, want = run(x, cos, sin, cache), rope(x, cos, sin, theirs)
    torch.testing.assert_close((got, cache), (want, theirs), **tolerance)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        run(x, cos, sin, cache)
    assert any(event.name.startswith("fuserope::rope") for event in profiler.events())
"""
SAVE_AND_LOAD = {
    "aot_compile": (
        "torch._dynamo.config.enable_aot_compile = True\n"
        "compiled = torch.compile(rope, backend=backend, options=options, fullgraph=True)\n"
        "compiled.aot_compile(((x, cos, sin, cache), {})).save_compiled_function(path + '/f')",
        "check(torch.compiler.load_compiled_function(open(path + '/f', 'rb')))",
    ),
    "precompile": (
        "check(torch.compile(rope, backend=backend, options=options))\n"
        "torch.compiler.save_cache_artifacts()",
        "with torch.compiler.set_stance('fail_on_recompile'):\n"
        "    check(torch.compile(rope, backend=backend, options=options))",
    ),
}


@pytest.mark.parametrize("exact", every_other([True, False]))
@pytest.mark.parametrize("way", every_other(SAVE_AND_LOAD))
def test_an_artifact_loads_in_a_new_process(way, exact, device, tmp_path):
    save, load = SAVE_AND_LOAD[way]
    script = tmp_path / "script.py"
    steps = f"exec({save!r} if sys.argv[4] == 'save' else {load!r})"
    unique = f"rope.__qualname__ = {str(tmp_path)!r}"  # torch's cache goes by name and line
    script.write_text(f"import sys, torch, fuserope\n{SAVED}\n{unique}\n{steps}")
    environment = {"TORCH_CACHING_PRECOMPILE": str(int(way == "precompile"))}
    for step in ("save", "load"):
        command = [sys.executable, script, str(exact), tmp_path, device, step]
        subprocess.run(command, check=True, env=os.environ | environment)
