"""Every model class of transformers that has rotation code and runs at the zoo's tiny sizes."""

import importlib
import inspect
import re
from functools import partial
from pathlib import Path

import torch
import transformers

from support import zoo
from support.zoo import BATCH, HEAD_DIM, HEADS, TOKENS, WIDTH, Case

MAX_PARAMETERS = 30_000_000
SIZES = dict(
    zoo._SIZES, **zoo._PER_LAYER, **zoo._ROTARY, ffn_dim=96, image_size=24, d_model=WIDTH,
    qk_layernorm=True, use_qk_norm=True, rotary_dim=16, num_kv_shared_layers=0,
    linear_num_key_heads=2, linear_num_value_heads=HEADS, linear_key_head_dim=16,
    linear_value_head_dim=16, global_head_dim=HEAD_DIM, index_n_heads=2, index_head_dim=HEAD_DIM,
    index_topk=4, o_groups=2, o_lora_rank=16, mamba_n_heads=8, mamba_d_state=8, mamba_chunk_size=8,
    n_shared_experts=1, expert_ffn_hidden_size=32, ffn_hidden_size=96, moe_topk=2, num_layers=2,
    encoder_num_hidden_layers=2, decoder_num_hidden_layers=2, attn_layer_indices=[1],
)  # fmt: skip
_SECTIONS = ([6, 5, 5], [3, 3, 2], [4, 4, 4, 4], [6, 6, 4], [2, 1, 1])
VARIANTS = [
    {},
    zoo._MHA,
    dict(layer_types=["full_attention"] * 2),
    dict(layer_types=["linear_attention", "full_attention"]),
    dict(rotary_dim=None, num_key_value_heads=HEADS),
    *(
        dict(rope_parameters=dict(rope_type="default", rope_theta=1e4, mrope_section=section))
        for section in _SECTIONS
    ),
]
INPUTS = [
    zoo._text,
    zoo._SQUARE,
    *(
        zoo._packed(name, *patch)
        for name in ("hidden_states", "pixel_values")
        for patch in ((3 * 2 * 4 * 4,), (3 * 4 * 4,), (3, 4, 4))
    ),
    zoo._normal("inputs_embeds", TOKENS, WIDTH),
    zoo._normal("hidden_states", TOKENS, WIDTH),
    zoo._normal("input_values", 2000),
    *(zoo._normal("input_features", *shape) for shape in ((40, 160), (128, 40), (40, 80))),
    lambda draw: dict(zoo._text(draw), decoder_input_ids=draw.tokens(BATCH, zoo.TEXT)),
]


def families():
    """Yields each family's name, with a function that lists its models."""
    for path in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py")):
        if re.search(r"def \w*(apply\w*(rot|rope)|rotate_queries)", path.read_text()):
            module = f"transformers.models.{path.parent.name}.{path.stem}"
            yield path.stem.removeprefix("modeling_"), partial(_models, module)


def _models(module):
    """For each class without sub-models, its name and the cases to try until one runs."""
    seen = set()
    for name, cls in list(vars(importlib.import_module(module)).items()):
        if not (isinstance(cls, type) and issubclass(cls, transformers.PreTrainedModel)):
            continue
        config = cls.config_class
        if cls.__module__ != module or "forward" not in vars(cls) or re.search("For[A-Z]", name):
            continue
        if config and not config.sub_configs and config not in seen:
            seen.add(config)
            yield name, _attempts(cls)


def _attempts(cls):
    known = {*inspect.signature(cls.config_class).parameters, *cls.config_class.attribute_map}
    sizes = SIZES | (zoo._MLA if "kv_lora_rank" in known else {})
    accepted = inspect.signature(cls.forward).parameters.keys()
    draw = zoo._Draw(torch.float32, torch.device("cpu"))
    fitting = [inputs for inputs in INPUTS if inputs(draw).keys() <= accepted]

    def model(variant):
        return cls(cls.config_class(**{k: v for k, v in (sizes | variant).items() if k in known}))

    def is_small(variant):
        try:
            with torch.device("meta"):
                return sum(p.numel() for p in model(variant).parameters()) <= MAX_PARAMETERS
        except Exception:
            return False

    variants = (v for v in VARIANTS if fitting and v.keys() <= known and is_small(v))
    for variant in variants:
        for inputs in fitting:
            yield Case("transformers", "", 0, False, partial(model, variant), inputs)
