"""A serving engine's layer under Inductor, with and without `InductorPass`."""

from functools import partial

import torch

import fuserope
from benchmarks import timing
from benchmarks.glue import rms
from benchmarks.networks import rand
from fuserope.check.timing import copy_floor_us, device_us, input_sets

HEADS, GROUPS, SIZE, BLOCK = 32, 8, 128, 16


def layer(packed, q_weight, k_weight, table, positions, slots, cache):
    """Packed QKV, a norm and a rotation of Q and K, and a paged cache."""
    q, k, v = packed.unflatten(1, (-1, SIZE)).split([HEADS, GROUPS, GROUPS], 1)
    cos, sin = table[positions, None].chunk(2, -1)

    def turn(x):
        low, high = x.chunk(2, -1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)

    cache[0].view(-1, GROUPS, SIZE)[slots] = turn(rms(k, k_weight))
    cache[1].view(-1, GROUPS, SIZE)[slots] = v
    return turn(rms(q, q_weight))


def measure(tokens):
    def make():
        with torch.device(timing.DEVICE):
            floats = (
                rand(tokens, (HEADS + 2 * GROUPS) * SIZE),
                rand(SIZE),
                rand(SIZE),
                rand(8192, SIZE),
            )
            cache = rand(2, 8192 // BLOCK, BLOCK, GROUPS, SIZE)
            return *floats, torch.arange(tokens), torch.randperm(8192)[:tokens], cache

    passes = {
        "inductor": {},
        "with the pass": {"post_grad_custom_post_pass": fuserope.InductorPass()},
    }
    rivals = {name: timing.compiled(layer, "inductor", options=x) for name, x in passes.items()}
    for function in rivals.values():
        function(*make())
    yield
    moved = 2 * make()[0].nbytes + tokens * SIZE * 2
    sets, floor, records = input_sets(make, max(moved, 2**25)), copy_floor_us(moved), []
    for name, function in rivals.items():
        us, launches = device_us(function, sets), timing.launches(partial(function, *sets[0]))
        records.append({"case": f"paged layer, {tokens} tokens", "contender": name, "us": us})
        records[-1] |= {"times_floor": us / floor, "launches": len(launches)}
    yield records


def jobs():
    return [partial(measure, tokens) for tokens in (64, 4096)]
