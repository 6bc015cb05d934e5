"""The arguments of a program's calls: the same every time, down to how they overlap."""

import random
import re

import torch
import torch.nn.functional as F

from fuserope.ir.sizes import byte_length

SPECIAL = [float("nan"), float("inf"), -float("inf"), -0.0, 0.0, 1e-40, -1e-44, 6e-8, 3e38]
SPECIAL += [65504.0, 1e-20, 1e19]
INTEGERS = [0, 1, 2, 2, 3, 3, -1, -2, -2, -3, -20, 20]
LAYOUTS = {
    "plain": lambda x: x,
    "turned": lambda x: x.mT.contiguous().mT,
    "last": lambda x: x.movedim(1, -1).contiguous().movedim(-1, 1),
    "offset": lambda x: F.pad(x.flatten(), (1, 0))[1:].view(x.shape),
    "gaps": lambda x: torch.stack([x, -x], -1)[..., 0],
    "padded": lambda x: F.pad(x, (0, 3))[..., :-3],
}


def arguments(p, number, last):
    """By name, in the order of the program's parameters. `last` has those of the call before."""
    call, given = p.calls[number], _new_arguments(p, number)
    if call.same_memory and call.outer != "train" and _layouts(given) == _layouts(last):
        for name in _layouts(given).keys() - {"w"}:
            last[name].untyped_storage().copy_(given[name].untyped_storage())
            given[name] = last[name]
    if number and last["w"].shape == given["w"].shape and "w~q" not in _overlaps(p, number):
        given["w"] = _changed(last["w"], given["w"], call.weight)
    elif p.in_module:
        given["w"] = torch.nn.Parameter(given["w"], requires_grad=False)
    return given


def _overlaps(p, number):
    return [call.overlap for call in p.calls[number - 1 : number + 1]]


def _layouts(given):
    """Of the tensors other than the weight, and which of them share memory."""
    tensors = {n: x for n, x in given.items() if isinstance(x, torch.Tensor) and n != "w"}
    homes = [x.untyped_storage()._cdata for x in tensors.values()]
    return {
        name: (x.shape, x.stride(), x.storage_offset(), x.dtype, _kind(x), homes.index(home))
        for (name, x), home in zip(tensors.items(), homes)
    }


def _kind(x):
    return x.requires_grad, x.is_inference(), x.untyped_storage().nbytes()


@torch.no_grad()
def _changed(w, new, change):
    """The weight stays one object, as under an optimizer, `load_state_dict` or `half`."""
    if change == "replaced" or w.grad_fn or w.is_inference():
        return torch.nn.Parameter(new, False) if isinstance(w, torch.nn.Parameter) else new
    w.requires_grad_(False).grad = None
    if change == "in place":
        w.copy_(new)
    elif change == "data in place":
        w.data.copy_(new)
    elif change == "data":
        w.data = new.to(w.dtype)
    elif change == "dtype":
        w.data = w.data.to(torch.bfloat16 if w.dtype == torch.float16 else torch.float16)
    elif change == "strides":
        w.data = torch.stack([w, w], -1)[..., 1]
    return w


def _new_arguments(p, number):
    call, D = p.calls[number], p.D
    B, H, S = call.sizes
    generator = torch.Generator().manual_seed(p.seed * 16 + number)
    r = random.Random(p.seed * 16 + number)
    # Calls that share memory have one offset and the same numbers, or no graph would be replayed.
    first = max(n for n in range(number + 1) if not p.calls[n].same_memory)
    steady, shift = random.Random(p.seed * 16 + first), 1 + first % 3

    def randn(name, *shape):
        x = torch.randn(shape, generator=generator, dtype=torch.float64)
        if p.special and x.numel() > 1:
            for _ in range(1 + x.numel() // p.spacing):
                x.view(-1)[r.randrange(x.numel())] = r.choice(SPECIAL)
            if x.ndim == 4:
                x[-1, -1, -1] = r.choice([0.0, -0.0, 1e-40, 1e-22])
        return x.to(p.device, p.types[name.replace("sin", "cos")])

    if p.shapes:
        given = {name: randn(name, *shape) for name, shape in p.shapes(B, H, S).items()}
        given |= {name: LAYOUTS[layout](given[name]) for name, layout in p.layouts.items()}
    else:
        size = B * H * S * D
        make = {
            "plain": lambda x: randn(x, B, H, S, D),
            "bshd": lambda x: randn(x, B, S, H, D).transpose(1, 2),
            "packed": lambda x: randn(x, B, S, 3 * H, D)[:, :, H : 2 * H].transpose(1, 2),
            "gaps": lambda x: randn(x, B, H, S, 2 * D)[..., ::2],
            "offset": lambda x: randn(x, size + 3)[shift : shift + size].view(B, H, S, D),
        }[p.layout]
        shapes = dict(cos=(S, D), sin=(S, D), w=(D,), z=(), cache=(B, H, S + 4, D))
        given = {"q": make("q"), "k": make("k")}
        given |= {name: randn(name, *shape) for name, shape in shapes.items()}

    pos = torch.randperm(S + 4, generator=generator)[:S]
    kinds = dict(plain=pos, negative=pos - (S + 4) * (pos % 2), duplicate=pos // 3, int32=pos.int())
    given["pos"] = kinds[p.positions].to(p.device)
    if p.has_classes:
        *rows, classes = given["q"].shape
        given["pos"] = torch.randint(classes, rows, generator=generator).to(p.device)
    if p.layout in ("gaps", "packed"):
        given["pos"] = torch.stack([given["pos"], 0 * given["pos"]], -1)[..., 0]
    given["inv"] = torch.rand(D, generator=generator).to(p.device)
    given["cu"] = torch.randint(1, 9, (4,), generator=generator).cumsum(0).int().to(p.device)
    if call.overlap and call.outer != "train":
        _overlay(given, call.overlap, D, p.special)
    numbers = steady.choice([0.25, 0.1, 1e-6, 0.0, -0.0, 3.3]), steady.choice(INTEGERS)
    return given | dict(zip("sn", numbers))


def _overlay(given, overlap, shift, has_nans):
    """Lays one tensor into the storage of another, if it fits.

    A NaN's bits are not promised, so with NaNs no tensor may show them as another dtype's numbers.
    """
    name, other = re.split("[=~]", overlap)
    view, base = given[name], given[other]
    room = (base.untyped_storage().nbytes() - byte_length(view)) // view.itemsize
    if view.numel() and room >= 0 and not (has_nans and view.dtype != base.dtype):
        start = base.storage_offset() * base.itemsize // view.itemsize if "=" in overlap else shift
        storage, offset = base.untyped_storage(), min(start, room)
        given[name] = view.new_empty(0).set_(storage, offset, view.shape, view.stride())
        if view.dtype == base.dtype:  # a real view, which shares the version counter too
            given[name] = base.as_strided(view.shape, view.stride(), offset)
