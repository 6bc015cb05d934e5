"""Attention for a few query rows, by our kernel wherever that has had the library's bits.

The libraries pick their kernels by shape, so each layout is checked before its first use.
"""

from __future__ import annotations

import inspect
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fuserope.compat.value_guards import is_capturing
from fuserope.conditions import layout
from fuserope.kernels.cache import LruCache
from fuserope.kernels.custom_ops.library import define
from fuserope.kernels.exact.attention import by_library, checked
from fuserope.kernels.launch.attention import Attend


def kernel_source() -> str:
    from fuserope.kernels.codegen import attention_kernel

    return inspect.getsource(attention_kernel)


_by_layout: LruCache[Attend] = LruCache(1024)
_recent_lengths: LruCache[bool] = LruCache(16)


def _grows(q: Tensor, k: Tensor) -> bool:
    """Whether the caller adds a key at each step. A check of each length would then not pay."""
    length = k.shape[2]
    found = all(_recent_lengths.get((q.shape, length - steps)) for steps in (1, 2))
    _recent_lengths.put((q.shape, length), True)
    return found


def _run(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *settings: Any) -> Tensor:
    """The last of the `settings` stands for the global ones, by which the graph is guarded."""
    key = layout(q), layout(k), layout(v), mask is None or layout(mask), *settings
    if not (attend := _by_layout.get(key)):
        library = partial(by_library, scale=settings[0])
        attend = library if _grows(q, k) else checked(q, k, v, mask, *settings[:2])[0]
        if not is_capturing():
            _by_layout.put(key, attend)
    return attend(q, k, v, mask)


def _fake(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *_: Any) -> Tensor:
    return torch.empty_like(q)


_SCHEMA = (
    "(Tensor q, Tensor k, Tensor v, Tensor? mask, float scale, float masked_score, int settings)"
    " -> Tensor"
)
decode_attention = define("decode_attention", _SCHEMA, _run, _fake, torch.Tag.needs_exact_strides)
