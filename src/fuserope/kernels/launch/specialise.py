"""Launches a handwritten kernel, specialised for its arguments' types and alignment."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fuserope.kernels.cache import LruCache
from fuserope.kernels.launch.binaries import MAX_PROGRAMS, Kernel, Launch
from fuserope.kernels.target import TYPE_NAMES, interpreting

_LOADED: LruCache[Launch] = LruCache(256)


def _traits(value: Any, name: str) -> tuple[Any, bool]:
    """An argument's Triton type, or its value if it is compiled in, and whether it is aligned."""
    if isinstance(value, Tensor):
        return "*" + TYPE_NAMES[value.dtype], value.data_ptr() % 16 == 0
    if isinstance(value, float):
        return "fp32", False
    if not name.endswith("_stride"):
        return None if value is None else "i64", False
    return 1 if value == 1 else "i64", value % 16 == 0


class LaunchRequest(NamedTuple):
    function: Any
    programs: int
    arguments: Sequence[Any]
    """Absent tensors and unit strides are compiled in. The last argument must be neither."""
    constants: Mapping[str, Any]
    warps: int
    early: frozenset[str] = frozenset()
    """See `Kernel`."""

    def kernel(self) -> Kernel:
        named = zip(self.function.arg_names, self.arguments)
        traits = {name: _traits(value, name) for name, value in named}
        signature = {name: kind for name, (kind, _) in traits.items() if isinstance(kind, str)}
        fixed = {name: kind for name, (kind, _) in traits.items() if name not in signature}
        aligned = frozenset(name for name in signature if traits[name][1])
        constants = fixed | dict(self.constants)
        return Kernel(self.function, signature, aligned, self.warps, constants, early=self.early)


def load(request: LaunchRequest) -> Launch:
    """The kernel for `request`, and for any other with the same types and alignment."""
    function, programs, arguments, constants, warps, _ = request
    if programs > MAX_PROGRAMS:
        raise ValueError(f"the batch needs {programs} programs, and one launch has {MAX_PROGRAMS}")
    device: torch.device = arguments[0].device
    traits = map(_traits, arguments, function.arg_names)
    key = function.__name__, device, warps, *constants.values(), *traits
    return _LOADED.get(key) or _LOADED.get_or_make(key, lambda: request.kernel().load(device))


def launch(request: LaunchRequest, loaded: Launch | None = None) -> None:
    """With the kernel that `load` has given, it takes less host time."""
    run, (_, programs, arguments, *_) = loaded or load(request), request
    device: torch.device = arguments[0].device
    if not interpreting():
        arguments = [x.data_ptr() if isinstance(x, Tensor) else x for x in arguments]
    with torch.cuda.device(device.index if device.type == "cuda" else -1):
        run(programs, *arguments)
