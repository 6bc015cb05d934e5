"""Every model of transformers, shrunk by the names of its config's fields."""

import importlib
import inspect
import itertools
import re
from functools import partial
from pathlib import Path

import torch
import transformers

from support import zoo
from support.zoo import BATCH, HEAD_DIM, HEADS, KV_HEADS, TEXT, TOKENS, VOCAB, WIDTH
from survey.building import DROPOUT, Recipe

PLACEHOLDER = VOCAB + 1
"""The token that stands for a piece of an image or a sound."""
DEPTH = re.compile(r"(^|_)(n|num)_?(\w+_)?(layers?|blocks)$|^(en|de)coder_layers$|(^|_)depth$")
NO_DEPTH = re.compile(r"shared|dense|mtp|nextn|feat_extract|max_|window|iou_head")
DEPTHS = re.compile(r"depths$|num_block_repeats|^block_sizes$")
RATE = re.compile(r"dropout|pdrop|drop_path|drop_rate")
NAMES = {
    r"(^|_)vocab_size(_per_layer_input)?$(?<!type_vocab_size)": VOCAB + 8,
    r"^(image|audio|video|img)_token_(id|index)$": PLACEHOLDER,
    r"^(\w+_)?(hidden_size|d_model|embed_dim)$|^(n_embd|dim|emb_dim|embedding_size)$": WIDTH,
    r"^(projection_dim|hidden_dim|adapter_in_dim)$": WIDTH,
    r"(intermediate_size(_mlp)?|ffn_dim|ffn_hidden_size|mlp_dim|^d_ff|^d_inner)$": 96,
    r"(^|_)attention_heads$|^(n_heads?|num_heads)$": HEADS,
    r"(key_value|kv)_heads$": KV_HEADS,
    r"(^|_)head_dim$|^(d_kv|d_head)$": HEAD_DIM,
    r"(^|_)(num_experts|num_local_experts|routed_experts)$": 4,
    r"experts_per_tok(en)?$|^(moe_top_?k|moe_k|top_k_experts)$": 2,
    r"^(max_position_embeddings|n_positions)$": 256,
    r"^(num_queries|num_query_tokens)$": 5,
}
"""Sizes by pattern. The last pattern that matches holds, and `SIZES` comes before any."""
SIZES = dict(
    n_group=1, topk_group=1, first_k_dense_replace=0, n_shared_experts=1, num_kv_shared_layers=0,
    hidden_size_per_layer_input=8, rotary_dim=16, linear_num_key_heads=2, sliding_window=8,
    linear_num_value_heads=HEADS, linear_key_head_dim=16, linear_value_head_dim=16,
    index_n_heads=2, index_topk=4, o_groups=2, o_lora_rank=16, mamba_n_heads=8, mamba_d_state=8,
    mamba_chunk_size=8, chunk_size=8, state_size=8, attn_layer_indices=[0], image_size=32,
    patch_size=8, max_source_positions=20, num_conv_pos_embeddings=8, global_attn_indexes=[0],
    vision_feature_layer=-1, deepstack_visual_indexes=[0], conv_dim=[16, 16], conv_stride=[4, 2],
    conv_kernel=[8, 2], mask_time_length=2, qk_layernorm=True, use_qk_norm=True,
    position_embeddings_type="rotary", attention_window=4, prediction_length=4, num_denoising=0,
    attn_layer_period=2, attn_layer_offset=1, expert_layer_period=2, expert_layer_offset=1,
    block_types=["recurrent", "attention"], width_coefficient=0.25, depth_coefficient=0.1,
    index_num_heads=2,
)  # fmt: skip
NEEDED = {"attn_layer_indices", "n_shared_experts", "n_group", "topk_group"}
KEPT = "prediction_length", "reshape_hidden_states", "architecture"
OWN_FIELDS = {
    "dbrx": dict(attn_config=dict(kv_n_heads=KV_HEADS, rope_theta=1e4, clip_qkv=8.0)),
    "dory": dict(num_hidden_layers=3, n_input_layers=1, n_recurrent_layers=1, layer_types=None),
    "gpt_neo": dict(num_layers=2, attention_types=[[["global", "local"], 1]]),
    "granitemoehybrid": dict(num_hidden_layers=2, layer_types=["mamba", "attention"]),
    "lfm2_moe": dict(num_hidden_layers=2, layer_types=["conv", "full_attention"]),
    "longcat_flash": dict(head_dim=16, qk_head_dim=None, zero_expert_num=2),
    "efficientnet": dict(hidden_dim=320),
    "dac": dict(encoder_hidden_size=8, decoder_hidden_size=32, downsampling_ratios=[2, 4]),
    "mgp-str": dict(image_size=[32, 32]),
    "chameleon": dict(vocabulary_map={"<image>": PLACEHOLDER}),
    "diffllama": dict(attention_dropout=0.0),
    "xmod": dict(default_language="en_XX"),
    "vitpose_backbone": dict(part_features=16, image_size=[32, 32]),
    "vitmatte": dict(fusion_hidden_sizes=[32, 16, 16, 8]),
}
"""By `model_type`, for what no rule gets right."""
_SECTIONS = ([6, 5, 5], [3, 3, 2], [4, 4, 4, 4], [6, 6, 4], [2, 1, 1])
VARIANTS = [
    {},
    zoo._MHA,
    dict(rotary_dim=None, num_key_value_heads=HEADS),
    dict(num_heads=8, n_groups=1),
    dict(image_size=64, patch_size=16),
    *(
        dict(rope_parameters=dict(rope_type="default", rope_theta=1e4, mrope_section=section))
        for section in _SECTIONS
    ),
]
LEVELS = [(True, 1), (True, 2), (False, 1), (False, 4), (False, None)]
"""Whether the widths shrink, and how many layers there are. None keeps the config's own."""


