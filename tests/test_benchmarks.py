"""The benchmarks of `generate` run at tiny sizes, and find eager's bits."""

from unittest import mock

import pytest
import torch

from benchmarks import generation, parallel, results

TINY = 1, 64, 128, 4, 2, 16, 1000
SAME_CODE = "token llama_1b:static:1", "token llama_8b:static:1"
JOBS = {parallel.describe(x): x for x in generation.token_jobs() + generation.request_jobs()}


@pytest.fixture(autouse=True)
def tiny():
    models = {name: (family, *TINY) for name, (family, *_) in generation.MODELS.items()}
    sizes = dict(MODELS=models, PROMPT=12, SHORT=3, LONG=7, PREFILL=16, REQUESTS=8)
    with (
        mock.patch.multiple(generation, CONTENDERS=("eager", "fuserope"), **sizes),
        mock.patch("torchao.quantization.quant_api._check_hardware_support"),  # CPUs run fp8 too
        torch._dynamo.config.patch(recompile_limit=8),  # which a job raises
        torch.no_grad(),
    ):
        yield


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in JOBS if name not in SAME_CODE])
def test_a_job(name):
    torch._dynamo.utils.counters.clear()
    compiled, records = JOBS[name]()
    ours = records[-1]
    assert compiled is None and ours["contender"] == "fuserope" and ours["differ"] == 0
    assert ours["case"] in results.table(records)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] and ours.get("graphs", 6) == 6
