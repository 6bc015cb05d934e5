"""Puts a fused region into words for the report."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from fuserope.graph.examples import example
from fuserope.graph.operands import concrete
from fuserope.ir.primitives import formulas
from fuserope.ir.values import in_order
from fuserope.patterns.rope.proof import short_name
from fuserope.patterns.rope.rotations import Rotation, rotations_of
from fuserope.regions.extraction import Extraction

_NORMS = {
    "rms_norm": "RMSNorm",
    "layer_norm": "LayerNorm",
    "mean": "mean",
    "sum": "sum",
    "var": "variance",
    "norm2": "L2 norm",
}


def layout(found: Extraction) -> str:
    """Such as `halves: bf16[1, 32, s0, 128], bf16[1, 8, s0, 128]`."""
    pairings = ", ".join(dict.fromkeys(map(_pairing, rotations_of(found.region))))
    plan = found.plan
    stores = [_typed(output.value.dtype, output.layout.shape) for output in plan.outputs]
    stores += [f"{_typed(write.value.dtype, write.value.shape)} in place" for write in plan.writes]
    return f"{pairings}: {_counted(stores)}"


def norm(found: Extraction) -> str:
    rotated = {seed for rotation in rotations_of(found.region) for seed in rotation.ends}
    origins, names = found.origins, []
    for value in found.plan.values:
        if value.op in formulas.REDUCTIONS:
            (rows, *_), name = value.args, _NORMS[value.op]
            while rows.op == "reshape":
                rows = rows.args[0]
            if value.op in ("mean", "sum") and rows.op == "mul" and rows.args[0] is rows.args[1]:
                name = "RMSNorm" if value.op == "mean" else "L2 norm"
            after = any(origins.get(part) in rotated for part in in_order(value.args))
            place = " after the rotation" * after
            names.append(f"{name} over {value.args[0].shape[-1]} channels{place}")
    return ", ".join(dict.fromkeys(names))


def formula(found: Extraction) -> str:
    return "; ".join(
        dict.fromkeys(rotation.proof.formula for rotation in rotations_of(found.region))
    )


def _pairing(rotation: Rotation) -> str:
    pairs, shape = rotation.proof.pairs, concrete(example(rotation.source).shape)
    if example(rotation.ends[0]).is_complex():
        return "complex"
    if pairs is None:
        return "pairs from an index tensor"
    distances = {high - low for low, high in pairs}
    if distances == {1}:
        return "adjacent" if rotation.proof.dim == len(shape) - 1 else "halves"
    name, dim = "halves" if distances == {len(pairs)} else "pairs", rotation.proof.dim - len(shape)
    return name if dim == -1 else f"{name} along dimension {dim}"


def _typed(dtype: object, shape: Iterable[object]) -> str:
    return f"{short_name(dtype)}[{', '.join(map(str, shape))}]"


def _counted(items: list[str]) -> str:
    return ", ".join(item if n == 1 else f"{n} × {item}" for item, n in Counter(items).items())
