"""Decode steps of linear-attention layers, as ops that a CUDA graph can capture.

Both update a pool of states in place, take all metadata as device tensors, and never synchronise.
A *row* is one sequence of the batch. docs/decode.md has the layouts and the full rules.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from fuserope.compat.autograd import in_dual_level
from fuserope.ops import conv, delta

__all__ = [
    "causal_conv1d",
    "causal_conv1d_reference",
    "gated_delta_rule",
    "gated_delta_rule_reference",
]

causal_conv1d_reference = conv.causal_conv1d_reference
gated_delta_rule_reference = delta.gated_delta_rule_reference


def causal_conv1d(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    *,
    query_start_loc: Tensor | None = None,
    cache_indices: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    pad_slot_id: int = -1,
) -> Tensor:
    """Depthwise causal convolution that continues from, and updates, each row's stored inputs.

    Args:
        x: `[rows, dim]` or `[rows, dim, tokens]`; with `query_start_loc`, `[all tokens, dim]`.
        conv_state: `[slots, dim, columns]`, whose first `width - 1` columns are the history.
        weight: `[dim, width]`, with a width of 2 to 8.
        bias: `[dim]`.
        activation: None, `"silu"` or its other name `"swish"`.
        query_start_loc: `[rows + 1]`: where each row's tokens start, and where the last one's end.
        cache_indices: `[rows]`: each row's slot. By default row `i` has slot `i`.
        has_initial_state: `[rows]`: where false, the row starts from zeros.
        num_accepted_tokens: `[rows]`: for speculative decoding, how many tokens of the last call
            were accepted. The history is then read from column `accepted - 1`, and stored without
            its oldest entry, followed by all new tokens.
        pad_slot_id: The slot that marks a row as padding. Its output is zeros.

    Returns:
        A new tensor with the shape and dtype of `x`.
    """
    _refuse_gradients(x=x, conv_state=conv_state, weight=weight, bias=bias)
    rows = query_start_loc, cache_indices, has_initial_state, num_accepted_tokens, pad_slot_id
    return conv.OP(x, conv_state, weight, bias, activation, *rows)  # type: ignore[no-any-return]


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor,
    *,
    scale: float | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    state_v_first: bool = False,
    query_start_loc: Tensor | None = None,
    cache_indices: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    pad_slot_id: int = -1,
) -> Tensor:
    """For each token and value head, in float32, with `M` the head's K×V state:

        M = exp(g) * M;  d = beta * (v - M.T @ k);  M = M + outer(k, d);  out = M.T @ (scale * q)

    Args:
        q, k: `[rows, tokens, heads, K]`; with `query_start_loc`, `[1, all tokens, heads, K]`.
        v: `[rows, tokens, value heads, V]`. Neighbouring value heads share one head of q and k.
        g, beta: `[rows, tokens, value heads]`: the logarithm of the decay, and the step size.
        initial_state: `[slots, value heads, K, V]`, updated in place.
        scale: By default `K ** -0.5`.
        use_qk_l2norm_in_kernel: Multiply q and k by `rsqrt(sum of squares + 1e-6)` first.
        state_v_first: The state is `[slots, value heads, V, K]`.
        query_start_loc: `[rows + 1]`: where each row's tokens start, and where the last one's end.
        cache_indices: `[rows]`: each row's slot; by default row `i` has slot `i`. Or
            `[rows, snapshots]`: the state after a row's token `t` goes to its slot number `t`.
        has_initial_state: `[rows]`: where false, the row starts from zeros.
        num_accepted_tokens: `[rows]`: for speculative decoding, how many tokens of the last call
            were accepted. The row then starts from its slot number `accepted - 1`.
        pad_slot_id: The slot that marks a row as padding. Its output is zeros.

    Returns:
        A new tensor with the shape and dtype of `v`.
    """
    _refuse_gradients(q=q, k=k, v=v, g=g, beta=beta, initial_state=initial_state)
    options = scale, use_qk_l2norm_in_kernel, state_v_first
    rows = query_start_loc, cache_indices, has_initial_state, num_accepted_tokens, pad_slot_id
    return delta.OP(q, k, v, g, beta, initial_state, *options, *rows)  # type: ignore[no-any-return]


def _refuse_gradients(**tensors: Tensor | None) -> None:
    if in_dual_level():
        for name, tensor in tensors.items():
            if isinstance(tensor, Tensor) and unpack_dual(tensor).tangent is not None:
                raise RuntimeError(f"{name} has a tangent, but this op has no forward-mode AD")
    if torch.is_grad_enabled():
        for name, tensor in tensors.items():
            if getattr(tensor, "requires_grad", False):
                raise RuntimeError(
                    f"{name} requires a gradient, but this op has no backward pass: "
                    "call it under torch.no_grad() or torch.inference_mode()"
                )
