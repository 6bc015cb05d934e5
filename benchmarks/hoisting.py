"""Vision towers that read lengths back in every layer, under eager, Inductor and fuserope.

Backends get separate processes, because a frame that Dynamo skips for one is skipped for all.
"""

import time
from functools import partial

import torch

from benchmarks import timing
from benchmarks.timing import DEVICE, WITH_INDUCTOR

MOONVIT_IMAGES = {1024: [(32, 32)], 8192: [(64, 64)] * 2}
QWEN_IMAGES = [(32, 32), (24, 36), (46, 34), (28, 52), (64, 64)]
TOWERS_WITH_SYNCS = "qwen2_vl_vision", "qwen2_5_vl_vision", "kimi_k25_vision"
OTHER_TOWERS = (
    *("pixtral_vision", "dinov3", "sam3_vit", "vjepa2"),
    *("timm_eva02", "timm_qwen3_vit", "timm_gemma4_vit"),
)


def moonvit(tokens, lengths_on):
    from examples.vision_tower import VisionTower

    with torch.device(DEVICE):
        model = VisionTower().to(torch.bfloat16)
    x, positions, ends = model.inputs(*MOONVIT_IMAGES[tokens])
    inputs = {"x": x, "positions": positions, "cu_seqlens": ends.to(lengths_on)}
    return model, {f"moonvit, {tokens} tokens, cu_seqlens on {lengths_on}": inputs}


def qwen():
    """Eight blocks of Qwen2.5-VL, seven of them with windows. One model sees all sizes in turn."""
    from transformers.models.qwen2_5_vl import modeling_qwen2_5_vl as library

    config = library.Qwen2_5_VLVisionConfig(
        depth=8, hidden_size=1280, num_heads=16, fullatt_block_indexes=[7]
    )
    config._attn_implementation = "sdpa"
    with torch.device(DEVICE):
        model = library.Qwen2_5_VisionTransformerPretrainedModel(config).to(torch.bfloat16).eval()
        return model, {
            f"qwen2.5-vl, {rows}x{columns} patches": {
                "hidden_states": torch.randn(rows * columns, 1176, dtype=torch.bfloat16),
                "grid_thw": torch.tensor([[1, rows, columns]]),
            }
            for rows, columns in QWEN_IMAGES
        }


def zoo(name):
    from tests.support.zoo import CASES

    model, inputs = CASES[name].build(torch.bfloat16, DEVICE)
    return model, {f"zoo, {name}": inputs}


def _first_tensor(output):
    return output if isinstance(output, torch.Tensor) else output[0]


def measure(tower, arguments, backends):
    torch.manual_seed(0)
    model, cases = {"moonvit": moonvit, "qwen": qwen, "zoo": zoo}[tower](*arguments)
    counters, records, calls = torch._dynamo.utils.counters["stats"], {}, {}
    for backend in backends:
        function = timing.compile_as(backend, model)
        for case, inputs in cases.items():
            start, graphs = time.perf_counter(), counters["unique_graphs"]
            calls[case, backend] = partial(function, **inputs)
            got = _first_tensor(calls[case, backend]())
            records[case, backend] = {
                "case": case,
                "contender": backend,
                "first_call_s": time.perf_counter() - start,
                "new_graphs": counters["unique_graphs"] - graphs,
                **timing.accuracy([got], [_first_tensor(model(**inputs))]),
            }
    yield
    for key, us in timing.wall_us(calls, 3, rounds=401 if tower == "zoo" else 5).items():
        records[key]["us"] = us
    yield list(records.values())
    for key, call in calls.items():
        names = timing.launches(call)
        records[key] |= {
            "launches": len(names),
            "rope_launches": sum("rope" in name for name in names),
            "tables": sum("polar" in name or "cos" in name for name in names),
            "read_backs": sum("DtoH" in name for name in names),
        }


BACKENDS = [("eager", "inductor"), ("fuserope",), (WITH_INDUCTOR,)]


def jobs():
    towers = [("moonvit", case) for case in [(1024, DEVICE), (8192, DEVICE), (1024, "cpu")]]
    return [partial(measure, *job, names) for job in [("qwen", ()), *towers] for names in BACKENDS]


def zoo_jobs():
    """These are tiny and host-bound. Where they can, the backends take turns in one process."""
    rivals = "inductor", "fuserope", WITH_INDUCTOR
    apart = [(name, (rival,)) for name in TOWERS_WITH_SYNCS for rival in rivals]
    together = [(name, rivals) for name in OTHER_TOWERS]
    return [partial(measure, "zoo", (name,), names) for name, names in apart + together]
