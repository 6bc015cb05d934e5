"""An `InductorPass` takes the definitions along to a spawned worker."""

import pickle
import subprocess
import sys
import threading

import pytest
import torch

import fuserope
from fuserope.passes.definitions import DEFINITIONS


@torch.library.custom_op("tests::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    return x * 2


@pytest.fixture(autouse=True)
def no_definitions():
    before = dict(DEFINITIONS)
    DEFINITIONS.clear()
    yield
    DEFINITIONS.clear()
    DEFINITIONS.update(before)


def times(factor, library=torch):
    return lambda x, *, shift=0: library.mul(x, factor) + shift


@pytest.mark.parametrize("function", [torch.neg, lambda x: x * 2, times(2)])
def test_a_definition_survives_pickling(function):
    fuserope.define(doubled, function)
    data, key = pickle.dumps(ours := fuserope.InductorPass()), ours.uuid()
    DEFINITIONS.clear()
    assert ours.uuid() != key and pickle.loads(data).uuid() == key
    assert torch.equal(DEFINITIONS["tests::doubled"](x := torch.randn(3)), function(x))


def test_the_definition_of_this_process_is_kept():
    fuserope.define(doubled, times(3))
    data = pickle.dumps(fuserope.InductorPass())
    fuserope.define(doubled, own := times(2))
    pickle.loads(data)
    assert DEFINITIONS["tests::doubled"] is own


def test_a_definition_that_cannot_be_pickled_is_left_out(caplog):
    fuserope.define(doubled, times(threading.Lock()))
    data = pickle.dumps(fuserope.InductorPass())
    DEFINITIONS.clear()
    pickle.loads(data)
    assert not DEFINITIONS and "`tests::doubled` has no definition" in caplog.text


SPAWNING = """
import multiprocessing, torch, torch.nn.functional as F, fuserope

@torch.library.custom_op("tests::norm", mutates_args=())
def norm(x: torch.Tensor) -> torch.Tensor:
    return F.rms_norm(x, [64])

norm.register_fake(torch.empty_like)

def layer(x, cos, sin):
    low, high = (x := norm(x)).chunk(2, -1)
    return x * cos + torch.cat([-high, low], -1) * sin

def work(ours):
    graph = torch.fx.experimental.proxy_tensor.make_fx(layer, tracing_mode="fake")(
        torch.randn(4, 16, 64), torch.randn(16, 64), torch.randn(16, 64)
    ).graph
    with fuserope.record() as report:
        ours(graph)
    return ours.uuid(), bool(report.fused[0].norm)

if __name__ == "__main__":
    fuserope.define(norm, lambda x: F.rms_norm(x, [64]))
    ours = fuserope.InductorPass({"fuserope.strict": True})
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(work, [ours]) == (ours.uuid(), True)
"""


@pytest.mark.slow
def test_a_spawned_worker_fuses_through_a_defined_op(tmp_path):
    (script := tmp_path / "script.py").write_text(SPAWNING)
    subprocess.run([sys.executable, script], check=True)
