"""Decides what code hears when it asks whether it is being traced.

Before:  mask = causal & padding; attention(q, repeat(k), repeat(v), mask)
After:   attention(q, k, v, is_causal=True, enable_gqa=True)      guarded by padding.all()

It hears "no", as in the uncompiled program, unless the answer cannot change a value.
"""

from __future__ import annotations

import itertools
import linecache
import re
import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import CodeType
from typing import Any

from torch import SymFloat, fx

from fuserope.capture.guarded_values import evaluate_early
from fuserope.capture.read_backs.handlers import recovers
from fuserope.capture.tracing_branches import Effect, branch_at
from fuserope.compat.dynamo_patch import is_failed_op, is_graph_break, skip_frame
from fuserope.compat.flex_attention import COMPILES_UNLESS_TRACED
from fuserope.compat.frames import Frame
from fuserope.compat.hooks import break_graph
from fuserope.compat.module_guards import has_global_hooks
from fuserope.compat.value_guards import GuardedValue
from fuserope.graph.examples import example, tensors_in
from fuserope.graph.source_lines import target_name
from fuserope.graph.trace import Mode, Tracer
from fuserope.ir.remarks import Location, Missed, Reason

_PASSES_ON = re.compile(r"(\w*_)?is_\w*(compiling|tracing|capturing)")
"""The names of functions that only pass the answer on."""
_TORCH_MODELS = "torch.nn.modules.activation", "torch.nn.modules.transformer", "torch.optim"
"""The rest of torch asks in order to cooperate with Dynamo."""
_SAME_VALUES = {
    # These bypass an `lru_cache`, as Dynamo does.
    ("transformers.pytorch_utils", "wrapper"),
    ("diffusers.utils.torch_utils", "inner_wrapper"),
    # These check the same condition, register a type, and make the same products one by one.
    ("transformers.utils.import_utils", "torch_compilable_check"),
    ("transformers.utils.generic", "_register_model_output_pytree_node"),
    ("transformers.integrations.moe", "_can_use_grouped_mm"),
    COMPILES_UNLESS_TRACED,
}
"""Functions whose traced path has the same bits, and whose uncompiled path cannot be traced."""
_SKIPS_A_WRAPPER = "kernels._internals.layer.layer", "forward"
"""Traced, it calls the same function without each layer's own wrapper, which only a hook on all
modules can tell. Otherwise every layer that is compiled on its own would need a graph."""
_ALWAYS_TESTS = "flex_attention_mask"
"""transformers' function that tests for padding without asking. Its test becomes a guard too."""
_CHECKS_VALUES = re.compile(
    r"_assert_async|multinomial|(linalg_)?(cholesky|inv(erse)?|solve|lu_factor|eig\w*|svd\w*|lstsq)"
)
_PACKAGE = str(Path(__file__).parents[1])
_BUG = "Report this as a bug, with your version of torch."
_ADVICE = "Allow the graph break. The option `fuserope.exact`: False avoids it, with other bits."


