import logging
import sys

import pytest
import torch

import fuserope  # noqa: F401  registers the backend in a source tree
from fuserope.kernels import lower
from fuserope.kernels.custom_ops import plan_op, prepare
from fuserope.kernels.exact import verify
from fuserope.kernels.target import interpreting

from support.variants import forget_verdicts

# Where these are installed, transformers calls them in eager instead of its own PyTorch code.
sys.modules.update(fla=None, causal_conv1d=None)
# pytest listens to each logger that does not propagate. torch would then trace every compile.
logging.getLogger("torch.__trace").propagate = True


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    lower.lowerings.clear()
    for op in plan_op._OPS.values():  # or earlier tests would decide which regions get C++ loops
        op.runner._calls = 0
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(
    params=[
        pytest.param("cpu", marks=pytest.mark.interpreted),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ]
)
def kernel_device(request):
    """A device whose tensors run Triton kernels."""
    if request.param == "cpu" and not interpreting():
        pytest.skip("runs with TRITON_INTERPRET=1")
    return request.param


@pytest.fixture
def fresh_verdicts(monkeypatch):
    """For a test that makes kernels fail: it sees no earlier verdict, and leaves none behind."""
    monkeypatch.setattr(prepare, "_warned", set())
    monkeypatch.setattr(verify, "cache_folder", lambda: None)
    forget_verdicts()
    yield
    forget_verdicts()


@pytest.fixture
def deterministic():
    """So that eager repeats its own gradients on a GPU."""
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)