def families():
    """Yields each family's name, with a function that lists its models."""
    for path in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py")):
        module = f"transformers.models.{path.parent.name}.{path.stem}"
        if path.parent.name != "auto":
            yield path.stem.removeprefix("modeling_"), partial(_models, module)


def _models(module):
    """One class for each config, with its recipes. Whole models come before their parts."""
    classes = [
        cls
        for cls in vars(importlib.import_module(module)).values()
        if isinstance(cls, type) and issubclass(cls, transformers.PreTrainedModel)
        if cls.__module__ == module and "forward" in vars(cls) and cls.config_class
    ]
    classes.sort(key=lambda c: (not c.config_class.sub_configs, _rank(c.__name__), len(c.__name__)))
    chosen = {}
    for cls in classes:
        chosen.setdefault(cls.config_class, cls)
    return [(cls.__name__, _recipes(cls)) for cls in chosen.values()]


def _rank(name):
    return 0 if name.endswith("Model") else 1 if re.search("For[A-Z]", name) else 2


def _recipes(cls):
    tried = []
    for (narrow, layers), variant in itertools.product(LEVELS, VARIANTS):
        if variant and not (narrow and layers == 1):
            continue
        try:
            config = _shrink(_default(cls.config_class), narrow, layers, variant)
            inputs = _inputs(cls, config)
        except Exception as error:
            yield Recipe(partial(_raise, error), [])
            continue
        if inputs and (text := repr(config.to_dict())) not in tried:
            tried.append(text)
            yield Recipe(partial(cls, config), inputs)


def _raise(error):
    raise error


def _default(config_class):
    known = inspect.signature(config_class).parameters
    return config_class(**({"prediction_length": 4} if "prediction_length" in known else {}))


