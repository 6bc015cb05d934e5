"""Puts a fused region into words for the report."""

from __future__ import annotations

from fuserope.graph.examples import example
from fuserope.graph.operands import concrete
from fuserope.ir.values import Value, in_order
from fuserope.patterns.rope.rotations import Rotation, rotations_of
from fuserope.regions import words
from fuserope.regions.extraction import Extraction


def layout(found: Extraction) -> str:
    """Such as `halves: bf16[1, 32, s0, 128], bf16[1, 8, s0, 128]`."""
    pairings = ", ".join(dict.fromkeys(map(_pairing, rotations_of(found.region))))
    return f"{pairings}: {words.stores(found.plan)}"


def norm(found: Extraction) -> str:
    rotated = {seed for rotation in rotations_of(found.region) for seed in rotation.ends}

    def place(statistic: Value) -> str:
        after = any(found.origins.get(part) in rotated for part in in_order(statistic.args))
        return " after the rotation" * after

    return words.norms(found, place)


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
