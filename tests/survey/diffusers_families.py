"""Every model of diffusers, shrunk by the names of its arguments, or as the table below says."""

import inspect
import itertools
import re
from functools import partial

import diffusers
import torch

from support import zoo
from support.zoo import BATCH, CHANNELS, COLS, CONTEXT, FRAMES, HEAD_DIM, HEADS, ROWS, TEXT, WIDTH
from survey.building import Recipe

PATCHES = ROWS * COLS
SEQUENCE, LATENT, CLIP, AXES = zoo._SEQUENCE, zoo._LATENT, zoo._CLIP, zoo._AXES
SIZES = dict(
    zoo._DIT_SIZES, num_single_layers=1, num_refiner_layers=1, num_hidden_layers=1, depth=1,
    axes_dims_rope=AXES, rope_axes_dim=AXES, rope_dim_list=AXES, rope_dim=AXES, axes_dims=AXES,
    head_dim=HEAD_DIM, num_key_value_heads=2, intermediate_size=96, guidance_embeds=False,
    context_in_dim=CONTEXT, model_dim=WIDTH, ff_dim=96, in_visual_dim=CHANNELS, time_dim=16,
    out_visual_dim=CHANNELS, num_visual_blocks=1, num_layers=1,
)  # fmt: skip
DEPTH = re.compile(r"layers|_blocks$|depths$|per_stage$")
WIDE = re.compile(r"block_out_channels$|stage_channels$|^channels$")
STAGED = re.compile(r"block_out_channels$|ch_mult$|dim_mult$|multipl\w+s$|rates$|ratios$|factors$")
BASE = re.compile(
    r"^(ch|channels|(base|mid|hidden|(en|de)coder(_base|_hidden)?|dec|enc)_(channels|dim|size)"
    r"|upsample_initial_channel|latent_dim)$"
)
SAMPLES = [(16, 16), (32, 32), (5, 16, 16), (9, 32, 32), (512,), (4096,), (1, 16, 16), (8,)]
"""What follows the channels: an image, a video or a sound."""
TABLE = {}


def add(name, shape, extra=lambda draw: {}, /, **config):
    """How to call a class whose arguments' names do not tell."""
    TABLE[name] = shape, extra, config


def families():
    with torch.device("meta"):
        cases = [case for case in zoo.CASES.values() if case.library == "diffusers"]
        in_zoo = {type(case._model()).__name__: case for case in cases}
    for name in sorted(dir(diffusers.models)):
        cls = getattr(diffusers.models, name)
        if (
            isinstance(cls, type)
            and issubclass(cls, diffusers.ModelMixin)
            and "forward" in vars(cls)
        ):
            yield name, partial(_models, cls, in_zoo.get(name))


def _models(cls, case):
    recipes = [Recipe(case._model, [case._inputs])] if case else _recipes(cls)
    return [(cls.__name__, recipes)]


def _recipes(cls):
    parameters = inspect.signature(cls.__init__).parameters
    defaults = {name: p.default for name, p in parameters.items() if p.default is not p.empty}
    shape, extra, config = TABLE.get(cls.__name__, (None, lambda draw: {}, {}))
    if "hidden_states" in inspect.signature(cls.forward).parameters and re.search(
        "Transformer|DiT", cls.__name__
    ):
        choices = [{name: size for name, size in SIZES.items() if name in parameters}]
    else:
        choices = [_shrink(defaults, stages) for stages in (2, None)]
    for choice in choices:
        given = defaults | choice | config
        shapes = [(BATCH, *shape)] if shape else _shapes(given)
        inputs = [partial(_inputs, cls, shape, extra) for shape in shapes]
        yield Recipe(partial(cls, **choice | config), inputs)