def _shrink(default, narrow, layers, variant):
    """A new config. Fields that are not set here are derived anew from those that are."""
    cls = type(default)
    if cls.model_type == "timm_backbone":
        stages = [f"stage{index}" for index in default.out_indices]
        sizes = dict(embedding_size=8, hidden_sizes=[8, 16, 24, 32], depths=[1] * 4)
        return transformers.ResNetConfig(**sizes, out_features=stages)
    known = inspect.signature(cls).parameters
    stored = {name: cls.attribute_map.get(name, name) for name in known}
    fields = {name: vars(default)[key] for name, key in stored.items() if key in vars(default)}
    staged = "hidden_sizes" in fields or "depths" in fields  # their widths depend on each other
    narrow, chosen = narrow and not staged, {}
    for name, value in fields.items():
        if isinstance(value, transformers.PreTrainedConfig):
            chosen[name] = _shrink(value, narrow, 4 if "backbone" in name else layers, variant)
        elif RATE.search(name) and type(value) is float:
            chosen[name] = DROPOUT
        elif DEPTHS.search(name) and isinstance(value, (list, tuple)) and layers:
            chosen[name] = [1] * len(value)
        elif type(value) is int and re.search(r"token_(id|index)$", name) and value > VOCAB:
            chosen[name] = 0 if "pad" in name else VOCAB + 2
        if type(value) is int or (value is None and re.search("vocab|expert|moe_", name)):
            sizes = NAMES if narrow else dict(list(NAMES.items())[:2])
            for pattern in filter(partial(re.search, string=name), sizes):
                chosen[name] = 1 if value == 1 and "expert" in name else sizes[pattern]
    if narrow:
        sizes = SIZES | (zoo._MLA if "kv_lora_rank" in known else {}) | variant
        for name, size in sizes.items():
            if name in fields and _is_like(fields[name], size, name in variant or name in NEEDED):
                chosen[name] = size
        if "head_dim" in known and "kv_lora_rank" not in known:
            chosen["head_dim"] = HEAD_DIM
    if staged and type(fields.get("window_size")) is int:
        chosen["window_size"] = 2  # the last stage of a small image has no more rows
    if "num_filters" in fields:
        chosen["num_filters"] = 4
    if layers:
        chosen |= _fewer_layers(fields, layers)
    if indices := getattr(default, "_out_indices", None):
        stages = chosen.get("num_hidden_layers")
        chosen["out_indices"] = list(range(1, stages + 1))[-len(indices) :] if stages else indices
    chosen |= {name: fields[name] for name in KEPT if name in fields and name not in chosen}
    return cls(**chosen | OWN_FIELDS.get(cls.model_type, {}))


def _is_like(old, new, needed):
    """Whether `new` may replace `old`. A field that is None is mostly derived, or turned off."""
    return needed if old is None else isinstance(old, (list, tuple)) == isinstance(new, list)


def _fewer_layers(fields, layers):
    """Keeps a layer of each kind, where the config lists the layers' kinds."""
    depths = {
        name: min(value, layers)
        for name, value in fields.items()
        if type(value) is int and DEPTH.search(name) and not NO_DEPTH.search(name)
    }
    count = fields.get("num_hidden_layers")
    lists = {n: x for n, x in fields.items() if isinstance(x, (list, tuple)) and len(x) == count}
    if not lists:
        return depths
    kinds = [x for name, x in lists.items() if "type" in name]
    last = {repr([x[n] for x in kinds]): n for n in range(count)}
    kept = sorted(last.values())[-3:]
    kept = kept if len(kept) >= layers else range(count)[-layers:]
    picked = {name: [x[n] for n in kept] for name, x in lists.items()}
    picked |= {name: list(range(len(kept))) for name in lists if "source_layers" in name}
    return depths | picked | {"num_hidden_layers": len(kept)}


def _field(config, names, default):
    """The first of these fields in the config or in one of its parts."""
    parts = [x for x in vars(config).values() if isinstance(x, transformers.PreTrainedConfig)]
    for part, name in itertools.product([config, *parts], names.split()):
        if isinstance(value := getattr(part, name, None), (list, tuple)) and value:
            return value[0]
        if type(value) is int and value > 0:
            return value
    return default


def _text(draw, placeholders=0):
    """The last sequence is padded."""
    tokens = draw.tokens(BATCH, TOKENS + placeholders)
    tokens[:, 1 : 1 + placeholders] = PLACEHOLDER
    mask = torch.ones_like(tokens)
    mask[-1, -2:] = 0
    return dict(input_ids=tokens, attention_mask=mask)


