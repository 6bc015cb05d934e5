"""The one list of what decides the bits of ATen's kernels, besides the values that they get.

A verdict's key has them all. A compiled graph is guarded by the settings, so the keys of its
launches and CUDA graphs add only the layouts.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Hashable
from importlib import metadata
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fuserope.compat.caches import source_digest
from fuserope.compat.settings import switches

MAX_ALIGNMENT = 256
"""cuBLAS and ATen pick their kernels by an address's alignment, up to this."""
_KERNEL_PACKAGES = "nvidia-cutlass-dsl", "apache-tvm-ffi", "flydsl"
"""With these installed, torch replaces some of ATen's kernels."""
_LIBRARIES = (
    "triton",
    *(f"nvidia-{x}{cuda}" for x in ("cublas", "cudnn") for cuda in ("", "-cu12", "-cu13")),
)
_VARIABLES = (
    "PYTORCH_SUM",
    "TORCH_DISABLE_NATIVE",
    "PYTORCH_JIT",
    "TRITON_LIBDEVICE",
    "TRITON_PTXAS",
    "CUBLAS",
    "NVIDIA_TF32",
    "TORCH_CUDNN",
)
"""The beginnings of the environment variables that pick a kernel."""


def alignment(x: Tensor) -> int:
    """The alignment of the address of `x` in bytes, up to `MAX_ALIGNMENT`."""
    address = x.data_ptr() | MAX_ALIGNMENT
    return address & -address


def layout(x: Tensor) -> Hashable:
    """All that a kernel may assume of a tensor."""
    return x.dtype, x.get_device(), x.shape, x.stride(), alignment(x)


def settings(device: torch.device) -> list[Any]:
    """The value of each global switch that picks a kernel, such as `sdpa_kernel`'s."""
    return [get() for get in switches(device.type == "cuda").values()]


@functools.cache
def versions(device: torch.device) -> str:
    """What stays the same in one process: the code, the libraries and the GPU."""
    gpu = torch.cuda.get_device_properties(device)
    packages = map(_installed_version, (*_KERNEL_PACKAGES, *_LIBRARIES))
    variables = sorted(item for item in os.environ.items() if item[0].startswith(_VARIABLES))
    ours = source_digest(), torch.__version__, torch.version.git_version, torch.version.cuda
    return repr((*ours, *packages, gpu.name, gpu.multi_processor_count, variables))


def _installed_version(package: str) -> str | None:
    return next((found.version for found in metadata.distributions(name=package)), None)


class Conditions(NamedTuple):
    """What was checked, and all that the outcome depends on in this process."""

    subject: Hashable
    device: torch.device
    layouts: tuple[Hashable, ...]
    settings: str

    @classmethod
    def now(cls, subject: Hashable, device: torch.device, *operands: Tensor) -> Conditions:
        """The current conditions for `subject`, with the layouts of the `operands`."""
        return cls(subject, device, tuple(map(layout, operands)), repr(settings(device)))
