"""Decode steps in plain PyTorch, in many spellings. Each writes its last argument in place."""

import torch
import torch.nn.functional as F

from support.decode_ops import randn


def delta_inputs(device, batch=2, heads=4, keys=16, values=24, dtype=torch.float32, groups=1):
    """q, k, v, gate, beta and state."""
    q, k = (randn(batch, heads // groups, keys, device=device, dtype=dtype) / 4 for _ in range(2))
    v = randn(batch, heads, values, device=device, dtype=dtype)
    gate, beta = (
        -randn(batch, heads, device=device).abs(),
        randn(batch, heads, device=device, dtype=dtype),
    )
    return q, k, v, gate, beta, randn(batch, heads, keys, values, device=device)


def recur(q, k, v, gate, beta, state):
    q, k, v = q.float(), k.float(), v.float()
    state = state * gate.exp()[..., None, None]
    delta = (v - (state * k[..., None]).sum(-2)) * beta.sigmoid()[..., None]
    state = state + k[..., None] * delta[..., None, :]
    return (state * q[..., None]).sum(-2), state


def plain(q, k, v, gate, beta, state):
    out, new = recur(q, k, v, gate, beta, state)
    state.copy_(new)
    return out.to(v.dtype)


def normed(q, k, v, gate, beta, state):
    """With grouped heads, L2 norms, a scale and a softplus gate."""
    q, k = (x.repeat_interleave(v.shape[1] // x.shape[1], 1).float() for x in (q, k))
    q, k = (x * torch.rsqrt((x * x).sum(-1, keepdim=True) + 1e-6) for x in (q, k))
    return plain(q / q.shape[-1] ** 0.5, k, v, -F.softplus(gate + 1), beta, state)


def library_norm(q, k, v, gate, beta, state):
    return plain(F.normalize(q, dim=-1), F.normalize(k, dim=-1), v, gate, beta, state)


def einsum(q, k, v, gate, beta, state):
    new = state * gate.exp()[..., None, None]
    delta = beta[..., None] * (v - torch.einsum("bhk,bhkv->bhv", k, new))
    new = new + torch.einsum("bhk,bhv->bhkv", k, delta)
    state[:] = new
    return torch.einsum("bhkv,bhk->bhv", new, q)


def matmul(q, k, v, gate, beta, state):
    new = torch.exp(gate)[:, :, None, None] * state
    error = v.unsqueeze(2) - k.unsqueeze(2) @ new
    new = new + (k * beta.unsqueeze(-1)).unsqueeze(-1) @ error
    state.copy_(new)
    return q.unsqueeze(2) @ new


def in_place(q, k, v, gate, beta, state):
    state.mul_(gate.exp()[..., None, None])
    delta = v - (state * k[..., None]).sum(-2)
    delta *= beta[..., None]
    state += k[..., None] * delta[..., None, :]
    return (state * q[..., None]).sum(-2)


def addcmul(q, k, v, gate, beta, state):
    delta = (v - (state * k[..., None]).sum(-2)) * beta[..., None]
    state.addcmul_(k[..., None], delta[..., None, :])
    return (state * q[..., None]).sum(-2)


def values_first(q, k, v, gate, beta, state):
    matrix = state.mT * gate.exp()[..., None, None]
    delta = (v - (matrix * k[:, :, None]).sum(-1)) * beta[..., None]
    matrix = matrix + delta[..., None] * k[:, :, None]
    state.copy_(matrix.mT)
    return (matrix * q[:, :, None]).sum(-1)


def gate_per_key(q, k, v, gate, beta, state):
    return plain(q, k, v, gate, beta, state.mul_(k.sigmoid()[..., None]))


def wrong_sign_and_order(q, k, v, gate, beta, state):
    """No delta rule, so only computing it as written gives its result."""
    delta = (v + (state * q[..., None]).sum(-2)) * (1 - beta[..., None])
    new = (state - k[..., None] * delta[..., None, :]) * gate[..., None, None]
    out = (state * k[..., None]).sum(-2)
    state.copy_(new)
    return out


def drafts(q, k, v, gate, beta, state):
    out, new = v.new_zeros(len(v), 3, *v.shape[1:]), state
    for token in range(3):
        out[:, token], new = recur(q * token, k, v + token, gate, beta, new)
    state.copy_(new)
    return out


def gated_norm(q, k, v, gate, beta, state):
    """With the norm that follows the recurrence in a hybrid model, and its gate."""
    out = normed(q, k, v, gate, beta, state).flatten(0, 1).float()
    out = out * torch.rsqrt(out.pow(2).mean(-1, keepdim=True) + 1e-6)
    return (out.to(v.dtype) * F.silu(v.flatten(0, 1).float())).to(v.dtype)


DELTA_STEPS = [
    plain,
    normed,
    library_norm,
    einsum,
    matmul,
    in_place,
    addcmul,
    values_first,
    gate_per_key,
    wrong_sign_and_order,
    drafts,
    gated_norm,
]


def conv_inputs(device, batch=2, channels=40, columns=4, tokens=1, dtype=torch.float32):
    """x, a weight of width 4, bias and state."""
    shapes = (batch, tokens, channels), (channels, 4), (channels,), (batch, channels, columns)
    x, *rest = (randn(*shape, device=device, dtype=dtype) for shape in shapes)
    return x.mT, *rest


def concatenated(x, weight, bias, state, **options):
    window = torch.cat([state, x], -1)
    state.copy_(window[:, :, -state.shape[-1] :])
    out = F.conv1d(window, weight.unsqueeze(1), bias, groups=x.shape[1], **options)
    return F.silu(out[:, :, -x.shape[-1] :])


def dilated(x, weight, bias, state):
    return concatenated(x, weight[:, :2], None, state, dilation=3)


def rolled(x, weight, bias, state):
    state.copy_(torch.roll(state, -1, -1))
    state[:, :, -1] = x[:, :, 0]
    return F.silu((state * weight).sum(-1) + bias)


def shifted(x, weight, bias, state):
    state.copy_(torch.cat([state[..., 1:], x], -1))
    return F.conv1d(state, weight[:, None], bias, groups=x.shape[1])


def stored_afterwards(x, weight, bias, state):
    out = F.conv1d(torch.cat([state[..., 1:], x], -1), weight[:, None], groups=x.shape[1])
    state.copy_(torch.cat([x, state[..., :-1]], -1))
    return out


CONV_STEPS = [concatenated, dilated, rolled, shifted, stored_afterwards]
