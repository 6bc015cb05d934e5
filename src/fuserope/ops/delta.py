"""`torch.ops.fuserope.gated_delta_rule`: its checks, its launch and its PyTorch reference."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fuserope.ir.plan import MAX_KEYS
from fuserope.ir.sizes import Hints, next_power_of_two
from fuserope.kernels.launch.specialise import LaunchRequest
from fuserope.kernels.schedule.steps import state_tile
from fuserope.ops.rows import FLOATS, Rows, define_op, expect, unalias_from_state

_EPSILON = 1e-6


class Arguments(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    beta: Tensor
    state: Tensor
    scale: float | None = None
    use_qk_l2norm_in_kernel: bool = False
    state_v_first: bool = False

    @property
    def pool(self) -> Tensor:
        """The state as `[slots, heads, K, V]`."""
        return self.state.mT if self.state_v_first else self.state

    @property
    def factor(self) -> float:
        return float(self.q.shape[3] ** -0.5 if self.scale is None else self.scale)

    def new_output(self) -> Tensor:
        return self.v.new_empty(self.v.shape)


def _keeps_snapshots(rows: Rows) -> bool:
    return getattr(rows.cache_indices, "ndim", 0) == 2


def _check(given: Arguments, rows: Rows, dtypes: Collection[torch.dtype] = FLOATS) -> None:
    q, k, v, g, beta, state = given[:6]
    lead = "rows" if rows.query_start_loc is None else 1
    expect("q", q, [lead, "tokens", "heads", "K"], dtypes, None)
    batch, tokens, heads, keys = q.shape
    if not (heads > 0 and 0 < keys <= MAX_KEYS):
        raise ValueError(
            f"q must have heads of 1 to {MAX_KEYS} channels, not shape {list(q.shape)}"
        )
    expect("k", k, q.shape, dtypes, q.device)
    expect("v", v, [batch, tokens, "value heads", "V"], dtypes, q.device)
    if v.shape[2] % heads:
        raise ValueError(f"v must have a multiple of q's {heads} heads, not {v.shape[2]}")
    expect("g", g, v.shape[:3], dtypes, q.device)
    expect("beta", beta, v.shape[:3], dtypes, q.device)
    matrix = [v.shape[3], keys] if given.state_v_first else [keys, v.shape[3]]
    expect("initial_state", state, ["slots", v.shape[2], *matrix], dtypes, q.device)
    if rows.num_accepted_tokens is not None and not _keeps_snapshots(rows):
        raise ValueError("num_accepted_tokens needs cache_indices of shape [rows, snapshots]")
    rows.check(batch, "initial_state", state, _keeps_snapshots(rows))
    indices = rows.cache_indices
    if indices is not None and indices.ndim == 2 and lead == "rows" and indices.shape[1] < tokens:
        raise ValueError(
            f"cache_indices needs a slot for each of {tokens} tokens, but has {indices.shape[1]}"
        )


def gated_delta_rule_reference(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, initial_state: Tensor, **options: Any
) -> Tensor:
    """`gated_delta_rule` in plain PyTorch. It also takes float64, and it waits for the device."""
    rows = Rows(**{name: options.pop(name) for name in Rows._fields if name in options})
    given = Arguments(q, k, v, g, beta, initial_state, **options)
    _check(given, rows, (*FLOATS, torch.float64))
    return _reference(*unalias_from_state(given, rows), given.new_output())


def _reference(given: Arguments, rows: Rows, out: Tensor) -> Tensor:
    pool, out = given.pool, out.zero_()
    math = torch.promote_types(pool.dtype, torch.promote_types(out.dtype, torch.float32))
    q, k, v, g, beta = (x.to(math) for x in given[:5])
    if given.use_qk_l2norm_in_kernel:
        q, k = (x * torch.rsqrt((x * x).sum(-1, keepdim=True) + _EPSILON) for x in (q, k))
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q * given.factor, k))
    snapshots = _keeps_snapshots(rows)
    for row in rows.on_host(len(q), q.shape[1], len(pool)):
        if snapshots and max(row.accepted, row.length) > len(row.slots):
            continue
        if (slot := row.slots[row.accepted - 1]) is None:
            continue
        matrix = pool[slot].to(math) if row.has_state else torch.zeros_like(pool[slot], dtype=math)
        for token in range(row.length):
            at = row.number if rows.query_start_loc is None else 0, row.start + token
            matrix = matrix * g[at].exp()[:, None, None]
            delta = (v[at] - (matrix * k[at][..., None]).sum(1)) * beta[at][:, None]
            matrix = matrix + k[at][..., None] * delta[:, None]
            out[at] = (matrix * q[at][..., None]).sum(1)
            if snapshots:
                matrix = matrix.to(pool.dtype).to(math)
                if (target := row.slots[token]) is not None:
                    pool[target] = matrix
        if not snapshots:
            pool[slot] = matrix
    return out


def request(given: Arguments, rows: Rows, out: Tensor) -> LaunchRequest:
    from fuserope.ops.handwritten import gated_delta_rule

    (batch, tokens, heads, values), keys, pool = out.shape, given.q.shape[3], given.pool
    packed, indices = rows.query_start_loc is not None, rows.cache_indices
    arguments: list[Any] = []
    for tensor in given[:5]:
        arguments += [tensor, 0 if packed else tensor.stride(0), *tensor.stride()[1:]]
    arguments += [out, 0 if packed else out.stride(0), pool, *pool.stride()[:2], given.factor]
    snapshots = _keeps_snapshots(rows)
    arguments += [indices.shape[1], indices.stride(1)] if snapshots else [1, 0]  # type: ignore[union-attr]
    arguments += rows.arguments(batch, tokens, len(pool))
    width, warps = state_tile(rows.count(batch) * heads, keys, values, Hints(()))
    constants = {
        "HEADS": heads,
        "GROUP": heads // given.q.shape[2],
        "K": keys,
        "V": values,
        "KEYS": next_power_of_two(keys),
        "VALUES": width,
        "NORM": given.use_qk_l2norm_in_kernel,
        "SNAPSHOTS": snapshots,
        "KEY_STRIDE": pool.stride(2),
        "VALUE_STRIDE": pool.stride(3),
    }
    programs = rows.programs(batch) * heads * -(-values // width)
    return LaunchRequest(gated_delta_rule, programs, arguments, constants, warps)


_PARAMETERS = (
    "Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, Tensor(a!) initial_state, "
    "float? scale=None, bool use_qk_l2norm_in_kernel=False, bool state_v_first=False"
)
OP = define_op("gated_delta_rule", _PARAMETERS, Arguments, _check, request, _reference)
