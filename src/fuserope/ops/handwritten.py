"""The Triton kernels of the two public ops. Every size and stride is a 64-bit integer."""

# mypy: allow-untyped-defs, allow-incomplete-defs
# Triton reads annotations as its own types, so only compile-time constants have them.

import triton
import triton.language as tl

from fuserope.kernels.codegen import intrinsics as aten


@triton.jit
def _tokens_of(row, starts, starts_stride, rows, tokens):
    """A row's first token and length, and whether it is real. One that is not only clears them.

    A token is in no row if all starts up to some place lie above it, and none of the later ones.
    Each row that runs backwards is such a place. Rows `rows` and `rows + 1` are the two ends.
    """
    start = tl.full((), 0, tl.int64)
    end = start + tokens
    real = row < rows
    if starts is not None:
        start = tl.load(starts + row * starts_stride, real, 0).to(tl.int64)
        end = tl.load(starts + (row + 1) * starts_stride, real, 0).to(tl.int64)
        real = real & (start <= end)
        if real == 0:
            place = tl.where(row > rows, -1, row)
            start, end = tl.full((), 0, tl.int64), tl.full((), 0, tl.int64) + tokens
            first = tl.full((), 0, tl.int64)
            while first <= rows:
                entry = first + tl.arange(0, 128)
                found = tl.load(starts + entry * starts_stride, entry <= rows, 0).to(tl.int64)
                start = tl.maximum(start, tl.max(tl.where(entry > place, found, 0)))
                end = tl.minimum(end, tl.min(tl.where(entry <= place, found, end)))
                first += 128
        start = tl.minimum(tl.maximum(start, 0), tokens)
        end = tl.minimum(tl.maximum(end, start), tokens)
    return start, end - start, real


@triton.jit
def _entry(pointer, offset, present, default):
    """One number of an optional metadata tensor."""
    value = tl.full((), 0, tl.int64) + default
    if pointer is not None:
        value = tl.load(pointer + offset, present, 0).to(tl.int64)
    return value


@triton.jit
def _flag(condition):
    """Triton's interpreter takes a comparison of scalars for an integer, and then for no mask."""
    return tl.full((), 1, tl.int1) & condition


@triton.jit
def _slot(indices, offset, present, row, slots, pad_slot_id):
    """A row's slot, and whether it is a real one."""
    slot = _entry(indices, offset, present, row)
    real = _flag(present) & (slot >= 0) & (slot < slots)
    if indices is not None:
        real = real & (slot != pad_slot_id)
    return slot, real


@triton.jit
def _window(place, history, history_stride, x, x_stride, mask, has_state, WIDTH: tl.constexpr):
    """Columns of the history followed by the new tokens. The pointers cover a block of channels."""
    place, old = place[:, None], place[:, None] < WIDTH - 1
    past = tl.load(history + place * history_stride, mask & old & has_state, 0.0)
    new = tl.load(x + (place - (WIDTH - 1)) * x_stride, mask & ~old, 0.0)
    return tl.where(old, aten.widened(past), aten.widened(new))


