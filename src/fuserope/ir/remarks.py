"""What the passes say about a graph: one record for each thing done or left undone."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum


@dataclass(frozen=True)
class Location:
    """A line of the user's code."""

    file: str
    line: int
    code: str = ""

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


class Reason(str, Enum):
    """Why something was left alone. The values are stable, and compare equal to plain strings."""

    NOT_A_ROTATION = "not_a_rotation"
    UNSUPPORTED_OP = "unsupported_op"
    UNSUPPORTED_TENSOR = "unsupported_tensor"
    UNSUPPORTED_INDEXING = "unsupported_indexing"
    MUTATION = "mutation"
    INTERMEDIATE_USED = "intermediate_used"
    TOO_LARGE = "too_large"
    NEEDS_GRADIENT = "needs_gradient"
    KERNEL_FAILED = "kernel_failed"
    MISMATCH = "mismatch"
    SEPARATE_BUFFERS = "separate_buffers"
    HOST_SYNC = "host_sync"
    INTERNAL_ERROR = "internal_error"
    GRAPH_BREAK = "graph_break"
    LEFT_TO_INDUCTOR = "left_to_inductor"
    LEFT_OUTSIDE = "left_outside"
    NO_KERNELS = "no_kernels"
    GRADIENT_DIFFERS = "gradient_differs"
    OTHER_PATH = "other_path"
    NO_CUDA_GRAPH = "no_cuda_graph"

    def __str__(self) -> str:
        return self.value


ADVISORY = frozenset(
    {Reason.GRAPH_BREAK, Reason.SEPARATE_BUFFERS, Reason.HOST_SYNC, Reason.LEFT_TO_INDUCTOR}
    | {Reason.LEFT_OUTSIDE, Reason.NO_KERNELS, Reason.GRADIENT_DIFFERS, Reason.OTHER_PATH}
    | {Reason.NO_CUDA_GRAPH}
)
"""The reasons that are no failure to fuse, which `fuserope.strict` lets pass."""


@dataclass(frozen=True)
class Replacement:
    """One call of a fused op."""

    location: Location
    module: str
    """The path of the innermost `nn.Module`, such as `layers.3.self_attn`; empty for the root."""
    op: str
    """The op's name under `torch.ops.fuserope`. Equal regions have equal names."""
    layout: str
    norm: str
    """Empty if there is none."""
    formula: str
    exact: bool
    """Whether the results have eager's bits, which those of every region have."""
    kernel_source: str
    nodes: tuple[str, ...]
    """Names of the replaced nodes, in the graph before the rewrite."""
    call: str
    """Name of the new node, in the graph after the rewrite."""
    plan: str = ""
    """All that the call computes, one primitive to a line."""


@dataclass(frozen=True)
class Fused(Replacement):
    """A rotation or a decode step."""


@dataclass(frozen=True)
class Glued(Replacement):
    """Any other region. Its `formula` lists the calls that it replaces."""


@dataclass(frozen=True)
class Outside:
    """The calls of one op on one line that are in no region, and are no large product."""

    location: Location
    module: str
    op: str
    count: int
    bytes: int
    """What they read and write together, at the sizes that were traced."""
    why: str


@dataclass(frozen=True)
class Missed:
    """Something that looked like work for fuserope, and kept its nodes."""

    location: Location
    module: str
    reason: Reason
    node: str
    """The name of the offending node, in the graph before the rewrite."""
    detail: str
    advice: str
    """What the user could change."""
    related: tuple[Location, ...] = ()
    """Other lines that take part, where the fault may lie instead."""


@dataclass(frozen=True)
class Hoisted:
    """Work that was repeated, and now runs once."""

    location: Location
    module: str
    what: str
    removed: int
    """How many copies are gone."""


Remark = Fused | Glued | Missed | Hoisted | Outside
