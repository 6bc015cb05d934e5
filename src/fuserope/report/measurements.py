"""What was measured while a report was open, as plain data."""

from __future__ import annotations

from dataclasses import dataclass

from fuserope.ir.remarks import Location

PRODUCTS, ATTENTION, FUSED, OUTSIDE = "products", "attention", "fused regions", "other ops"


@dataclass(frozen=True)
class Compile:
    """One compile of one function."""

    name: str
    location: Location
    seconds: float
    why: str
    """The guard of an earlier compile that failed. Empty for a function's first compile."""
    gave_up: bool = False
    """Whether Dynamo reached its limit of recompiles instead, and ran the function uncompiled."""


@dataclass(frozen=True)
class OpTime:
    """All calls of one op in one call of the model. On a GPU, the time is that of their kernels."""

    op: str
    kind: str
    count: int
    seconds: float


@dataclass(frozen=True)
class Cost:
    """Of one call of the model."""

    seconds: float
    peak_bytes: int
    """Beyond what was allocated before the call."""
    ops: tuple[OpTime, ...]
    """The costliest first."""


@dataclass(frozen=True)
class Difference:
    """The first way in which two runs differ."""

    what: str
    where: str
    """The first module at which they do, in words. Empty if that is not known."""
    module: str | None
    """Its path. Empty for the root."""


@dataclass(frozen=True)
class Comparison:
    """The compiled model beside the uncompiled one."""

    exact: bool
    calls: int
    """How many calls were compared."""
    tensors: int
    """How many were compared after each call: results, inputs, state and gradients."""
    gradients: int
    difference: Difference | None
    eager_repeats: bool
    """If not, `difference` is one between two uncompiled runs."""
    advice: str
    device: str
    eager: Cost
    compiled: Cost
