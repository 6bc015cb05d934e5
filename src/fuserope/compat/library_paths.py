"""Gives `is_compiling()` and its like the answer that they have in the uncompiled program.

Code that asks takes another path when traced: it builds a mask that hides nothing, leaves a fast
path, or picks another algorithm. Where the uncompiled path then branches on a tensor, the value is
computed early and guarded. What Dynamo cannot trace there runs uncompiled.
"""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any

import torch

from fuserope.compat.artifacts import is_packaging
from fuserope.compat.frames import stack_of
from fuserope.compat.hooks import (
    FUNCTION_CALL,
    PathObserver,
    break_graph,
    exc,
    may_break,
    variables,
)
from fuserope.compat.recompiles import own_guards
from fuserope.compat.value_guards import guard_capturing, guard_value, is_capturing

MAX_UNROLLED = 32
"""Dynamo unrolls loops, so one over the tokens of a scan would take hours to compile."""
_TESTS = ("POP_JUMP_", "JUMP_IF_", "TO_BOOL", "UNARY_NOT")


def _call_function(original: Any, paths: PathObserver, self: Any, tx: Any, *args: Any) -> Any:
    function = self.value
    if function is torch.cuda.is_current_stream_capturing:
        capturing = is_capturing()
        # transformers' `is_tracing` only avoids read-backs, and their guards fail in a capture.
        if capturing or not any(frame.code.co_name == "is_tracing" for frame in stack_of(tx)):
            guard_capturing()
        return variables.ConstantVariable.create(capturing)
    asks = variables.torch.tracing_state_functions().get(function)
    about_export = function is torch.compiler.is_exporting
    if asks and paths.reports_not_tracing(list(stack_of(tx)), about_export):
        return variables.ConstantVariable.create(False)
    return original(self, tx, *args)


def _call_skipped(original: Any, paths: PathObserver, self: Any, *args: Any) -> Any:
    """Answer whether XPU is capturing. transformers asks that, and Dynamo cannot trace it."""
    if self.value is torch.xpu.is_current_stream_capturing and not torch.xpu.is_initialized():
        return variables.ConstantVariable.create(False)
    return original(self, *args)


def _step(original: Any, paths: PathObserver, tx: Any) -> Any:
    """Traces one bytecode instruction."""
    if tx.instruction_pointer is None or not paths.has_asked(tx.f_code):
        return original(tx)
    name = tx.instructions[tx.instruction_pointer].opname
    on_path = paths.is_on_path(next(stack_of(tx)))
    if on_path and name.startswith(_TESTS) and "NONE" not in name:
        _decide(paths, tx)
    if on_path and name == "FOR_ITER" and may_break(tx) and _length(tx.stack[-1]) > MAX_UNROLLED:
        break_graph(paths, "the uncompiled program runs a long loop here", tx.parent is None)
    try:
        with own_guards(tx.output) if on_path else nullcontext():
            return original(tx)
    except (exc.Unsupported, exc.UserError, exc.SpeculationRestartAnalysis):
        if on_path:
            paths.note_break(list(stack_of(tx)), "Dynamo cannot trace the uncompiled path here")
        raise


def _length(iterator: Any) -> int:
    return iterator.len if type(iterator).__name__ == "RangeIteratorVariable" else 0


def _decide(paths: PathObserver, tx: Any) -> None:
    """Replace a tensor that is about to be tested by its value, if that can be known now."""
    condition = tx.stack[-1].realize()
    is_tensor = isinstance(condition, variables.TensorVariable)
    if is_tensor and (known := paths.evaluate(condition.as_proxy().node)):
        guard_value(tx.output.shape_env, known)
        if known.inputs and is_packaging():  # an artifact is often run without its guards
            _assert_in_graph(tx, condition, known.value)
        tx.stack[-1] = variables.ConstantVariable.create(known.value)


def _assert_in_graph(tx: Any, condition: Any, value: Any) -> None:
    holds = condition if value else condition.call_method(tx, "logical_not", [], {})
    text = f"fuserope compiled the path for which {tx.f_code.co_name} finds its test {bool(value)}"
    message = variables.ConstantVariable.create(text)
    variables.TorchInGraphFunctionVariable(torch._assert_async).call_function(
        tx, [holds, message], {}
    )


HOOKS = {
    FUNCTION_CALL: _call_function,
    "torch._dynamo.variables:SkipFunctionVariable.call_function(self, tx)": _call_skipped,
    "torch._dynamo.symbolic_convert:InstructionTranslatorBase.step(self)": _step,
}
