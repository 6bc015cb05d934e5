"""The two ways to get a `Report`."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from fuserope.comparison.compare import compare as compare_copies
from fuserope.compat.isolation import uncompiled
from fuserope.report.recording import recording
from fuserope.report.report import Report
from fuserope.testing.copies import Call
from fuserope.testing.runs import check_backend, compiled_afresh, eagerly


def explain(
    model: Callable[..., Any], /, *, compare: bool = False, **compile_kwargs: Any
) -> Callable[..., Report]:
    """Return a function that compiles `model`, runs it once, and says what fuserope did.

        print(fuserope.explain(model, compare=True)(input_ids))

    With `compare`, a compiled and an uncompiled copy run first, and the report compares their
    bits, time and memory. The one call of `model` itself is then uncompiled.

    `compile_kwargs` go to `torch.compile`. The compile starts afresh, and leaves other compiled
    functions as they are.
    """
    if not isinstance(compare, bool):
        raise TypeError(f"compare must be True or False, not {compare!r}")
    if not callable(model):
        raise TypeError(f"explain needs a module or a function, not {type(model).__name__}")
    check_backend(compile_kwargs.pop("backend", "fuserope"))

    def run(*args: Any, **kwargs: Any) -> Report:
        if compare:
            report = compare_copies(Call(model, args, kwargs), compile_kwargs)
            with eagerly(original := uncompiled(model)):
                original(*args, **kwargs)
            return report
        with compiled_afresh(model, compile_kwargs) as (compiled, report):
            compiled(*args, **kwargs)
        return report

    return run


def record() -> AbstractContextManager[Report]:
    """Collect every graph that fuserope compiles inside the block, on any thread.

        with fuserope.record() as report:
            pipeline("a prompt")

    A function that is compiled already does not compile again, and adds nothing.
    """
    return recording(this_thread_only=False)
