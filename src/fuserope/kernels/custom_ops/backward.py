"""The backward pass as one plan, which is fast and does not keep eager's roundings."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fuserope.ir.gradient import backward_plan
from fuserope.ir.plan import Plan
from fuserope.ir.sizes import Hints
from fuserope.kernels import reference
from fuserope.kernels.custom_ops.history import Gradients, History


@dataclass(frozen=True)
class Backward:
    """One autograd node: from the gradients of some outputs to those of the inputs behind them."""

    outputs: tuple[int, ...]
    sources: tuple[frozenset[int], ...]
    """For each of those outputs, the inputs that its gradient goes to."""
    plan: Plan
    operands: tuple[int, ...]
    """Where `plan` finds its tensors, among the call's inputs followed by the gradients."""

    @classmethod
    def of(
        cls, plan: Plan, outputs: Sequence[int], needed: Sequence[bool], hints: Hints
    ) -> Backward:
        part = replace(plan, outputs=tuple(plan.outputs[n] for n in outputs))
        sources = [
            frozenset(slot for slot in plan.slots_read([output.value]) if needed[slot])
            for output in part.outputs
        ]
        wanted = [any(slot in slots for slots in sources) for slot in range(len(needed))]
        derived, operands = backward_plan(part, wanted, hints).without_unread_inputs()
        return cls(tuple(outputs), tuple(sources), derived, tuple(operands))

    def as_node(self, forward: Plan, run: Callable[..., Sequence[Tensor]]) -> History:
        """`run` is the op of `plan`."""
        count, targets = len(forward.inputs), sorted(frozenset[int]().union(*self.sources))
        saved = [slot for slot in self.operands if slot < count]

        def pull(kept: Sequence[Tensor], incoming: Gradients, scalars: Sequence[Any]) -> Gradients:
            tensors, like = dict(zip(saved, kept)), next(g for g in incoming if g is not None)
            for slot, (number, gradient) in enumerate(zip(self.outputs, incoming), count):
                if gradient is None:
                    sizes = Hints(scalars[forward.numbers :])
                    shape, _, dtype = forward.outputs[number].layout.resolved(sizes)
                    gradient = like.new_zeros(shape, dtype=dtype)
                tensors[slot] = gradient
            args = *(tensors[slot] for slot in self.operands), *scalars
            # With gradients on, this pass is to be differentiated too.
            again = torch.is_grad_enabled()
            found = reference.run(self.plan, args, traced=True) if again else run(*args)
            # An optimiser leaves a weight alone only if its gradient is None.
            due = {s for slots, g in zip(self.sources, incoming) if g is not None for s in slots}
            return [g if slot in due else None for slot, g in zip(targets, found)]

        return History(self.outputs, targets, saved, pull)
