"""What `aot_compile` and `TORCH_CACHING_PRECOMPILE` need from a backend."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import fx

from fuserope.compat.tracing import FakeTensorMode, graph_modules
from fuserope.compat.versions import private

SerializableCallable: Any = private("torch._dynamo.aot_compile_types.SerializableCallable")
_CacheArtifact: Any = private("torch._dynamo.precompile_context.BackendCacheArtifact")
saving_for: ContextVar[Any] = ContextVar("saving_for", default=None)
"""The backend of the `aot_compile` that is running."""


def is_packaging() -> bool:
    """Whether what is being compiled may be saved."""
    bundled = getattr(torch._functorch.config, "bundled_autograd_cache", False)
    return bundled or _is_precompiling() or saving_for.get() is not None


def _is_precompiling() -> bool:
    return getattr(torch._dynamo.config, "caching_precompile", False)


def compiled_again(module: fx.GraphModule) -> Callable[..., Any]:
    """Compiles the graph on its first call, or runs it as it is while compiling is forbidden."""
    compiled = torch.compile(module.forward, backend="fuserope")
    return lambda *args: (
        module if torch._dynamo.eval_frame._stance.stance == "fail_on_recompile" else compiled
    )(*args)


def dump_graph(module: fx.GraphModule) -> bytes:
    """Pickle a graph with torch's pickler. This drops the metadata of `module`."""
    from torch.fx._graph_pickler import GraphPickler, Options

    for part in graph_modules(module):
        part.meta = {}
        for node in part.graph.nodes:
            node.meta, node.type = {}, None
    return GraphPickler.dumps(module, Options(ops_filter=None))


def load_graph(data: bytes) -> fx.GraphModule:
    from torch.fx._graph_pickler import GraphPickler
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    module: Any = GraphPickler.loads(data, FakeTensorMode(shape_env=ShapeEnv()))
    for part in graph_modules(module):
        part.recompile()
    return module  # type: ignore[no-any-return]


class _Precompiled(_CacheArtifact):
    def after_deserialization(self) -> Any:
        kind, data = self.content
        return kind.deserialize_compile_artifacts(data)


def offer_to_precompile(module: fx.GraphModule, compiled: SerializableCallable) -> None:
    if _is_precompiling() and (name := module.meta.get("backend_id")):
        from torch._dynamo.precompile_context import PrecompileContext

        content = type(compiled), compiled.serialize_compile_artifacts(compiled)
        PrecompileContext.record_artifact(_Precompiled(name, content))


def serialisable(compiled: Any) -> Any:
    """Inductor's result as `aot_compile` needs it. torch wraps it only for its own backend."""
    wrap = private("torch._dynamo.aot_compile_types.BundledAOTAutogradSerializableCallable")
    return compiled if saving_for.get() is None else wrap(compiled)
