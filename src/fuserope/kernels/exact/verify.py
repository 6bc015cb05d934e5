"""The one check against eager: it compares bits on random inputs, and remembers the verdict.

Verdicts on a GPU are also kept in torch's cache folder. On the CPU, bits depend on the processor.
"""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from fuserope.compat.caches import cache_folder
from fuserope.compat.dispatch import autocast_off, real_execution
from fuserope.conditions import Conditions, versions
from fuserope.ir.values import FLOAT8
from fuserope.kernels.cache import LruCache
from fuserope.kernels.exact.samples import CANCELLING, POSITIVE
from fuserope.kernels.target import interpreting

ENOUGH = 2**12
ENOUGH_NARROWED = 2**19
"""One wrong float32 rounding changes about one 16-bit result in 50,000."""
MAX_DRAWS = 256
MAX_ELEMENTS = 2**23
"""Of all draws together: a small result beside a large one must not multiply the large one."""

Run = Callable[[list[Tensor]], Sequence[Tensor]]
"""Returns all the tensors that it makes or writes."""
Draw = Callable[[int], list[Tensor]]
"""Gives the same inputs for the same seed."""
verdicts: LruCache[str] = LruCache(4096)


def verify(
    conditions: Conditions,
    candidate: Run,
    reference: Run,
    draw: Draw,
    elements: int = ENOUGH_NARROWED,
    persist: bool = True,
) -> str:
    """How `candidate` differs from `reference`; empty if it has the same bits and strides.

    Inputs are drawn until each result has had so many `elements`, however few tokens were traced.
    """
    if (verdict := known_verdict(conditions, persist)) is None:
        with real_execution(), autocast_off():
            verdict = _compare(candidate, reference, draw, elements)
        keep_verdict(conditions, verdict, persist)
    return verdict


def keep_verdict(conditions: Conditions, verdict: str, persist: bool = True) -> str:
    if persist and (file := _file(conditions)):
        with suppress(OSError):  # a full disk only costs the next process some time
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(json.dumps([file.name, verdict]))
    return verdicts.put(conditions, verdict)


def known_verdict(conditions: Conditions, persist: bool = True) -> str | None:
    """What `verify` would return, if it has run before. A damaged file counts as none."""
    if (verdict := verdicts.get(conditions)) is None and persist and (file := _file(conditions)):
        with suppress(OSError, ValueError):
            match json.loads(file.read_bytes()):
                case [file.name, str(stored)]:
                    return verdicts.put(conditions, stored)
    return verdict


def stable_text(subject: object) -> str:
    """The `repr` of `subject` without addresses, which is equal in every process."""
    return re.sub(" at 0x[0-9a-f]+", "", repr(subject))


def _file(conditions: Conditions) -> Path | None:
    if conditions.device.type != "cuda" or interpreting() or not (folder := cache_folder()):
        return None
    text = stable_text((versions(conditions.device), conditions))
    return folder / hashlib.sha256(text.encode()).hexdigest()


def _compare(candidate: Run, reference: Run, draw: Draw, elements: int) -> str:
    taken = sum(x.numel() for x in draw(0)) if elements else 0
    got, want = candidate(draw(0)), reference(draw(0))
    problem, blind = difference(got, want), any(map(_is_mostly_nan, want))
    if problem or not (elements or blind):
        return problem
    sizes = [max(x.numel(), 1) for x in want] or [1]
    draws = min(
        -(-elements // min(sizes)), MAX_DRAWS, -(-MAX_ELEMENTS // max(sum(sizes), taken // 16))
    )
    # The interpreter is slow, and has no compiler that could change a rounding.
    seeds = [CANCELLING, *range(1, 1 if interpreting() else draws)]
    if blind:
        seeds = [POSITIVE - n for n in range(len(seeds))]
    del got, want
    results = [[run(draw(seed)) for seed in seeds] for run in (candidate, reference)]
    return difference(*([torch.stack(x) for x in zip(*side)] for side in results))


def _is_mostly_nan(x: Tensor) -> bool:
    """Then it proves nothing. One root of a negative number is enough for a whole norm."""
    return 4 * int(x.isnan().count_nonzero()) > 3 * x.numel()


def difference(got: Sequence[Tensor], want: Sequence[Tensor]) -> str:
    """How the results differ, or an empty string. Any NaN equals any other."""
    if len(got) != len(want):
        return f"there are {len(got)} results, not {len(want)}"
    for number, (a, b) in enumerate(zip(got, want)):
        if (a.dtype, a.shape) != (b.dtype, b.shape):
            return f"result {number} is {a.dtype}{list(a.shape)}, not {b.dtype}{list(b.shape)}"
        if a.stride() != b.stride() and b.numel():
            return f"result {number} has strides {a.stride()}, not {b.stride()}"
        a, b = (torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for x in (a, b))
        a, b = (x.float() if x.dtype in FLOAT8 else x for x in (a, b))
        unequal = ((a != b) | (a.signbit() != b.signbit())) & ~(a.isnan() & b.isnan())
        if count := int(unequal.sum()):
            return f"{count} of the {b.numel()} elements of result {number} differ"
    return ""
