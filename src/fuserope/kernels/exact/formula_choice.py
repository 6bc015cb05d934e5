"""Decides who computes each library op of a plan: the kernel, or ATen inside the fused call."""

from __future__ import annotations

from collections.abc import Collection, Sequence, Set
from dataclasses import dataclass, replace
from typing import Any

from fuserope.ir.plan import Plan
from fuserope.ir.primitives import formulas
from fuserope.ir.sizes import Hints
from fuserope.ir.values import Unsupported, Value, viewed
from fuserope.kernels.exact.probes import candidates, row_count
from fuserope.kernels.lower import BY_ATEN, BY_TABLE, Lowered, lower
from fuserope.kernels.target import Target


@dataclass(frozen=True)
class FormulaChoice:
    exact: bool
    """The option `fuserope.exact`."""
    confirmed: Collection[tuple[Value, Any]]
    """The formulas that are known to have ATen's bits."""
    ordered: bool = True
    """Whether the kernel may sum in ATen's order at all."""

    def choices(
        self, plan: Plan, hints: Hints, misaligned: Set[int] = frozenset()
    ) -> dict[Value, Any]:
        """`misaligned` holds the inputs that do not start at a multiple of 16 bytes."""
        chosen = {}
        for value in filter(formulas.is_library, plan.values):
            sums = value.op in formulas.REDUCTIONS
            options = (
                [] if sums and not self.ordered else candidates(value, row_count(value, hints))
            )
            known = [choice for choice in options if (value, choice) in self.confirmed]
            shifted = (
                x.op == "input" and x.attrs[0] in misaligned for x in map(viewed, value.args)
            )
            if sums and known and any(shifted):  # ATen then takes another path
                known = [BY_ATEN]
            if not known and (value, BY_TABLE) in self.confirmed:
                known = [BY_TABLE]
            chosen[value] = (known or ([BY_ATEN] if self.exact else [*options, None]))[0]
        return chosen

    def refused(self, plan: Plan, hints: Hints) -> list[Value]:
        """The library ops that lose eager's bits because no formula passed its probe."""
        return [
            value
            for value, choice in self.choices(plan, hints).items()
            if choice not in (None, BY_ATEN) and (value, choice) not in self.confirmed
            if value.op != "depthwise"  # it is not probed where cuDNN runs it
        ]

    def delegated(self, plan: Plan, hints: Hints) -> list[Value]:
        return [value for value, choice in self.choices(plan, hints).items() if choice == BY_ATEN]

    def is_exact(self, plan: Plan, hints: Hints) -> bool:
        chosen = self.choices(plan, hints).items()
        return all(
            choice == BY_ATEN or (value, choice) in self.confirmed for value, choice in chosen
        )

    def fitted(
        self, plan: Plan, sizes: Sequence[int], target: Target
    ) -> tuple[FormulaChoice, Lowered]:
        """Gives up ATen's order if the plan's pieces cut across it."""
        try:
            return self, self.lower(plan, sizes, target)
        except Unsupported:
            choice = replace(self, ordered=False)
            return choice, choice.lower(plan, sizes, target)

    def lower(
        self, plan: Plan, sizes: Sequence[int], target: Target, misaligned: Set[int] = frozenset()
    ) -> Lowered:
        return lower(plan, sizes, self.choices(plan, Hints(sizes), misaligned), target)
