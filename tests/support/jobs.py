"""What losses and convolutional nets do between their products. Each case makes its own inputs."""

import torch
import torch.nn.functional as F


def rand(*shape):
    return 2 * torch.randn(shape) + 0.3


def placed(tensors, dtype, device):
    return [x.to(device, dtype if x.is_floating_point() else x.dtype) for x in tensors]


def row_inputs(rows, width, dtype, device):
    """Scores, a second tensor like them, a mask with whole hidden stretches, and classes."""
    mask = torch.arange(width) > torch.randint(width, (rows, 1))
    tensors = rand(rows, width), rand(rows, width), mask, torch.randint(width, (rows,))
    return placed(tensors, dtype, device)


def _attention(x, y, mask, classes):
    scores = (x * 0.25 + y).masked_fill(mask, -torch.inf)
    return scores.softmax(-1, dtype=torch.float32).to(x.dtype)


def _log_probs(x, y, mask, classes):
    capped = torch.tanh(x.float() / 30) * 30
    return (capped / 0.7).log_softmax(-1).gather(-1, classes[:, None])


def _entropy(x, y, mask, classes):
    logs = x.float().log_softmax(-1)
    return -(logs.exp() * logs).sum(-1)


def _softmax_slope(x, y, mask, classes):
    return torch._softmax_backward_data(x * 2, y, -1, x.dtype)


def _log_softmax_slope(x, y, mask, classes):
    return torch._log_softmax_backward_data(x * 2, y, -1, x.dtype)


ROWS = {
    "attention": _attention,
    "softmax": lambda x, y, *_: (x + y).softmax(-1),
    "log_softmax": lambda x, y, *_: (x - y).log_softmax(-1),
    "log_probs": _log_probs,
    "entropy": _entropy,
    "logsumexp": lambda x, y, mask, classes: x.gather(1, classes[:, None])[:, 0] - x.logsumexp(1),
    "amax": lambda x, y, mask, _: (x * mask).clamp(max=0).amax(-1),
    "max": lambda x, y, *_: tuple((x + y).max(-1)),
    "mean loss": lambda x, y, mask, classes: F.cross_entropy(x.float(), classes, ignore_index=1),
    "summed loss": lambda x, y, mask, classes: F.cross_entropy(x * 2, classes, reduction="sum"),
    "token losses": lambda x, y, mask, classes: F.cross_entropy(x, classes, reduction="none"),
    "softmax slope": _softmax_slope,
    "log_softmax slope": _log_softmax_slope,
}


def image_inputs(shape, dtype, device, last=False):
    """Two images, a weight and a bias."""
    images = (
        rand(*shape).movedim(1, -1).contiguous().movedim(-1, 1) if last else rand(*shape)
        for _ in range(2)
    )
    return placed([*images, rand(shape[1]), rand(shape[1])], dtype, device)


def channels(vector, like):
    return vector.view(-1, *(1 for _ in like.shape[2:]))


def _to_last(x):
    return x.movedim(1, -1).contiguous()


def _channel_layer_norm(x, y, w, b):
    centred = x - x.mean(1, keepdim=True)
    return centred / torch.sqrt(x.var(1, keepdim=True) + 1e-6) * channels(w, x)


IMAGES = {
    "group norm": lambda x, y, w, b: F.silu(F.group_norm(x, 4, w, b, 1e-6)),
    "bare group norm": lambda x, y, w, b: F.group_norm(x, 2) + y,
    "group norm of a sum": lambda x, y, w, b: _to_last(F.group_norm(x + channels(b, x), 4, w, b)),
    "instance norm": lambda x, y, w, b: F.instance_norm(x).relu(),
    "batch norm": lambda x, y, w, b: (F.batch_norm(x, b, w * w, w, b) + y).relu(),
    "channel rms": lambda x, y, w, b: F.silu(F.normalize(x, dim=1) * 4 * channels(w, x)),
    "channel layer norm": _channel_layer_norm,
    "upsampling": lambda x, y, w, b: _to_last(F.interpolate(x + y, scale_factor=2.0)),
    "padding": lambda x, y, w, b: _to_last(F.pad(F.hardswish(x) + y, (0, 1, 0, 1))),
}


def pooled(x, y, w, b):
    return F.max_pool2d(F.batch_norm(x, b, w * w, w, b).relu(), 3, 2, 1)
