import random

import pytest
import torch
from torch import nn

from support import programs, zoo
from support.programs import angles, rope, rope_complex
from support.varlen import compile_and_compare, hoists, outer_ops

S, D = 6, 16


def inputs(device="cpu"):
    x, inv_freq = torch.randn(2, 3, S, D), torch.rand(D // 2)
    return x.to(device), torch.arange(S, device=device), inv_freq.to(device)


def layers(tables, count=3):
    def model(x, positions, inv_freq):
        for _ in range(count):
            x = rope(x, *tables(x, positions, inv_freq)).tanh()
        return x

    return model


def plain(x, positions, inv_freq):
    angle = angles(positions, inv_freq)
    return angle.cos(), angle.sin()


def cast_like_the_activation(x, positions, inv_freq):
    angle = angles(positions, inv_freq) * x.new_ones(D)
    return torch.cos(angle).to(x), torch.sin(angle).type_as(x)


def built_in_place(x, positions, inv_freq):
    omega = torch.arange(D // 2, dtype=x.dtype, device=x.device)
    omega /= D / 2
    angle = torch.empty(x.shape[2], D, device=x.device)
    angle[:, : D // 2] = positions[:, None] * omega
    angle[:, D // 2 :] = angle[:, : D // 2]
    return angle.cos().mul_(1.5)[None], angle.sin().mul_(1.5)[None]


def under_no_grad(x, positions, inv_freq):
    with torch.no_grad(), torch.autocast(x.device.type, enabled=False):
        return plain(x, positions, inv_freq)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("tables", [plain, cast_like_the_activation, built_in_place, under_no_grad])
def test_tables_are_computed_once(tables, dynamic, device):
    args = inputs(device)
    compiled, report = compile_and_compare(layers(tables), args, dynamic=dynamic)
    ops, once = outer_ops(compiled, *args), outer_ops(tables, *args)
    for name in ("aten::cos", "aten::sin", "aten::arange", "aten::div_", "aten::mul_"):
        assert ops[name] == once[name]
    (remark,) = report.hoisted
    assert (remark.what, remark.removed) == ("table (cos, sin)", 2)
    assert "cos" in remark.location.code


def test_polar_and_lookups():
    def model(x, positions, angle, cache):
        for _ in range(3):
            x = rope_complex(x, torch.polar(torch.ones_like(angle), angle))
            x = rope(x, *cache[positions].chunk(2, -1))
        return x

    args = (*inputs()[:2], torch.randn(S, D // 2), torch.randn(20, 2 * D))
    compiled, report = compile_and_compare(model, args)
    ops = outer_ops(compiled, *args)
    assert (ops["aten::polar"], ops["aten::index"]) == (1, 1)
    assert hoists(report) == {"table (polar)": 2, "table (lookup)": 2}


def test_different_tables_stay_different():
    def model(x, positions, inv_freq):
        for offset in (0, 1, 0, 1.0, 2):
            x = rope(x, *plain(x, positions + offset, inv_freq))
        return x

    compiled, _ = compile_and_compare(model, inputs())
    assert outer_ops(compiled, *inputs())["aten::cos"] == 4


def test_literals_are_told_apart():
    def model(x, angle):
        for order in ([0, 1, 2, 3, 4, 5], [5, 4, 3, 2, 1, 0], [0, 1, 2, 3, 4, 5]):
            x = rope(x, angle[order].cos(), angle[torch.tensor(order)].sin())
        return x

    compiled, _ = compile_and_compare(model, args := (inputs()[0], torch.randn(S, D)))
    assert outer_ops(compiled, *args)["aten::cos"] == 2


def test_random_tables_are_not_merged():
    def jittered(x, positions, inv_freq):
        return plain(x, positions + torch.rand(S), inv_freq)

    _, report = compile_and_compare(layers(jittered), inputs())
    assert not report.hoisted


def test_a_write_parts_the_tables_before_it_from_those_after():
    def model(x, positions, inv_freq):
        for layer in range(4):
            x = rope(x, *plain(x, positions, inv_freq))
            if layer == 1:
                positions[2:].add_(3)
        return x

    compiled, _ = compile_and_compare(model, inputs())
    assert outer_ops(compiled, *inputs())["aten::cos"] == 2


def test_a_write_to_an_overlapping_input_counts():
    def model(x, angle, other):
        x = rope(x, angle.cos(), angle.sin())
        other.add_(1)
        return rope(x, angle.cos(), angle.sin())

    x, base = inputs()[0], torch.randn(S, D)
    compiled = torch.compile(model, backend="fuserope")
    compiled(x, base.clone(), base.clone())
    ours, theirs = base.clone(), base.clone()
    assert torch.equal(compiled(x, ours, ours[:]), model(x, theirs, theirs[:]))


def test_returned_tables_do_not_become_aliases():
    def model(angle):
        return [angle.cos() for _ in range(2)] + [angle.cos()[0], angle.long(), angle.long()]

    compiled, _ = compile_and_compare(model, args := (torch.randn(S, D),))
    assert len({x.untyped_storage().data_ptr() for x in compiled(*args)}) == 5


def test_tables_that_need_a_gradient_keep_their_own_backward():
    def model(x, angle):
        return [y * angle.cos() for y in (x, 2 * x)]

    angle = torch.randn(S, D, requires_grad=True)
    for output in torch.compile(model, backend="fuserope")(inputs()[0], angle):
        output.sum().backward()
    assert angle.grad.abs().sum() > 0


@pytest.mark.parametrize("seed", range(12))
def test_random_programs_with_views_and_writes(seed):
    """Each value is built twice, with writes to either copy or to the input in between."""
    rng = random.Random(seed)
    steps = [
        lambda a, b: a.cos(),
        lambda a, b: a.sin() * b,
        lambda a, b: a.t(),
        lambda a, b: a.float()[:],
        lambda a, b: a.clone().mul_(2),
    ]
    writes = [lambda a, b: a.add_(1), lambda a, b: a[0].copy_(b[1]), lambda a, b: a.t_()]
    recipe = [(rng.choice(steps), rng.randrange(i + 1), rng.randrange(i + 1)) for i in range(6)]
    events = [(rng.choice(writes), rng.randrange(6), rng.randrange(7)) for _ in range(4)]

    def model(angle):
        total, kept = 0, []
        for write, moment, victim in events:
            values = [angle * 1]
            for position, (step, a, b) in enumerate(recipe):
                values.append(step(values[a], values[b]))
                if position == moment:
                    write(values[victim % len(values)], angle)
            total = total * 0.5 + sum(values)
            kept.append(values[victim])
        return total + sum(kept), kept[-1]

    compile_and_compare(model, (torch.randn(4, 4),))


def test_other_repeated_work_makes_no_noise():
    def model(x, mask, scale):
        for _ in range(3):
            x = (x * mask[..., None].float() + x * mask[..., None].float()).tanh()
            x = x * (1 + scale) + scale.exp()
            x = x + torch.cat((scale.sin(), scale.cos()))[None] @ x.new_ones(2 * D, D)
        return x

    _, report = compile_and_compare(model, (inputs()[0], torch.rand(S) > 0.5, torch.randn(D)))
    assert not report.hoisted and not report.missed


class OwnBuffer(nn.Module):
    def __init__(self, inv_freq):
        super().__init__()
        self.register_buffer("inv_freq", inv_freq)

    def forward(self, x):
        return rope(x, *plain(x, torch.arange(S), self.inv_freq))


def test_separate_buffers_are_reported_and_stay_right():
    x, _, inv_freq = inputs()
    model = nn.Sequential(*(OwnBuffer(inv_freq.clone()) for _ in range(3)))
    compiled, report = compile_and_compare(model, (x,))
    assert [remark.reason for remark in report.missed] == ["separate_buffers"]
    model[1].inv_freq.data.mul_(2)
    assert torch.equal(compiled(x), model(x))


def test_a_shared_buffer_is_hoisted_and_stays_right():
    x, _, inv_freq = inputs()
    model = nn.Sequential(*(OwnBuffer(inv_freq) for _ in range(3)))
    compiled, report = compile_and_compare(model, (x,))
    assert hoists(report) == {"table (cos, sin)": 2} and not report.missed
    model[1].inv_freq = inv_freq * 2
    assert torch.equal(compiled(x), model(x))


def test_nothing_is_kept_between_calls():
    case = programs.CASES["tables_change_between_calls"]
    model, calls = case.build("cpu")
    compiled = torch.compile(model, backend="fuserope")
    for args in calls:
        assert torch.equal(compiled(*args), model(*args))
        case.between(model, *args)


@pytest.mark.parametrize(
    ("name", "op", "most"),
    [
        ("glm4", "aten::repeat_interleave", 2),  # cos and sin
        ("gptj", "aten::repeat_interleave", 4),  # cos and sin of two buffers
        ("ernie_image", "aten::sin", 2),  # positions and the time step
        ("vjepa2", "aten::cos", 3),  # three axes
    ],
)
@torch.no_grad()
def test_library_models(name, op, most, device):
    model, kwargs = zoo.CASES[name].build(torch.bfloat16, device)
    compiled = torch.compile(model, backend="fuserope")
    assert all(map(torch.equal, zoo.flatten(compiled(**kwargs)), zoo.flatten(model(**kwargs))))
    assert outer_ops(compiled, **kwargs)[op] <= most < outer_ops(model, **kwargs)[op]
