"""Library models at their real widths, with few layers and random weights, and their inputs."""

from inspect import signature

import torch

from benchmarks.timing import DEVICE


def rand(*shape, dtype=torch.bfloat16):
    return torch.randn(*shape, dtype=dtype)


def image_inputs(width, **others):
    return dict(
        hidden_states=rand(1, 4096, 64),
        encoder_hidden_states=rand(1, 512, width),
        timestep=rand(1).abs(),
        return_dict=False,
        **others,
    )


def ids(tokens, axes=3):
    return torch.randint(0, 64, (tokens, axes)).float()


def longcat(double=2, single=4):
    from diffusers import LongCatImageTransformer2DModel as Model

    inputs = image_inputs(3584, img_ids=ids(4096), txt_ids=ids(512))
    return Model(num_layers=double, num_single_layers=single), inputs


def qwen_image():
    from diffusers import QwenImageTransformer2DModel as Model

    return Model(num_layers=4), image_inputs(3584, img_shapes=[[(1, 64, 64)]])


def z_image(layers=3, refiners=1):
    from diffusers import ZImageTransformer2DModel as Model

    inputs = dict(x=[rand(16, 1, 128, 128)], t=rand(1).abs(), cap_feats=[rand(128, 2560)])
    return Model(n_layers=layers, n_refiner_layers=refiners), dict(inputs, return_dict=False)


def wan():
    from diffusers import WanTransformer3DModel as Model

    return Model(num_attention_heads=12, ffn_dim=8960, num_layers=4), dict(
        hidden_states=rand(1, 16, 5, 60, 104),
        encoder_hidden_states=rand(1, 512, 4096),
        timestep=torch.tensor([500]),
        return_dict=False,
    )


def language_model(family, layers=4, hidden=4096, inner=12288, heads=32, **config):
    from transformers import AutoConfig, AutoModel

    sizes = dict(
        num_hidden_layers=layers,
        hidden_size=hidden,
        intermediate_size=inner,
        num_attention_heads=heads,
        num_key_value_heads=8,
        head_dim=128,
        vocab_size=1024,
    )
    config = AutoConfig.for_model(family, **sizes | config)
    with torch.device(DEVICE):
        return AutoModel.from_config(config, dtype=torch.bfloat16).eval()


def decode_inputs(network, batch, filled=8, length=512):
    """Each contender gets a cache of its own, with room for every step that is timed."""
    from transformers import StaticCache

    keyword = "cache" if "cache" in signature(network.forward).parameters else "past_key_values"

    def fresh():
        tokens = torch.arange(batch * (filled + 1), device=DEVICE).view(batch, -1) % 1021
        cache = StaticCache(config=network.config, max_cache_len=length)
        given = {keyword: cache, "use_cache": True}
        network(tokens[:, :-1], **given)
        return dict(input_ids=tokens[:, -1:].clone(), **given)

    return fresh


def qwen3_prefill(layers=4):
    """Called as after a tokenizer, with a mask that hides nothing."""
    tokens = torch.randint(1024, (1, 4096))
    inputs = dict(input_ids=tokens, attention_mask=torch.ones_like(tokens), use_cache=True)
    return language_model("qwen3", layers, 4096, 12288, 32), inputs


def qwen3_decode(layers=8):
    """At the widths of Qwen3-0.6B, under `mode="reduce-overhead"`."""
    network = language_model("qwen3", layers, 1024, 3072, 16)
    return network, decode_inputs(network, 1)


def llama_long_decode():
    """At the widths of Llama-8B, with half of a cache of 4,096 places filled."""
    network = language_model("llama", 4, 4096, 14336, 32)
    return network, decode_inputs(network, 1, 2048, 4096)


def llama_batch_decode():
    """The same for 16 sequences."""
    network = language_model("llama", 4, 4096, 14336, 32)
    return network, decode_inputs(network, 16, 2048, 4096)


