"""The columns of a kernel's tile."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from fuserope.ir.index import Box, Split, Var
from fuserope.ir.sizes import next_power_of_two

MAX_RUN = 512
"""The most neighbouring elements of a row that one load covers. Longer rows take several."""


@dataclass(frozen=True)
class Lanes:
    """Variables laid along the columns, outermost first, each padded to a power of two.

    Variables are named by this geometry, so equal loads in different pieces are one expression.
    """

    extents: tuple[int, ...]
    width: int

    @staticmethod
    def of(variables: Sequence[Var], least: int = 1) -> Lanes:
        """The lanes of `variables`, with at least `least` columns unless there are none."""
        extents = tuple(var.extent for var in variables)
        return Lanes(
            extents, max(math.prod(map(next_power_of_two, extents)), least if extents else 1)
        )

    @property
    def vars(self) -> tuple[Var, ...]:
        return tuple(Var((self, i), extent) for i, extent in enumerate(self.extents))

    def place(self, position: int) -> tuple[int, int]:
        """How many columns one step of a variable is, and how many all its padded steps are."""
        inner = math.prod(map(next_power_of_two, self.extents[position + 1 :]))
        return inner, inner * next_power_of_two(self.extents[position]) if position else self.width


def lanes_of(var: Var) -> Lanes | None:
    owner = var.name[0] if isinstance(var.name, tuple) else None
    return owner if isinstance(owner, Lanes) else None


def on_lanes(box: Box, variables: Sequence[Var], least: int = 1) -> Box:
    return box.renamed(dict(zip(variables, Lanes.of(variables, least).vars)))


def limit_run(variables: Sequence[Var], step: int, run: int) -> None:
    """Raise `Split` until the variables cover at most `run` elements that are `step` apart."""
    if variables:
        most = max(run // (step * Lanes.of(variables[1:]).width), 1)
        if variables[0].extent > most:
            raise Split(variables[0], most)