def _shrink(defaults, stages):
    """Narrows a convolutional model. With `stages`, lists with an entry for each are cut too."""
    lists = {name: x for name, x in defaults.items() if isinstance(x, (list, tuple))}
    count = next((len(x) for name, x in lists.items() if STAGED.search(name)), 0)
    chosen = {}
    for name, value in defaults.items():
        if name in lists:
            if stages and count > stages and abs(len(value) - count) <= 1 and "patch" not in name:
                keep = len(value) - count + stages
                value = value[-keep:] if name.startswith("up_block") else value[:keep]
            if WIDE.search(name):
                value = [32 * (1 + (n > 0)) for n in range(len(value))]
            elif DEPTH.search(name):
                value = [1] * len(value)
            chosen[name] = type(lists[name])(value)
        elif type(value) is int and DEPTH.search(name):
            chosen[name] = min(value, 1)
        elif type(value) is int and BASE.search(name):
            chosen[name] = min(value, 64 if "dec" in name or "initial" in name else 32)
        elif name in ("cross_attention_dim", "encoder_hid_dim") and value:
            chosen[name] = CONTEXT
        elif name.endswith("attention_head_dim") and value:
            chosen[name] = 8 if name == "attention_head_dim" else 16
    return chosen


def _shapes(config):
    """One image at a time is how a VAE is used, and there the strides of size 1 matter."""
    names = ("in_channels", "input_channels", "audio_channels", "num_mels", "latent_channels")
    widths = dict.fromkeys([*(config[n] for n in names if config.get(n)), 3, 1])
    return [(1, width, *rest) for width, rest in itertools.product(widths, SAMPLES)]


def _inputs(cls, shape, extra, draw):
    names, batch = list(inspect.signature(cls.forward).parameters), shape[0]
    usual = {
        names[1]: draw.normal(*shape),
        "encoder_hidden_states": draw.normal(batch, TEXT, CONTEXT),
        "encoder_attention_mask": _mask(draw)[:batch],
        "pooled_projections": draw.normal(batch, CONTEXT),
        "timestep": draw.exact(zoo._TIMESTEPS[:batch]).to(draw.dtype),
        "return_dict": False,
    }
    return {name: x for name, x in usual.items() if name in names} | extra(draw)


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


def _control(shape, extra=lambda draw: {}):
    return lambda draw: dict(extra(draw), controlnet_cond=draw.normal(BATCH, *shape))


# fmt: off
_SANA = dict(num_cross_attention_heads=HEADS, cross_attention_head_dim=HEAD_DIM,
             cross_attention_dim=WIDTH)
_DIT_CONTROL = dict(in_channels=CHANNELS, num_attention_heads=HEADS, attention_head_dim=HEAD_DIM,
                    joint_attention_dim=CONTEXT)
_TWO_STAGES = dict(down_block_types=("DownEncoderBlock2D",) * 2, block_out_channels=(32, 64),
                   up_block_types=("UpDecoderBlock2D",) * 2)

add("AceStepTransformer1DModel", (10, CHANNELS),
    lambda d: dict(timestep_r=d.exact(zoo._TIMESTEPS).to(d.dtype),
                   context_latents=d.normal(BATCH, 10, 16)),
    in_channels=24, audio_acoustic_hidden_dim=CHANNELS, encoder_hidden_size=CONTEXT)
add("AllegroTransformer3DModel", CLIP, _allegro, attention_head_dim=36,
    cross_attention_dim=36 * HEADS, sample_height=6, sample_width=10, sample_frames=FRAMES)
add("AnyFlowTransformer3DModel", (FRAMES, *LATENT),
    lambda d: _frames(d, "timestep", "r_timestep"))
add("BriaTransformer2DModel", SEQUENCE, zoo._ids(1))
add("BriaFibo2Transformer2DModel", LATENT, dim=WIDTH, n_layers=2, n_heads=HEADS,
    n_refiner_layers=1, injection_layer_ids=(1,), perceiver_num_layers=1, min_num_gist_tokens=4,
    max_num_gist_tokens=8, gist_step=4, axes_lens=(64, 16, 16))
