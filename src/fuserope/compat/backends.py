"""Dynamo's backend registry, and Inductor as `torch.compile` itself calls it."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends import registry
from torch._dynamo.exc import RestartAnalysis, SkipFrame

from fuserope.compat.partitions import only_real_inputs
from fuserope.compat.versions import misfit

# Raised through a backend to steer Dynamo. They are not failures.
DYNAMO_SIGNALS = (RestartAnalysis, SkipFrame)


def register_backend(name: str, backend: Callable[..., Any]) -> None:
    """Register `backend`, unless it has an entry point: Dynamo would then register it twice."""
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
        self, module: fx.GraphModule, inputs: Sequence[Any], salt: str, removed: int = 0
    ) -> Any:
        """`salt` goes into the keys of torch's disk caches. Rewriting has `removed` many nodes."""
        from torch._functorch import config as autograd_config
        from torch._inductor import config
        from torch._inductor.compile_fx import compile_fx

        key = "unsafe_marked_cacheable_functions"
        patches = self._compiler.config
        patches[key] = {**patches.get(key, getattr(config, key)), "fuserope": salt}
        # Before torch 2.14, the gradient of a transposed Q would first be copied to be contiguous.
        option = "guess_tangent_strides_as_outputs"
        with autograd_config.patch({option: True} if hasattr(autograd_config, option) else {}):
            inner = functools.partial(_compile_graph, removed)
            return compile_fx(module, inputs, inner, config_patches=patches)


def _compile_graph(removed: int, module: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
    """Compiles the forward or the backward graph."""
    from torch._inductor import config
    from torch._inductor.compile_fx import compile_fx_inner

    wanted = _wants_channels_last(module, removed, kwargs.get("is_inference", False))
    with config.patch(layout_optimization=wanted), only_real_inputs():
        return compile_fx_inner(module, *args, **kwargs)


def _wants_channels_last(module: fx.GraphModule, removed: int, inference: bool) -> bool:
    """Inductor copies the operands of convolutions to channels-last if the graph has few nodes.

    That makes a tower slower, so the nodes that were fused away must still count.
    """
    from torch._inductor import config

    graph, wanted = module.graph, config.layout_optimization
    convolves = graph.find_nodes(op="call_function", target=torch.ops.aten.convolution.default)
    if convolves and not misfit("torch._inductor.graph:GraphLowering.decide_layout_opt(gm)"):
        from torch._inductor.graph import GraphLowering

        with graph.inserting_before(graph.output_node()):
            padding = [graph.call_function(tuple) for _ in range(removed)]
        wanted = GraphLowering.decide_layout_opt(module, is_inference=inference)
        for node in padding:
            graph.erase_node(node)
    return wanted


def reset_cuda_graphs() -> None:
    if trees := sys.modules.get("torch._inductor.cudagraph_trees"):
        trees.reset_cudagraph_trees()
