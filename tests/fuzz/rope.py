"""Norms and rotations in many spellings, with casts, scales and cache writes around them."""

from fuzz.program import FLOATS, NUMBERS

WINDOWS = ["n:", "n:", ":n", "-n:", "n::2", "n:n + 2", "1:n"]


def norm(p, x):
    r, let, D = p.r, p.let, p.D
    eps, how = r.choice(["1e-6", "1e-6", "1e-5", "0.0", "s", "1"]), r.randrange(8)
    if how < 3:
        y = let(f"{x}.float()") if how else x
        mean = let(
            r.choice(
                [f"{y}.pow(2).mean(-1, keepdim=True)", f"({y} * {y}).sum(-1, keepdim=True) / {D}"]
            )
        )
        y = let(
            r.choice(
                [
                    f"{y} * torch.rsqrt({mean} + {eps})",
                    f"{y} / ({mean} + {eps}).sqrt()",
                    f"{y} * ({mean} + {eps}) ** -0.5",
                ]
            )
        )
        return let(
            r.choice(
                [
                    f"w * {y}.to({x}.dtype)",
                    f"({y} * (1 + w.float())).type_as({x})",
                    f"{y}.mul_(w)",
                    f"{y}.type_as({x})",
                ]
            )
        )
    return let(
        [
            f"F.rms_norm({x}, ({D},), w.to({x}.dtype), {eps})",
            f"F.rms_norm({x}, ({D},))",
            f"F.normalize({x}, dim=-1)",
            f"F.layer_norm({x}, ({D},), w.to({x}.dtype))",
            f"F.layer_norm({x}, ({D},), eps={eps})",
        ][how - 3]
    )


def rotate(p, x, c, s, D, how):
    r, let, h = p.r, p.let, D // 2
    if D != p.D:
        c, s = f"{c}[..., :{D}]", f"{s}[..., :{D}]"
    ch, sh = f"{c}[..., :{h}]", f"{s}[..., :{h}]"
    lo, hi = (f"[..., :{h}]", f"[..., {h}:]") if how % 2 == 0 else ("[..., ::2]", "[..., 1::2]")
    join = (
        (lambda a, b: f"torch.cat([{a}, {b}], -1)")
        if how % 2 == 0
        else (lambda a, b: f"torch.stack([{a}, {b}], -1).flatten(-2)")
    )
    if how == 10:
        u = let(f"torch.view_as_complex({x}.float().contiguous().unflatten(-1, (-1, 2)))")
        t = let(f"torch.complex({ch}.float(), {sh}.float()){r.choice(['', '.conj()'])}")
        return let(f"torch.view_as_real({let(f'{u} * {t}')}).flatten(-2).type_as({x})")
    if how == 11:
        t = let(
            r.choice(
                [
                    f"{x}.roll({h}, -1)",
                    f"{x}.flip(-1)",
                    f"{x}[..., torch.arange({D}, device=DEV) ^ 1]",
                ]
            )
        )
        return let(f"{let(f'{x} * {c}')} + {t} * {s}")
    a, b = let(x + lo), let(x + hi)
    if how < 4:
        t = let(join(let(f"-{b}"), a))
        u = let(f"{x} * {c}")
        return let(
            r.choice(
                [f"{u} + {t} * {s}"] * 3
                + [
                    f"{u}.addcmul_({t}, {s})",
                    f"{u}.add_({t} * {s})",
                    f"torch.addcmul({u}, {t}, {s}, value=-1)",
                    f"torch.add({u}, {t} * {s}, alpha={r.choice(['2', '0', '-1', '0.3'])})",
                    f"{u} - {t}.mul_({s})",
                ]
            )
        )
    u, v = let(f"{let(f'{a} * {ch}')} - {b} * {sh}"), let(f"{b} * {ch} + {let(f'{a} * {sh}')}")
    if how < 6:
        return let(join(u, v))
    out = x if how < 8 else let(r.choice([f"torch.zeros_like({x})", f"{x}.clone()"]))
    p.do(f"{out}{lo} = {u}")
    p.do(f"{out}{hi} = {v}")
    return out


