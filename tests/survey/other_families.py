"""timm, litgpt and rotary-embedding-torch."""

from functools import partial

import torch
import torch.nn.functional as F

from support import zoo
from support.zoo import BATCH, HEAD_DIM, HEADS, KV_HEADS, TOKENS, VOCAB, WIDTH
from survey.building import Recipe

TIMM = [
    "eva02_base_patch14_224",
    "naflexvit_so150m2_patch16_reg1_gap",
    "samvit_base_patch16",
    "vit_base_patch16_rope_224",
    "vit_base_patch16_rope_mixed_224",
    "vit_base_patch16_rope_reg1_gap_256",
    "vit_pe_core_base_patch16_224",
    "vit_small_patch16_dinov3",
]
TIMM_OPTIONS = {
    "naflexvit": {"rope_type": "axial"},
    "samvit": {"use_rope": True, "use_rel_pos": False, "window_size": 3},
}
LITGPT = {
    "llama": {"norm_class_name": "RMSNorm", "rotary_percentage": 1.0},
    "pythia": {"rotary_percentage": 0.25},
    "qwen3": {"norm_class_name": "RMSNorm", "rotary_percentage": 1.0, "norm_qk": True},
    "olmo2": {"rotary_percentage": 1.0, "norm_qk": True, "norm_qk_type": "olmo2"},
    "interleaved": {"rotary_percentage": 1.0, "rope_interleave": True},
}
ROTARY = {
    "queries and keys": {},
    "partial": {"dim": HEAD_DIM // 2},
    "xpos": {"use_xpos": True},
    "learned": {"learned_freq": True},
}


def _timm(name):
    import timm

    sizes = dict(embed_dim=WIDTH, depth=1, num_heads=HEADS, patch_size=4, img_size=24)
    return timm.create_model(name, **sizes, **TIMM_OPTIONS.get(name.split("_")[0], {}))


def _litgpt(options):
    from litgpt import GPT, Config

    sizes = dict(n_layer=1, n_embd=WIDTH, n_head=HEADS, n_query_groups=KV_HEADS, block_size=32)
    return GPT(Config(vocab_size=VOCAB, **sizes, **options))


class RotaryAttention(torch.nn.Module):
    def __init__(self, options):
        from rotary_embedding_torch import RotaryEmbedding

        super().__init__()
        self.rotary = RotaryEmbedding(**{"dim": HEAD_DIM} | options)
        vars(self.rotary).pop("apply_rotary_emb", None)  # an unused alias, which cannot be copied
        self.qkv = torch.nn.Linear(WIDTH, 3 * WIDTH)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, HEAD_DIM)).permute(2, 0, 3, 1, 4)
        if self.rotary.use_xpos:
            q, k = self.rotary.rotate_queries_and_keys(q, k)
        else:
            q, k = self.rotary.rotate_queries_or_keys(q), self.rotary.rotate_queries_or_keys(k)
        return F.scaled_dot_product_attention(q, k, v)


def _family(name, build, inputs):
    return name, lambda: [(name, [Recipe(build, [inputs])])]


def timm():
    return [_family(name, partial(_timm, name), zoo._normal("x", 3, 24, 24)) for name in TIMM]


def litgpt():
    def inputs(draw):
        return {"idx": draw.tokens(BATCH, TOKENS)}

    return [_family(name, partial(_litgpt, options), inputs) for name, options in LITGPT.items()]


def rotary():
    inputs = zoo._normal("x", TOKENS, WIDTH)
    return [_family(name, partial(RotaryAttention, how), inputs) for name, how in ROTARY.items()]