class EagerPath:
    """Observes one frame; see `compat.hooks.PathObserver`."""

    def __init__(
        self, is_exact: Callable[[Any, Mapping[str, Any]], bool], publish: Callable[[Missed], None]
    ) -> None:
        self.is_exact, self.publish = is_exact, publish
        self.skips_checks = False
        """Whether code that can only raise hears "yes", because one graph is wanted."""
        self.begin_attempt()

    def begin_attempt(self) -> None:
        self.asked: dict[int, set[range]] = {}
        """For the id of a code object, the lines that depend on a "no"."""
        self.first_asked: Location | None = None
        self.has_checks = False
        self.doubtful: Location | None = None
        """The latest call, if it may fail on fake values though the program is right."""
        self.breaks: dict[Location, Missed] = {}
        self.evaluated: list[fx.Node] = []

    def reports_not_tracing(self, stack: Sequence[Frame], about_export: bool) -> bool:
        module = _module(stack[0])
        if module.partition(".")[0] == "torch" and not module.startswith(_TORCH_MODELS):
            return False
        callers = itertools.dropwhile(lambda x: _PASSES_ON.fullmatch(x.code.co_name), stack)
        if about_export or not (frame := next(callers, None)):
            return True
        # transformers and kernels each replace a `ContextVar` by an attribute while traced.
        code = frame.code
        if (_module(frame), code.co_name) in _SAME_VALUES or "context_var" in code.co_names:
            return False
        if (_module(frame), code.co_name) == _SKIPS_A_WRAPPER and not has_global_hooks():
            return False
        lines, effect = branch_at(frame)
        if effect is Effect.NONE or (effect is Effect.RAISES and self.skips_checks):
            return False
        self.asked.setdefault(id(code), set()).add(lines)
        self.first_asked = self.first_asked or _location(frame)
        self.has_checks |= effect is Effect.RAISES
        return True

    def has_asked(self, code: CodeType) -> bool:
        return id(code) in self.asked or code.co_name == _ALWAYS_TESTS

    def is_on_path(self, frame: Frame) -> bool:
        spans = self.asked.get(id(frame.code), ())
        return frame.code.co_name == _ALWAYS_TESTS or any(frame.line in lines for lines in spans)

    def evaluate(self, condition: fx.Node) -> GuardedValue | None:
        if known := evaluate_early(condition):
            self.evaluated += known.steps
        return known

    def is_random(self, node: fx.Node) -> bool:
        return bool((trace := Tracer().trace(node, Mode.current())) and trace.random)

    def created(self, node: fx.Node, stack: Sequence[Frame]) -> None:
        """Break the graph at an op whose error the program handles: a graph has no `except`."""
        doubtful = _is_float_arithmetic(node) or any(self.has_asked(x.code) for x in stack)
        self.doubtful = _location(stack[0]) if doubtful else None
        if _CHECKS_VALUES.fullmatch(target_name(node)) and any(map(recovers, stack)):
            break_graph(self, "the program handles the error that this call may raise")

    def note_break(self, stack: Sequence[Frame], cause: str) -> None:
        frame = next((x for x in stack if not _module(x).startswith("torch._dynamo")), stack[0])
        self.note(_location(frame), cause)

    def note(self, place: Location, cause: str) -> None:
        if place not in self.breaks:
            detail = f"the graph breaks to keep the uncompiled program's bits: {cause}"
            self.breaks[place] = Missed(place, "", Reason.GRAPH_BREAK, "", detail, _ADVICE)
            self.publish(self.breaks[place])

    def retry(self, error: Exception, summary: str, may_break: bool) -> bool:
        """After a failed trace, returns whether to try again. Never falls back on a "yes"."""
        if may_break:
            if not is_graph_break(error) and self._note_failure(error, summary):
                raise skip_frame(summary) from error
        elif self.has_checks:
            self.skips_checks = True
            return True
        elif self.breaks:
            miss = next(iter(self.breaks.values()))
            hint = f"fuserope cannot make one graph. At {miss.location}, {miss.detail}. {_ADVICE}"
            error.args = (f"{hint}\n\n{error}",)
        return False

    def _note_failure(self, error: Exception, summary: str) -> bool:
        """Returns whether the uncompiled program may well run. Else the error is its own."""
        *_, last = traceback.extract_tb(error.__traceback__)
        if last.filename.startswith(_PACKAGE):
            place = Location(last.filename, last.lineno or 0, last.line or "")
            detail = f"this runs uncompiled, because of {error!r}"
            self.publish(Missed(place, "", Reason.INTERNAL_ERROR, "", detail, _BUG))
        elif line := (self.doubtful if is_failed_op(error) else self.first_asked):
            self.note(line, f"Dynamo fails on the uncompiled path ({summary})")
        else:
            return False
        return True


def _is_float_arithmetic(node: fx.Node) -> bool:
    given = [example(source) for source in node.all_input_nodes]
    return any(isinstance(x, SymFloat) for x in given) and not tensors_in(given)


def _module(frame: Frame) -> str:
    return str(frame.globals.get("__name__"))


def _location(frame: Frame) -> Location:
    file = frame.code.co_filename
    return Location(file, frame.line, linecache.getline(file, frame.line).strip())
