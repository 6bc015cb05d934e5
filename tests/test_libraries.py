"""The compile paths of torch, transformers, diffusers and PEFT, as their users take them."""

import subprocess
import sys

import pytest
import torch
from torch._dynamo.utils import counters
from torch.testing._internal.two_tensor import TwoTensor

import fuserope

from support.check_programs import PREFIX, profiled
from support.marks import INDUCTOR, every_other, with_and_without_inductor
from support.programs import rms, rope_qk
from support.training import assert_fused, causal_lm
from support.zoo import CASES, CONTEXT, TEXT

CUDA_GRAPHS = {"triton.cudagraphs": True}


def fused_calls(run):
    with profiled() as profiler:
        run()
    return [e.name for e in profiler.events() if e.name.startswith(PREFIX + "rope")]


def attention(q, k, cos, sin):
    q, k = rope_qk(rms(q), rms(k), cos, sin)
    return (q * k).tanh()


def attention_inputs(device):
    return [torch.randn(*lead, 5, 16, device=device) for lead in ((2, 3), (2, 3), (), ())]


# ----------------------------------------------------------------------------------------- torch


def test_module_compile(device):
    model, kwargs = CASES["qwen3"].build(torch.bfloat16, device)
    names = list(model.state_dict())
    with torch.no_grad():
        want = model(**kwargs)[0]
        model.compile(backend="fuserope")
        assert torch.equal(model(**kwargs)[0], want)
        assert len(fused_calls(lambda: model(**kwargs))) == 2
    assert list(model.state_dict()) == names


@pytest.mark.parametrize("mode", ["reduce-overhead", "max-autotune"])
def test_the_options_of_a_mode_reach_inductor(mode, device):
    """`torch.compile` takes a mode or options, and not both."""
    from torch._inductor import config

    seen = []

    def spy(graph):
        seen.append((config.triton.cudagraphs, config.max_autotune))

    options = torch._inductor.list_mode_options(mode) | INDUCTOR
    compiled = torch.compile(attention, backend="fuserope", options=options)
    counters.clear()
    with config.patch(post_grad_custom_post_pass=spy), fuserope.record() as report:
        for _ in range(4):  # CUDA graphs warm up, record, and then replay
            torch.compiler.cudagraph_mark_step_begin()
            args = [x.requires_grad_() for x in attention_inputs(device)]
            got, want = compiled(*args), attention(*args)
            torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
            got, want = (torch.autograd.grad(y.sum(), args) for y in (got, want))
            torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
    assert_fused(report, 1)
    assert set(seen) == {(True, mode == "max-autotune")}
    if device == "cuda":
        assert not counters["inductor"]["cudagraph_skips"]


class Doubling(torch.Tensor):
    """A fused kernel would bypass its idea of a product."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs or {})
        return result + result if func in (torch.Tensor.mul, torch.Tensor.__mul__) else result


def test_a_wrapper_subclass_is_left_alone():
    args = [TwoTensor(x, x.flip(-2)) for x in attention_inputs("cpu")]
    with fuserope.record() as report:
        got, want = torch.compile(attention, backend="fuserope")(*args), attention(*args)
    assert torch.equal(got.a, want.a) and torch.equal(got.b, want.b)
    assert not report.fused and not report.diff()
    assert {miss.reason for miss in report.missed} == {"unsupported_tensor"}


def test_a_subclass_that_overrides_functions_keeps_its_meaning():
    """Dynamo traces through the override, and an op that stays in its graph applies it again."""
    args = [x.as_subclass(Doubling) for x in attention_inputs("cpu")]
    with fuserope.record() as report:
        got = torch.compile(attention, backend="fuserope")(*args)
    references = attention, torch.compile(attention, backend="eager")
    assert any(torch.equal(got, reference(*args)) for reference in references)
    assert not torch.equal(got, attention(*(x.as_subclass(torch.Tensor) for x in args)))
    assert "internal_error" not in {miss.reason for miss in report.missed}


# ---------------------------------------------------------------------------------- transformers


def generate(model, prompt, **compile_kwargs):
    """The logits of each step, with a static cache."""
    from transformers import CompileConfig

    config = CompileConfig(**compile_kwargs)
    config._compile_all_devices = True  # otherwise not on the CPU
    output = model.generate(
        prompt,
        max_new_tokens=6,
        min_new_tokens=6,
        do_sample=False,
        cache_implementation="static",
        return_dict_in_generate=True,
        output_logits=True,
        compile_config=config,
        disable_compile=not compile_kwargs,
    )
    return torch.stack(output.logits)


@with_and_without_inductor
def test_generate_with_a_static_cache(options, device):
    model, prompt = causal_lm(device)
    want = generate(model, prompt)
    with fuserope.record() as report:
        settings = {"mode": None, "options": options | CUDA_GRAPHS} if options else {}
        got = generate(model, prompt, backend="fuserope", fullgraph=True, **settings)
    assert_fused(report, 2)
    assert [call.plan.count("write ") for call in report.fused] == [2, 2]
    tolerance = 1e-4 if options else 0
    torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance)


@pytest.mark.gpu
def test_generate_skips_no_cuda_graph_that_inductor_captures(monkeypatch):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(
        torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(1) or replay(graph)
    )

    def run(backend, options):
        torch.compiler.reset()
        counters.clear()
        model, prompt = causal_lm("cuda")
        generate(model, prompt, backend=backend, mode=None, options=options)
        replays.clear()
        logits = generate(model, prompt, backend=backend, mode=None, options=options)
        return logits, len(replays), counters["inductor"]["cudagraph_skips"]

    want, their_replays, their_skips = run("inductor", CUDA_GRAPHS)
    with fuserope.record() as report:
        got, our_replays, our_skips = run("fuserope", CUDA_GRAPHS | INDUCTOR)
    assert len(report.fused) >= 2 and not report.missed, str(report)
    assert our_skips <= their_skips
    assert our_replays == their_replays > 0  # more would mean a graph cut around the fused calls
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


def test_trainer(device, tmp_path):
    from accelerate.state import AcceleratorState
    from transformers import Trainer, TrainingArguments

    def losses(**options):
        model, prompt = causal_lm()
        arguments = TrainingArguments(
            tmp_path,
            max_steps=4,
            learning_rate=1e-3,
            per_device_train_batch_size=len(prompt),
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            use_cpu=device == "cpu",
            **options,
        )
        data = [{"input_ids": row, "labels": row} for row in prompt]
        trainer = Trainer(model, arguments, train_dataset=data)
        try:
            trainer.train()
        finally:  # both would reach other tests
            AcceleratorState._reset_state(reset_partial_state=True)
            torch.backends.fp32_precision = precision
        return [entry["loss"] for entry in trainer.state.log_history[:4]]

    precision = torch.backends.fp32_precision
    with fuserope.record() as report:
        got = losses(torch_compile_backend="fuserope")
    assert_fused(report, 2)
    assert got == pytest.approx(losses(), rel=1e-3) and got[-1] < 0.9 * got[0]


@pytest.mark.parametrize("order", every_other(["fuserope, accelerate", "accelerate, fuserope"]))
def test_accelerate_accepts_our_names_and_no_others(order):
    script = f"""