add("ChromaTransformer2DModel", SEQUENCE, zoo._ids(1), approximator_hidden_dim=16,
    approximator_layers=1)
add("ChronoEditTransformer3DModel", CLIP)
add("CogView4Transformer2DModel", LATENT,
    _sizes("original_size", "target_size", "crop_coords"), rope_axes_dim=(16, 16), condition_dim=8)
add("ConsisIDTransformer3DModel", (FRAMES, *LATENT),
    lambda d: dict(image_rotary_emb=zoo._pair_tables(d, FRAMES * PATCHES)),
    use_rotary_positional_embeddings=True, max_text_seq_length=TEXT)
add("EasyAnimateTransformer3DModel", CLIP, patch_size=2, mmdit_layers=1)
add("Flux2Transformer2DModel", SEQUENCE, zoo._ids(1, 1), axes_dims_rope=(8,) * 4)
add("Flux3Transformer2DModel", SEQUENCE, zoo._ids(1, 1), axes_dims_rope=(8,) * 4)
add("GlmImageTransformer2DModel", LATENT,
    lambda d: dict(_sizes("target_size", "crop_coords")(d),
                   prior_token_id=d.tokens(BATCH, PATCHES),
                   prior_token_drop=d.exact([False] * BATCH)),
    condition_dim=8, prior_vq_quantizer_codebook_size=zoo.VOCAB)
add("HeliosTransformer3DModel", CLIP)
add("HunyuanVideo15Transformer3DModel", CLIP,
    lambda d: dict(encoder_hidden_states_2=d.normal(BATCH, TEXT, CONTEXT),
                   encoder_attention_mask_2=_mask(d), image_embeds=d.normal(BATCH, 2, CONTEXT)),
    text_embed_2_dim=CONTEXT, image_embed_dim=CONTEXT)
add("HunyuanImageTransformer2DModel", LATENT, rope_axes_dim=(16, 16))
add("Ideogram4Transformer2DModel", (TEXT, CHANNELS),
    lambda d: dict(position_ids=d.tokens(BATCH, TEXT, 3), segment_ids=_mask(d).long(),
                   indicator=d.tokens(BATCH, TEXT) % 2 + 2),
    adaln_dim=16, llm_features_dim=CONTEXT, mrope_section=(6, 5, 5))
add("JoyImageEditTransformer3DModel", CLIP)
add("Kandinsky6Transformer3DModel", (FRAMES, 2 * ROWS, 2 * COLS, CHANNELS),
    lambda d: dict(pooled_projections=d.normal(BATCH, CONTEXT),
                   audio_hidden_states=d.normal(BATCH, 9, 20)),
    in_text_dim=CONTEXT, in_text_dim2=CONTEXT, num_text_blocks=1, num_visual_blocks=1,
    visual_cond=False)
add("Krea2Transformer2DModel", SEQUENCE,
    lambda d: dict(encoder_hidden_states=d.normal(BATCH, TEXT, 2, CONTEXT),
                   position_ids=d.grid(1, 2, 11)),
    text_hidden_dim=CONTEXT, num_text_layers=2, text_num_attention_heads=2,
    text_num_key_value_heads=2, text_intermediate_size=32, num_layerwise_text_blocks=1,
    num_refiner_text_blocks=1)
add("LongCatAudioDiTTransformer", SEQUENCE, dit_dim=WIDTH, dit_depth=2,
    dit_heads=HEADS, dit_text_dim=CONTEXT, latent_dim=CHANNELS)
add("LuminaNextDiT2DModel", LATENT,
    lambda d: dict(encoder_mask=_mask(d), image_rotary_emb=(1j * d.angles(8, 8, 16)).exp()),
    num_kv_heads=2, multiple_of=16, cross_attention_dim=CONTEXT)
add("MiniMaxMusic3Transformer1DModel", (CHANNELS, TEXT), condition_dim=CONTEXT,
    ff_inner_dim=96, rotary_dim=16)
