"""`torch.ops.fuserope.causal_conv1d`: its checks, its launch and its PyTorch reference."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fuserope.compat.dispatch import mark_written
from fuserope.ir.sizes import next_power_of_two
from fuserope.kernels.custom_ops.library import define
from fuserope.kernels.launch.fallback import Fallback
from fuserope.kernels.target import runs_kernels
from fuserope.ops.rows import FLOATS, SCHEMA, Rows, apart_from, expect
from fuserope.ops.specialise import LaunchRequest, launch

WIDTHS = range(2, 9)
ACTIVATIONS = (None, "silu", "swish")
_ENOUGH_PROGRAMS = 16384
_FALLBACK = Fallback()


def _check(
    x: Tensor,
    state: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    rows: Rows,
    dtypes: Collection[torch.dtype] = FLOATS,
) -> None:
    if rows.query_start_loc is not None:
        expect("x", x, ["tokens", "dim"], dtypes, None)
    else:
        expect("x", x, ["rows", "dim", "tokens"][: max(getattr(x, "ndim", 0), 2)], dtypes, None)
    expect("weight", weight, [x.shape[1], "width"], dtypes, x.device)
    expect("bias", bias, [x.shape[1]], dtypes, x.device, optional=True)
    expect("conv_state", state, ["slots", x.shape[1], "columns"], dtypes, x.device)
    width, columns = weight.shape[1], state.shape[2]
    if not WIDTHS[0] <= width <= WIDTHS[-1]:
        raise ValueError(f"weight must have a width of {WIDTHS[0]} to {WIDTHS[-1]}, not {width}")
    drafts = x.shape[2] if x.ndim == 3 and rows.num_accepted_tokens is not None else 1
    if columns < width - 1 or columns < width - 2 + drafts:
        raise ValueError(
            f"conv_state needs {width - 2 + max(drafts, 1)} columns, but has {columns}"
        )
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation must be one of {ACTIVATIONS}, not {activation!r}")
    rows.check(x.shape[0], "conv_state", state)


def _by_row(x: Tensor, rows: Rows) -> Tensor:
    """As `[rows, dim, tokens]`. Packed tokens are one row."""
    if rows.query_start_loc is not None:
        return x.t()[None]
    return x if x.ndim == 3 else x[..., None]


def causal_conv1d_reference(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    **metadata: Any,
) -> Tensor:
    """`causal_conv1d` in plain PyTorch. It also takes float64, and it waits for the device."""
    rows = Rows(**metadata)
    _check(x, conv_state, weight, bias, activation, rows, (*FLOATS, torch.float64))
    x, weight, bias = apart_from(conv_state, (x, weight, bias))
    return _reference(x, torch.empty_like(x), conv_state, weight, bias, activation, rows)


def _reference(
    x: Tensor,
    out: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    rows: Rows,
) -> Tensor:
    out.zero_()
    sources, results = _by_row(x, rows), _by_row(out, rows)
    wide, width = torch.promote_types(x.dtype, torch.float32), weight.shape[1]
    speculative = rows.num_accepted_tokens is not None
    for row in rows.on_host(len(sources), sources.shape[2], len(conv_state)):
        too_long = max(row.accepted, row.length) + width - 2 > conv_state.shape[2]
        if row.slots[0] is None or (speculative and too_long):
            continue
        state = conv_state[row.slots[0]]
        place = row.number if rows.query_start_loc is None else 0
        tokens = slice(row.start, row.start + row.length)
        history = state.narrow(1, row.accepted - 1, width - 1).to(wide)
        history = history if row.has_state else torch.zeros_like(history)
        window = torch.cat([history, sources[place, :, tokens].to(wide)], 1)
        total = window.new_zeros(()) if bias is None else bias.to(wide)[:, None]
        for tap in range(width):
            total = total + weight[:, tap, None].to(wide) * window.narrow(1, tap, row.length)
        results[place, :, tokens] = F.silu(total) if activation else total
        kept = window[:, 1 if speculative else row.length :]
        state[:, : kept.shape[1]] = kept
    return out


def request(
    x: Tensor,
    out: Tensor,
    state: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    rows: Rows,
) -> LaunchRequest:
    from fuserope.ops.handwritten import causal_conv1d

    x, out = _by_row(x, rows), _by_row(out, rows)
    (batch, channels, tokens), width = x.shape, weight.shape[1]
    packed = rows.query_start_loc is not None
    # A program with 16 tokens spans the history, so that the next one needs no state.
    long = tokens > 4 * (rows.count(batch) if packed else 1)
    block = min(next_power_of_two(channels), 128 if long else 256)
    programs = rows.programs(batch) * -(-channels // block)
    splits = min(-(-tokens // 16), -(-_ENOUGH_PROGRAMS // programs)) if long else 1
    arguments: list[Any] = []
    for tensor in (x, out):
        arguments += [tensor, 0 if packed else tensor.stride(0), *tensor.stride()[1:]]
    arguments += [state, *state.stride(), weight, *weight.stride()]
    arguments += [bias, 0 if bias is None else bias.stride(0), channels, state.shape[2], splits]
    arguments += rows.arguments(batch, tokens, len(state))
    constants = {
        "WIDTH": width,
        "SILU": activation is not None,
        "TOKENS": 16 if long else 1,
        "CHANNELS": block,
        "HISTORY": next_power_of_two(width - 1),
        "WHOLE_BLOCKS": channels % block == 0,
    }
    return LaunchRequest(causal_conv1d, programs * splits, arguments, constants, 4)


def _fake(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    *metadata: Any,
) -> Tensor:
    _check(x, conv_state, weight, bias, activation, Rows(*metadata))
    return _new_output(x)


def _new_output(x: Tensor) -> Tensor:
    """Channels are innermost, whatever the strides of `x`."""
    return x.new_empty(x.shape) if x.ndim == 2 else x.new_empty(x.mT.shape).mT


def _run(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    *metadata: Any,
) -> Tensor:
    out = _fake(x, conv_state, weight, bias, activation, *metadata)
    x, weight, bias, *rest = apart_from(conv_state, (x, weight, bias, *metadata))
    arguments = x, out, conv_state, weight, bias, activation, Rows(*rest)
    if not (runs_kernels(x.device) and out.numel()):
        return _reference(*arguments)
    mark_written([conv_state])
    _FALLBACK.run(lambda *given: launch(request(*given)), _reference, *arguments)
    return out


OP = define(
    "causal_conv1d",
    "(Tensor x, Tensor(a!) conv_state, Tensor weight, Tensor? bias=None, str? activation=None, "
    f"{SCHEMA}) -> Tensor",
    _run,
    _fake,
)
