"""Dynamo's backend registry, and Inductor as `torch.compile` itself calls it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import fx

from fuserope.compat.caches import source_digest
from fuserope.compat.partitions import only_real_inputs
from fuserope.compat.passes import Chained, CustomGraphPass, stays_undecomposed
from fuserope.compat.versions import private

# Raised through a backend to steer Dynamo. They are not failures.
DYNAMO_SIGNALS = tuple(
    private(f"torch._dynamo.exc.{x}", ()) for x in ("RestartAnalysis", "SkipFrame")
)


def register_backend(name: str, backend: Callable[..., Any]) -> None:
    """Register `backend`, unless it has an entry point: Dynamo would then register it twice."""
    with suppress(ImportError, AttributeError):  # an installed package has its entry points
        from torch._dynamo.backends import registry

        registry._discover_entrypoint_backends()
        if name not in registry._BACKENDS:
            registry.register_backend(backend, name=name)


class Inductor:
    """Inductor with a user's `mode` and `options`, which it validates on construction."""

    def __init__(self, mode: str | None, options: Mapping[str, Any]) -> None:
        self._compiler = torch._TorchCompileInductorWrapper(mode, dict(options), None)

    @property
    def wants_cuda_graphs(self) -> bool:
        return bool(self._compiler.config.get("triton.cudagraphs"))

    def compile(
        self,
        module: fx.GraphModule,
        inputs: Sequence[Any],
        post_pass: CustomGraphPass | None = None,
        cached: bool = True,
    ) -> Any:
        """Compile with `post_pass` before the user's own, on undecomposed norms and activations."""
        from torch._inductor import config
        from torch._inductor.compile_fx import compile_fx

        patches = dict(self._compiler.config)
        if not post_pass:
            return compile_fx(module, inputs, config_patches=patches)
        hook, salt = "post_grad_custom_post_pass", "unsafe_marked_cacheable_functions"
        patches[hook] = Chained(post_pass, patches.get(hook, getattr(config, hook)))
        patches[salt] = {**patches.get(salt, getattr(config, salt)), "fuserope": source_digest()}
        if not cached:
            patches["fx_graph_cache"] = patches["fx_graph_remote_cache"] = False
        with only_real_inputs():
            return compile_fx(module, inputs, _compile_graph, patches, _decompositions())


def _decompositions() -> dict[Any, Any]:
    from torch._inductor.decomposition import select_decomp_table

    return {op: f for op, f in select_decomp_table().items() if not stays_undecomposed(op)}


def _compile_graph(module: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
    """Compiles the forward or the backward graph.

    Inductor moves convolutions to channels-last if a graph has few nodes for each. That slows a
    vision tower, so it is decided before any node is fused away.
    """
    from torch._inductor import config
    from torch._inductor.compile_fx import compile_fx_inner
    from torch._inductor.graph import GraphLowering

    if "get_decomp_fn" in kwargs:  # It is part of the cache's key, and a table cannot be pickled.
        kwargs["get_decomp_fn"] = _decompositions
    wanted = GraphLowering.decide_layout_opt(module, is_inference=kwargs.get("is_inference", False))
    with config.patch(layout_optimization=wanted):
        return compile_fx_inner(module, *args, **kwargs)


def reset_cuda_graphs() -> None:
    if trees := sys.modules.get("torch._inductor.cudagraph_trees"):
        trees.reset_cudagraph_trees()
