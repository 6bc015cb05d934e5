"""One call of a fused op in straight-line code: no dispatcher, and no views.

    q = packed[..., :64].view(b, s, h, d); y = rope(q, cos)      becomes      y = site(packed, cos)

The first call with some layouts builds the views. It tells where they lie in their tensors, and
later calls need only addresses.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fuserope.compat.dispatch import allocator, current_index
from fuserope.compat.tracing import storage_key

MAX_LAYOUTS = 256

_SOURCE = """
def site({given}):
    if (known := layouts.get(key := ({key}))) and current_index() == index:
        replay, {shapes} = known
        {allocations}
        if attempt(replay, {addresses}):
            {versions}
            return {results}
    return first(key, {given})
"""


def site(
    op: Any, views: Callable[..., Sequence[Any]], given: Sequence[str], owners: Sequence[int],
    device: torch.device,
) -> Callable[..., Any]:  # fmt: skip
    """`views` makes the arguments of `op`. Its tensors lie in those at the places `owners`.

    For each argument of `views`, `given` says what tells its layout: "tensor", "number", or
    "fixed" for a tensor whose layout is guarded.
    """
    schema, layouts = op._schema, dict[Any, Any]()
    names, outputs = [f"x{n}" for n in range(len(given))], range(len(schema.returns))
    keys = {"tensor": "{0}.shape, {0}.stride(), ", "number": "{0}, ", "fixed": ""}
    written = [names[o] for o, p in zip(owners, schema.arguments) if p.alias_info]
    results = [f"y{n}" for n in outputs]

    def first(key: Any, *tensors: Any) -> Any:
        args = views(*tensors)
        result = op.implementation(*args)
        pairs = [(x, tensors[owner]) for x, owner in zip(args, owners)]
        inside = all(storage_key(x) == storage_key(o) and not o.data_ptr() % 16 for x, o in pairs)
        signed = any(type(x) is float and not x for x in args)  # a key cannot tell 0.0 from -0.0
        offsets = [x.data_ptr() - owner.data_ptr() for x, owner in pairs]
        if inside and not signed and (replay := op.replayer(args, offsets)):
            if len(layouts) >= MAX_LAYOUTS:
                layouts.clear()
            made = [result] if isinstance(result, Tensor) else result or ()
            layouts[key] = replay, *((tuple(y.shape), y.stride(), y.dtype) for y in made)
        return result

    source = _SOURCE.format(
        given=", ".join(names),
        key="".join(keys[kind].format(name) for name, kind in zip(names, given)),
        shapes="".join(f"layout{n}, " for n in outputs),
        allocations="; ".join(f"y{n} = allocate(*layout{n})" for n in outputs),
        addresses=", ".join(f"{x}.data_ptr()" for x in (*(names[o] for o in owners), *results)),
        versions=f"increment_version([{', '.join(written)}])" * bool(written),
        results=", ".join(results),
    )
    scope = {"layouts": layouts, "first": first, "attempt": _attempt, "index": device.index}
    scope |= {"allocate": allocator(device), "current_index": current_index(device)}
    scope |= {"__name__": __name__, "increment_version": torch.autograd.graph.increment_version}
    exec(source, scope)
    return scope["site"]  # type: ignore[return-value]


def _attempt(replay: Callable[..., bool], *addresses: int) -> bool:
    try:
        return replay(*addresses)
    except Exception:  # the op's own call meets it too, and knows what to do
        return False
