"""Compile each stress case and compare it with eager.

A case's calls are made twice over, cold and then warm under the profiler. Both rounds are
compared: outputs, the arguments and module state after each call, and gradients.
"""

from __future__ import annotations

from contextlib import ExitStack, contextmanager, nullcontext
from typing import NamedTuple

import torch
import torch._dynamo
import torch._inductor.config
from torch._library.utils import lookup_op
from torch.profiler import ProfilerActivity, profile
from torch.utils._pytree import keystr, tree_leaves_with_path

from support.marks import INDUCTOR
from support.programs import Case

PREFIX = "fuserope::"
PRODUCTS = {"aten::mul", "aten::addcmul", "aten::conv1d"}
# Relative to |element| + the RMS of its row: a rotation cancels, so its rounding error
# follows the size of the row, not of the element.
TOLERANCE = {torch.float64: 1e-12, torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 2e-2}


class Seen(NamedTuple):
    traits: dict
    values: torch.Tensor | None = None


def labelled(label, tree):
    return {label + keystr(path): leaf for path, leaf in tree_leaves_with_path(tree)}


def observe(leaves, inputs=(), layout=True):
    """Copy what a caller could see of each leaf at this moment."""
    seen, owners = {}, {}
    for name, x in leaves.items():
        if not isinstance(x, torch.Tensor):
            seen[name] = Seen({"value": x})
            continue
        traits = {"dtype": x.dtype, "shape": tuple(x.shape), "device": x.device}
        if layout and x.numel():
            traits["requires_grad"] = x.requires_grad
            traits["strides"] = tuple(s if n > 1 else None for n, s in zip(x.shape, x.stride()))
            # Views of an input must stay so; two outputs may be separate parts of one buffer.
            storage = x.untyped_storage().data_ptr()
            shared = name in inputs or owners.get(storage) in inputs
            traits["memory of"] = owners.setdefault(storage if shared else x.data_ptr(), name)
        values = x.detach().resolve_conj().to("cpu", copy=True)
        seen[name] = Seen(traits, torch.view_as_real(values) if x.is_complex() else values)
    return seen


@contextmanager
def profiled(**options):
    """torch 2.14 calls custom_op overloads by a shortcut that the profiler cannot see."""
    with ExitStack() as stack:
        names = (name for name in torch._C._dispatch_get_all_op_names() if name.startswith(PREFIX))
        for op in map(lookup_op, names):
            if getattr(op, "_pyobj_dispatcher", None):
                op._enable_pyobj_dispatch(False)
                stack.callback(op._enable_pyobj_dispatch, True)
        yield stack.enter_context(profile(activities=[ProfilerActivity.CPU], **options))


def count(events):
    """Returns (fused ops, products that ran outside any other op)."""

    def outermost(event):
        while event := event.cpu_parent:
            if event.name.startswith((PREFIX, "aten::")):
                return False
        return True

    names = [event.name for event in events if outermost(event)]
    return sum(name.startswith(PREFIX) for name in names), sum(name in PRODUCTS for name in names)


def gradients(outputs, inputs):
    outputs, inputs = (
        {name: x for name, x in leaves.items() if getattr(x, "requires_grad", False)}
        for leaves in (outputs, inputs)
    )
    if not outputs:
        return {}
    rng = torch.Generator().manual_seed(1)
    seeds = [torch.randn(y.shape, generator=rng).to(y) for y in outputs.values()]
    grads = torch.autograd.grad(
        list(outputs.values()), list(inputs.values()), seeds, materialize_grads=True
    )
    return {f"grad of {name}": grad for name, grad in zip(inputs, grads)}


def execute(case: Case, device, compiler=None):
    """Run a fresh copy of the case. Yields (call, what was seen, op counts if warm)."""
    program, calls = case.build(device)
    run = compiler(program) if compiler else program
    for step, args in enumerate(calls * 2):
        index, warm = step % len(calls), step >= len(calls)
        with torch.set_grad_enabled(case.grad), case.context(torch.device(device).type, index):
            if case.between and step:
                case.between(program, *args)
            torch.manual_seed(step)
            with profiled() if warm else nullcontext() as profiler:
                outputs = labelled("output", run(*args))
        inputs = labelled("args", args)
        if isinstance(program, torch.nn.Module):
            inputs |= program.state_dict(keep_vars=True)
        seen = observe(inputs | outputs, inputs)
        if case.grad:
            seen |= observe(gradients(outputs, inputs), layout=False)
        ops = count(profiler.events()) if profiler else None
        yield f"{'warm' if warm else 'cold'} call {index}", seen, ops


def mismatches(got, want, bitwise):
    """Yields (kind of difference, mask of the elements that show it)."""
    if not want.is_floating_point():
        yield "values", got != want
        return
    info, tolerance = torch.finfo(want.dtype), TOLERANCE[want.dtype]
    got, want = got.double(), want.double()
    yield "NaN placement", got.isnan() != want.isnan()
    yield "infinities", (got.isinf() | want.isinf()) & (got != want)
    if bitwise:
        yield "bits", ((got != want) | (got.signbit() != want.signbit())) & ~want.isnan()
        return
    size = want.nan_to_num(0, 0, 0).abs()
    row = size.square().mean(-1, keepdim=True).sqrt()
    denormal_step = info.smallest_normal * info.eps
    yield "values", (got - want).abs() > tolerance * (size + row) + 2 * denormal_step


def difference(got, want, bitwise):
    for name, expected in want.items():
        if name not in got:
            return f"{name} is missing"
        actual = got[name]
        for trait, value in expected.traits.items():
            if actual.traits.get(trait) != value:
                return f"{name}: {trait} {actual.traits.get(trait)}, eager {value}"
        if expected.values is None:
            continue
        exact = bitwise and not name.startswith("grad of")
        for kind, mask in mismatches(actual.values, expected.values, exact):
            if mask.any():
                at = tuple(mask.nonzero()[0].tolist())
                return (
                    f"{name}: {kind}: {int(mask.sum())} of {mask.numel()} differ, first at {at}: "
                    f"{actual.values[at].item()!r}, eager {expected.values[at].item()!r}"
                )
    if extra := got.keys() - want.keys():
        return f"unexpected {min(extra)}"
    return None


def check(case: Case, device="cpu", options=None):
    """Returns (the first failure or None, the number of fused ops in each warm call)."""
    exact = options != INDUCTOR

    def compiler(program):
        return torch.compile(program, backend="fuserope", dynamic=case.dynamic, options=options)

    reference, counts = list(execute(case, device)), []
    torch._dynamo.reset()
    with (
        # Falling back to eager would pass every comparison.
        torch._dynamo.config.patch(suppress_errors=False, fail_on_recompile_limit_hit=True),
        torch._dynamo.config.patch(case.dynamo),
        # Otherwise Inductor draws other random numbers than eager, by design.
        torch._inductor.config.patch(fallback_random=True),
    ):
        for (call, got, ops), (_, want, before) in zip(execute(case, device, compiler), reference):
            if problem := difference(got, want, exact):
                return f"{call}: {problem}", counts
            if ops is not None:
                # A fused op counts only if it took work away.
                counts.append(ops[0] if ops[1] < before[1] else 0)
    if exact and case.expect == "fuse" and 0 in counts:
        return f"not fused: {PREFIX} ops per warm call {counts}", counts
    return None, counts
