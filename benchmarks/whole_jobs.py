"""What users run besides transformer blocks: losses, VAEs, convolutional nets and encoders."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks import models
from benchmarks.networks import build, language_model, rand
from benchmarks.timing import compile_as, deterministic

VOCABULARY = 151936
LAST = dict(memory_format=torch.channels_last)


def text(batch, length, padded=True):
    tokens = torch.randint(1, 1024, (batch, length))
    ends = length - torch.arange(batch)[:, None] % 7 * padded
    return dict(input_ids=tokens, attention_mask=(torch.arange(length) < ends).long())


def qwen3(layers, attention="sdpa"):
    network = language_model("qwen3", layers, 1024, 3072, 16)
    network.set_attn_implementation(attention)
    return network


class Scored(nn.Module):
    """A language model whose float32 logits go to `score`, with its tokens."""

    def __init__(self, layers, score):
        super().__init__()
        self.body, self.score = qwen3(layers), score
        self.head = nn.Linear(1024, VOCABULARY, bias=False)

    def forward(self, input_ids, attention_mask=None):
        hidden = self.body(input_ids, attention_mask, use_cache=False)[0]
        return (self.score(self.head(hidden).float(), input_ids),)


def _token_log_probs(logits, tokens):
    return (logits[:, :-1] / 0.7).log_softmax(-1).gather(-1, tokens[:, 1:, None])


def log_probs():
    """The log-probability of each token, as in RL."""
    return Scored(4, _token_log_probs), text(4, 1024)


def qwen3_loss():
    def loss(logits, tokens):
        labels = F.pad(tokens[:, 1:], (0, 1), value=-100)
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten())[None]

    return Scored(8, loss), text(2, 1024)


def written_attention():
    return qwen3(2, "eager"), text(1, 2048, False) | dict(use_cache=False)


def flex_attention():
    return qwen3(2, "flex_attention"), text(1, 4096, False) | dict(use_cache=False)


def vae():
    """Flux's, decoding one image of 1024 by 1024."""
    from diffusers.models.autoencoders.vae import Decoder

    network = Decoder(16, 3, ("UpDecoderBlock2D",) * 4, (128, 256, 512, 512))
    return network, dict(sample=rand(1, 16, 128, 128))


def _unet_inputs(batch, side, width):
    return dict(
        sample=rand(batch, 4, side, side),
        timestep=torch.full((batch,), 500),
        encoder_hidden_states=rand(batch, 77, width),
        return_dict=False,
    )


def sdxl_unet():
    """With one transformer layer in each block."""
    from diffusers import UNet2DConditionModel

    network = UNet2DConditionModel(
        block_out_channels=(320, 640, 1280),
        attention_head_dim=(5, 10, 20),
        down_block_types=("DownBlock2D", *["CrossAttnDownBlock2D"] * 2),
        up_block_types=(*["CrossAttnUpBlock2D"] * 2, "UpBlock2D"),
        cross_attention_dim=2048,
        use_linear_projection=True,
    )
    return network, _unet_inputs(2, 128, 2048)


def bert():
    from transformers import BertConfig, BertModel

    return BertModel(BertConfig()), text(64, 256)


def _timm(name, batch):
    import timm

    return timm.create_model(name).to(**LAST), dict(x=rand(batch, 3, 224, 224).to(**LAST))


def resnet50():
    return _timm("resnet50", 128)


def video_vae():
    """Wan's decoder, for three frames of 480 by 480 before its upsampling in time."""
    from diffusers.models.autoencoders.autoencoder_kl_wan import WanDecoder3d

    return WanDecoder3d(96, 16), dict(x=rand(1, 16, 3, 60, 60))


def sd15_unet():
    """With one layer in each block."""
    from diffusers import UNet2DConditionModel

    network = UNet2DConditionModel(cross_attention_dim=768, layers_per_block=1)
    return network, _unet_inputs(8, 64, 768)


def convnext():
    return _timm("convnext_tiny", 128)


def mobilenet():
    return _timm("mobilenetv3_large_100", 256)


def whisper_encoder():
    """At the widths of Whisper large."""
    from transformers.models.whisper.modeling_whisper import WhisperConfig, WhisperEncoder

    sizes = dict(d_model=1280, encoder_attention_heads=20, encoder_ffn_dim=5120, encoder_layers=4)
    config = WhisperConfig(**sizes, attn_implementation="sdpa")
    return WhisperEncoder(config), dict(input_features=rand(8, 80, 3000))


def t5_encoder():
    """At the widths of T5-XXL, as Flux calls it."""
    from transformers import T5Config, T5EncoderModel

    sizes = dict(d_model=4096, d_ff=10240, num_heads=64, num_layers=4)
    config = T5Config(**sizes, feed_forward_proj="gated-gelu")
    return T5EncoderModel(config), dict(input_ids=text(4, 512)["input_ids"])


def dpo_loss():
    def loss(logits, tokens):
        chosen, rejected = _token_log_probs(logits, tokens)[..., 0].sum(-1).chunk(2)
        return -F.logsigmoid(0.1 * (chosen - rejected))

    return Scored(4, loss), text(8, 512)


MAIN = (
    *(vae, sdxl_unet, resnet50, bert),
    *(log_probs, qwen3_loss, written_attention, flex_attention),
)
OTHERS = video_vae, sd15_unet, convnext, mobilenet, whisper_encoder, t5_encoder, dpo_loss


MODELS = {make.__name__: make for make in (*MAIN, *OTHERS)}
CONTENDERS = "eager", "inductor", "fuserope"


def training_step(name):
    """Forward and backward, with deterministic algorithms so that eager repeats its bits."""
    deterministic()
    network, inputs = build(name, models=MODELS)
    weights = list(network.requires_grad_(True).parameters())

    def step(run):
        with torch.enable_grad():
            loss = run(inputs["input_ids"])[0].square().sum()
        return torch.autograd.grad(loss, weights)

    calls = {x: partial(step, compile_as(x, network)) for x in CONTENDERS}
    yield from models.compare(f"{name}, training", calls, calls["eager"](), repeats=2)


def jobs(makers=MAIN):
    forward = [partial(models.measure, make.__name__, CONTENDERS, models=MODELS) for make in makers]
    return forward + [partial(training_step, "qwen3_loss")] * (qwen3_loss in makers)
