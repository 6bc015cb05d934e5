import subprocess
import sys
from importlib.metadata import entry_points

import pytest
import torch
from torch._dynamo import convert_frame, variables
from torch._dynamo.backends.distributed import DDPOptimizer
from torch._dynamo.testing import CompileCounter

import fuserope
from fuserope import backend
from fuserope.compat import dynamo_patch, dynamo_rewrites, hooks

from support.varlen import compile_and_compare, hoists, longest, packed, stalls, stand_in


def tower(x, cu_seqlens):
    for _ in range(3):
        x = stand_in(x, cu_seqlens, longest(cu_seqlens))
    return x


def test_it_fits_this_torch():
    assert dynamo_patch.missing_hook() is None


def test_other_backends_see_stock_dynamo(monkeypatch):
    def graphs():
        torch.compiler.reset()
        torch.compile(tower, backend=(counter := CompileCounter()))(*packed(5, 7))
        return counter.frame_count, counter.op_count

    method = variables.TensorVariable.call_method
    compile_and_compare(tower, packed(5, 7))
    assert variables.TensorVariable.call_method is method
    assert not torch._dynamo.config.capture_scalar_outputs
    patched = graphs()
    monkeypatch.setattr(convert_frame, "compile_frame", convert_frame.compile_frame.__wrapped__)
    assert patched == graphs()


def test_it_is_installed_once():
    wrapper = convert_frame.compile_frame
    backend.register()
    assert convert_frame.compile_frame is wrapper


def test_the_option_switches_it_off():
    _, report = compile_and_compare(tower, packed(5, 7), options={"fuserope.capture": False})
    assert not report.hoisted and "`fuserope.capture` is off" in stalls(report)[0].detail


def test_the_environment_switches_it_off(monkeypatch):
    monkeypatch.setenv("FUSEROPE_CAPTURE", "0")
    _, report = compile_and_compare(tower, packed(5, 7))
    assert not report.hoisted and "FUSEROPE_CAPTURE=0" in stalls(report)[0].detail


def test_an_unknown_signature_is_left_alone(monkeypatch):
    stock = convert_frame.compile_frame.__wrapped__

    def changed(*args, **kwargs):
        return stock(*args, **kwargs)

    monkeypatch.setattr(convert_frame, "compile_frame", changed)
    backend.register()
    assert convert_frame.compile_frame is changed
    with pytest.warns(RuntimeWarning, match=r"uncompiled.*has no `compile_frame\(code"):
        _, report = compile_and_compare(tower, packed(5, 7))
    assert not report.graphs


def test_a_hook_that_fails_leaves_the_frame_uncompiled(monkeypatch):
    monkeypatch.setattr(dynamo_rewrites, "variables", None)
    with fuserope.record() as report:
        assert torch.compile(lambda x: x + 1, backend="fuserope")(torch.ones(1)) == 2
    assert not report.graphs and [miss.reason for miss in report.missed] == ["internal_error"]


def test_a_backend_that_fails_on_the_capture_gets_the_stock_graphs():
    class Choosy(backend.Backend):
        def __call__(self, module, inputs):
            if module.graph.find_nodes(op="call_method", target="item"):
                raise NotImplementedError("no scalars")
            return super().__call__(module, inputs)

    _, report = compile_and_compare(tower, packed(5, 7), backend=Choosy())
    assert "no scalars" in stalls(report)[0].detail


def test_the_users_errors_come_through():
    def model(x, cu_seqlens):
        return tower(x, cu_seqlens).view(5)

    with pytest.raises(RuntimeError, match="invalid for input of size"):
        torch.compile(model, backend="fuserope")(*packed(5, 7))


def test_the_backend_is_found_under_ddp():
    wrapped = torch._TorchCompileWrapper("fuserope", None, {"fuserope.exact": True}, None)
    inner = torch._dynamo.eval_frame.get_compiler_fn(wrapped)
    outer = DDPOptimizer(bucket_bytes_cap=2**25, backend_compile_fn=inner).compile_fn
    assert hooks.unwrap(outer) == (backend.fuserope, {"fuserope.exact": True})


def test_it_works_in_inference_mode():
    with torch.inference_mode():
        _, report = compile_and_compare(tower, packed(5, 7), packed(2, 10))
    assert hoists(report) == {"read-back (item)": 2}


WITHOUT_AN_IMPORT = """
import torch

@torch.library.custom_op("app::scale", mutates_args=())
def scale(x: torch.Tensor, n: int) -> torch.Tensor:
    return x * n

scale.register_fake(lambda x, n: torch.empty_like(x))

@torch.compile(backend="fuserope")
def model(x, lengths):
    for _ in range(3):
        x = scale(x, lengths.max().item())
    return x

assert model(torch.ones(1), torch.tensor([1, 2])).item() == 8
assert not torch._dynamo.utils.counters["graph_break"]
assert torch._dynamo.utils.counters["stats"]["calls_captured"] > 3
"""


@pytest.mark.skipif(
    "fuserope" not in entry_points(group="torch_dynamo_backends").names,
    reason="needs the package to be installed",
)
def test_the_backends_name_is_enough():
    subprocess.run([sys.executable, "-c", WITHOUT_AN_IMPORT], check=True)
