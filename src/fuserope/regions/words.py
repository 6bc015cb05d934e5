"""The parts of a region's description that do not depend on its pattern."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable

from fuserope.ir.plan import Plan
from fuserope.ir.printer import tensor_type
from fuserope.ir.values import Value
from fuserope.regions.extraction import Extraction

_NORMS = {
    "rms_norm": "RMSNorm",
    "layer_norm": "LayerNorm",
    "mean": "mean",
    "running_mean": "mean",
    "sum": "sum",
    "var": "variance",
    "std": "standard deviation",
    "norm2": "L2 norm",
}


def stores(plan: Plan) -> str:
    """What the plan stores, in words such as `2 × bf16[1, 32, s0, 128]`."""
    items = [tensor_type(output.value.dtype, output.layout.shape) for output in plan.outputs]
    items += [
        f"{tensor_type(write.value.dtype, write.value.shape)} in place" for write in plan.writes
    ]
    return ", ".join(item if n == 1 else f"{n} × {item}" for item, n in Counter(items).items())


def norms(found: Extraction, place: Callable[[Value], str] = lambda _: "") -> str:
    names = []
    for value in found.plan.values:
        if value.op in _NORMS:
            (rows, *_), name = value.args, _NORMS[value.op]
            while rows.op == "reshape":
                rows = rows.args[0]
            if value.op in ("mean", "sum") and rows.op == "mul" and rows.args[0] is rows.args[1]:
                name = "RMSNorm" if value.op == "mean" else "L2 norm"
            names.append(f"{name} over {value.args[0].shape[-1]} channels{place(value)}")
    return ", ".join(dict.fromkeys(names))
