"""Inputs for the two public decode ops."""

import random

import torch

SLOTS, DRAFTS = 12, 3


def randn(*shape, device, dtype=torch.float32):
    return torch.randn(shape).to(device, dtype)


def strided(values, device, dtype=torch.int32):
    """A tensor of `values` that is every third element of a larger one."""
    tensor = torch.tensor(values, dtype=dtype, device=device)
    return torch.stack([tensor + 1 if dtype != torch.bool else ~tensor, tensor, tensor], -1)[..., 1]


def delta_tokens(rows, tokens, device, dtype=torch.float32, heads=(1, 2), keys=16, values=12):
    """q, k, v, g and beta."""
    q, k = (randn(rows, tokens, heads[0], keys, device=device, dtype=dtype) for _ in range(2))
    v = randn(rows, tokens, heads[1], values, device=device, dtype=dtype)
    g = -randn(rows, tokens, heads[1], device=device).abs() / 4
    return q, k, v, g, randn(rows, tokens, heads[1], device=device).sigmoid()


def random_metadata(rng: random.Random, rows, tokens, snapshots):
    """Lists for one speculative step, with padded rows, empty rows and unused tokens at the end."""
    lengths = [rng.randint(0, DRAFTS) for _ in range(rows)]
    assert sum(lengths) <= tokens
    free = rng.sample(range(SLOTS), rows * DRAFTS)
    slots = [
        [-1] * DRAFTS if rng.random() < 0.25 else free[row * DRAFTS : (row + 1) * DRAFTS]
        for row in range(rows)
    ]
    return {
        "query_start_loc": [sum(lengths[:row]) for row in range(rows + 1)],
        "cache_indices": slots if snapshots else [mine[0] for mine in slots],
        "has_initial_state": [rng.random() < 0.8 for _ in range(rows)],
        "num_accepted_tokens": [rng.randint(1, DRAFTS) for _ in range(rows)],
    }


def on_device(metadata, device):
    flags = "has_initial_state"
    return {
        name: strided(values, device, torch.bool if name == flags else torch.int32)
        for name, values in metadata.items()
    }


def same_bits(a, b):
    integers = {2: torch.int16, 4: torch.int32}[a.element_size()]
    return torch.equal(a.view(integers), b.view(integers))
