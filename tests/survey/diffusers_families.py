"""Diffusion transformers with RoPE, at the zoo's tiny sizes."""

import inspect

import diffusers
import torch

from support import zoo
from support.zoo import BATCH, CHANNELS, COLS, CONTEXT, FRAMES, HEAD_DIM, HEADS, ROWS, TEXT, WIDTH

PATCHES = ROWS * COLS
SEQUENCE, LATENT, CLIP, AXES = zoo._SEQUENCE, zoo._LATENT, zoo._CLIP, zoo._AXES
SIZES = dict(
    zoo._DIT_SIZES, num_single_layers=1, num_refiner_layers=1, num_hidden_layers=2, depth=2,
    axes_dims_rope=AXES, rope_axes_dim=AXES, rope_dim_list=AXES, rope_dim=AXES, axes_dims=AXES,
    head_dim=HEAD_DIM, num_key_value_heads=2, intermediate_size=96, guidance_embeds=False,
    context_in_dim=CONTEXT, model_dim=WIDTH, ff_dim=96, in_visual_dim=CHANNELS, time_dim=16,
    out_visual_dim=CHANNELS, num_visual_blocks=2,
)  # fmt: skip
CASES = {}


def add(name, cls, shape, extra=lambda draw: {}, /, **config):
    def accepted(function, offered):
        return {k: v for k, v in offered.items() if k in inspect.signature(function).parameters}

    def model():
        model_class = getattr(diffusers, cls)
        return model_class(**accepted(model_class.__init__, SIZES) | config)

    def inputs(draw):
        usual = dict(
            hidden_states=draw.normal(BATCH, *shape),
            encoder_hidden_states=draw.normal(BATCH, TEXT, CONTEXT),
            encoder_attention_mask=_mask(draw),
            timestep=draw.exact(zoo._TIMESTEPS).to(draw.dtype),
            return_dict=False,
        )
        return accepted(getattr(diffusers, cls).forward, usual) | extra(draw)

    CASES[name] = cls, zoo.Case("diffusers", "", 0, False, model, inputs)


def families():
    for name, (cls, case) in CASES.items():
        yield name, lambda cls=cls, case=case: [(cls, [case])]


def _mask(draw):
    return draw.exact(torch.ones(BATCH, TEXT, dtype=torch.bool))


def _sizes(*names):
    return lambda draw: {name: draw.normal(BATCH, 2).abs() for name in names}


def _allegro(draw):
    angles = [draw.angles(6, 12) for _ in range(3)]
    grid = draw.grid(FRAMES, ROWS, COLS).long().T[:, None]
    tables = [(a.cos(), a.sin()) for a in angles]
    return dict(image_rotary_emb=(tables, list(grid)))


def _frames(draw, *names):
    return {name: draw.exact(zoo._TIMESTEPS)[:, None].repeat(1, FRAMES) for name in names}


# fmt: off
add("ace_step", "AceStepTransformer1DModel", (10, CHANNELS),
    lambda d: dict(timestep_r=d.exact(zoo._TIMESTEPS).to(d.dtype),
                   context_latents=d.normal(BATCH, 10, 16)),
    in_channels=24, audio_acoustic_hidden_dim=CHANNELS, encoder_hidden_size=CONTEXT)
add("allegro", "AllegroTransformer3DModel", CLIP, _allegro, attention_head_dim=36,
    cross_attention_dim=36 * HEADS, sample_height=6, sample_width=10, sample_frames=FRAMES)
add("anyflow", "AnyFlowTransformer3DModel", (FRAMES, *LATENT),
    lambda d: _frames(d, "timestep", "r_timestep"))
add("bria", "BriaTransformer2DModel", SEQUENCE, zoo._ids(1))
add("bria_fibo2", "BriaFibo2Transformer2DModel", LATENT, dim=WIDTH, n_layers=2, n_heads=HEADS,
    n_refiner_layers=1, injection_layer_ids=(1,), perceiver_num_layers=1, min_num_gist_tokens=4,
    max_num_gist_tokens=8, gist_step=4, axes_lens=(64, 16, 16))
add("chroma", "ChromaTransformer2DModel", SEQUENCE, zoo._ids(1), approximator_hidden_dim=16,
    approximator_layers=1)
add("chronoedit", "ChronoEditTransformer3DModel", CLIP)
add("cogview4", "CogView4Transformer2DModel", LATENT,
    _sizes("original_size", "target_size", "crop_coords"), rope_axes_dim=(16, 16), condition_dim=8)
add("consisid", "ConsisIDTransformer3DModel", (FRAMES, *LATENT),
    lambda d: dict(image_rotary_emb=zoo._pair_tables(d, FRAMES * PATCHES)),
    use_rotary_positional_embeddings=True, max_text_seq_length=TEXT)
add("easyanimate", "EasyAnimateTransformer3DModel", CLIP, patch_size=2, mmdit_layers=1)
add("flux2", "Flux2Transformer2DModel", SEQUENCE, zoo._ids(1, 1), axes_dims_rope=(8,) * 4)
add("flux3", "Flux3Transformer2DModel", SEQUENCE, zoo._ids(1, 1), axes_dims_rope=(8,) * 4)
add("glm_image", "GlmImageTransformer2DModel", LATENT,
    lambda d: dict(_sizes("target_size", "crop_coords")(d),
                   prior_token_id=d.tokens(BATCH, PATCHES),
                   prior_token_drop=d.exact([False] * BATCH)),
    condition_dim=8, prior_vq_quantizer_codebook_size=zoo.VOCAB)
