"""Runs the original graph for a call that breaks what the rewrite has assumed.

Dynamo's guards miss three things. Inputs that were apart while tracing may overlap in a later call,
so that a write to one changes another. Forward-mode AD may be on, which our ops do not follow. And
saved-tensor hooks may be on, which must get the tensors that eager saves.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fuserope.compat.autograd import has_user_hooks, in_dual_level
from fuserope.compat.value_guards import can_install_guards, install_guard
from fuserope.conditions import settings
from fuserope.ir.remarks import Location, Missed, Reason
from fuserope.report.recording import publish_late
from fuserope.runtime.overlaps import OVERLAP, overlap_test
from fuserope.runtime.spec import InputMemory

Run = Callable[..., Any]


def guarded(
    rewritten: Run,
    original: Callable[[], Run],
    inputs: Sequence[InputMemory],
    saves: Location | None,
) -> Run:
    """`original` makes the function that runs the original nodes, when that is first needed.

    `saves` is the place of a fused call that has a backward pass, if there is one.
    """
    fallback = functools.cache(original)
    overlaps = overlap_test(inputs)

    @functools.cache
    def warn(cause: str) -> None:
        message = f"fuserope: a call runs the original, unfused graph, because {cause}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)

    @functools.cache
    def report_hooks(place: Location) -> None:
        detail = "a call runs the original, unfused graph, because saved-tensor hooks are on"
        advice = "Nothing: the hooks get eager's tensors. `torch.utils.checkpoint` stays fused."
        publish_late(Missed(place, "", Reason.GRADIENT_DIFFERS, "", detail, advice))

    def run(*args: Any) -> Any:
        if in_dual_level():
            warn("forward-mode AD is on")
        elif saves and has_user_hooks():
            report_hooks(saves)
        elif overlaps(args):
            warn(OVERLAP)
        else:
            return rewritten(*args)
        return fallback()(*args)

    return run


def guard_settings(device: torch.device) -> tuple[str, str] | None:
    """Make Dynamo recompile when a kernel setting changes. If it cannot, return the settings."""
    expected = settings(device)
    if not can_install_guards():
        return str(device), repr(expected)
    why = "a switch that picks a kernel has changed, such as `sdpa_kernel`"
    install_guard("___same_settings", lambda: settings(device) == expected, "", why)
    return None
