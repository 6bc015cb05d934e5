"""Calls that break an assumption of the rewrite give eager's results."""

import random
import warnings

import pytest
import torch
import torch.autograd.forward_ad as forward_ad
from torch.utils.checkpoint import checkpoint

from fuserope.runtime.overlaps import _Overlaps
from fuserope.runtime.spec import InputMemory

from support.compare import assert_as_eager
from support.decode_steps import delta_inputs, in_place, plain
from support.programs import rope


def with_bystander(q, k, v, gate, beta, state, other):
    state.mul_(gate.exp()[..., None, None])
    delta = (v - (state * k[..., None]).sum(-2)) * beta[..., None]
    state += k[..., None] * delta[..., None, :]
    seen = other.clone()
    return (state * q[..., None]).sum(-2), seen


@pytest.mark.interpreted
@pytest.mark.parametrize("step", [plain, in_place])
def test_a_key_that_later_lies_in_the_state(step, device):
    def scenario(run):
        run(*delta_inputs(device))
        q, k, *rest, state = delta_inputs(device)
        return run(q, state.view(-1)[: k.numel()].view_as(k), *rest, state), state

    with pytest.warns(RuntimeWarning, match="overlaps another"):
        assert assert_as_eager(scenario, step).fused


def test_a_bystander_that_later_reads_the_state(device):
    def scenario(run):
        args = delta_inputs(device)
        run(*args, args[-1][0].clone())
        return run(*args, args[-1][0])

    with pytest.warns(RuntimeWarning, match="overlaps another"):
        assert assert_as_eager(scenario, with_bystander).fused


def tables_around_a_write(x, angles, z):
    x = checkpoint(rope, x, angles.cos(), angles.sin(), use_reentrant=False)
    z.mul_(2)
    return rope(x, angles.cos(), angles.sin())


@pytest.mark.parametrize("dynamic", [False, True])
def test_an_overlap_in_another_dtype_and_back(dynamic, device):
    def scenario(run):
        results = []
        for tokens, overlap in [(4, False), (4, True), (4, False), (6, True), (6, False)]:
            x, z = torch.randn(3, tokens, 8), torch.randn(tokens, 4, dtype=torch.complex64)
            x, z = x.to(device), z.to(device)
            angles = torch.view_as_real(z).flatten(1)
            results.append(run(x, angles if overlap else angles.clone(), z))
        return results

    with pytest.warns(RuntimeWarning, match="overlaps another"):
        assert assert_as_eager(scenario, tables_around_a_write, dynamic=dynamic).hoisted


def test_neighbours_and_shared_tables_are_no_overlap():
    def write(x, cos, sin, cache):
        cache.copy_(rope(x, cos, sin))

    def scenario(run):
        run(*(torch.randn(4, 8) for _ in range(4)))
        x, table, cache = pool = torch.randn(3, 4, 8)
        run(x, table, table[:], cache)
        return pool

    with warnings.catch_warnings():
        warnings.filterwarnings("error", message="fuserope")
        assert assert_as_eager(scenario, write).fused


def test_tangents_that_arrive_in_a_later_call(device):
    def scenario(run):
        x, cos, sin, tangent = (torch.randn(4, 8, device=device) for _ in range(4))
        run(x, cos, sin)
        with forward_ad.dual_level():
            return tuple(forward_ad.unpack_dual(run(forward_ad.make_dual(x, tangent), cos, sin)))

    with pytest.warns(RuntimeWarning, match="forward-mode AD"):
        assert assert_as_eager(scenario, rope).fused


@pytest.mark.parametrize("seed", range(8))
def test_no_history_of_calls_hides_an_overlap(seed, monkeypatch):
    monkeypatch.setattr("fuserope.runtime.overlaps.MAX_MOVING", 2)
    draw, memory = random.Random(seed), torch.empty(60, dtype=torch.uint8)
    inputs = [InputMemory(n, None, n, n in (1, 4), 4 if n % 2 else None) for n in range(6)]
    overlaps, spans, answers = _Overlaps(inputs), [(10 * n, 4) for n in range(6)], set()
    for _ in range(500):
        tried, place = spans.copy(), draw.choice([0, 0, 0, 3, 3, 3, *range(6)])
        start = draw.choice([spans[place][0], draw.randrange(52)])
        tried[place] = start, inputs[place].length or draw.randint(1, 8)
        bytes_of = [set(range(start, start + length)) for start, length in tried]
        want = any(bytes_of[a] & bytes_of[b] for a in (1, 4) for b in range(6) if a != b)
        assert overlaps.occur_in([memory[start:][:length] for start, length in tried]) == want
        spans, answers = spans if want else tried, answers | {want}
    assert answers == {False, True}


def test_new_tokens_alone_need_no_look_at_every_weight(monkeypatch):
    looks, look = [], _Overlaps._intersect
    monkeypatch.setattr(_Overlaps, "_intersect", lambda *x: looks.append(1) or look(*x))
    cache, weight, *tokens = torch.empty(9, 4, dtype=torch.uint8)
    overlaps = _Overlaps([InputMemory(n, None, n, n == 0, 4) for n in range(3)])
    assert not any(overlaps.occur_in([cache, weight, token]) for token in tokens)
    assert len(looks) == 2 and overlaps.occur_in([cache, weight, cache])
