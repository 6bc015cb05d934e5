"""What a kernel is generated for, and which devices get one."""

from __future__ import annotations

import importlib.util
import os
from dataclasses import dataclass

import torch

HAS_TRITON = importlib.util.find_spec("triton") is not None

TYPE_NAMES = {
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
    torch.float64: "fp64",
    torch.float8_e4m3fn: "u8",
    torch.float8_e5m2: "u8",
    torch.bool: "i1",
    torch.uint8: "u8",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
}


def triton_version() -> tuple[int, ...]:
    """Triton's major and minor version. Empty without Triton."""
    parts = importlib.import_module("triton").__version__.split(".") if HAS_TRITON else []
    return tuple(map(int, parts[:2]))


def interpreting() -> bool:
    return HAS_TRITON and os.environ.get("TRITON_INTERPRET", "0").lower() in ("1", "true", "on")


def runs_kernels(device: torch.device) -> bool:
    """Whether tensors on `device` are handled by Triton kernels rather than by PyTorch ops."""
    return HAS_TRITON and (device.type == "cuda" or (device.type == "cpu" and interpreting()))


def why_no_kernels(device: torch.device) -> str | None:
    """Why nothing can be fused on `device`, or None if it can. The CPU needs no kernels."""
    if device.type == "cpu" or runs_kernels(device):
        return None
    return "Triton is not installed" if device.type == "cuda" else f"it runs on {device.type}"


@dataclass(frozen=True)
class Target:
    """What a kernel is generated for."""

    backend: str
    """`cuda`, `hip`, `interpreter` or `cpp`."""
    arch: int | str = 0

    @property
    def pairs_products(self) -> bool:
        """Whether two products can be one instruction (sm_100 on), which ptxas 12.9 contracts."""
        return self.backend == "cuda" and int(self.arch) >= 100

    @property
    def launches_early(self) -> bool:
        """Whether a kernel can start while the one before it ends, as from sm_90 on."""
        return self.backend == "cuda" and int(self.arch) >= 90

    @property
    def shared_memory(self) -> int:
        """The most bytes that a program may use on an NVIDIA GPU from sm_80 on."""
        return 1024 * (227 if self.arch in (90, 100, 103) else 163 if self.arch in (80, 87) else 99)

    @classmethod
    def of(cls, device: torch.device) -> Target:
        if interpreting():
            return cls("interpreter")
        if device.type == "cpu":
            return cls("cpp")
        properties = torch.cuda.get_device_properties(device)
        if torch.version.hip:
            return cls("hip", properties.gcnArchName.split(":")[0])
        return cls("cuda", 10 * properties.major + properties.minor)