def qwen25_vision():
    from transformers.models.qwen2_5_vl import modeling_qwen2_5_vl as qwen

    config = qwen.Qwen2_5_VLVisionConfig(
        depth=8, hidden_size=1280, num_heads=16, fullatt_block_indexes=[7]
    )
    config._attn_implementation = "sdpa"
    inputs = dict(hidden_states=rand(4096, 1176), grid_thw=torch.tensor([[1, 64, 64]]))
    return qwen.Qwen2_5_VisionTransformerPretrainedModel(config), inputs


def sd35():
    """At the widths of Stable Diffusion 3.5 Large, which has no RoPE."""
    from diffusers import SD3Transformer2DModel as Model

    sizes = dict(num_attention_heads=38, caption_projection_dim=2432, pos_embed_max_size=96)
    return Model(num_layers=4, qk_norm="rms_norm", **sizes), dict(
        hidden_states=rand(1, 16, 128, 128),
        encoder_hidden_states=rand(1, 333, 4096),
        pooled_projections=rand(1, 2048),
        timestep=rand(1).abs(),
        return_dict=False,
    )


def hunyuan_video():
    from diffusers import HunyuanVideoTransformer3DModel as Model

    return Model(num_layers=1, num_single_layers=2, num_refiner_layers=1), dict(
        hidden_states=rand(1, 16, 3, 60, 104),
        encoder_hidden_states=rand(1, 256, 4096),
        encoder_attention_mask=torch.ones(1, 256),
        pooled_projections=rand(1, 768),
        timestep=rand(1).abs(),
        guidance=rand(1).abs(),
        return_dict=False,
    )


def dinov2():
    """At the widths of ViT-L/14, for 64 images."""
    from transformers import Dinov2Config, Dinov2Model

    config = Dinov2Config(hidden_size=1024, num_hidden_layers=6, num_attention_heads=16)
    return Dinov2Model(config), dict(pixel_values=rand(64, 3, 224, 224))


def qwen3_moe():
    """At the widths of Qwen3-30B-A3B."""
    experts = dict(num_experts=128, num_experts_per_tok=8, moe_intermediate_size=768)
    network = language_model("qwen3_moe", 2, 2048, 6144, 32, num_key_value_heads=4, **experts)
    return network, dict(input_ids=torch.randint(1024, (1, 4096)))


def gemma3():
    """At the widths of Gemma 3 4B: five layers with a window of 1,024, and one without."""
    sizes = dict(num_key_value_heads=4, head_dim=256, sliding_window=1024)
    network = language_model("gemma3_text", 6, 2560, 10240, 8, **sizes)
    return network, dict(input_ids=torch.randint(1024, (1, 4096)))


def olmo_hybrid_decode():
    """At the widths of OLMo-Hybrid 7B, for 8 sequences: three gated-delta layers of four."""
    tokens = dict(pad_token_id=None, eos_token_id=None)
    network = language_model("olmo_hybrid", 4, 3840, 11008, 30, num_key_value_heads=30, **tokens)
    return network, decode_inputs(network, 8)


MAIN = (
    *(longcat, qwen_image, z_image, wan),
    *(qwen3_prefill, qwen3_decode, llama_long_decode, llama_batch_decode, qwen25_vision),
)
OTHERS = sd35, hunyuan_video, dinov2, qwen3_moe, gemma3, olmo_hybrid_decode
MODELS = {build.__name__: build for build in (*MAIN, *OTHERS)}


def build(name, *args, models=MODELS):
    """Vectors are shaken, so that no norm weight is 1 and no bias, gate or layer scale is 0."""
    torch.manual_seed(0)
    torch.set_default_dtype(torch.bfloat16)  # as `from_pretrained` does; tables stay wide
    with torch.device(DEVICE):
        network, inputs = models[name](*args)
    torch.set_default_dtype(torch.float32)
    network = network.to(DEVICE).eval().requires_grad_(False)
    for key, weight in network.named_parameters():
        if weight.dim() == 1 or key.endswith("pad_token"):
            weight.copy_(weight.nan_to_num().clamp(-1, 1) + 0.1 * torch.randn_like(weight))
    return network, inputs
