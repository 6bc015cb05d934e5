"""The norms, convolutions, pooling and resampling of convolutional nets, in 1-D to 3-D."""

import math

from fuzz.program import NUMBERS

NORMS = [
    "F.group_norm({x}, {g}, {w}, {b}, {eps})", "F.group_norm({x}, {g}, {w}, {b}, {eps})",
    "F.group_norm({x}, {g})", "F.group_norm({x}, {g}, {w})", "F.group_norm({x}.float(), {g})",
    "F.group_norm({x}.flatten(2), {g}, {w}, {b}).view({x}.shape)", "F.instance_norm({x})",
    "F.instance_norm({x}, weight={w}, bias={b}, eps={eps})",
    "F.instance_norm({x}, {b}, inv.to({x}), use_input_stats=False)",
    "F.batch_norm({x}, {b}, inv.to({x}), {w}, {b}, eps={eps})",
    "F.batch_norm({x}, {b}, inv.to({x}))", "F.batch_norm({x}, sin.float(), inv, w.float(), inv)",
    "F.batch_norm({x}, None, None, {w}, {b}, training=True)",
    "F.normalize({x}, dim=1) * {w}{column}",
    "{x} * torch.rsqrt({x}.float().pow(2).mean(1, keepdim=True) + {eps})",
    "({x} - {x}.mean(1, keepdim=True)) / ({x}.var(1, keepdim=True) + {eps}).sqrt()",
    "F.layer_norm({x}.movedim(1, -1), w.shape, {w}, {b}).movedim(-1, 1)",
]  # fmt: skip
POINTWISE = [
    "F.silu({x})", "F.silu({x})", "{x}.relu()", "F.gelu({x})", "F.hardswish({x})", "F.mish({x})",
    "F.relu6({x})", "F.leaky_relu({x}, 0.2)", "{x}.sigmoid()", "{x}.tanh()", "{x}.relu_()",
    "F.silu({x}, inplace=True)", "{x} + {y}", "{x} + {y}", "({x} + {y}) / 1.4", "{x}.add_({y})",
    "{x} + cache{column}", "{x} * (1 + cache{column}) + {b}{column}", "{x} * {c}", "{x}.float()",
    "{x}.to(q.dtype)", "{x}.contiguous()", "{x}.movedim(1, -1).contiguous().movedim(-1, 1)",
    "{x} * {x}.flatten(2).mean(-1).sigmoid(){column}", "{x}.softmax(1)",
    "torch.cat([{x}, {y}], 1)[:, 1 : {C} + 1]", "F.gelu({x}.cumsum(1))",
]  # fmt: skip


def images(p):
    """`cos` is the weight of a convolution, `sin` a bias, and `cache` a time embedding."""
    r, rank = p.r, p.r.choice([1, 2, 2, 2, 2, 3, 3])
    p.draw_conditions(["last"] * 5)
    C = p.D = r.choice([32, 64, 96, 128, 320] if p.large else [1, 3, 4, 6, 8, 8, 12, 16, 32, 64])
    groups, kernel = r.choice([1, 1, 1, 1, C]), r.choice([1, 2, 3, 3, 3])
    if p.large and p.device == "cpu":  # a dense one in float16 takes minutes there
        groups = C
    side = (2**18 / C if p.large else r.choice([16, 60, 200, 2**14 / C])) ** (1 / rank)
    sides = [[math.ceil(side * r.uniform(0.5, 1.3)) for _ in range(rank)] for _ in range(6)]
    if r.random() < 0.4:
        sides = [[2 ** round(math.log2(n)) for n in each] for each in sides]

    def shapes(B, H, S):
        B = (B + 1) // 2
        full, weight = (B, C, *sides[S]), (C, C // groups, *[kernel] * rank)
        return dict(q=full, k=full, cos=weight, sin=(C,), w=(C,), z=(), cache=(B, C))

    p.shapes, p.spacing, p.has_indices = shapes, 2**18, False
    if r.random() < 0.8:
        p.static = dict(q=1, k=1, cos=None, sin=0, w=0, inv=0, cache=1)
    if rank > 1 and r.random() < 0.2:
        p.layouts["cos"] = "last"
    x, alike, earlier, grown = "q", ["q", "k"], [], False
    for _ in range(r.randrange(2, 8)):
        if (how := r.random()) < 0.15 and not grown:
            form = _resampling(r, rank)
            earlier, alike, grown = earlier + alike, [], "interpolate" in form
        elif how < 0.35:
            form, keeps_shape = _convolution(r, rank, groups, kernel)
            earlier, alike = (earlier, alike) if keeps_shape else (earlier + alike, [])
        else:
            form = r.choice(NORMS if how < 0.62 else POINTWISE)
        x = p.let(
            form.format(
                x=x,
                y=r.choice(alike or [x]),
                w=f"w.to({x}.dtype)",
                b=f"sin.to({x}.dtype)",
                C=C,
                c=r.choice(NUMBERS),
                g=r.choice([n for n in (1, 2, 3, 4, 32, 32, C) if C % n == 0]),
                eps=r.choice(["1e-5", "1e-6", "1e-6", "0.001", "s"]),
                column=f"[...{', None' * rank}]",
            )
        )
        alike.append(x := p.maybe_dropped(x))
    p.end([x, *r.sample(earlier + alike, r.choice([0, 0, 1]))])


def _convolution(r, rank, groups, kernel):
    """The call, and whether it keeps the shape."""
    name, bias = r.choice(["conv"] * 5 + ["conv_transpose"]), r.choice(["{b}", "{b}", "None"])
    stride, padding = r.choice([1, 1, 1, 2]) if name == "conv" else 1, kernel // 2
    settings = f"stride={stride}, padding={padding}, groups={groups}"
    call = f"F.{name}{rank}d({{x}}, cos.to({{x}}.dtype), {bias}, {settings})"
    return call, stride == 1 and kernel % 2


def _resampling(r, rank):
    pads, mode = tuple(r.choices([0, 0, 1, 1, 2, -1], k=2 * rank)), r.choice(["", "-exact"])
    scale = r.choice([2.0, 2.0, 2, 1.5, 0.5, (1.0, 2.0, 2.0)[-rank:]])
    window = r.choice(["2", "3, 2, 1", "3, 2, 1", "3, 1, 1", "2, 1, 1", "3, 2", "1, 2", "5, 1, 2"])
    return r.choice(
        [
            f"F.interpolate({{x}}, scale_factor={scale})",
            f"F.interpolate({{x}}, scale_factor={scale}, mode='nearest{mode}')",
            f"F.interpolate({{x}}, size=[2 * n - {r.randrange(2)} for n in {{x}}.shape[2:]])",
            f"F.pad({{x}}, {pads})",
            f"F.pad({{x}}, {pads}, value={r.choice(['0.5', '-torch.inf', '0'])})",
            f"F.pad({{x}}, {pads}, {r.choice(['replicate', 'reflect', 'circular'])!r})",
            *[f"F.max_pool{rank}d({{x}}, {window})"] * 3,
            f"F.max_pool{rank}d({{x}}, {window}, ceil_mode=True)",
            f"F.max_pool{rank}d({{x}}, {window}, return_indices=True)[{r.randrange(2)}].float()",
        ]
    )
