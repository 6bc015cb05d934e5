"""Exported programs, and the warning for a compiled model that is being exported."""

from __future__ import annotations

import copy
import functools
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch import fx, nn
from torch.export import ExportedProgram

from fuserope.compat.hooks import unwrap
from fuserope.compat.imports import when_imported


def with_graph(program: ExportedProgram, module: fx.GraphModule) -> ExportedProgram:
    """Copy `program` with `module` as its graph, whose results may have other names."""
    signature = copy.deepcopy(program.graph_signature)
    results: Any = module.graph.output_node().args[0]
    for spec, result in zip(signature.output_specs, results):
        if isinstance(result, fx.Node):
            spec.arg.name = result.name
    state, constants = dict(program.state_dict), dict(program.constants)
    updated = program._update(module, signature, state_dict=state, constants=constants)
    updated.example_inputs = program.example_inputs
    return updated


def warn_on_export(is_ours: Callable[[Any], bool]) -> None:
    """Warn when a compiled model is exported, because export never calls the backend."""

    def is_compiled(module: nn.Module) -> bool:
        return is_ours(unwrap(getattr(vars(module).get("dynamo_ctx"), "callback", None))[0])

    def patch(tracing: ModuleType) -> None:
        if not (original := getattr(tracing, "_export", None)):
            return

        @functools.wraps(original)
        def export(*args: Any, **kwargs: Any) -> Any:
            model = args[0] if args else kwargs.get("mod")
            if isinstance(model, nn.Module) and any(map(is_compiled, model.modules())):
                message = "fuserope: export ignores the backend of a compiled model. "
                message += "Export the plain model, and pass the result to `fuserope.rewrite`."
                warnings.warn(message, RuntimeWarning, stacklevel=3)
            return original(*args, **kwargs)

        vars(tracing)["_export"] = export

    when_imported("torch.export._trace", patch)


def copy_calling_convention(source: fx.Graph, target: fx.Graph) -> None:
    """Give `target` the structure of the arguments and results of `source`."""
    target.set_codegen(copy.copy(source._codegen))
