"""One call of a fused op in straight-line code: no dispatcher, and no views.

    q = packed[..., :64].view(b, s, h, d); y = rope(q, cos)      becomes      y = site(packed, cos)

The first call with some layouts builds the views. It tells where they lie in their tensors, and
later calls need only addresses.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from fuserope.compat.dispatch import allocator, current_index, mark_written
from fuserope.compat.tracing import storage_key
from fuserope.kernels.custom_ops.runner import Runner, alignments

MAX_LAYOUTS = 256
_SOURCE = """
def site({given}):
    if (known := layouts.get(key := ({key}))) and current_index() == index:
        launch, {offsets}{shapes} = known
        {addresses}
        if not ({misaligned}):
            {versions}
            {allocations}
            try:
                if launch({arguments}):
                    return {results}
            except OutOfMemoryError:
                raise
            except Exception:  # the full call tries once more, and then falls back
                layouts.clear()
    return first(key, {given})
"""


def site(
    runner: Runner,
    views: Callable[..., Sequence[Any]],
    given: Sequence[str],
    owners: Sequence[int],
    device: torch.device,
    donor: int | None = None,
) -> Callable[..., Any]:
    """`views` makes the op's arguments. Its tensors and numbers come from the places `owners`.

    For each argument of `views`, `given` says what tells its layout: "tensor", "number", or
    other text for a tensor whose layout is guarded. The result may take the memory of the `donor`.
    """
    plan, layouts, sizes = runner.plan, dict[Any, Any](), alignments(runner.plan)
    names, outputs = [f"x{n}" for n in range(len(given))], range(len(plan.outputs))
    inputs, results = range(len(plan.inputs)), [f"y{n}" for n in outputs]
    keys = {"tensor": "{0}.shape, {0}.stride(), ", "number": "{0}, "}

    def first(key: Any, *tensors: Any) -> Any:
        args = views(*tensors)
        result, launch = runner(*args), runner.bind(args).launch
        pairs = [(args[n], tensors[owners[n]]) for n in inputs]
        inside = all(storage_key(x) == storage_key(owner) for x, owner in pairs)
        inside &= not any(owner.data_ptr() % size for (_, owner), size in zip(pairs, sizes))
        if donor is not None:  # its real layout must be the planned one
            inside &= (
                args[donor].stride() == result.stride()
                and args[donor].data_ptr() == pairs[donor][1].data_ptr()
            )
        if launch and inside and not runner.fallback.broken:
            if len(layouts) >= MAX_LAYOUTS:
                layouts.clear()
            offsets = (x.data_ptr() - owner.data_ptr() for x, owner in pairs)
            layouts[key] = launch, *offsets, *plan.returned(args)
        return result

    arguments = [*(f"p{n} + offset{n}" for n in inputs), *(f"{y}.data_ptr()" for y in results)]
    arguments += (names[owner] for owner in owners[len(inputs) :][: plan.numbers])
    written = ", ".join(names[owners[slot]] for slot in plan.written)
    allocations = [f"y{n} = allocate(*layout{n})" for n in outputs]
    if donor is not None:
        allocations = [f"y0 = {names[owners[donor]]}.as_strided(*layout0[:2])"]
    source = _SOURCE.format(
        given=", ".join(names),
        key="".join(keys.get(kind, "").format(name) for name, kind in zip(names, given)),
        offsets="".join(f"offset{n}, " for n in inputs),
        shapes="".join(f"layout{n}, " for n in outputs),
        addresses="; ".join(f"p{n} = {names[owners[n]]}.data_ptr()" for n in inputs),
        misaligned=" | ".join(f"p{n} & {size - 1}" for n, size in enumerate(sizes)),
        versions=f"mark_written([{written}])" * bool(written),
        allocations="; ".join(allocations),
        arguments=", ".join(arguments),
        results=", ".join(results),
    )
    scope = {"layouts": layouts, "first": first, "index": device.index, "__name__": __name__}
    scope |= {"allocate": allocator(device), "current_index": current_index(device)}
    scope |= {"mark_written": mark_written, "OutOfMemoryError": torch.OutOfMemoryError}
    exec(source, scope)
    return scope["site"]  # type: ignore[return-value]
