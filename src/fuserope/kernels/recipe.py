"""Decides who computes each library op of a plan: the kernel, or ATen inside the fused call."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

from fuserope.ir import formulas
from fuserope.ir.plan import Plan
from fuserope.ir.sizes import Hints
from fuserope.ir.values import Unsupported, Value
from fuserope.kernels.launch import Target
from fuserope.kernels.lower import BY_ATEN, Lowered, lower
from fuserope.kernels.probes import candidates, row_count


@dataclass(frozen=True)
class Recipe:
    exact: bool
    """The option `fuserope.exact`."""
    confirmed: Collection[tuple[Value, Any]]
    """The formulas that are known to have ATen's bits."""
    ordered: bool = True
    """Whether the kernel may sum in ATen's order at all."""

    def choices(self, plan: Plan, hints: Hints, aligned: bool = True) -> dict[Value, Any]:
        chosen = {}
        for value in filter(formulas.is_library, plan.values):
            options = candidates(value, row_count(value, hints))
            # ATen's norms take another path on misaligned rows.
            if value.op in formulas.REDUCTIONS and not (
                self.ordered and (aligned or not self.exact)
            ):
                options = []
            known = [choice for choice in options if (value, choice) in self.confirmed]
            chosen[value] = (known or ([BY_ATEN] if self.exact else [*options, None]))[0]
        return chosen

    def is_exact(self, plan: Plan, hints: Hints) -> bool:
        chosen = self.choices(plan, hints).items()
        return all(
            choice == BY_ATEN or (value, choice) in self.confirmed for value, choice in chosen
        )

    def fitted(self, plan: Plan, sizes: Sequence[int], target: Target) -> tuple[Recipe, Lowered]:
        """Gives up ATen's order if the plan's pieces cut across it."""
        try:
            return self, self.lower(plan, sizes, target, True)
        except Unsupported:
            recipe = replace(self, ordered=False)
            return recipe, recipe.lower(plan, sizes, target, True)

    def lower(self, plan: Plan, sizes: Sequence[int], target: Target, aligned: bool) -> Lowered:
        return lower(plan, sizes, self.choices(plan, Hints(sizes), aligned), target)