add("helios", "HeliosTransformer3DModel", CLIP)
add("hunyuan_video15", "HunyuanVideo15Transformer3DModel", CLIP,
    lambda d: dict(encoder_hidden_states_2=d.normal(BATCH, TEXT, CONTEXT),
                   encoder_attention_mask_2=_mask(d), image_embeds=d.normal(BATCH, 2, CONTEXT)),
    text_embed_2_dim=CONTEXT, image_embed_dim=CONTEXT)
add("hunyuanimage", "HunyuanImageTransformer2DModel", LATENT, rope_axes_dim=(16, 16))
add("ideogram4", "Ideogram4Transformer2DModel", (TEXT, CHANNELS),
    lambda d: dict(position_ids=d.tokens(BATCH, TEXT, 3), segment_ids=_mask(d).long(),
                   indicator=d.tokens(BATCH, TEXT) % 2 + 2),
    adaln_dim=16, llm_features_dim=CONTEXT, mrope_section=(6, 5, 5))
add("joyimage", "JoyImageEditTransformer3DModel", CLIP)
add("kandinsky6", "Kandinsky6Transformer3DModel", (FRAMES, 2 * ROWS, 2 * COLS, CHANNELS),
    lambda d: dict(pooled_projections=d.normal(BATCH, CONTEXT),
                   audio_hidden_states=d.normal(BATCH, 9, 20)),
    in_text_dim=CONTEXT, in_text_dim2=CONTEXT, num_text_blocks=1, num_visual_blocks=1,
    visual_cond=False)
add("krea2", "Krea2Transformer2DModel", SEQUENCE,
    lambda d: dict(encoder_hidden_states=d.normal(BATCH, TEXT, 2, CONTEXT),
                   position_ids=d.grid(1, 2, 11)),
    text_hidden_dim=CONTEXT, num_text_layers=2, text_num_attention_heads=2,
    text_num_key_value_heads=2, text_intermediate_size=32, num_layerwise_text_blocks=1,
    num_refiner_text_blocks=1)
add("longcat_audio", "LongCatAudioDiTTransformer", SEQUENCE, dit_dim=WIDTH, dit_depth=2,
    dit_heads=HEADS, dit_text_dim=CONTEXT, latent_dim=CHANNELS)
add("lumina", "LuminaNextDiT2DModel", LATENT,
    lambda d: dict(encoder_mask=_mask(d), image_rotary_emb=(1j * d.angles(8, 8, 16)).exp()),
    num_kv_heads=2, multiple_of=16, cross_attention_dim=CONTEXT)
add("minimax_music3", "MiniMaxMusic3Transformer1DModel", (CHANNELS, TEXT), condition_dim=CONTEXT,
    ff_inner_dim=96, rotary_dim=16)
add("motif_video", "MotifVideoTransformer3DModel", CLIP)
add("nucleusmoe_image", "NucleusMoEImageTransformer2DModel", SEQUENCE,
    lambda d: dict(img_shapes=[(1, ROWS, COLS)] * BATCH), moe_enabled=False)
add("omnigen", "OmniGenTransformer2DModel", LATENT,
    lambda d: dict(input_ids=d.tokens(BATCH, TEXT), input_img_latents=[], input_image_sizes={},
                   attention_mask=d.exact(torch.ones(BATCH, *[TEXT + PATCHES + 1] * 2)),
                   position_ids=d.tokens(BATCH, TEXT + PATCHES + 1)),
    pad_token_id=0, vocab_size=zoo.VOCAB, pos_embed_max_size=8,
    rope_scaling=dict(short_factor=[1.0] * 16, long_factor=[2.0] * 16))
add("ovis_image", "OvisImageTransformer2DModel", SEQUENCE, zoo._ids(1))
add("pan2", "PAN2Transformer3DModel", CLIP)
add("prx", "PRXTransformer2DModel", LATENT, axes_dim=[16, 16])
add("skyreels_v2", "SkyReelsV2Transformer3DModel", CLIP)
add("stable_audio", "StableAudioDiTModel", (CHANNELS, 10),
    lambda d: dict(global_hidden_states=d.normal(BATCH, 1, CONTEXT),
                   rotary_embedding=(d.angles(11, 16).cos(), d.angles(11, 16).sin())),
    num_key_value_attention_heads=2, cross_attention_dim=64, global_states_input_dim=CONTEXT,
    cross_attention_input_dim=CONTEXT)
add("stable_audio3", "StableAudio3DiTModel", (CHANNELS, 10),
    lambda d: dict(global_hidden_states=d.normal(BATCH, CONTEXT)), io_channels=CHANNELS,
    embed_dim=2 * WIDTH, cond_token_dim=CONTEXT, global_cond_dim=CONTEXT, num_memory_tokens=2)
add("wan_vace", "WanVACETransformer3DModel", CLIP,
    lambda d: dict(control_hidden_states=d.normal(BATCH, *CLIP)), vace_layers=[0],
    vace_in_channels=CHANNELS)
# fmt: on
