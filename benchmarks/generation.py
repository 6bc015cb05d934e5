"""transformers' `generate` at full depth, with random weights, called as its users call it."""

import copy
import gc
import random
import statistics
import time
from functools import partial

import psutil
import torch

import fuserope
from benchmarks import timing
from benchmarks.models import compare
from benchmarks.timing import DEVICE

SIZES = (
    *("num_hidden_layers", "hidden_size", "intermediate_size"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "vocab_size"),
)
MODELS = {
    "qwen3_0.6b": ("qwen3", 28, 1024, 3072, 16, 8, 128, 151936),
    "draft": ("qwen3", 2, 1024, 3072, 16, 8, 128, 151936),
    "llama_1b": ("llama", 16, 2048, 8192, 32, 8, 64, 128256),
    "llama_8b": ("llama", 32, 4096, 14336, 32, 8, 128, 128256),
    "moe": ("qwen3_moe", 4, 2048, 6144, 32, 4, 128, 151936),
    "fp8": ("llama", 4, 2048, 8192, 32, 8, 64, 128256),
    "int8": ("llama", 4, 2048, 8192, 32, 8, 64, 128256),
}
DECODERS = {
    "gemma3_1b": ("gemma3_text", 12, 1152, 6912, 4, 1, 256, 262144),
    "phi3_mini": ("phi3", 12, 3072, 8192, 32, 32, 96, 32064),
    "smollm2_360m": ("llama", 12, 960, 2560, 15, 5, 64, 49152),
    "qwen3.5_2b": ("qwen3_5_text", 8, 2048, 6144, 8, 2, 256, 248320),
    "whisper_large": ("whisper", 8, 1280, 5120, 20, 20, 64, 51866),
    "lora": ("qwen3", 8, 1024, 3072, 16, 8, 128, 151936),
}
"""Other kinds of decoder, at their widths and with fewer layers."""
PROMPT, SHORT, LONG, PREFILL = 128, 16, 144, 4096
"""The tokens of a prompt, of a short and a long answer, and of a long prompt."""
REQUESTS = 200
MAX_KEYS = 256
"""cuDNN's attention repeats its bits for one query row if there are so few keys, grouped heads and
few sequences. For other jobs it is turned off."""
CONTENDERS = "eager", "inductor", "fuserope"
SAMPLING = dict(do_sample=True, temperature=0.7, top_p=0.9)


def _whisper(layers, width, inner, heads, _, __, vocabulary):
    from transformers import WhisperConfig, WhisperForConditionalGeneration

    sizes = dict(decoder_layers=layers, decoder_ffn_dim=inner, decoder_attention_heads=heads)
    sizes |= dict(encoder_layers=1, encoder_attention_heads=heads, max_target_positions=512)
    config = WhisperConfig(
        d_model=width, vocab_size=vocabulary, pad_token_id=0, decoder_start_token_id=1, **sizes
    )
    return WhisperForConditionalGeneration._from_config(config, dtype=torch.bfloat16)


def _decoder(family, *sizes):
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(family, **dict(zip(SIZES, sizes)), pad_token_id=None)
    return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def build(name):
    family, *sizes = (MODELS | DECODERS)[name]
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model = _whisper(*sizes) if family == "whisper" else _decoder(family, *sizes)
    if name == "lora":
        from peft import LoraConfig, inject_adapter_in_model

        adapter = LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
        inject_adapter_in_model(adapter, model)
    if name in ("fp8", "int8"):
        from torchao import quantization as ao

        scales = ao.PerRow() if DEVICE == "cuda" else ao.PerTensor()
        fp8 = partial(ao.Float8DynamicActivationFloat8WeightConfig, granularity=scales)
        kind = fp8 if name == "fp8" else ao.Int8WeightOnlyConfig
        ao.quantize_(model.model, kind(set_inductor_config=False))
    return model.eval()


def contenders(cache):
    """Inductor takes minutes for each graph of a growing cache, and is left out there."""
    return [x for x in CONTENDERS if cache == "static" or x != "inductor"]


