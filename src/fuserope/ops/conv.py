"""`torch.ops.fuserope.causal_conv1d`: its checks, its launch and its PyTorch reference."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fuserope.ir.sizes import next_power_of_two
from fuserope.kernels.launch.specialise import LaunchRequest
from fuserope.ops.rows import FLOATS, Rows, define_op, expect, unalias_from_state

WIDTHS = range(2, 9)
ACTIVATIONS = (None, "silu", "swish")
_ENOUGH_PROGRAMS = 16384


class Arguments(NamedTuple):
    x: Tensor
    state: Tensor
    weight: Tensor
    bias: Tensor | None = None
    activation: str | None = None

    def new_output(self) -> Tensor:
        """Allocate the result, with the channels innermost whatever the strides of `x`."""
        x = self.x
        return x.new_empty(x.shape) if x.ndim == 2 else x.new_empty(x.mT.shape).mT


def _check(given: Arguments, rows: Rows, dtypes: Collection[torch.dtype] = FLOATS) -> None:
    x, state, weight, bias, activation = given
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
    """`x` as `[rows, dim, tokens]`. Packed tokens are one row."""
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
    given, rows = Arguments(x, conv_state, weight, bias, activation), Rows(**metadata)
    _check(given, rows, (*FLOATS, torch.float64))
    return _reference(*unalias_from_state(given, rows), torch.empty_like(x))


def _reference(given: Arguments, rows: Rows, out: Tensor) -> Tensor:
    x, conv_state, weight, bias, activation = given
    out.zero_()
    sources, results = _by_row(x, rows), _by_row(out, rows)
    math, width = torch.promote_types(x.dtype, torch.float32), weight.shape[1]
    speculative = rows.num_accepted_tokens is not None
    for row in rows.on_host(len(sources), sources.shape[2], len(conv_state)):
        too_long = max(row.accepted, row.length) + width - 2 > conv_state.shape[2]
        if row.slots[0] is None or (speculative and too_long):
            continue
        state = conv_state[row.slots[0]]
        place = row.number if rows.query_start_loc is None else 0
        tokens = slice(row.start, row.start + row.length)
        history = state.narrow(1, row.accepted - 1, width - 1).to(math)
        history = history if row.has_state else torch.zeros_like(history)
        window = torch.cat([history, sources[place, :, tokens].to(math)], 1)
        total = window.new_zeros(()) if bias is None else bias.to(math)[:, None]
        for tap in range(width):
            total = total + weight[:, tap, None].to(math) * window.narrow(1, tap, row.length)
        results[place, :, tokens] = F.silu(total) if activation else total
        kept = window[:, 1 if speculative else row.length :]
        state[:, : kept.shape[1]] = kept
    return out


def request(given: Arguments, rows: Rows, out: Tensor) -> LaunchRequest:
    from fuserope.ops.handwritten import causal_conv1d

    x, state, weight, bias, activation = given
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


_PARAMETERS = (
    "Tensor x, Tensor(a!) conv_state, Tensor weight, Tensor? bias=None, str? activation=None"
)
OP = define_op("causal_conv1d", _PARAMETERS, Arguments, _check, request, _reference)
