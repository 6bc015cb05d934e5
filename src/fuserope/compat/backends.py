"""Dynamo's backend registry, and Inductor as `torch.compile` itself calls it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends import registry
from torch._dynamo.exc import RestartAnalysis, SkipFrame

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

    def compile(self, module: fx.GraphModule, inputs: Sequence[Any], salt: str) -> Any:
        """`salt` goes into the keys of torch's disk caches."""
        from torch._functorch import config as autograd_config
        from torch._inductor import config

        key = "unsafe_marked_cacheable_functions"
        patches = self._compiler.config
        patches[key] = {**patches.get(key, getattr(config, key)), "fuserope": salt}
        # Before torch 2.14, the gradient of a transposed Q would first be copied to be contiguous.
        with autograd_config.patch(guess_tangent_strides_as_outputs=True):
            return self._compiler(module, inputs)


def reset_cuda_graphs() -> None:
    if trees := sys.modules.get("torch._inductor.cudagraph_trees"):
        trees.reset_cudagraph_trees()