class Server:
    """One contender. Transformers compiles the step of a `static` cache, and we a `dynamic` one."""

    def __init__(self, model, contender, cache):
        from transformers import CompileConfig

        self.model, self.settings = copy.copy(model), dict(do_sample=False, pad_token_id=0)
        if cache == "static":
            self.settings |= dict(cache_implementation=cache, disable_compile=contender == "eager")
            if contender != "eager":
                self.settings["compile_config"] = config = CompileConfig(backend=contender)
                config._compile_all_devices = True
        elif contender != "eager":
            self.model.compile(backend=contender, mode="reduce-overhead", dynamic=True)

    def request(self, batch, length, tokens, padded=True, **settings):
        """Later rows are padded on the left. A static cache has room for a long answer."""
        from transformers import GenerationMixin

        arange = partial(torch.arange, device=DEVICE)
        prompt = arange(batch * length).view(batch, length) * 7 % 997 + 1
        mask = (arange(length) >= arange(batch)[:, None] % 5 * padded).long()

        def stop(ids, *_, **__):
            return torch.full([len(ids)], ids.shape[1] >= length + tokens, device=DEVICE)

        inputs = dict(inputs=prompt, attention_mask=mask)
        if self.model.config.is_encoder_decoder:
            sound = arange(batch * 80 * 3000).view(batch, 80, -1).sin().bfloat16()
            inputs = dict(inputs=sound, decoder_input_ids=prompt)
        return GenerationMixin.generate(
            self.model, **inputs, max_new_tokens=LONG, min_new_tokens=LONG,
            stopping_criteria=[stop], **self.settings | settings,
        )  # fmt: skip

    def logits(self, *request, **settings):
        torch.manual_seed(0)
        return self.request(
            *request, **settings, output_logits=True, return_dict_in_generate=True
        ).logits

    def steps_us(self, call):
        """The host's time in each step of `call` that transformers has compiled."""
        step, times = self.model.get_compiled_call(self.settings["compile_config"]), []

        def timed(*args, **kwargs):
            start, result = time.perf_counter(), step(*args, **kwargs)
            times.append(1e6 * (time.perf_counter() - start))
            return result

        self.model.get_compiled_call = lambda _: timed
        call()
        del self.model.get_compiled_call
        return times


def token(job):
    """`us` is the wall time of one more token, and `gpu_us` the time for which a kernel runs in it.

    `new_s` is the most that a request takes in addition, if its length has not come before.
    """
    name, cache, batch = job.split(":")
    torch._dynamo.config.recompile_limit = 64
    model, batch = build(name), int(batch)
    *_, heads, key_heads, _, _ = (MODELS | DECODERS)[name]
    torch.backends.cuda.enable_cudnn_sdp(heads > key_heads)
    servers = {x: Server(model, x, cache) for x in contenders(cache)}
    records = {x: {"case": job, "contender": x} for x in servers}

    def us(contender, length, tokens):
        return timing.once_us(partial(servers[contender].request, batch, length, tokens))[0]

    for x in servers:  # before another length, which makes Dynamo's next graph dynamic for all
        records[x]["first_s"] = us(x, PROMPT, SHORT) / 1e6
    for x in servers:
        extra = (us(x, PROMPT + n, SHORT) - us(x, PROMPT + n, SHORT) for n in (37, 5, 190, 64))
        records[x]["new_s"] = max(extra) / 1e6
    request = batch, min(PROMPT, MAX_KEYS - LONG), LONG
    want = servers["eager"].logits(*request)  # its static cache has grown like theirs
    for x, server in servers.items():
        records[x]["differ"] = timing.accuracy(server.logits(*request), want)["differ"]
    del want
    yield
    times = {x: [] for x in servers}
    for x in ["eager", *list(servers)[1:] * 4]:
        long = 2 * SHORT if x == "eager" else LONG
        times[x].append((us(x, PROMPT, long) - us(x, PROMPT, SHORT)) / (long - SHORT))
    for x, server in servers.items():
        records[x]["us"] = statistics.median(times[x])
        if "compile_config" in server.settings:
            steps = server.steps_us(partial(server.request, batch, PROMPT, LONG))
            records[x]["host_us"] = statistics.median(steps)
    for x, server in servers.items():
        few, more = (timing.busy_us(partial(server.request, batch, PROMPT, n)) for n in (2, 6))
        records[x]["gpu_us"] = (more - few) / 4
    yield list(records.values())


def prefill(name):
    body = build(name).model
    tokens = torch.arange(PREFILL, device=DEVICE)[None] % 997
    runs = {x: timing.compile_as(x, body) for x in CONTENDERS}
    calls = {x: lambda run=run: run(tokens, use_cache=False)[:1] for x, run in runs.items()}
    yield from compare(f"{name}:prefill", calls, calls["eager"](), repeats=2)


