"""What users call, on the CPU. `make test-cpu` runs it on a torch without CUDA or Triton."""

import os

import pytest
import torch
from torch import nn

import fuserope
from fuserope.kernels.target import HAS_TRITON
from fuserope.testing import assert_exact, assert_fuses

from support.decode_steps import concatenated, conv_inputs, delta_inputs, gated_norm
from support.saved import layer, layer_inputs

pytestmark = pytest.mark.skipif(not os.environ.get("WITHOUT_CUDA"), reason="for `make test-cpu`")


def test_this_torch_has_neither_cuda_nor_triton():
    assert not (torch.backends.cuda.is_built() or torch.version.cuda or HAS_TRITON)


@pytest.mark.parametrize("settings", [{}, {"dynamic": True}, {"mode": "reduce-overhead"}], ids=str)
def test_a_layer_is_fused(settings):
    assert assert_fuses(layer, *layer_inputs(), count=1, **settings).glue


@pytest.mark.parametrize(
    ("step", "make"), [(gated_norm, delta_inputs), (concatenated, conv_inputs)]
)
def test_a_decode_step_is_fused(step, make):
    assert_fuses(step, *make("cpu"), count=1)


def test_a_training_step_is_exact():
    model = nn.TransformerEncoderLayer(8, 2, 16, activation="gelu")
    report = assert_exact(model, torch.randn(5, 3, 8), backward=True)
    assert not [miss for miss in report.missed if miss.reason == "internal_error"]


def test_a_report_is_saved(tmp_path):
    report = fuserope.explain(layer)(*layer_inputs())
    assert "1 fused" in str(report) and report.save(tmp_path).is_file()
