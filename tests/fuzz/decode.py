"""Gated-delta and convolution steps."""

from fuzz.program import CONSTANTS, NUMBERS


def decode(p):
    """`cache` is the state."""
    r, let, D = p.r, p.let, p.D
    p.calls = [call._replace(outer=call.outer.replace("train", "no_grad")) for call in p.calls]
    p.noise, p.reentrant = p.noise * 1.5, None
    p.layouts = {"cache": "turned"} if p.layout == "bshd" else {}
    if r.random() < 0.6:
        V, n = r.choice([1, 3, 8, 24]), r.choice([*CONSTANTS, "z", "s"])
        p.shapes = lambda B, H, S: dict(
            q=(B, H, D), k=(B, H, D), cos=(B, H, V), sin=(B, H), w=(B, H), z=(), cache=(B, H, D, V)
        )
        q, k = (
            let(
                r.choice(
                    [
                        x,
                        f"{x}.float()",
                        f"F.normalize({x}, dim=-1)",
                        f"{x} * {n}",
                        f"{x}.flip(-1)",
                        f"{x}[:, :1].expand_as({x})",
                        f"{x} * torch.rsqrt(({x} * {x}).sum(-1, keepdim=True) + 1e-6)",
                    ]
                )
            )
            for x in "qk"
        )
        g = let(
            r.choice(["sin.exp()", "(-F.softplus(sin)).exp()", "sin.sigmoid()", "sin"])
            + "[..., None, None]"
        )
        m = let(r.choice([f"cache * {g}", f"cache.float() * {g}", f"cache.mul_({g})"]))

        def read(m, x):
            return r.choice(
                [f"({m} * {x}[..., None]).sum(-2)"] * 3
                + [f"({x}[:, :, None].to({m}.dtype) @ {m})[:, :, 0]"]
            )

        d = let(f"(cos - {let(read(m, k))}) * {r.choice(['w', 'w.sigmoid()'])}[..., None]")
        m = let(
            r.choice(
                [f"{m} + {k}[..., None] * {d}[..., None, :]"] * 2
                + [
                    f"{m}.add_({k}[..., None] * {d}[..., None, :])",
                    f"{m}.addcmul_({k}[..., None], {d}[..., None, :])",
                ]
            )
        )
        store, early = (
            r.choice(
                [f"cache.copy_({m})"] * 3
                + [f"cache[:] = {m}", f"cache[:, :1] = {m}[:, :1]", "pass"]
            ),
            r.random() < 0.5,
        )
        p.do(store if early else "pass")
        y = let(read(r.choice([m, m, m, "cache"]), q))
        p.do("pass" if early else store)
    else:
        W = r.choice([2, 3, 4])
        p.shapes = lambda B, H, S: dict(
            q=(B, D, 1), k=(D, W), cos=(D,), sin=(D,), w=(D,), z=(), cache=(B, D, W)
        )
        m = let(
            r.choice(["torch.cat([cache, q], -1)[..., 1:]", "torch.cat([cache[..., 1:], q], -1)"])
        )
        p.do(r.choice([f"cache.copy_({m})", f"cache[:] = {m}", f"cache[..., 1:] = {m}[..., 1:]"]))
        x = r.choice([m, m, "cache"])
        bias = r.choice(["None", "w.to(k.dtype)"])
        library = f"F.conv1d({x}.to(k.dtype), k[:, None], {bias}, groups={D})"
        y = let(r.choice([f"({x} * k).sum(-1) + w", library]))
        y = let(r.choice([f"F.silu({y})", f"F.silu({y}, inplace=True)", y]))
    y = let(r.choice([y, f"{y}.to(q.dtype)", f"{y} * {r.choice(NUMBERS)}"]))
    p.lines.append(f"return {', '.join([y] + [m] * (r.random() < 0.3) + p.kept)},")