add("MotifVideoTransformer3DModel", CLIP)
add("NucleusMoEImageTransformer2DModel", SEQUENCE,
    lambda d: dict(img_shapes=[(1, ROWS, COLS)] * BATCH), moe_enabled=False)
add("OmniGenTransformer2DModel", LATENT,
    lambda d: dict(input_ids=d.tokens(BATCH, TEXT), input_img_latents=[], input_image_sizes={},
                   attention_mask=d.exact(torch.ones(BATCH, *[TEXT + PATCHES + 1] * 2)),
                   position_ids=d.tokens(BATCH, TEXT + PATCHES + 1)),
    pad_token_id=0, vocab_size=zoo.VOCAB, num_key_value_heads=HEADS, pos_embed_max_size=8,
    rope_scaling=dict(short_factor=[1.0] * 16, long_factor=[2.0] * 16))
add("OvisImageTransformer2DModel", SEQUENCE, zoo._ids(1))
add("PAN2Transformer3DModel", CLIP)
add("PRXTransformer2DModel", LATENT, axes_dim=[16, 16])
add("SkyReelsV2Transformer3DModel", CLIP)
add("StableAudioDiTModel", (CHANNELS, 10),
    lambda d: dict(global_hidden_states=d.normal(BATCH, 1, CONTEXT),
                   rotary_embedding=(d.angles(11, 16).cos(), d.angles(11, 16).sin())),
    num_key_value_attention_heads=2, cross_attention_dim=64, global_states_input_dim=CONTEXT,
    cross_attention_input_dim=CONTEXT)
add("StableAudio3DiTModel", (CHANNELS, 10),
    lambda d: dict(global_hidden_states=d.normal(BATCH, CONTEXT)), io_channels=CHANNELS,
    embed_dim=2 * WIDTH, cond_token_dim=CONTEXT, global_cond_dim=CONTEXT, num_memory_tokens=2)
add("WanVACETransformer3DModel", CLIP,
    lambda d: dict(control_hidden_states=d.normal(BATCH, *CLIP)), vace_layers=[0],
    vace_in_channels=CHANNELS)

add("AuraFlowTransformer2DModel", LATENT, num_mmdit_layers=1, num_single_dit_layers=1,
    caption_projection_dim=WIDTH, pos_embed_max_size=64)
add("BriaFiboTransformer2DModel", SEQUENCE,
    lambda d: dict(zoo._ids(1)(d), text_encoder_layers=list(d.normal(2, BATCH, TEXT, CONTEXT))),
    text_encoder_dim=CONTEXT)
add("CogView3PlusTransformer2DModel", LATENT, _sizes("original_size", "target_size", "crop_coords"),
    condition_dim=8, pos_embed_max_size=8)
add("DiTTransformer2DModel", (CHANNELS, 8, 8), lambda d: dict(class_labels=d.tokens(BATCH)),
    sample_size=8)
add("LatteTransformer3DModel", (CHANNELS, FRAMES, 8, 8),
    lambda d: dict(encoder_attention_mask=None), sample_size=8, patch_size=2,
    video_length=FRAMES, cross_attention_dim=WIDTH, norm_type="ada_norm_single")
add("PixArtTransformer2DModel", LATENT, sample_size=8, cross_attention_dim=WIDTH)
add("PriorTransformer", (CONTEXT,), lambda d: dict(proj_embedding=d.normal(BATCH, CONTEXT)),
    embedding_dim=CONTEXT, num_embeddings=TEXT)
add("SanaTransformer2DModel", LATENT, **_SANA)
add("Transformer2DModel", LATENT, norm_num_groups=4, cross_attention_dim=CONTEXT)
add("DreamLiteTransformer2DModel", LATENT, norm_num_groups=4, cross_attention_dim=CONTEXT)
add("TransformerTemporalModel", LATENT,
    lambda d: dict(num_frames=BATCH, encoder_hidden_states=None), norm_num_groups=4)
