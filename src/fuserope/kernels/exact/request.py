"""What a pass asks of the kernels, and each way in which they may try to give it."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

import torch

from fuserope.ir.plan import Plan
from fuserope.ir.remarks import Reason
from fuserope.kernels.exact.samples import Draw
from fuserope.kernels.launch.executable import Executable


@dataclass(frozen=True)
class Request:
    plan: Plan
    device: torch.device
    sizes: tuple[int, ...]
    numbers: tuple[float, ...]
    """With `sizes`, the values at which the graph was traced."""
    exact: bool = True
    inductor: bool = False
    insists: bool = False
    """Whether an op is wanted even where Inductor would make better code of the nodes."""
    whole: bool = False
    """Whether a step that a kernel cannot do exactly is `Unsupported`, and not left to ATen."""
    needs_grad: tuple[bool, ...] = ()
    backward_groups: tuple[tuple[int, ...], ...] = ()
    """The outputs that need a gradient. Each group gets an autograd node of its own."""
    nodes: Hashable = None
    """Equal for equal original nodes. Two regions with one plan can still differ in eager."""


@dataclass(frozen=True)
class Attempt:
    """One way to run a plan. It is used if it passes the check against eager."""

    kernels: Executable | None
    """None for PyTorch ops."""
    draw: Draw
    """The inputs for the check."""
    source: str
    tolerance: float = 0
    inlined: bool = False
    """Whether Inductor is to compile the plan's PyTorch ops, instead of calling an op."""
    variant: str = ""
    """Tells the op from the one that another attempt would define."""
    loses_bits: bool = False
    """Whether it would be exact, had a probe not refused."""

    @property
    def exact(self) -> bool:
        return not (self.tolerance or self.inlined)


class KernelFailure(Exception):
    def __init__(self, reason: Reason, detail: str) -> None:
        super().__init__(detail)
        self.reason = reason
