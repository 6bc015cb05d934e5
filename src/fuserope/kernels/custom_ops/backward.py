"""What autograd records of a fused call."""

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

    @property
    def targets(self) -> list[int]:
        """The inputs that get a gradient, in the order of the results of `plan`."""
        return sorted(frozenset[int]().union(*self.sources))


def recorder(
    plan: Plan, nodes: Sequence[tuple[Backward, Callable[..., Sequence[Tensor]]]]
) -> Callable[[Sequence[Tensor], Sequence[Any]], list[Tensor]]:
    """Gives the results of a call their history. Each node comes with the op that runs its plan."""
    functions = [(node, _function(plan, node, run)) for node, run in nodes]

    def record(results: Sequence[Tensor], args: Sequence[Any]) -> list[Tensor]:
        recorded = list(results)
        for node, function in functions:
            # Inside a tuple, autograd does not take a tensor for an input of the node.
            made = tuple(results[number] for number in node.outputs)
            tracked = function.apply((made, args), *(args[slot] for slot in node.targets))
            for number, result in zip(node.outputs, tracked):
                recorded[number] = result
        return recorded

    return record


def _function(plan: Plan, node: Backward, run: Callable[..., Sequence[Tensor]]) -> Any:
    count, targets = len(plan.inputs), node.targets
    saved = [slot for slot in node.operands if slot < count]

    class FusedRegion(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, call: Any, *_: Tensor) -> Any:
            results, args = call
            ctx.save_for_backward(*(args[slot] for slot in saved))
            ctx.scalars = args[count:]
            ctx.set_materialize_grads(False)
            return results

        @staticmethod
        def backward(ctx: Any, *incoming: Tensor | None) -> Any:
            present = [gradient for gradient in incoming if gradient is not None]
            if not present:
                return (None,) * (1 + len(targets))
            tensors = dict(zip(saved, ctx.saved_tensors))
            for slot, (number, gradient) in enumerate(zip(node.outputs, incoming), count):
                if gradient is None:
                    sizes = Hints(ctx.scalars[plan.numbers :])
                    shape, _, dtype = plan.outputs[number].layout.resolved(sizes)
                    gradient = present[0].new_zeros(shape, dtype=dtype)
                tensors[slot] = gradient
            args = *(tensors[slot] for slot in node.operands), *ctx.scalars
            # With gradients on, this pass is to be differentiated too.
            again = torch.is_grad_enabled()
            found = reference.run(node.plan, args, traced=True) if again else run(*args)
            # An optimiser leaves a weight alone only if its gradient is None.
            due = {s for slots, g in zip(node.sources, incoming) if g is not None for s in slots}
            return None, *(g if slot in due else None for slot, g in zip(targets, found))

    return FusedRegion
