"""Layers that each build a table and read a length back, with writes between them."""

from fuzz.rope import rotate


def hoist(p):
    r, let, x = p.r, p.let, "q"
    form, back, how, p.noise = r.randrange(5), r.randrange(4), r.choice([0, 1, 4, 5]), p.noise / 2
    for _ in range(r.choice([2, 3, 4])):
        start, scale = len(p.names), r.choice(["1.0"] * 8 + ["1", "s", "-0.0", "0.0", "z"])
        if form == 0:
            a = let(f"torch.outer(pos.float(), inv) * {scale}")
        elif form == 1:
            o = let(f"torch.arange({p.D}, device=DEV, dtype=torch.float32)")
            p.do(f"{o} /= {r.choice([4, 4, 4, 5])}")
            a = let(f"pos[:, None] * {o}")
        elif form == 2:
            a = let(f"torch.zeros(q.shape[2], {p.D}, device=DEV)")
            p.do(f"{a}[:, ::2] = pos[:, None] * inv[::2]")
            p.do(f"{a}[:, 1::2] = pos[:, None] * {scale}")
        elif form == 3:
            shift = r.choice(["0", "0", "torch.rand((), device=DEV)"])
            a = let(f"(pos[:, None].float() @ inv[None]) + {shift}")
        c, s = (
            (let(f"{a}.cos()"), let(f"{a}.sin()"))
            if form < 4
            else (let("cos[pos % q.shape[2]]"), let("sin[pos % q.shape[2]]"))
        )
        if r.random() < 0.4:
            c, s = let(f"{c}.to(q.dtype)"), let(f"{s}.to(q.dtype)")
        tables = p.names[start:]
        x = p.maybe_dropped(rotate(p, x, c, s, p.D, how))
        if back:
            d = let(r.choice(["cu[1:] - cu[:-1]"] * 3 + ["cu.diff()"]))
            tables.append(d)
            p.do(f"m = {d}.max().item()" if back < 3 else f"m = int({d}.max())")
            x = let(f"use({x}.detach(), m{r.choice(['', '', ' + 1', ' // 2'])})")
        if r.random() < 0.6:
            t = r.choice(tables)
            p.count += 1
            keep = f"o{p.count}"
            line = r.choice(
                [
                    "pos.add_(1)",
                    "inv.mul_(2)",
                    "inv.data.mul_(2)",
                    "cu.mul_(2)",
                    "cu[-1:].add_(3)",
                    "bump(cu)",
                    "bump(inv)",
                    "pos = pos + 1",
                    "cos[:1].neg_()",
                    "w.mul_(2)",
                    "k.add_(1)",
                    f"{t}.mul_(2)",
                    f"{t}[:1].zero_()",
                    f"bump({t})",
                    f"{t}.unsqueeze_(0)",
                    f"{keep} = {t}",
                    f"{keep} = {t}[1:]",
                    f"{keep} = {t}.clone()",
                    f"{keep} = {t}.detach()",
                    f"{keep} = {t}.data",
                    f"{keep} = {r.choice(p.names)} + 1",
                    f"{r.choice(p.names)}.add_(1)",
                    "inv.data = inv * 2",
                    "torch._dynamo.graph_break()",
                    "inv.set_(inv * 3)",
                    f"{t}.copy_({r.choice(tables)})",
                ]
            )
            p.lines.append(line)
            p.kept += [keep] * line.startswith(keep)
    p.lines.append(f"return {', '.join([x, *p.kept])},")
