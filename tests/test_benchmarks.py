"""The benchmarks of `generate` and of pipelines run at tiny sizes, and find eager's bits."""

from unittest import mock

import pytest
import torch

import fuserope
from benchmarks import generation, networks, parallel, pipelines, results, start_up

TINY = 64, 128, 4, 2, 16, 1000
LAYERS = {"qwen3_5_text": 4}  # only the fourth has attention
SAME_CODE = "token llama_1b:static:1", "token llama_8b:static:1"
SUITES = generation.token_jobs, generation.decoder_jobs, generation.request_jobs
JOBS = {parallel.describe(job): job for jobs in SUITES for job in jobs()}


@pytest.fixture(autouse=True)
def tiny():
    sizes = dict(PROMPT=12, SHORT=3, LONG=7, PREFILL=16, REQUESTS=8)
    for table in ("MODELS", "DECODERS"):
        models = getattr(generation, table).items()
        sizes[table] = {name: (x, LAYERS.get(x, 1), *TINY) for name, (x, *_) in models}
    with (
        mock.patch.multiple(generation, CONTENDERS=("eager", "fuserope"), **sizes),
        mock.patch("torchao.quantization.quant_api._check_hardware_support"),  # CPUs run fp8 too
        torch._dynamo.config.patch(recompile_limit=8),  # which a job raises
        torch.no_grad(),
    ):
        yield
    torch.backends.cuda.enable_cudnn_sdp(True)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in JOBS if name not in SAME_CODE])
def test_a_job(name):
    torch._dynamo.utils.counters.clear()
    compiled, records = JOBS[name]()
    ours = records[-1]
    assert compiled is None and ours["contender"] == "fuserope" and ours["differ"] == 0
    assert ours["case"] in results.table(records)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] and ours.get("graphs", 6) == 6


@pytest.mark.slow
@pytest.mark.parametrize("job", [pipelines.image, pipelines.reinforcement])
def test_a_pipeline(job):
    policy = dict(num_hidden_layers=1, hidden_size=64, intermediate_size=64, vocab_size=99)
    sizes = dict(
        TEXT=dict(d_model=32, d_ff=32, num_heads=2, num_layers=1, vocab_size=1024),
        TRANSFORMER=dict(
            num_layers=1, num_single_layers=1, joint_attention_dim=32, num_attention_heads=1
        ),
        POLICY=pipelines.POLICY | policy,
    )
    sizes |= dict(VAE_WIDTHS=(32,) * 4, SIDE=2, WORDS=5, STEPS=2, GROUP=4, PROMPT=4, ANSWER=4)
    with (
        mock.patch.multiple(pipelines, CONTENDERS=["eager", "fuserope"], **sizes),
        mock.patch.object(pipelines, "deterministic"),
        fuserope.record() as report,
    ):
        _, records = job()
    assert [x["differ"] for x in records] == [0, 0] and report.fused


@pytest.mark.slow
@pytest.mark.parametrize("parts", ["whole", "blocks"])
def test_a_first_result(parts, monkeypatch):
    model = networks.language_model("qwen3", 2, 64, 64, 8, head_dim=8)
    inputs = dict(input_ids=torch.arange(4, device=model.device)[None], use_cache=False)
    monkeypatch.setattr(start_up, "build", lambda *_: (model, inputs))
    with fuserope.record() as report:
        assert start_up.first_result("qwen3_decode", "fuserope", parts) > 0
    assert len(report.graphs) == 1 and report.fused
