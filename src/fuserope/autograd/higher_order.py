"""Gradients of gradients, which need the autograd graph that eager would have built.

Under `create_graph`, a backward pass runs autograd's traced ops unfused, on the tensors that eager
has saved. Inputs and outputs have their own history. Intermediates are computed again, and get a
node that hands their gradients to the fused call's node. That adds them where eager does.
"""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from fuserope.autograd.backward import Backward, Saved
from fuserope.autograd.derivative import Forward, Gradients, cut, present, refilled
from fuserope.compat.autograd import after_backward, plain_recording
from fuserope.compat.dispatch import autocast_off
from fuserope.compat.retracing import Retracer, isolated
from fuserope.graph.trace import Mode
from fuserope.kernels.cache import LruCache

_graphs: LruCache[fx.GraphModule] = LruCache(1024)


class HigherOrder:
    """Runs the backward passes of one fused call, from its first with `create_graph` on."""

    def __init__(self, backward: Backward) -> None:
        self.backward = backward
        self.derivative = replace(backward.derivative, shared=range(backward.count))
        self.of_saved: dict[int, Tensor] = {}
        """The gradients that the running pass has for intermediates, by `Forward.saved`."""
        self.node: Any = lambda: None
        """A weak reference to the node of the intermediates, which all passes share."""

    def __call__(self, saved: Saved, incoming: Gradients, handle: Tensor | None) -> Gradients:
        """`handle` is an empty result of the fused call, through which its node is reached."""
        of_saved = self.of_saved.copy()
        self.of_saved.clear()
        if not torch.is_grad_enabled():
            forward = self.backward.recompute(saved, record=bool(of_saved))
            return self.derivative.backward(forward, incoming, of_saved)
        tensors = self._with_history(self.backward.recompute(saved, record=True), saved, handle)
        given = [*present(incoming), *of_saved.values()]
        layouts = *(x is None for x in incoming), *of_saved, *(x.stride() for x in given)
        key = self.backward, repr(saved.scalars), Mode.current().autocast, layouts
        module = _graphs.get_or_make(key, lambda: self._trace(saved.scalars, incoming, of_saved))
        with autocast_off():  # the trace has the casts
            return module.forward(*given, *tensors)  # type: ignore[no-any-return]

    def _with_history(self, forward: Forward, saved: Saved, handle: Tensor | None) -> list[Tensor]:
        """Return the tensors that eager has saved, as parts of the user's autograd graph."""
        slots = *forward.leaves, *forward.results
        known = {id(slots[n]): x for n, x in saved.tensors.items() if slots[n].requires_grad}
        numbers = {id(x): n for n, x in enumerate(forward.saved) if x.requires_grad}
        numbers = {key: n for key, n in numbers.items() if key not in known}
        if numbers and handle is not None:
            values = {n: forward.packed[n] for n in numbers.values()}
            node = self.node()
            with plain_recording():
                made = node.saved_tensors if node else Intermediates.apply(self, values, handle)
            known |= zip(numbers, made)
        return [known.get(id(x), alias) for x, alias in zip(forward.saved, forward.packed)]

    def _trace(
        self, scalars: Sequence[Any], incoming: Gradients, of_saved: Mapping[int, Tensor]
    ) -> fx.GraphModule:
        """Trace the backward pass alone. The graph takes the gradients, then the saved tensors."""

        def backward(*flat: Tensor) -> Gradients:
            given = iter(flat)
            gradients = refilled(incoming, given), dict(zip(of_saved, given))
            return self.derivative.backward(forward, *gradients, create_graph=True)

        layouts = [(x.shape, x.stride(), x.dtype) for x in (*present(incoming), *of_saved.values())]
        with isolated(), (retracer := Retracer()).mode:
            inputs = [self.backward.blank(slot, scalars) for slot in range(self.backward.count)]
            forward = self.derivative.forward([*inputs, *scalars], record=True)
            fakes = [inputs[0].new_empty_strided(n, steps, dtype=t) for n, steps, t in layouts]
            return cut(retracer.trace(backward, [*fakes, *forward.packed], functional=False), 0)


class Intermediates(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, owner: HigherOrder, values: Mapping[int, Tensor], _: Tensor) -> Any:
        ctx.owner, ctx.numbers, owner.node = owner, list(values), weakref.ref(ctx)
        ctx.save_for_backward(*(results := [x.detach() for x in values.values()]))
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> Any:
        ctx.owner.of_saved.update((n, g) for n, g in zip(ctx.numbers, incoming) if g is not None)
        after_backward(ctx.owner.of_saved.clear)  # the pass may stop before the fused call's node
        return None, None, None
