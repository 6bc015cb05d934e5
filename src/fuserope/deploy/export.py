"""Rewrites an exported program, or another ATen graph, with ops that carry their plans."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from fuserope.compat.exporting import with_graph
from fuserope.deploy.make_portable import check_storable, keeps_gradient_order, make_portable
from fuserope.graph.examples import example, refresh_examples
from fuserope.options import Options, split_options
from fuserope.passes.context import Context, Pass
from fuserope.passes.fuse import fuse
from fuserope.passes.pipeline import BEFORE_GLUE, FIRST, HOISTS, run_passes, undone_on_error
from fuserope.passes.snapshot import Snapshot
from fuserope.report.recording import reported


def rewrite(
    program: ExportedProgram | fx.GraphModule, options: Mapping[str, Any] | None = None
) -> Any:
    """Return a copy of an exported program or a graph with fused ops, which can be saved.

    A `GraphModule` needs fake values on its nodes, as `make_fx` and export leave them. The copy
    shares the weights. `options` are the `fuserope.*` ones.
    """
    context = Context(own_options(options))
    given = program.graph_module if isinstance(program, ExportedProgram) else program
    if not isinstance(given, fx.GraphModule):
        kind = type(program).__name__
        raise TypeError(f"rewrite needs an ExportedProgram or a GraphModule, not {kind}")
    if all(example(node) is None for node in given.graph.nodes):
        raise ValueError("the graph has no fake values; trace it with `make_fx` or `torch.export`")
    layouts = BEFORE_GLUE if context.options.glue else []
    checked = partial(fuse, checks=[check_storable, keeps_gradient_order(given)])
    passes: list[Pass] = [*FIRST, *HOISTS, *layouts, checked]
    module = rewritten_copy(given, passes, context)
    return with_graph(program, module) if isinstance(program, ExportedProgram) else module


def own_options(given: Mapping[str, Any] | None, exact: bool = True) -> Options:
    """Parse the `fuserope.*` options, and reject all others."""
    options, others = split_options(given or {}, exact)
    if others:
        raise ValueError(f"unknown option {min(others)!r}; only the `fuserope.*` ones apply here")
    return options


@torch.no_grad()
def rewritten_copy(
    given: fx.GraphModule,
    passes: Sequence[Pass],
    context: Context,
    prepare: Callable[[fx.Graph], None] | None = None,
    differentiable: bool = True,
) -> fx.GraphModule:
    """Run `prepare` and then `passes` on a copy of `given`, and report it."""
    module = Snapshot(given).as_module()
    original = Snapshot(module)
    with (
        reported(module, context.remarks, context.options.strict),
        undone_on_error(context, original),
    ):
        if prepare:
            refresh_examples(module, ())
            prepare(module.graph)
        run_passes(module, (), passes, context, original)
    make_portable(module, differentiable)
    return module
