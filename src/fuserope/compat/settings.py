"""The global switches by which ATen picks its kernels, and that Dynamo does not all guard."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

_ATTENTION = (
    *("_get_flash_sdp_enabled", "_get_mem_efficient_sdp_enabled", "_get_cudnn_sdp_enabled"),
    *("_get_math_sdp_enabled", "_get_overrideable_sdp_enabled", "_get_fa3_sdp_enabled"),
    *("_get_fa4_sdp_enabled", "_get_rocm_fa_preferred_backend"),
    *("_get_sdp_priority_order", "_get_math_sdp_allow_fp16_bf16_reduction"),
)
_PRODUCTS = (
    *("_get_cublas_allow_fp16_accumulation", "_get_cublas_allow_fp16_reduced_precision_reduction"),
    *("_get_cublas_allow_bf16_reduced_precision_reduction", "_get_blas_preferred_backend"),
    *("_get_sm_carveout_experimental", "_cuda_tunableop_is_enabled"),
    *("_get_cublaslt_prefer_grouped_gemm", "_get_cpu_allow_fp16_reduced_precision_reduction"),
    *("_cuda_getCublasWorkspaceSize", "_cuda_getCublasLtWorkspaceSize"),
)
_CONVOLUTIONS = (
    *("_get_cudnn_enabled", "_get_cudnn_benchmark", "_get_cudnn_deterministic"),
    *("_cuda_get_cudnn_benchmark_limit", "_get_cudnn_depthwise_kernel", "_get_miopen_immediate"),
    *("_get_mkldnn_enabled", "_get_mkldnn_deterministic", "_get_nnpack_enabled"),
)
_OTHERS = (
    "_get_deterministic_algorithms",
    "_get_linalg_preferred_backend",
    "_get_native_aot_enabled",
)


def _flash_implementation() -> Any:
    return getattr(torch.nn.attention, "current_flash_attention_impl", str)()


def attention_library(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> str:
    """Whose kernel ATen picks for these operands, such as `cudnn`, `flash` or `efficient`."""
    choice = torch._fused_sdp_choice(q, k, v, mask, enable_gqa=q.shape[1] > k.shape[1])
    name = SDPBackend(choice).name.lower().removesuffix("_attention")
    return (name == "flash" and _flash_implementation()) or name


@functools.cache
def switches(cuda: bool) -> dict[str, Callable[[], Any]]:
    """The getter of each switch that this build of torch has, by its name.

    Unless `cuda`, those are left out that might start the driver.
    """
    names = *_ATTENTION, *_PRODUCTS, *_CONVOLUTIONS, *_OTHERS
    found = {name: getattr(torch._C, name, None) for name in names if cuda or "_cuda_" not in name}
    found |= {"flash attention": _flash_implementation, "threads": torch.get_num_threads}
    for backend, op in itertools.product(("cuda", "mkldnn"), ("matmul", "conv", "rnn")):
        found[f"{backend} {op}"] = partial(torch._C._get_fp32_precision_getter, backend, op)
    return {name.removeprefix("_get_"): get for name, get in found.items() if get and _works(get)}


def _works(getter: Callable[[], Any]) -> bool:
    try:
        getter()
    except RuntimeError:  # a switch of a library that this build lacks
        return False
    return True
