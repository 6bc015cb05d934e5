"""The arguments of a program's calls: the same every time, down to how they overlap."""

import random
import re

import torch

from fuserope.ir.sizes import byte_length

SPECIAL = [float("nan"), float("inf"), -float("inf"), -0.0, 0.0, 1e-40, -1e-44, 6e-8, 3e38]
SPECIAL += [65504.0, 1e-20, 1e19]
INTEGERS = [0, 1, 2, 2, 3, 3, -1, -2, -2, -3, -20, 20]


def arguments(p, call):
    """By name, in the order of the program's parameters."""
    ((B, H, S), overlap), D = p.calls[call], p.D
    generator = torch.Generator().manual_seed(p.seed * 2 + call)
    r = random.Random(p.seed * 2 + call)

    def randn(name, *shape):
        x = torch.randn(shape, generator=generator, dtype=torch.float64)
        if p.special and x.numel() > 1:
            for _ in range(1 + x.numel() // 40):
                x.view(-1)[r.randrange(x.numel())] = r.choice(SPECIAL)
            if x.ndim == 4:
                x[-1, -1, -1] = r.choice([0.0, -0.0, 1e-40, 1e-22])
        return x.to(p.device, p.types[name.replace("sin", "cos")])

    if p.shapes:
        given = {name: randn(name, *shape) for name, shape in p.shapes(B, H).items()}
        if p.layout == "bshd":
            given["cache"] = given["cache"].mT.contiguous().mT
    else:
        size = B * H * S * D
        make = {
            "plain": lambda x: randn(x, B, H, S, D),
            "bshd": lambda x: randn(x, B, S, H, D).transpose(1, 2),
            "packed": lambda x: randn(x, B, S, 3 * H, D)[:, :, H : 2 * H].transpose(1, 2),
            "gaps": lambda x: randn(x, B, H, S, 2 * D)[..., ::2],
            "offset": lambda x: randn(x, size + 3)[1 + call : 1 + call + size].view(B, H, S, D),
        }[p.layout]
        shapes = dict(cos=(S, D), sin=(S, D), w=(D,), z=(), cache=(B, H, S + 4, D))
        given = {"q": make("q"), "k": make("k")}
        given |= {name: randn(name, *shape) for name, shape in shapes.items()}

    pos = torch.randperm(S + 4, generator=generator)[:S]
    kinds = dict(plain=pos, negative=pos - (S + 4) * (pos % 2), duplicate=pos // 3, int32=pos.int())
    given["pos"] = kinds[p.positions].to(p.device)
    given["inv"] = torch.rand(D, generator=generator).to(p.device)
    given["cu"] = torch.randint(1, 9, (4,), generator=generator).cumsum(0).int().to(p.device)
    if overlap and p.outer != "train":
        _overlay(given, overlap, D)
    return given | {"s": r.choice([0.25, 0.1, 1e-6, 0.0, -0.0, 3.3]), "n": r.choice(INTEGERS)}


def _overlay(given, overlap, shift):
    """Lays one tensor into the storage of another, whatever their dtypes, if it fits."""
    name, other = re.split("[=~]", overlap)
    view, base = given[name], given[other]
    room = (base.untyped_storage().nbytes() - byte_length(view)) // view.itemsize
    if view.numel() and room >= 0:
        start = base.storage_offset() * base.itemsize // view.itemsize if "=" in overlap else shift
        storage, offset = base.untyped_storage(), min(start, room)
        given[name] = view.new_empty(0).set_(storage, offset, view.shape, view.stride())
        if view.dtype == base.dtype:  # a real view, which shares the version counter too
            given[name] = base.as_strided(view.shape, view.stride(), offset)
