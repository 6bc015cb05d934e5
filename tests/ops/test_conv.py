import random

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from fuserope.ops import causal_conv1d, causal_conv1d_reference

from support.decode_ops import (
    DRAFTS,
    SLOTS,
    on_device,
    randn,
    random_metadata,
    same_bits,
    strided,
)

DIM = 20


def library_conv(x, weight, bias=None, silu=False):
    """`x` is `[..., dim, tokens]`, and starts from zeros."""
    x, weight = F.pad(x.double(), (weight.shape[1] - 1, 0)), weight.double()[:, None]
    out = F.conv1d(x, weight, None if bias is None else bias.double(), groups=len(weight))
    return F.silu(out) if silu else out


@pytest.mark.parametrize("width", range(2, 9))
def test_ragged_prefill_then_decode_is_one_long_convolution(device, width):
    lengths, slots, silu = [1, 37, 0, 5], [3, 0, 1, 2], width % 2 == 0
    weight, bias = randn(DIM, width, device=device), randn(DIM, device=device) if silu else None
    texts = [randn(DIM, length + 2, device=device) for length in lengths]
    state = torch.full((5, DIM, width - 1), torch.nan, device=device)
    state[1] = 0
    shared = {"activation": "silu" if silu else None, "cache_indices": strided(slots, device)}
    prefill = causal_conv1d(
        torch.cat([text[:, :-2].t() for text in texts]),
        state,
        weight,
        bias,
        query_start_loc=strided([0, 1, 38, 38, 43], device, torch.int64),
        has_initial_state=strided([False] * 4, device, torch.bool),
        **shared,
    )
    tokens = (torch.stack([text[:, t] for text in texts]) for t in (-2, -1))
    steps = torch.stack([causal_conv1d(x, state, weight, bias, **shared) for x in tokens], -1)
    for row, (text, first) in enumerate(zip(texts, prefill.split(lengths))):
        want = library_conv(text, weight, bias, silu).float()
        assert_close(torch.cat([first.t(), steps[row]], 1), want)
        assert torch.equal(state[slots[row]], F.pad(text, (width, 0))[:, 1 - width :])
    assert state[4].isnan().all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("tokens", [3, 21])
def test_batches_of_any_layout(device, dtype, tokens):
    x = randn(2, tokens, 2 * DIM, device=device, dtype=dtype)[..., 1::2].mT
    weight = randn(4, DIM, device=device, dtype=dtype).t()
    state = torch.zeros(2, 3, DIM, device=device, dtype=dtype).mT
    out = causal_conv1d(x, state, weight, activation="swish")
    assert_close(out, library_conv(x, weight, silu=True).to(dtype))
    assert torch.equal(state, x[..., -3:])


def test_256_steps_are_as_close_to_float64_as_eager(device):
    x = randn(1, DIM, 256, device=device, dtype=torch.bfloat16)
    weight, bias = (randn(*n, device=device, dtype=torch.bfloat16) for n in [(DIM, 4), (DIM,)])
    state = x.new_zeros(1, DIM, 3)
    ours = torch.stack([causal_conv1d(t, state, weight, bias, "silu") for t in x.unbind(2)], 2)
    eager = F.silu(F.conv1d(F.pad(x, (3, 0)), weight[:, None], bias, groups=DIM))
    exact = library_conv(x, weight, bias, silu=True)
    assert (ours - exact).norm() <= (eager - exact).norm()


@pytest.mark.parametrize("width", [2, 4])
def test_accepting_a_prefix_of_drafts_is_plain_decoding(device, width):
    weight = randn(DIM, width, device=device)
    state = torch.zeros(1, DIM, width - 2 + DRAFTS, device=device)
    plain, previous = torch.zeros(1, DIM, width - 1, device=device), 1
    for accepted in (2, 1, 3, 3, 1, 2):
        drafts = randn(1, DIM, DRAFTS, device=device)
        out = causal_conv1d(drafts, state, weight, num_accepted_tokens=strided([previous], device))
        for token in range(accepted):
            assert torch.equal(out[..., token], causal_conv1d(drafts[..., token], plain, weight))
        assert torch.equal(state.narrow(2, accepted - 1, width - 1), plain)
        previous = accepted