import pickle, {order}
from accelerate.utils import DynamoBackend, TorchDynamoPlugin
for name in ("fuserope", "fuserope_eager", "inductor"):
    plugin = pickle.loads(pickle.dumps(TorchDynamoPlugin(backend=name)))
    assert plugin.to_kwargs() == dict(backend=name)
assert "FUSEROPE_TYPO" not in DynamoBackend
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


# ------------------------------------------------------------------------------------------ PEFT


def test_lora(device):
    from peft import LoraConfig, get_peft_model

    model, ids = causal_lm(device)
    config = LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model = get_peft_model(model, config)
    trained = [p for p in model.parameters() if p.requires_grad]
    compiled = torch.compile(model, backend="fuserope")

    def step(model):
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        return loss, torch.autograd.grad(loss, trained)

    with fuserope.record() as report:
        loss, gradients = step(compiled)
    assert_fused(report, 2)
    want, want_gradients = step(model)
    assert torch.equal(loss, want)
    assert all(map(torch.equal, gradients, want_gradients))
    with torch.no_grad(), model.disable_adapter():
        bare = compiled(input_ids=ids, labels=ids, use_cache=False).loss
        assert bare != loss
        assert bare == model(input_ids=ids, labels=ids, use_cache=False).loss


# ------------------------------------------------------------------------------------- diffusers


def test_compile_repeated_blocks(device):
    model, kwargs = CASES["qwen_image"].build(torch.bfloat16, device)
    with torch.no_grad():
        want = model(**kwargs)[0]
        model.compile_repeated_blocks(backend="fuserope", fullgraph=True)
        with fuserope.record() as report:
            assert torch.equal(model(**kwargs)[0], want)
        assert_fused(report, 1)  # the two blocks share one compile
        assert len(fused_calls(lambda: model(**kwargs))) == 2


def test_a_pipeline_gives_the_same_image(device):
    from diffusers import AutoencoderKL, FlowMatchEulerDiscreteScheduler, FluxPipeline

    transformer, _ = CASES["flux"].build(torch.bfloat16, device)
    vae = AutoencoderKL(block_out_channels=(8,), latent_channels=2, norm_num_groups=2)
    vae.register_to_config(shift_factor=0.0)
    encoders = dict.fromkeys(("text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2"))
    pipeline = FluxPipeline(
        FlowMatchEulerDiscreteScheduler(),
        vae.to(device, torch.bfloat16),
        transformer=transformer,
        **encoders,
    )
    pipeline.set_progress_bar_config(disable=True)
    text = torch.randn(1, TEXT, CONTEXT).to(device, torch.bfloat16)

    def image():
        return pipeline(
            prompt_embeds=text,
            pooled_prompt_embeds=text.mean(1),
            height=16,
            width=24,
            num_inference_steps=4,
            generator=torch.Generator().manual_seed(0),
        ).images[0]

    want = image().tobytes()
    assert len(set(want)) > 50
    pipeline.transformer.compile(backend="fuserope", fullgraph=True)
    assert image().tobytes() == want
    assert len(fused_calls(image)) == 4 * 2