@triton.jit
def causal_conv1d(
    x, x_row_stride, x_channel_stride, x_token_stride,
    out, out_row_stride, out_channel_stride, out_token_stride,
    state, state_slot_stride, state_channel_stride, state_column_stride,
    weight, weight_channel_stride, weight_tap_stride,
    bias, bias_stride,
    channels, columns, splits,
    starts, indices, has_initial, accepted,
    starts_stride, indices_stride, has_initial_stride, accepted_stride,
    rows, tokens, slots, pad_slot_id,
    WIDTH: tl.constexpr, SILU: tl.constexpr, TOKENS: tl.constexpr, CHANNELS: tl.constexpr,
    HISTORY: tl.constexpr, WHOLE_BLOCKS: tl.constexpr,
):  # fmt: skip
    """`splits` programs take turns along a row's tokens. Only the first one touches the state."""
    blocks = tl.cast((channels + CHANNELS - 1) // CHANNELS, tl.int32)
    program = tl.program_id(0)
    split = program // blocks % tl.cast(splits, tl.int32)
    row = (program // blocks // tl.cast(splits, tl.int32)).to(tl.int64)
    channel = ((program % blocks).to(tl.int64) * CHANNELS + tl.arange(0, CHANNELS))[None, :]
    inside = (channel < channels) | WHOLE_BLOCKS

    start, length, real = _tokens_of(row, starts, starts_stride, rows, tokens)
    slot, live = _slot(indices, row * indices_stride, real, row, slots, pad_slot_id)
    has_state = _flag(_entry(has_initial, row * has_initial_stride, row < rows, 1) != 0)
    count = _entry(accepted, row * accepted_stride, row < rows, 1)
    live = live & (length > 0)
    if accepted is not None:
        live = live & (count >= 1) & (tl.maximum(count, length) <= columns - (WIDTH - 2))

    x += row * x_row_stride + start * x_token_stride + channel * x_channel_stride
    out += row * out_row_stride + start * out_token_stride + channel * out_channel_stride
    state += slot * state_slot_stride + channel * state_channel_stride
    history = state + (count - 1) * state_column_stride

    first = split.to(tl.int64) * TOKENS
    while first < length:
        token = first + tl.arange(0, TOKENS)
        mask = (token < length)[:, None] & inside
        total = tl.zeros((TOKENS, CHANNELS), tl.float32)
        if bias is not None:
            total += aten.widened(tl.load(bias + channel * bias_stride, inside))
        for tap in tl.static_range(WIDTH):
            factor = tl.load(
                weight + channel * weight_channel_stride + tap * weight_tap_stride, inside
            )
            column = _window(
                token + tap,
                history,
                state_column_stride,
                x,
                x_token_stride,
                mask & live,
                has_state,
                WIDTH,
            )
            total = tl.fma(aten.widened(factor), column, total)
        if SILU:
            total = aten.silu(total)
        aten.store(out + token[:, None] * out_token_stride, tl.where(live, total, 0.0), mask)
        first += splits * TOKENS

    if live & (split == 0):
        dropped, kept = length, WIDTH - 1
        if accepted is not None:
            dropped, kept = 1, length + (WIDTH - 2)
        # The history fits in the first round, so later rounds read nothing that was overwritten.
        done = tl.full((), 0, tl.int64)
        while done < kept:
            place = done + tl.arange(0, HISTORY)
            keep = (place < kept)[:, None] & inside
            moved = _window(
                place + dropped,
                history,
                state_column_stride,
                x,
                x_token_stride,
                keep,
                has_state,
                WIDTH,
            )
            tl.debug_barrier()
            aten.store(state + place[:, None] * state_column_stride, moved, keep)
            done += HISTORY


@triton.jit
def gated_delta_rule(
    q, q_row_stride, q_token_stride, q_head_stride, q_channel_stride,
    k, k_row_stride, k_token_stride, k_head_stride, k_channel_stride,
    v, v_row_stride, v_token_stride, v_head_stride, v_channel_stride,
    g, g_row_stride, g_token_stride, g_head_stride,
    beta, beta_row_stride, beta_token_stride, beta_head_stride,
    out, out_row_stride,
    state, state_slot_stride, state_head_stride,
    scale, snapshots, snapshot_stride,
    starts, indices, has_initial, accepted,
    starts_stride, indices_stride, has_initial_stride, accepted_stride,
    rows, tokens, slots, pad_slot_id,
    HEADS: tl.constexpr, GROUP: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    KEYS: tl.constexpr, VALUES: tl.constexpr, NORM: tl.constexpr, SNAPSHOTS: tl.constexpr,
    KEY_STRIDE: tl.constexpr, VALUE_STRIDE: tl.constexpr,
):  # fmt: skip
    """One program keeps a block of one head's state in registers through all of a row's tokens."""
    BLOCKS: tl.constexpr = (V + VALUES - 1) // VALUES
    program = tl.program_id(0)
    row = (program // (BLOCKS * HEADS)).to(tl.int64)
    head = (program // BLOCKS % HEADS).to(tl.int64)
    key = tl.arange(0, KEYS)
    value = program % BLOCKS * VALUES + tl.arange(0, VALUES)
    is_key, is_value = key < K, (value < V) | (V % VALUES == 0)
    inside = is_key[:, None] & is_value[None, :]

    start, length, real = _tokens_of(row, starts, starts_stride, rows, tokens)
    has_state = _flag(_entry(has_initial, row * has_initial_stride, row < rows, 1) != 0)
    count = _entry(accepted, row * accepted_stride, row < rows, 1)
    live = real & (length > 0)
    if SNAPSHOTS:
        live = live & (count >= 1) & (tl.maximum(count, length) <= snapshots)
    entry = row * indices_stride
    slot, live = _slot(
        indices, entry + (count - 1) * snapshot_stride, live, row, slots, pad_slot_id
    )

    q += row * q_row_stride + head // GROUP * q_head_stride + key * q_channel_stride
    k += row * k_row_stride + head // GROUP * k_head_stride + key * k_channel_stride
    v += row * v_row_stride + head * v_head_stride + value * v_channel_stride
    g += row * g_row_stride + head * g_head_stride
    beta += row * beta_row_stride + head * beta_head_stride
    out += row * out_row_stride + head * V + value
    state += head * state_head_stride
    state += key.to(tl.int64)[:, None] * KEY_STRIDE + value.to(tl.int64)[None, :] * VALUE_STRIDE

    matrix = tl.load(state + slot * state_slot_stride, inside & live & has_state, 0.0)
    matrix = aten.widened(matrix)
    token, end = start, start + length
    while token < end:
        query = tl.load(q + token * q_token_stride, is_key, 0.0)
        keys = tl.load(k + token * k_token_stride, is_key, 0.0)
        values = tl.load(v + token * v_token_stride, is_value, 0.0)
        decay = tl.load(g + token * g_token_stride)
        step = tl.load(beta + token * beta_token_stride)
        tl.debug_barrier()  # keeps the compiler from delaying a load until its first use
        query, keys = aten.widened(query), aten.widened(keys)
        if NORM:
            query *= aten.rsqrt(tl.sum(query * query) + 1e-6)
            keys *= aten.rsqrt(tl.sum(keys * keys) + 1e-6)
        matrix *= aten.exp(aten.widened(decay))
        delta = (aten.widened(values) - tl.sum(matrix * keys[:, None], 0)) * aten.widened(step)
        matrix = tl.fma(keys[:, None], delta[None, :], matrix)
        if KEYS != K:
            matrix = tl.where(inside, matrix, 0.0)  # an infinite delta would leave NaN there
        target, due = slot, live & (token == end - 1)
        if SNAPSHOTS:
            place = entry + (token - start) * snapshot_stride
            target, due = _slot(indices, place, live, row, slots, pad_slot_id)
        aten.store(state + target * state_slot_stride, matrix, inside & due)
        result = tl.sum(matrix * (query * scale)[:, None], 0)
        aten.store(out + token * (HEADS * V), tl.where(live, result, 0.0), is_value)
        if SNAPSHOTS:
            # Carrying on from the stored precision makes a draft equal a plain decode step.
            matrix = aten.rounded(matrix, state.dtype.element_ty)
        token += 1