add("HunyuanVideoFramepackTransformer3DModel", CLIP,
    lambda d: dict(image_embeds=d.normal(BATCH, 2, CONTEXT), guidance=d.normal(BATCH),
                   indices_latents=d.exact(range(FRAMES)), latents_clean=d.normal(BATCH, *CLIP),
                   indices_latents_clean=d.exact(range(FRAMES)),
                   latents_history_2x=d.normal(BATCH, *CLIP),
                   indices_latents_history_2x=d.exact(range(FRAMES)),
                   latents_history_4x=d.normal(BATCH, *CLIP),
                   indices_latents_history_4x=d.exact(range(FRAMES))),
    guidance_embeds=True, has_clean_x_embedder=True, has_image_proj=True, image_proj_dim=CONTEXT)
add("JoyImageEditPlusTransformer3DModel", (PATCHES, CHANNELS, 1, 2, 2),
    lambda d: dict(shape_list=[[(1, ROWS, COLS)]] * BATCH))
add("Kandinsky6SRTransformer3DModel", (FRAMES, 8, 8, 2 * CHANNELS + 1))
add("MiniMaxMusic3RVQDepthDecoder", (4, WIDTH), hidden_size=WIDTH, intermediate_size=96)
add("QwenImage21Transformer2DModel", SEQUENCE,
    lambda d: dict(img_shapes=[[(1, ROWS, COLS)]] * BATCH, img_mask=~_mask(d)))
add("T5FilmDecoder", (1,),
    lambda d: dict(encodings_and_masks=[(d.normal(BATCH, TEXT, WIDTH), _mask(d))],
                   decoder_input_tokens=d.normal(BATCH, 10, CHANNELS),
                   decoder_noise_time=d.exact(zoo._TIMESTEPS)),
    input_dims=CHANNELS, d_model=WIDTH, num_heads=HEADS, d_kv=HEAD_DIM, d_ff=96)

add("FluxControlNetModel", SEQUENCE, _control(SEQUENCE, zoo._ids(1)), **_DIT_CONTROL,
    num_single_layers=1, pooled_projection_dim=CONTEXT, axes_dims_rope=AXES)
add("QwenImageControlNetModel", SEQUENCE,
    _control(SEQUENCE, lambda d: dict(img_shapes=[[(1, ROWS, COLS)]] * BATCH)), **_DIT_CONTROL,
    axes_dims_rope=AXES)
add("SD3ControlNetModel", LATENT, _control(LATENT), **_DIT_CONTROL, sample_size=16,
    caption_projection_dim=WIDTH, pooled_projection_dim=CONTEXT, pos_embed_max_size=8)
add("SanaControlNetModel", LATENT, _control(LATENT), **_SANA, in_channels=CHANNELS,
    num_attention_heads=HEADS, attention_head_dim=HEAD_DIM, caption_channels=CONTEXT)
add("ControlNetModel", (4, 8, 8), _control((3, 16, 16)))
add("SparseControlNetModel", (4, FRAMES, 8, 8),
    _control((4, FRAMES, 8, 8), lambda d: dict(conditioning_mask=d.normal(BATCH, 1, FRAMES, 8, 8))),
    conditioning_embedding_out_channels=(16,))
add("UNetControlNetXSModel", (4, 8, 8), _control((3, 16, 16)), ctrl_max_norm_num_groups=4)

add("UNetMotionModel", (4, FRAMES, 8, 8),
    lambda d: dict(encoder_hidden_states=d.normal(BATCH * FRAMES, TEXT, CONTEXT)))
add("UNet3DConditionModel", (4, FRAMES, 8, 8))
add("UNet1DModel", (16, 16), in_channels=16, out_channels=16, use_timestep_embedding=True,
    time_embedding_type="positional", down_block_types=("DownResnetBlock1D",) * 2,
    up_block_types=("UpResnetBlock1D",), mid_block_type="MidResTemporalBlock1D",
    out_block_type="OutConv1DBlock", act_fn="mish", block_out_channels=(32, 64))