@pytest.mark.parametrize(
    ("slot", "accepted", "end"),
    [(-1, 1, 3), (7, 1, 3), (-2, 1, 3), (2, 1, 3), (1, 0, 3), (1, 4, 3), (1, -9, 3), (1, 1, 5)],
)
def test_a_padded_or_invalid_row_gives_zeros_and_changes_nothing(device, slot, accepted, end):
    x, weight = randn(7, DIM, device=device), randn(DIM, 3, device=device)
    x[1:] = torch.nan
    memory = randn(9, DIM, 6, device=device)
    before = memory.clone()
    metadata = {
        "query_start_loc": [0, 1, end],
        "cache_indices": [0, slot],
        "num_accepted_tokens": [1, accepted],
    }
    out = causal_conv1d(
        x, memory[2:6, :, 1:5], weight, pad_slot_id=2, **on_device(metadata, device)
    )
    assert_close(out[0], (torch.cat([before[2, :, 1:3], x[:1].t()], 1) * weight).sum(1))
    assert not out[1:].any()
    before[2, :, 1:3] = torch.stack([before[2, :, 2], x[0]], 1)
    assert same_bits(memory, before)


def test_token_bounds_are_clamped(device):
    x, weight = randn(4, DIM, device=device), randn(DIM, 2, device=device)
    for given, clamped in [
        ([-5, 2, 99], [0, 2, 4]),
        ([1, 3, 3], [1, 3, 3]),
        ([9, 9, 2], [4, 4, 4]),
    ]:
        states = torch.zeros(2, 2, DIM, 1, device=device)
        got = causal_conv1d(x, states[0], weight, query_start_loc=strided(given, device))
        want = causal_conv1d_reference(
            x, states[1], weight, query_start_loc=strided(clamped, device)
        )
        assert_close(got, want)
        assert torch.equal(states[0], states[1])


def test_random_metadata_match_the_reference(device):
    rng, weight = random.Random(0), randn(DIM, 4, device=device)
    state = randn(SLOTS, DIM, 2 + DRAFTS, device=device)
    expected = state.clone()
    for _ in range(6):
        x, metadata = (
            randn(10, DIM, device=device),
            on_device(random_metadata(rng, 3, 10, False), device),
        )
        want = causal_conv1d_reference(x, expected, weight, **metadata)
        assert_close(causal_conv1d(x, state, weight, **metadata), want)
        assert same_bits(state, expected)


def test_no_rows(device):
    x, state = randn(0, DIM, device=device), randn(0, DIM, 3, device=device)
    assert causal_conv1d(x, state, randn(DIM, 4, device=device)).shape == (0, DIM)


def integers(*shape):
    return torch.zeros(shape, dtype=torch.int32)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("x", torch.ones(DIM)),
        ("x", torch.ones(2, DIM, 1, 1)),
        ("x", integers(2, DIM)),
        ("conv_state", torch.ones(2, DIM, 2)),
        ("conv_state", torch.ones(1, DIM, 3)),
        ("conv_state", torch.ones(2, DIM + 1, 3)),
        ("conv_state", torch.ones(1, DIM, 3).expand(2, -1, -1)),
        ("weight", torch.ones(DIM, 1)),
        ("weight", torch.ones(DIM, 9)),
        ("weight", torch.ones(DIM, 1, 4)),
        ("weight", torch.ones(DIM, 4, device="meta")),
        ("weight", torch.ones(DIM, 4, requires_grad=True)),
        ("bias", torch.ones(DIM, dtype=torch.float64)),
        ("activation", "relu"),
        ("query_start_loc", integers(0)),
        ("query_start_loc", torch.zeros(3)),
        ("cache_indices", integers(3)),
        ("cache_indices", integers(2, 1)),
        ("has_initial_state", torch.ones(2)),
        ("num_accepted_tokens", integers(1)),
    ],
)
def test_an_error_names_the_argument_before_any_write(name, value):
    arguments = {
        "x": torch.zeros(2, DIM),
        "conv_state": torch.ones(2, DIM, 3),
        "weight": torch.ones(DIM, 4),
    }
    arguments[name] = value
    with pytest.raises(
        (ValueError, TypeError, RuntimeError), match=rf"\b{name} (must|needs|is|req)"
    ):
        causal_conv1d(**arguments)
    assert (arguments["conv_state"] == 1).all()
