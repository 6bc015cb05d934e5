"""Compile each zoo model and check from outside what was fused, without trusting any report.

A model holds when
  equal    every output and cache tensor has eager's bits (`close`: is near a float32 run),
  rotated  no multiply of the model's own rotation code still runs outside a `fuserope::` op,
  normed   where a norm feeds the rotation, its reduction no longer runs outside one either,
  paired   each attention layer makes one `fuserope::rope*` call (more where `CALLS` says why),
  control  a model without RoPE makes no such call.
With `decode`, one decode step is run, and a gated-delta layer must also be fused.
"""

from __future__ import annotations

import os
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from support.check_programs import PREFIX, profiled
from support.zoo import Case, decode_kwargs, flatten

TORCH = os.path.dirname(torch.__file__) + os.sep
ROTATION = re.compile(r"apply\w*(rot|rope)|rotate_queries|rope_apply")
REDUCTIONS = {"aten::mean", "aten::rms_norm", "aten::layer_norm"}
# Calls allowed per layer where one launch cannot be expected, by a tag of `Case.kind`.
CALLS = {"axial": 3, "setitem": 2, "inverse": 2, "split": 2}
# Tags of models in which a layer may have one norm to fuse rather than two.
ONE_NORM = {"qonly", "preproj", "inverse"}

Shapes = tuple[tuple[int, ...], ...]


class RotationSpy(TorchDispatchMode):
    """Collects the operand shapes of each multiply that rotation code applies to an activation."""

    def __init__(self) -> None:
        super().__init__()
        self.multiplies: Counter[Shapes] = Counter()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.aten.mul.Tensor and all(isinstance(x, Tensor) for x in args):
            frame = sys._getframe(1)
            while frame.f_code.co_filename.startswith(TORCH) and frame.f_back:
                frame = frame.f_back
            if ROTATION.search(frame.f_code.co_name) and any(x.requires_grad for x in args):
                self.multiplies[tuple(tuple(x.shape) for x in args)] += 1
        return op(*args, **(kwargs or {}))


@dataclass(frozen=True)
class Options:
    device: str = "cpu"
    dtype: str = "bfloat16"
    options: dict | None = None
    dynamic: bool = False
    decode: bool = False
    close: bool = False


def is_outermost(event: Any) -> bool:
    while event := event.cpu_parent:
        if event.name.startswith((PREFIX, "aten::")):
            return False
    return True


class Run:
    """One profiled call: its outputs, and the ops that ran outside any other op."""

    def __init__(self, model: Callable[..., Any], kwargs: dict[str, Any]) -> None:
        with torch.no_grad(), profiled(record_shapes=True) as profiler:
            self.outputs = flatten(model(**kwargs))
        events = [event for event in profiler.events() if is_outermost(event)]
        self.names = Counter(event.name for event in events)
        self.multiplies = Counter(
            tuple(map(tuple, event.input_shapes)) for event in events if event.name == "aten::mul"
        )
        self.reductions = sum(self.names[name] for name in REDUCTIONS)

    def equals(self, other: Run) -> bool:
        pairs = zip(self.outputs, other.outputs, strict=True)
        return all(torch.equal(a, b) and torch.equal(a.signbit(), b.signbit()) for a, b in pairs)

    def calls(self, op: str) -> int:
        return sum(n for name, n in self.names.items() if name.startswith(PREFIX + op))


def error(got: list[Tensor], want: list[Tensor]) -> float:
    pairs = zip(got, want, strict=True)
    return max(float((a.float() - b.float()).norm() / (b.float().norm() + 1e-30)) for a, b in pairs)


def fusion_faults(case: Case, eager: Run, fused: Run, rotation: Counter[Shapes]) -> Iterator[str]:
    calls, tags = fused.calls("rope"), case.kind.split("+")
    if not case.layers:
        if calls:
            yield f"control: {calls} calls"
        return
    assert rotation, "the rotation code of this model was not found"
    if left := rotation - (eager.multiplies - fused.multiplies):
        yield f"rotated: {left.total()} of {rotation.total()} multiplies are left"
    norms = case.layers * (2 if ONE_NORM.isdisjoint(tags) else 1)
    if (case.norm or "postnorm" in tags) and eager.reductions - fused.reductions < norms:
        yield f"normed: {eager.reductions - fused.reductions} of {norms} reductions are gone"
    if not case.layers <= calls <= case.layers * max(CALLS.get(tag, 1) for tag in tags):
        yield f"paired: {calls} calls, {case.layers} layers"


def faults(case: Case, options: Options) -> Iterator[str]:
    def build(dtype: torch.dtype) -> tuple[torch.nn.Module, Callable[[], dict[str, Any]]]:
        model, kwargs = case.build(dtype, options.device)
        return model, lambda: decode_kwargs(model, kwargs) if options.decode else kwargs

    model, inputs = build(getattr(torch, options.dtype))
    eager = Run(model, inputs())
    torch._dynamo.reset()
    compiled = torch.compile(
        model, backend="fuserope", dynamic=options.dynamic or None, options=options.options
    )
    with torch.no_grad():
        compiled(**inputs())
    fused = Run(compiled, inputs())

    if options.close:
        wide, wide_inputs = build(torch.float32)
        exact = Run(wide, wide_inputs()).outputs
        ours, theirs = error(fused.outputs, exact), error(eager.outputs, exact)
        if not ours <= 2 * theirs + 1e-4:
            yield f"close: error {ours:.1e}, eager's {theirs:.1e}"
        return
    if "gdn" in case.kind:
        # The state update sums in its own order, and transformers traces another prefill path.
        limit = 1e-5 if options.dtype == "float32" else 2e-2
        if not (found := error(fused.outputs, eager.outputs)) <= limit:
            yield f"equal: error {found:.1e}"
        if options.decode and not (fused.calls("gated_delta") and not fused.names["aten::conv1d"]):
            yield "gated delta: the recurrence or the convolution is not fused"
    elif not fused.equals(eager):
        yield f"equal: error {error(fused.outputs, eager.outputs):.1e}"
    kwargs = inputs()
    with RotationSpy() as spy:
        model(**kwargs)
    yield from fusion_faults(case, eager, fused, spy.multiplies)
