import random

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from fuserope.ops import gated_delta_rule, gated_delta_rule_reference

from support.decode_ops import (
    DRAFTS,
    SLOTS,
    delta_tokens,
    on_device,
    randn,
    random_metadata,
    same_bits,
    strided,
)

NORM = {"use_qk_l2norm_in_kernel": True}


def by_matrices(q, k, v, g, beta, state, dtype=torch.float64):
    """The rule as `M = exp(g)(I - beta k kT) M + beta k vT`, with L2 norms and the usual scale."""
    q, k, v, g, beta, state = (x.to(dtype) for x in (q, k, v, g, beta, state))
    q, k = (x / (x.square().sum(-1, True) + 1e-6).sqrt() for x in (q, k))
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k))
    outputs, identity = [], torch.eye(k.shape[-1]).to(k)
    for t in range(q.shape[1]):
        column, step, decay = (
            k[:, t, :, :, None],
            beta[:, t, :, None, None],
            g[:, t, :, None, None].exp(),
        )
        erase = identity - step * column @ column.mT
        state = decay * erase @ state + step * column @ v[:, t, :, None]
        outputs.append((q[:, t, :, None] @ state)[:, :, 0] / k.shape[-1] ** 0.5)
    return torch.stack(outputs, 1), state


@pytest.mark.parametrize("v_first", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_any_state_type_and_layout(device, dtype, v_first):
    tokens = delta_tokens(2, 3, device, dtype, heads=(2, 4), keys=24, values=20)
    state = randn(2, 4, 24, 20, device=device, dtype=dtype)
    want, final = by_matrices(*tokens, state)
    pool = state.mT.contiguous() if v_first else state
    out = gated_delta_rule(*tokens, pool, state_v_first=v_first, **NORM)
    assert_close(out, want.to(dtype))
    assert_close(pool.mT if v_first else pool, final.to(dtype))


def test_gates_are_not_rounded_to_the_type_of_the_activations(device):
    tokens = delta_tokens(1, 2, device, torch.bfloat16)
    state = randn(1, 2, 16, 12, device=device)
    _, final = by_matrices(*tokens, state)
    gated_delta_rule(*tokens, state, **NORM)
    assert_close(state, final.float())


def test_scale_without_the_norm_on_strided_inputs(device):
    q, k, *rest = delta_tokens(2, 2, device)
    state = randn(2, 2, 16, 12, device=device)
    want, _ = by_matrices(q, k, *rest, state)
    tokens = F.normalize(q, dim=-1), F.normalize(k, dim=-1), *rest
    scattered = [
        torch.stack([x, x], -1).transpose(0, 1).contiguous().transpose(0, 1)[..., 1] for x in tokens
    ]
    assert_close(gated_delta_rule(*scattered, state, scale=0.75), 3 * want.float())


def test_256_steps_are_as_close_to_float64_as_eager(device):
    tokens = delta_tokens(1, 256, device, torch.bfloat16, heads=(1, 1), values=16)
    state = randn(1, 1, 16, 16, device=device)
    exact, final = by_matrices(*tokens, state)
    eager_state = state.clone()
    eager = gated_delta_rule_reference(*tokens, eager_state, **NORM)
    steps = [[x[:, t : t + 1] for x in tokens] for t in range(256)]
    ours = torch.cat([gated_delta_rule(*step, state, **NORM) for step in steps], 1)
    assert (ours - exact).norm() <= 1.01 * (eager - exact).norm()
    assert (state - final).norm() <= 1.5 * (eager_state - final).norm() < 1e-6 * final.norm()


def test_ragged_prefill_then_decode_is_one_long_prefill(device):
    lengths, slots = [4, 0, 1], strided([2, 1, 0], device, torch.int64)
    texts = [delta_tokens(1, length + 1, device) for length in lengths]
    pool = torch.full((4, 2, 16, 12), torch.nan, device=device)
    pool[1] = 0
    prefill = gated_delta_rule(
        *(torch.cat([x[:, :-1] for x in parts], 1) for parts in zip(*texts)),
        pool,
        query_start_loc=strided([0, 4, 4, 5], device),
        cache_indices=slots,
        has_initial_state=strided([0, 0, 0], device, torch.uint8),
        **NORM,
    )
    last = (torch.cat([x[:, -1:] for x in parts]) for parts in zip(*texts))
    step = gated_delta_rule(*last, pool, cache_indices=slots, **NORM)
    for row, (text, first) in enumerate(zip(texts, prefill[0].split(lengths))):
        state = torch.zeros_like(pool[:1])
        assert_close(torch.cat([first, step[row]]), gated_delta_rule(*text, state, **NORM)[0])
        assert_close(pool[slots[row]], state[0])
    assert pool[3].isnan().all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_accepting_a_prefix_of_drafts_is_plain_decoding(device, dtype):
    pool, slots = randn(4, 2, 16, 12, device=device, dtype=dtype), [3, 0, 2]
    plain, previous = pool[3:].clone(), 1
    for accepted in (2, 1, 3, 1):
        drafts = delta_tokens(1, DRAFTS, device)
        metadata = on_device({"cache_indices": [slots], "num_accepted_tokens": [previous]}, device)
        out = gated_delta_rule(*drafts, pool, **metadata, **NORM)
        for t in range(accepted):
            step = gated_delta_rule(*(x[:, t : t + 1] for x in drafts), plain, **NORM)
            assert torch.equal(out[:, t : t + 1], step)
        assert torch.equal(pool[slots[accepted - 1]], plain[0])
        previous = accepted


@pytest.mark.parametrize(
    ("slot", "accepted", "end"),
    [(-1, 1, 3), (4, 1, 3), (-2, 1, 3), (2, 1, 3), (1, 0, 3), (1, 3, 3), (1, -9, 3), (1, 1, 4)],
)
def test_a_padded_or_invalid_row_gives_zeros_and_changes_nothing(device, slot, accepted, end):
    tokens = delta_tokens(1, 5, device)
    for x in tokens:
        x[:, 1:] = torch.nan
    memory = randn(8, 2, 16, 12, device=device)
    before = memory.clone()
    metadata = {
        "query_start_loc": [0, 1, end],
        "cache_indices": [[0, 3], [slot, slot]],
        "num_accepted_tokens": [1, accepted],
    }
    out = gated_delta_rule(
        *tokens, memory[2:6], pad_slot_id=2, **on_device(metadata, device), **NORM
    )
    want, final = by_matrices(*(x[:, :1] for x in tokens), before[2:3])
    assert_close(out[:, :1], want.float())
    assert_close(memory[2], final[0].float())
    assert not out[:, 1:].any()
    assert same_bits(memory[:2], before[:2]) and same_bits(memory[3:], before[3:])


def test_a_snapshot_without_a_real_slot_is_dropped(device):
    tokens, memory = delta_tokens(1, 3, device), randn(4, 2, 16, 12, device=device)
    before = memory.clone()
    out = gated_delta_rule(
        *tokens, memory[1:3], cache_indices=strided([[0, 2, -1]], device), **NORM
    )
    assert_close(out, by_matrices(*tokens, before[1:2])[0].float())
    assert [torch.equal(a, b) for a, b in zip(memory, before)] == [True, False, True, True]


def test_random_metadata_match_the_reference(device):
    rng, pool = random.Random(0), randn(SLOTS, 2, 16, 12, device=device)
    expected = pool.clone()
    for _ in range(5):
        tokens, metadata = (
            delta_tokens(1, 10, device),
            on_device(random_metadata(rng, 3, 10, True), device),
        )
        want = gated_delta_rule_reference(*tokens, expected, **metadata, **NORM)
        assert_close(gated_delta_rule(*tokens, pool, **metadata, **NORM), want)
        assert_close(pool, expected)


@pytest.mark.gpu
def test_more_heads_in_a_batch_than_a_short_grid_axis_holds():
    tokens = delta_tokens(2100, 1, "cuda", heads=(16, 32), keys=8, values=8)
    state = randn(2100, 32, 8, 8, device="cuda")
    want, final = by_matrices(*tokens, state)
    assert_close(gated_delta_rule(*tokens, state, **NORM), want.float())
    assert_close(state, final.float())


@pytest.mark.gpu
def test_a_slot_beyond_32_bit_offsets():
    pool = torch.empty(
        2**31 // (2 * 128 * 128) + 2, 2, 128, 128, device="cuda", dtype=torch.float16
    )
    tokens = delta_tokens(1, 1, "cuda", keys=128, values=128)
    want, final = by_matrices(*tokens, pool[-1:].normal_())
    out = gated_delta_rule(*tokens, pool, cache_indices=strided([len(pool) - 1], "cuda"), **NORM)
    assert_close(out, want.float())
    assert_close(pool[-1:], final.half())


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("q", torch.ones(2, 2, 4)),
        ("q", torch.ones(2, 3, 2, 4, dtype=torch.float64)),
        ("q", torch.ones(2, 3, 2, 4, requires_grad=True)),
        ("k", torch.ones(2, 3, 1, 4)),
        ("k", torch.ones(2, 3, 2, 4, device="meta")),
        ("v", torch.ones(2, 3, 3, 6)),
        ("v", torch.ones(2, 1, 4, 6)),
        ("g", torch.ones(2, 3, 2)),
        ("beta", torch.ones(2, 3, 4, dtype=torch.int64)),
        ("initial_state", torch.ones(2, 4, 6, 4)),
        ("initial_state", torch.ones(1, 4, 4, 6)),
        ("initial_state", torch.ones(4, 6).expand(2, 4, 4, 6)),
        ("cache_indices", torch.zeros(2, 2, dtype=torch.int32)),
        ("cache_indices", torch.zeros(2)),
        ("has_initial_state", torch.ones(3, dtype=torch.bool)),
        ("num_accepted_tokens", torch.ones(2, dtype=torch.int32)),
    ],
)
def test_an_error_names_the_argument_before_any_write(name, value):
    tokens = delta_tokens(2, 3, "cpu", heads=(2, 4), keys=4, values=6)
    arguments = dict(
        zip(("q", "k", "v", "g", "beta"), tokens), initial_state=torch.ones(2, 4, 4, 6)
    )
    arguments[name] = value
    with pytest.raises(
        (ValueError, TypeError, RuntimeError), match=rf"\b{name} (must|needs|is|req)"
    ):
        gated_delta_rule(**arguments)
    assert (arguments["initial_state"] == 1).all()
