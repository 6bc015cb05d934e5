"""What to do when two runs differ, given the ops that eager has run."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from fuserope.report.measurements import OpTime

_NO_CUDNN = "set torch.backends.cuda.enable_cudnn_sdp(False), as cuDNN's attention can vary"


def advice_on_repeating(ops: Sequence[OpTime]) -> str:
    """What to set so that eager gives the same bits each time."""
    steps = [_NO_CUDNN] * _has_cudnn_attention(ops)
    if not torch.are_deterministic_algorithms_enabled():
        steps.append("set torch.use_deterministic_algorithms(True)")
    elif torch.is_deterministic_algorithms_warn_only_enabled():
        steps.append("set torch.use_deterministic_algorithms(True) without warn_only")
    steps.append("look for a clock, a generator or other state that the call does not own")
    return "; or else ".join(steps)


def advice_on_difference(ops: Sequence[OpTime], inductor: bool) -> str:
    """Eager has repeated itself, but a kernel that seldom varies may have done so by chance."""
    if inductor:
        return "for eager's bits, leave the option fuserope.exact on"
    steps = [_NO_CUDNN] * _has_cudnn_attention(ops)
    return "; or else ".join([*steps, "please report this as a bug, since eager repeated itself"])


def _has_cudnn_attention(ops: Sequence[OpTime]) -> bool:
    return any("cudnn_attention" in x.op for x in ops)