def stream(p, x, c, s, shared):
    r, let, D = p.r, p.let, p.D
    normed, how, partial = shared
    if r.random() < 0.25:
        x = let(
            r.choice(
                [
                    f"{x}.clone()",
                    f"{x}.float()",
                    f"{x} * {r.choice(NUMBERS)}",
                    f"{x}[:, :1]",
                    f"{x}.contiguous()",
                    f"{x}.flip(2)",
                    f"{x}[:, :1].expand(-1, 3, -1, -1)",
                    f"{x}.detach()",
                    f"{x} + {r.choice(NUMBERS)}",
                    f"{x}[:, ::2]",
                    f"{x}[-1:]",
                ]
            )
        )
    x = p.maybe_dropped(norm(p, x) if normed == 1 else x)
    if partial and D >= 4:
        y = rotate(p, let(f"{x}[..., :{D // 4 * 2}]"), c, s, D // 4 * 2, how)
        y = let(f"torch.cat([{y}, {x}[..., {D // 4 * 2}:]], -1)")
    else:
        y = rotate(p, x, c, s, D, how)
    y = norm(p, y) if normed == 2 else y
    for _ in range(r.choice([0, 0, 1, 1, 2, 3])):
        n = r.choice(NUMBERS)
        y = let(
            r.choice(
                [
                    f"{y} * {n}",
                    f"{y} / {n}",
                    f"{n} * {y}",
                    f"{y}.mul_({n})",
                    f"{y}.to({r.choice(FLOATS)})",
                    f"{y}.type_as(q)",
                    f"-{y}",
                    f"{y}.contiguous()",
                    f"{y}.transpose(1, 2).contiguous().transpose(1, 2)",
                    f"{y}.clone()",
                    f"{y}.detach()",
                    f"{y} + {n}",
                    f"{y}.contiguous(memory_format=torch.channels_last)",
                    f"torch.cat([{y}, {y}], 1)",
                    f"torch.cat([{y}, {y}[:, :0]], 1)",
                ]
            )
        )
    return p.maybe_dropped(y)


def some_tokens(p, c, s, shared):
    """The integer `n`, which has any sign and may lie past either end, picks the tokens."""
    r, window = p.r, p.r.choice(WINDOWS)
    c, s = (p.let(f"{table}[..., {window}, :]") for table in (c, s))
    outs = []
    for x in r.choice(["q", "qk"]):
        y = stream(p, p.let(f"{x}[:, :, {window}]"), c, s, shared)
        if target := r.choice([None, x, f"{x}.clone()", "cache[:, :, :q.shape[2]]"]):
            p.do(f"{(target := p.let(target))}[:, :, {window}] = {y}")
        outs.append(target or y)
    p.lines.append(f"return {', '.join(outs + p.kept)},")


def rope(p):
    r, let = p.r, p.let
    c, s = "cos", "sin"
    if r.random() < 0.4:
        form = r.choice(
            [
                "{}[None, None]",
                "{}.to(q.dtype)",
                "{}[pos % q.shape[2]]",
                "{} * z",
                "{}.cos()",
                "{}[:1]",
                "{}.flip(0)",
                "{}[-q.shape[2]:]",
            ]
        )
        c, s = let(form.format(c)), let(form.format(s))

    def pick():
        return r.choice([0, 0, 1, 1, 2]), r.randrange(12), r.random() < 0.2

    shared = pick()
    if r.random() < 0.3:
        return some_tokens(p, c, s, shared)
    outs = [stream(p, "q", c, s, shared)]
    if r.random() < 0.7:
        outs.append(
            stream(
                p,
                r.choice(["k"] * 5 + ["q", outs[0]]),
                c,
                s,
                shared if r.random() < 0.7 else pick(),
            )
        )
    for _ in range(r.choice([0, 0, 0, 1, 1, 2])):
        y = f"{r.choice(outs)}.to(cache.dtype)"
        p.do(
            r.choice(
                [
                    f"cache[:, :, pos] = {y}",
                    f"cache.index_copy_(2, pos, {y})",
                    f"cache[:, :, 1:1 + q.shape[2]] = {y}",
                    f"cache[:, :, n:n + q.shape[2]].copy_({y})",
                    f"k.copy_({y})",
                    f"q.copy_({y})",
                    "cache[:, :, pos] = k.to(cache.dtype)",
                ]
            )
        )
    if len(outs) == 2 and r.random() < 0.25:
        outs.append(
            let(
                r.choice(
                    [
                        "{0} @ {1}.to({0}.dtype).mT",
                        "torch.cat([{0}, {1}], 1)",
                        "torch.cat([{0}, {1}], 2)",
                        "torch.stack([{0}, {1}])",
                        "F.scaled_dot_product_attention({0}, {1}.to({0}.dtype), {1}.to({0}.dtype))",
                    ]
                ).format(*outs)
            )
        )
    outs = [x for x in outs if r.random() < 0.85] or outs
    p.lines.append(f"return {', '.join(outs + p.kept)},")
