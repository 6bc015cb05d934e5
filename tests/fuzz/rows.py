"""Softmax, maxima and losses, with the scales and masks before them and the gathers after."""

from fuzz.program import NUMBERS

SHORT = [1, 2, 3, 5, 8, 16, 31, 32, 33, 64, 77, 100, 128, 197, 256, 513, 1000, 1024, 1025]
LONG = [2048, 2049, 3001, 4096, 8200, 10240, 12289, 17001, 32000, 50257, 151936, 262144]
BEFORE = [
    "{x}.float()", "{x}.float()", "{x} * 0.125", "{x} / 0.7", "{x} * 8", "{x} / s", "{x} * {c}",
    "{x} + k", "{x} - k", "{x} + cos", "{x} * w", "{x} + sin", "{x}.bfloat16()", "{x}.half()",
    "torch.tanh({x} / 30) * 30", "{x}.clone().div_(2).tanh_().mul_(2)", "{x}.clamp(-1, 2)",
    "{x}.masked_fill(cos > 0.5, -torch.inf)", "{x}.masked_fill(cache > 1, -torch.inf)",
    "{x}.masked_fill(k > 0, torch.finfo({x}.dtype).min)", "torch.where(cos > 0, {x}, -1e4)",
    "{x}.masked_fill_(cos > 1, -torch.inf)", "{x}.mul_(0.5)", "{x}.add_(k)", "{x}.round()",
    "{x} + torch.full_like(cos, -torch.inf).triu(1)", "{x} - {x}.amax(-1, keepdim=True)",
    "{x}.masked_fill(torch.arange({x}.shape[-1], device=DEV) > pos[..., None], -torch.inf)",
    "{x}.contiguous()", "{x}.flip(-1)", "F.gelu({x}.cumsum(0))",
]  # fmt: skip
WHOLE = [
    "{x}.softmax(-1)", "{x}.softmax(-1)", "{x}.log_softmax(-1)", "{x}.log_softmax(-1)",
    "F.softmax({x}, -1, dtype=torch.float32)", "F.log_softmax({x}, -1, dtype=torch.float32)",
    "{x} - {x}.logsumexp(-1, keepdim=True)", "({x} - {x}.max(-1, keepdim=True).values).exp()",
    "torch.cat([{x}, cache.to({x})], -1).softmax(-1)[..., :-1]", "F.softmin({x}, -1)",
    "{x}.softmax({d})", "{x}.log_softmax({d})", "{x} * ({x} == {x}.amax(-1, keepdim=True))",
    "torch._softmax_backward_data({x}, k.to({x}), -1, {x}.dtype)",
    "torch._log_softmax_backward_data({x}, k.to({x}), -1, {x}.dtype)",
]  # fmt: skip
AFTER = [
    "{x}.to(q.dtype)", "{x}.to(q.dtype)", "{x} * k", "{x}.exp() * {x}", "{x}.nan_to_num()",
    "{x}.masked_fill(cos > 0.5, 0)", "{x}.mul_(2)", "{x} + {y}", "{x}.exp() * ({x} - {y})",
    "F.kl_div({x}, {y}.softmax(-1).to({x}), reduction='none')",
]  # fmt: skip
COLUMNS = [
    "{x}.gather(-1, pos[..., None])", "{x}.gather(-1, pos[..., None]).squeeze(-1)",
    "{x}.gather(-1, pos[..., None])[..., 0] - {y}.logsumexp(-1)", "{x}.logsumexp(-1)",
    "{x}.take_along_dim({y}.argmax(-1, keepdim=True), -1)", "{x}.logsumexp({d}, keepdim=True)",
    "{x}.gather(-1, torch.stack([pos, pos // 2], -1))", "{x}.amax(-1)", "{x}.amax({d})",
    "{x}.argmax(-1)", "{x}.argmax({d}, keepdim=True)", "{x}.max(-1).values", "{x}.max(-1)[1]",
    "torch.add(*{x}.max(-1, keepdim=True))", "{x}.sum(-1)", "{x}.mean(-1)", "{x}.amin(-1)",
]  # fmt: skip
ENDS = ["{x}", "{x}", "-{x}", "{x}.sum()", "{x} * {c}", "{x}.float().mean()", "F.logsigmoid({x})"]


def rows(p):
    """`pos` holds a class for each row, `cos` a mask for all heads, and `cache` a column."""
    r, rank = p.r, p.r.choice([2, 2, 3, 3, 4])
    p.draw_conditions(["turned"])
    widths = _widths(p)

    def shapes(B, H, S):
        V = widths[S]
        many = p.large and 2**18 // (V * max(B, 1) * H) + 1
        rows = {2: (B * H * (many or 1),), 3: (B, H * (many or 1)), 4: (B, H, many or 3)}[rank]
        full, w = (*rows, V), (V if len(set(widths)) == 1 else 1,)
        return dict(q=full, k=full, cos=full[-2:], sin=(V,), w=w, z=(), cache=(*rows, 1))

    p.shapes, p.has_classes, p.spacing = shapes, True, 4 * max(widths)
    values, results = ["q"], []

    def add(forms, x):
        given = dict(y=r.choice(values), c=r.choice(NUMBERS), d=r.choice([-1, -1, 0, -2]))
        return p.let(r.choice(forms).format(x=x, **given))

    for _ in range(r.choice([1, 1, 2])):
        x = r.choice(values)
        for forms in [BEFORE] * r.randrange(4) + [WHOLE] * (r.random() < 0.7):
            values.append(x := add(forms, x))
        for _ in range(r.choice([0, 0, 1, 2])):
            values.append(x := p.maybe_dropped(add(AFTER, x)))
        if (how := r.random()) < 0.7:
            x = add(ENDS, _loss(p, x, rank) if how < 0.3 else add(COLUMNS, x))
        results.append(x)
    p.end([*results, *r.sample(values, r.choice([0, 0, 1]))])


def _widths(p):
    """One for each number of tokens."""
    r = p.r
    choices = r.choice([SHORT, LONG, LONG] if p.large else [SHORT] * 5 + [SHORT + LONG[:8]])
    return [r.choice(choices)] * 6 if r.random() < 0.5 else r.choices(choices, k=6)


def _loss(p, x, rank):
    r, target, ignored = p.r, "pos", p.r.choice([-100, -100, 0, 1, -1])
    if r.random() < 0.6:
        target = p.let(f"pos.masked_fill(cache[..., 0] > {r.choice([0.5, 0.5, -9])}, {ignored})")
    if rank > 2 and r.random() < 0.4:
        x, target = f"{x}[..., :-1, :]", f"{target}[..., 1:]"
    if r.random() < 0.9:
        x, target = p.let(f"{x}.flatten(0, -2)"), f"{target}.flatten()"
    else:
        x = p.let(f"{x}.movedim(-1, 1)")
    function = r.choice(["cross_entropy", "cross_entropy", "nll_loss"])
    extra = r.choice([""] * 10 + [f", weight=sin.abs().to({x})"])
    extra += ", label_smoothing=0.1" * (function == "cross_entropy" and r.random() < 0.1)
    settings = f"ignore_index={ignored}, reduction={r.choice(['mean', 'mean', 'sum', 'none'])!r}"
    return p.let(f"F.{function}({x}, {target}, {settings}{extra})")
