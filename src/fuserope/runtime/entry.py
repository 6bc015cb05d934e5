"""Builds the function that Dynamo calls: CUDA graphs, or else guarded straight-line code."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from fuserope.compat.artifacts import compiled_again
from fuserope.compat.tracing import graph_modules
from fuserope.conditions import settings
from fuserope.graph.source_lines import location
from fuserope.runtime.cuda_graphs import Replays
from fuserope.runtime.guard import guarded
from fuserope.runtime.program import program
from fuserope.runtime.spec import RuntimeSpec
from fuserope.runtime.user_code import UserCode

Run = Callable[..., Any]


def entry_point(
    module: fx.GraphModule, spec: RuntimeSpec, original: Callable[[], fx.GraphModule]
) -> Run:
    """`original` makes the graph for the calls that a guard rejects."""
    run = program(module, spec)
    if spec.inputs is not None:
        nodes = (node for part in graph_modules(module) for node in part.graph.nodes)
        saves = next((location(x) for x in nodes if hasattr(x.target, "history")), None)
        run = guarded(run, original, spec.inputs, saves)
    if spec.capturing:
        user_code = UserCode(module, names) if (names := spec.capturing.user_code) else None
        run = Replays(run, lambda: program(module, spec, branching=True), spec, user_code)
    if not spec.settings:
        return run
    device, expected = torch.device(spec.settings[0]), spec.settings[1]
    recompiled = functools.cache(lambda: compiled_again(original()))
    return lambda *args: (run if repr(settings(device)) == expected else recompiled())(*args)
