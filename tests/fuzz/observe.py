"""All that can be seen of one call, and the first difference between two such views."""

import random
from typing import NamedTuple

import torch

from fuzz.calls import grad_mode_of, setting_of
from fuzz.inputs import arguments


class Observation(NamedTuple):
    facts: dict
    tensors: list
    """The results, the arguments, all of each argument's storage, and the last call's results."""
    gradients: list | Exception
    """For each backward pass, a gradient or None for each argument and result."""


def observations(p, compile_it=lambda module: module):
    """Yields one for each call. A call that raises yields its exception, and is the last."""
    module, given, earlier = p.module(), {}, []
    function = compile_it(module)
    for number, call in enumerate(p.calls):
        given = arguments(p, number, given)
        if p.in_module:
            module.w = given["w"]
        try:
            with setting_of(call):
                seen, earlier = _observe(p, function, number, dict(given), earlier)
        except Exception as error:
            yield error
            return
        yield seen


def _observe(p, function, number, given, earlier):
    r, leaves = random.Random(p.seed), []
    if p.calls[number].outer == "train":
        for name in [name for name in ("q", "k", "w", "cos") if name == "q" or r.random() < 0.6]:
            leaves.append(x := (given[name] if name == "w" else given[name].detach()))
            x.requires_grad_()
            if name in ("q", "k"):  # no leaf, so that the program may write to it
                x = x.new_empty_strided(x.shape, x.stride()).copy_(x)
            given[name] = x
    for name, dim in p.static.items():
        torch._dynamo.mark_static(given[name], dim)
    tensors = [x for x in given.values() if isinstance(x, torch.Tensor)]
    whole = [x.detach().new_empty(0).set_(x.untyped_storage()) for x in tensors]
    whole = [] if leaves else whole  # `empty_strided` leaves gaps
    versions = [x._version for x in tensors]
    torch.manual_seed(number)
    with grad_mode_of(p.calls[number], p.device):
        results = list(function(*(given | {"w": None} if p.in_module else given).values()))

    seen = results + tensors
    homes = [x.untyped_storage()._cdata if x.numel() else None for x in seen]
    facts = {
        "aliasing": [homes.index(home) if home else None for home in homes],
        "rng": torch.rand(2, device=p.device).tolist(),
        "identity": [[x is y for y in seen].index(True) for x in seen],
        "written": [x._version != old for x, old in zip(tensors, versions) if x.numel()],
    }
    for i, x in enumerate(seen):
        facts[f"meta {i}"] = x.shape, x.dtype, x.requires_grad, x.is_conj()
        steps = [step for size, step in zip(x.shape, x.stride()) if size > 1 and x.numel()]
        facts[f"strides {i}"] = steps, x.storage_offset() if steps else 0
    values = [_plain(x) for x in seen + whole + earlier]
    try:
        gradients = _gradients(results, leaves, given, r, p.reentrant) if leaves else []
    except RuntimeError as error:
        gradients = error
    else:
        facts["rng after backward"] = torch.rand(2, device=p.device).tolist()
    return Observation(facts, values, gradients), results


def _plain(x):
    x = x.detach().resolve_conj().resolve_neg().to("cpu", copy=True)
    return torch.view_as_real(x) if x.is_complex() else x


def _gradients(results, leaves, given, r, reentrant):
    """Backward from all results at once, or from one after another, maybe after a late write."""
    tracked = [x for x in results if x.grad_fn]
    passes = [tracked] if r.random() < 0.6 else [[x] for x in tracked]
    wanted = leaves + (tracked if r.random() < 0.5 else [])
    if r.random() < 0.2:
        given[r.choice(["q", "k", "w"])].detach().mul_(2)
    generator, found = torch.Generator().manual_seed(0), []
    for ends in filter(None, passes):
        seeds = [torch.randn(x.shape, generator=generator).to(x) for x in ends]
        if reentrant:  # such a checkpoint refuses `grad`
            torch.autograd.backward(ends, seeds)
            gradients = [x.grad for x in leaves]
        else:
            gradients = torch.autograd.grad(ends, wanted, seeds, allow_unused=True)
        found += [x if x is None else _plain(x) for x in gradients]
    return found


def _same(a, b):
    return ((a == b) & (a.signbit() == b.signbit())) | (a.isnan() & b.isnan())


def difference(want, got, exact):
    """Unless `exact`, values need only be close, and layouts and gradients are Inductor's own."""
    if isinstance(want, Exception) or isinstance(got, Exception):
        return _raising_difference(want, got, exact)
    for key, value in want.facts.items():
        if got.facts.get(key, value) != value and (
            exact or key.startswith("meta") or key == "aliasing"
        ):
            return f"{key}: {value} but {got.facts[key]}"
    coarse = 0.1 if any(x.dtype.itemsize == 2 for x in want.tensors) else 0.03
    for i, (a, b) in enumerate(zip(want.tensors, got.tensors, strict=True)):
        same = _same(a, b)
        if not exact:
            close = torch.isclose(a.double(), b.double(), coarse, coarse)
            same |= close | ~a.isfinite() | ~b.isfinite()
        if not same.all():
            example = f"{a[~same][0].item()!r} but {b[~same][0].item()!r}"
            return f"values {i}: {int((~same).sum())} of {a.numel()}, such as {example}"
    return _gradient_difference(want.gradients, got.gradients, 0 if exact else coarse)


def _raising_difference(want, got, exact):
    """At least one of the two is an exception."""
    if not isinstance(want, Exception):
        return f"raises {type(got).__name__}: {str(got)[:300]}"
    if exact and not isinstance(got, Exception):
        return f"returns, but eager raises {type(want).__name__}: {str(want)[:300]}"
    return None


def _gradient_difference(want, got, tolerance):
    """Without a `tolerance`, as bits."""
    if isinstance(want, Exception) or isinstance(got, Exception):
        found = _raising_difference(want, got, exact=not tolerance)
        return found and f"backward {found}"
    for i, (a, b) in enumerate(zip(want, got, strict=True)):
        if (a is None) != (b is None):
            return f"gradient {i}: {'None' if a is None else 'a tensor'} in eager only"
        if a is not None and not tolerance and not _same(a, b).all():
            return f"gradient {i}: {int((~_same(a, b)).sum())} of {a.numel()} have other bits"
        if a is not None and a.isfinite().all() and b.isfinite().all():
            a, b = a.double(), b.double()
            if (a - b).norm() > tolerance * (a.norm() + a.numel() ** 0.5):
                return f"gradient {i}: off by {(a - b).norm():.3g}, at a norm of {a.norm():.3g}"
    return None
