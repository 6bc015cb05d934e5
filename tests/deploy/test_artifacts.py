"""Our part of a saved artifact, and what fuserope 0.1 has saved.

saved_1 has an exported program, and what `Artifact` gave torch to store under both backends of 0.1.
torch's own part of an artifact loads only under the torch and the Python that wrote it.
"""

import io
import json
import re
import zipfile
from dataclasses import asdict
from pathlib import Path

import pytest
import torch

from fuserope.artifact import Artifact
from fuserope.deploy import artifact_format
from fuserope.ir.remarks import Location
from fuserope.runtime.spec import CallSite, CudaGraphSpec, InputMemory, RuntimeSpec

from support.saved import layer, layer_inputs, rope, segments, segments_inputs
from support.varlen import outer_ops

SAVED = Path(__file__).parent / "saved_1"
load = Artifact.deserialize_compile_artifacts


def check(run, function, args, op):
    """`run` has the bits of `function`, in what it writes too, and calls the fused `op`."""
    theirs = [x.clone() for x in args]
    got, want = run(*args), function(*theirs)
    got = got[0] if isinstance(got, tuple) else got
    torch.testing.assert_close((got, *args), (want, *theirs), rtol=0, atol=0)
    assert any(name.startswith(f"fuserope::{op}") for name in outer_ops(run, *args))


def saved(function, args):
    with torch._dynamo.config.patch(enable_aot_compile=True):
        compiled = torch.compile(function, backend="fuserope", fullgraph=True)
        artifact = compiled.aot_compile((args, {}))._artifacts.compiled_fn
    return Artifact.serialize_compile_artifacts(artifact)


@pytest.fixture(scope="module")
def data():
    return saved(layer, layer_inputs())


def test_an_exported_program_of_0_1_runs():
    check(torch.export.load(SAVED / "layer.pt2").module(), layer, layer_inputs(7), "rope")


@pytest.mark.parametrize("backend", ["fuserope", "fuserope_eager"])
def test_an_artifact_of_0_1_runs_fused_and_exact(backend):
    check(load((SAVED / f"layer_{backend}.bin").read_bytes()), layer, layer_inputs(), "rope")


def test_an_artifact_of_0_1_attends_to_segments():
    run = load((SAVED / "segments_fuserope_eager.bin").read_bytes())
    check(run, segments, segments_inputs(), "segment_attention")


def test_an_artifact_needs_no_compile_and_can_be_saved_again(data):
    with torch.compiler.set_stance("fail_on_recompile"):
        check(loaded := load(data), layer, layer_inputs(), "rope")
    assert Artifact.serialize_compile_artifacts(loaded) == data


def test_the_index_is_json_and_no_graph_names_a_class_of_ours(data):
    with zipfile.ZipFile(io.BytesIO(data)) as file:
        index = json.loads(file.read("index.json"))
        graphs = file.read("original") + file.read("rewritten")
    assert index["version"] == 2 and len(index["ops"]) == 2
    assert not re.search(rb"fuserope\.(?!rope_|glue_)", graphs)


def test_an_artifact_with_gradients_has_eagers():
    args = tuple(x.requires_grad_() for x in layer_inputs()[:3])
    run = load(saved(rope, args))
    got, want = (torch.autograd.grad(y.square().sum(), args) for y in (*run(*args), rope(*args)))
    torch.testing.assert_close(got, want, rtol=0, atol=0)


def test_the_runtime_of_a_cuda_graph_survives_json():
    gpu = torch.device("cuda", 1)
    spec = RuntimeSpec(
        {"call": CallSite(("view",), {"x": "fixed"}, gpu)},
        (("q", "k"),),
        CudaGraphSpec(gpu, (0,), (1,), (2,), (), (0,), Location("model.py", 3, "y = x")),
        (InputMemory(0, None, 7, True, 64),),
        ("cuda:1", "[]"),
    )
    text = json.dumps(asdict(spec), default=str)
    loaded = RuntimeSpec.from_dict(json.loads(text))
    assert json.dumps(asdict(loaded), default=str) == text
    assert loaded.capturing.device == loaded.sites["call"].device == gpu
    assert loaded.capturing.location == spec.capturing.location and loaded.inputs == spec.inputs


def test_a_damaged_byte_is_refused_or_harmless(data):
    whole, refused = artifact_format._unzip(data), 0
    for place in (places := [*range(64), *range(64, len(data), 37), *range(-256, 0)]):
        (damaged := bytearray(data))[place] ^= 0x55
        try:
            assert artifact_format._unzip(bytes(damaged)) == whole
        except ValueError as error:
            assert "truncated or damaged" in str(error)
            refused += 1
    assert refused > len(places) / 2


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("end", [0, 1, 100, -1000, -1])
def test_a_truncated_artifact_is_refused(version, end, data):
    whole = data if version == 2 else (SAVED / "layer_fuserope_eager.bin").read_bytes()
    with pytest.raises(ValueError, match="truncated or damaged"):
        load(whole[:end])


def test_a_newer_version_is_named():
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as file:
        file.writestr("index.json", '{"version": 3}')
    with pytest.raises(ValueError, match="has version 3, and this fuserope reads versions 1 and 2"):
        load(buffer.getvalue())
