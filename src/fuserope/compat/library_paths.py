"""Lets transformers take its uncompiled path while one of our backends traces it.

The library asks whether it is being traced, and then builds a mask that hides nothing, or repeats
K and V. In the modules below, that question gets the answer no. Where the code then branches on a
tensor, the branch is foreseen and guarded. With other names in the library, nothing happens.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

from torch import fx

from fuserope.compat.frames import Frame, stack_of
from fuserope.compat.value_guards import GuardedValue, guard_capturing, guard_value, is_capturing
from fuserope.compat.versions import private

variables = private("torch._dynamo.variables")
MASKS = "transformers.masking_utils", "transformers.modeling_attn_mask_utils"
KERNELS = "transformers.integrations.sdpa_attention", "transformers.integrations.moe"
_WATCHED = frozenset((*MASKS, *KERNELS))
_OF_EXPORT = "is_torchdynamo_exporting", "is_exporting"
"""Before torch 2.14, every trace passes for an export. All of the library is told otherwise."""
_QUESTIONS = "is_tracing", "is_torchdynamo_compiling", *_OF_EXPORT
_NEEDS_THE_TRUTH = ("_can_use_grouped_mm",)
"""There, eager's op has no fake implementation."""
_TESTS = ("POP_JUMP_", "JUMP_IF_", "TO_BOOL", "UNARY_NOT")


class PathObserver(Protocol):
    def reports_not_tracing(self, frame: Frame) -> bool:
        """Whether to tell this frame that it runs uncompiled."""

    def branch(self, condition: fx.Node, frame: Frame, may_break: bool) -> GuardedValue | None:
        """The value of a condition. None leaves it to Dynamo, which breaks the graph."""


def stepper(stock: Callable[[Any], bool], observer_of: Callable[[Any], PathObserver | None]) -> Any:
    """Wraps the method that traces one bytecode instruction."""

    def step(self: Any) -> bool:
        module = str(self.f_globals.get("__name__"))
        asks = module.startswith("transformers.") and self.instruction_pointer is not None
        if not asks or not (observer := observer_of(self)):
            return stock(self)
        instruction, watched = self.instructions[self.instruction_pointer], module in _WATCHED
        if watched and instruction.opname.startswith(_TESTS) and "NONE" not in instruction.opname:
            _decide(self, observer)
        going_on = stock(self)
        questions = _QUESTIONS if watched else _OF_EXPORT
        if instruction.opname == "LOAD_GLOBAL" and instruction.argval in questions:
            _answer(self, observer, instruction.argval)
        return going_on

    return step


def _no(tensor: Any = None) -> bool:
    return False


def _answer(tx: Any, observer: PathObserver, question: str) -> None:
    if tx.f_code.co_name in _NEEDS_THE_TRUTH:
        return
    if question == "is_tracing" and is_capturing():  # eager says yes then too
        guard_capturing()
    elif observer.reports_not_tracing(next(stack_of(tx))):
        place = -2 if type(tx.stack[-1]).__name__ == "NullVariable" else -1
        tx.stack[place] = variables.UserFunctionVariable(_no)  # type: ignore[arg-type]


def _decide(tx: Any, observer: PathObserver) -> None:
    condition = tx.stack[-1].realize()
    if not isinstance(condition, variables.TensorVariable):
        return
    may_break = not (tx.output.root_tx.one_graph or tx.output.root_tx.error_on_graph_break)
    node, frame = condition.as_proxy().node, next(stack_of(tx))
    if seen := observer.branch(node, frame, may_break):
        guard_value(tx.output.shape_env, seen)
        tx.stack[-1] = variables.ConstantVariable.create(seen.value)