def stream(name):
    """Requests of random lengths, whose results are kept, so that no cache gets an old address.

    It compares the first quarter with the last. The memory is what grew between their ends, beyond
    the results. Each prompt has come before, since cuDNN keeps a plan for its length, in eager too.
    """
    model, draw, kept = build(name), random.Random(0), []
    ours, eager = (Server(model, x, "static") for x in ("fuserope", "eager"))
    sizes = [(draw.randint(2, 2 * PROMPT), draw.randint(SHORT, LONG)) for _ in range(REQUESTS)]
    for length in (PROMPT, 2 * PROMPT):
        ours.request(1, length, SHORT)
    for length in {length for length, _ in sizes}:
        ours.request(1, length, 1)

    def serve(requests):
        kept.extend(ours.request(1, *x, return_dict_in_generate=True) for x in requests)

    def quarter(requests):
        us = timing.once_us(partial(serve, requests))[0] / sum(tokens for _, tokens in requests)
        gc.collect()
        caches = (value for result in kept for value in result.values() if hasattr(value, "layers"))
        results = sum(2 * layer.keys.nbytes for cache in caches for layer in cache.layers)
        return us, psutil.Process().memory_info().rss / 1e6, timing.held_mb() - results / 1e6

    yield
    with fuserope.record() as report:
        first, _, _, last = (quarter(sizes[n::4]) for n in range(4))
    replays = sum(count for (_, why_not), count in report.calls.items() if why_not is None)
    record = {"case": f"{REQUESTS} requests", "contender": "fuserope"}
    record |= {"replayed": replays / max(report.calls.total(), 1)}
    record |= {"first_us": first[0], "last_us": last[0]}
    record |= {"host_mb": last[1] - first[1], "gpu_mb": last[2] - first[2]}
    record["recording_us"] = min(ours.steps_us(partial(serve, [(PROMPT, 8)]))[0] for _ in range(3))
    room = 2 * PROMPT + LONG  # the size of a static cache changes eager's own bits
    logits = (x.logits(1, PROMPT, LONG, max_cache_len=room) for x in (ours, eager))
    yield [record | timing.accuracy(*logits)]


def kinds(name):
    """The graphs that single, batched and padded requests of many lengths compile."""
    model, draw = build(name), random.Random(0)
    torch.backends.cuda.enable_cudnn_sdp(False)
    ours, eager = (Server(model, x, "dynamic") for x in ("fuserope", "eager"))
    shapes = [(1, False), (2, False), (4, True), (16, False), (1, False), (8, True)] * 3
    requests = [(batch, draw.randint(6, PROMPT), SHORT, padded) for batch, padded in shapes]

    def serve(server):
        return [logits for request in requests for logits in server.logits(*request)]

    with fuserope.record() as report:
        us, got = timing.once_us(partial(serve, ours))
    record = {"case": "kinds of request", "contender": "fuserope", "graphs": len(report.graphs)}
    record |= {"first_s": us / 1e6} | timing.accuracy(got, serve(eager))
    yield
    yield [record]


def _sampling(server, _):
    return partial(server.logits, 4, PROMPT, SHORT, **SAMPLING)


def _beam_search(server, _):
    return partial(server.logits, 1, PROMPT, SHORT, num_beams=4)


def _assisted(server, contender):
    draft = Server(build("draft"), contender, "dynamic").model
    draft.generation_config.update(num_assistant_tokens=4, assistant_confidence_threshold=0)
    return partial(server.logits, 1, PROMPT, SHORT, assistant_model=draft)


def _generate_batch(server, _):
    from transformers import ContinuousBatchingConfig, GenerationConfig

    prompts = [[(7 * n + i) % 997 for i in range(PROMPT - n)] for n in range(8)]
    settings = GenerationConfig(max_new_tokens=SHORT, eos_token_id=-1)

    def call():
        batching = ContinuousBatchingConfig(
            num_blocks=32, max_batch_tokens=8 * PROMPT, max_requests_per_batch=8,
            return_logprobs=True, use_cuda_graph=False, auto_switch_to_flash=False,
        )  # fmt: skip
        found = server.model.generate_batch(prompts, settings, batching, warmup=False)
        return [torch.tensor([x.logprobs for _, x in sorted(found.items())])]

    return call


WAYS = {
    "sampling": ("static", _sampling),
    "beam search": ("dynamic", _beam_search),
    "assisted decoding": ("dynamic", _assisted),
    "generate_batch": ("dynamic", _generate_batch),
}


def decoding(way):
    """The time of a whole request."""
    model, (cache, make) = build("qwen3_0.6b"), WAYS[way]
    calls = {x: make(Server(model, x, cache), x) for x in contenders(cache)}
    yield from compare(way, calls, calls["eager"](), repeats=1, rounds=4, profiled=False)


def token_jobs():
    static = [f"{name}:static:1" for name in MODELS if name != "draft"]
    jobs = [*static, "qwen3_0.6b:static:16", "qwen3_0.6b:dynamic:1"]
    return [*(partial(token, job) for job in jobs), partial(prefill, "fp8")]


def decoder_jobs():
    return [partial(token, f"{name}:static:1") for name in DECODERS]


def request_jobs():
    ways = [partial(decoding, way) for way in WAYS]
    return [partial(stream, "qwen3_0.6b"), partial(kinds, "qwen3_0.6b"), *ways]