add("I2VGenXLUNet", (4, FRAMES, 8, 8),
    lambda d: dict(fps=d.tokens(BATCH), image_latents=d.normal(BATCH, 4, FRAMES, 8, 8),
                   image_embeddings=d.normal(BATCH, CONTEXT)))
add("UNetSpatioTemporalConditionModel", (FRAMES, 8, 8, 8),
    lambda d: dict(added_time_ids=d.normal(BATCH, 3)), num_attention_heads=4)
add("StableCascadeUNet", (16, 8, 8),
    lambda d: dict(timestep_ratio=d.exact(zoo._TIMESTEPS), clip_text_pooled=d.normal(BATCH, 1, 8)),
    conditioning_dim=32, num_attention_heads=(4, 4), clip_text_pooled_in_channels=8)
add("AutoencoderKL", None, **_TWO_STAGES)
add("VQModel", None, **_TWO_STAGES)
add("AutoencoderKLHunyuanImage", None, in_channels=3, out_channels=3, latent_channels=4,
    block_out_channels=(32, 64), layers_per_block=1, spatial_compression_ratio=2, sample_size=32)
add("AutoencoderTiny", None, encoder_block_out_channels=(32, 32),
    decoder_block_out_channels=(32, 32))
add("AutoencoderOobleck", (2, 64), channel_multiples=[1, 2], decoder_input_channels=32,
    encoder_hidden_size=64, downsampling_ratios=[2, 4])
add("AutoencoderKLQwenImage21", None, base_dim=16, decoder_base_dim=16, z_dim=4, dim_mult=[1, 1],
    temperal_downsample=[True], latents_mean=[0.0] * 4, latents_std=[1.0] * 4)
add("AutoencoderRAE", None, encoder_hidden_size=64, encoder_patch_size=4, patch_size=4,
    encoder_input_size=16, decoder_num_attention_heads=4, decoder_intermediate_size=96)
add("AutoencoderKLMiniMaxH3Audio", (1, 64), decoder_rates=(4, 2), decoder_kernel_sizes=(8, 4),
    resblock_kernel_sizes=(3,), resblock_dilation_sizes=((1, 3),))
add("LTX2Vocoder", (2, 6, 64), upsample_kernel_sizes=[4], upsample_factors=[2],
    resnet_kernel_sizes=[3], resnet_dilations=[[1, 3]])
add("Kandinsky3UNet", (4, 8, 8), groups=4, time_embedding_dim=16, cross_attention_dim=32)
add("LongCatAudioDiTVae", (1, 64), c_mults=[1, 2], strides=[2, 4], encoder_latent_dim=64)
add("MMAudioVAE", (8192,))
add("AutoencoderKLMiniMaxH3", (3, 22, 8, 8), decoder_num_attention_heads=2,
    temporal_downsample_factors=(2, 2))
add("ReduxImageEncoder", (TEXT, CONTEXT), redux_dim=CONTEXT, txt_in_features=32)
add("Ideogram46Transformer2DModel", *TABLE["Ideogram4Transformer2DModel"][:2],
    **TABLE["Ideogram4Transformer2DModel"][2])
add("WanAnimateTransformer3DModel", (20, FRAMES, 4, 4),
    lambda d: dict(pose_hidden_states=d.normal(BATCH, CHANNELS, FRAMES - 1, 4, 4),
                   face_pixel_values=d.normal(BATCH, 3, 4, 16, 16)),
    in_channels=20, latent_channels=CHANNELS, image_dim=None, motion_encoder_size=16,
    motion_encoder_channel_sizes={"4": 16, "8": 16, "16": 16}, motion_style_dim=8, motion_dim=4,
    motion_encoder_dim=16, face_encoder_hidden_dim=16, inject_face_latents_blocks=1)
# fmt: on
