"""The two ways to get a `Report`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from fuserope.backend import NAMES, Backend, fuserope
from fuserope.compat.isolation import isolated, uncompiled, without_inplace_compiles
from fuserope.report.recording import recording
from fuserope.report.report import Report


def explain(model: Callable[..., Any], /, **compile_kwargs: Any) -> Callable[..., Report]:
    """Return a function that compiles `model`, runs it once, and says what fuserope did.

        print(fuserope.explain(model)(input_ids))

    `compile_kwargs` go to `torch.compile`. The compile starts afresh, and leaves other compiled
    functions as they are.
    """
    if not callable(model):
        raise TypeError(f"explain needs a module or a function, not {type(model).__name__}")
    check_backend(compile_kwargs.pop("backend", "fuserope"))

    def run(*args: Any, **kwargs: Any) -> Report:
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


def check_backend(name: object) -> None:
    if name not in (fuserope, *NAMES):
        raise ValueError(f"backend must be 'fuserope', not {name!r}")


@contextmanager
def compiled_afresh(
    model: Callable[..., Any], compile_kwargs: Mapping[str, Any]
) -> Iterator[tuple[Callable[..., Any], Report]]:
    """Yields the compiled model and its report. Dynamo forgets the compile afterwards."""
    # Dynamo reuses compiled code only for an equal backend.
    fresh = Backend()
    model = uncompiled(model)
    with (
        isolated(fresh),
        without_inplace_compiles(model),
        recording(this_thread_only=True) as report,
    ):
        yield torch.compile(model, backend=fresh, **compile_kwargs), report
