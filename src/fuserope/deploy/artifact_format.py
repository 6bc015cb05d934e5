"""The bytes of a saved artifact: a zip file of JSON, and of graphs as torch serialises them."""

from __future__ import annotations

import io
import json
import pickle
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from typing import Any

from torch import fx

from fuserope.compat import artifacts
from fuserope.compat.tracing import graph_modules
from fuserope.ir.plan_text import dump_op, load_op
from fuserope.kernels.custom_ops.batch import building
from fuserope.kernels.custom_ops.plan_op import plan_op, runner_of
from fuserope.kernels.custom_ops.segment_attention import segment_attention
from fuserope.passes.snapshot import Snapshot
from fuserope.runtime.entry import entry_point
from fuserope.runtime.spec import RuntimeSpec

Run = Callable[..., Any]
VERSION = 2
"""Version 1 is a pickle, of which only the original graph is read."""


def dump(
    module: fx.GraphModule, spec: RuntimeSpec, original: Callable[[], fx.GraphModule]
) -> bytes:
    targets = {node.target for part in graph_modules(module) for node in part.graph.nodes}
    ops = {runner.name: dump_op(runner.plan) for runner in filter(None, map(runner_of, targets))}
    index: dict[str, Any] = {"version": VERSION}
    graphs = {"original": artifacts.dump_graph(original())}
    if not any(hasattr(target, "history") for target in targets):
        index |= {"ops": ops, "runtime": asdict(spec)}
        graphs["rewritten"] = artifacts.dump_graph(Snapshot(module).as_module())
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as file:
        for name, data in {"index.json": json.dumps(index, default=str).encode(), **graphs}.items():
            file.writestr(zipfile.ZipInfo(name), data)  # with a fixed date
    return buffer.getvalue()


def load(data: bytes) -> Run:
    """The function of a saved artifact. Without a rewritten graph, its first call compiles."""
    if data.startswith(pickle.PROTO):
        with _reading():
            return artifacts.compiled_again(_original_of_version_1(data))
    index, parts = _unzip(data)
    original = partial(artifacts.load_graph, parts["original"])
    if "ops" not in index:
        return artifacts.compiled_again(original())
    ops = [plan_op(name, load_op(text)[1]) for name, text in index["ops"].items()]
    with building(op.runner for op in ops):
        module = artifacts.load_graph(parts["rewritten"])
    return entry_point(module, RuntimeSpec.from_dict(index["runtime"]), original)


def _unzip(data: bytes) -> tuple[dict[str, Any], dict[str, bytes]]:
    """The index and the graphs, each checked against its checksum."""
    with _reading():
        file = zipfile.ZipFile(io.BytesIO(data))
        index = json.loads(file.read("index.json"))
        version = index["version"]
    if version != VERSION:
        found = f"a saved artifact has version {version!r}"
        raise ValueError(f"{found}, and this fuserope reads versions 1 and {VERSION}")
    with _reading():
        names = ["original", "rewritten"] if "ops" in index else ["original"]
        return index, {name: file.read(name) for name in names}


@contextmanager
def _reading() -> Iterator[None]:
    """Turn any error into a `ValueError`: a damaged file can raise almost anything."""
    try:
        yield
    except Exception as error:
        raise ValueError(f"a saved artifact is truncated or damaged: {error!r}") from error


class _Version1(pickle.Unpickler):
    """Our classes of that version are gone, and what they held is not needed."""

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "fuserope":
            return type(name, (), {"__init__": lambda *_: None})
        return super().find_class(module, name)


def _original_of_version_1(data: bytes) -> fx.GraphModule:
    *_, original, _inputs = _Version1(io.BytesIO(data)).load()
    module = artifacts.load_graph(original)
    for part in graph_modules(module):
        for node in part.graph.find_nodes(op="call_function", target=segment_attention):
            node.args = *node.args[:4], *node.args[5:]  # it also took the segments' offsets
        part.recompile()
    return module
