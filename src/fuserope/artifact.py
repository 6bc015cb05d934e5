"""A compiled graph with all that it needs to run, in a form that torch can save.

torch stores the path of `Artifact` beside the bytes, so that path is part of the format.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import fx

from fuserope.compat import artifacts
from fuserope.deploy import artifact_format
from fuserope.runtime.entry import entry_point
from fuserope.runtime.spec import RuntimeSpec

Run = Callable[..., Any]


class Artifact(artifacts.SerializableCallable):
    """`save` gives the bytes that `run` can be made from again."""

    def __init__(self, run: Run, save: Callable[[], bytes]) -> None:
        self._run, self._save = run, save

    @classmethod
    def of(
        cls, module: fx.GraphModule, spec: RuntimeSpec, original: Callable[[], fx.GraphModule]
    ) -> Artifact:
        save = partial(artifact_format.dump, module, spec, original)
        return cls(entry_point(module, spec, original), save)

    def __call__(self, *args: Any) -> Any:
        return self._run(*args)

    @classmethod
    def serialize_compile_artifacts(cls, fn: Artifact) -> bytes:
        return fn._save()

    @classmethod
    def deserialize_compile_artifacts(cls, data: bytes) -> Artifact:
        return cls(artifact_format.load(data), lambda: data)