def _boxes(draw):
    return dict(bbox=draw.tokens(BATCH, TOKENS, 4).sort().values)


def _series(config, draw):
    """For the forecasting models that take lagged values."""
    steps = config.context_length + max(config.lags_sequence)
    past, future = draw.normal(BATCH, steps), draw.normal(BATCH, config.prediction_length)
    return dict(
        past_values=past,
        past_observed_mask=torch.ones_like(past),
        past_time_features=draw.normal(*past.shape, 0),
        future_values=future,
        future_time_features=draw.normal(*future.shape, 0),
    )


def _others(config, draw):
    """Arguments that single families need, by name."""
    steps = _field(config, "context_length", 64)
    return dict(
        decoder_input_ids=draw.tokens(BATCH, TEXT),
        task_inputs=draw.normal(BATCH, _field(config, "task_seq_len", 1)),
        past_values_padding=draw.exact(torch.zeros(BATCH, steps)).to(draw.dtype),
        freq=draw.tokens(BATCH, 1) % 3,
        visual_feats=draw.normal(BATCH, TEXT, _field(config, "visual_feat_dim", 1)),
        visual_pos=draw.normal(BATCH, TEXT, 4),
    )


def _signals(config):
    """What a model might take other than text: images, videos, sounds and time series."""
    vision = getattr(config, "vision_config", None) or config
    side, patch = _field(vision, "image_size", 64), _field(vision, "patch_size", 8)
    channels, frames = _field(vision, "num_channels", 3), _field(vision, "num_frames", 2)
    bins = _field(config, "num_mel_bins feature_projection_input_dim input_feat_per_channel", 80)
    width, steps = _field(config, "hidden_size", WIDTH), _field(config, "context_length", 64)
    sides = dict.fromkeys([min(side, 64), side] if side <= 256 else [64])
    images = [(channels, n, n) for n in sides] + [(channels, 48, 64)]
    videos = [(frames, *images[-2]), (1, *images[-2])]
    patches = [(3 * 2 * patch**2,), (3 * patch**2,), (3, patch, patch)]
    shapes = {
        "pixel_values": images + videos,
        "pixel_values_videos": videos,
        "input_values": [
            (400,),
            (4000,),
            (1, 2000),
            (1, 6400),
            (40, bins),
            (_field(config, "max_length", 40), bins),
        ],
        "input_features": [(bins, 40), (40, bins), (40, 160), (40, 320), (1, 40, bins)],
        "past_values": [(steps, 1), (steps,)],
        "flattened_patches": [(TOKENS, 2 + 768)],
        "inputs_embeds": [(TOKENS, width)],
        "hidden_states": [(TOKENS, width)],
    }
    found = [zoo._normal(name, *shape) for name, some in shapes.items() for shape in some]
    packed = itertools.product(("hidden_states", "pixel_values"), patches)
    return [zoo._packed(name, *shape) for name, shape in packed] + found


def _inputs(cls, config):
    """Text with a signal first, then each alone."""
    accepted = inspect.signature(cls.forward).parameters.keys()
    sample = zoo._Draw(torch.float32, torch.device("meta"))
    signals = [signal for signal in _signals(config) if signal(sample).keys() <= accepted]
    media = [s for s in signals if not {"inputs_embeds", "hidden_states"} & s(sample).keys()]

    def joined(*parts):
        def inputs(draw):
            given = _others(config, draw)
            for part in parts:
                given |= part(draw)
            return {name: x for name, x in given.items() if name in accepted}

        return inputs

    if "past_time_features" in accepted:
        return [partial(_series, config)]
    if "input_ids" not in accepted:
        return [joined(signal) for signal in signals]
    counts = (16, 4, 17, 1, 10, 0) if _field(config, "image_token_id audio_token_id", 0) else (0,)
    both = [joined(partial(_text, placeholders=n), signal) for signal in media[:2] for n in counts]
    return [*both, joined(_text), joined(zoo._text), joined(_text, _boxes), *map(joined, signals)]
