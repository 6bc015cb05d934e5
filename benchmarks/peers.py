"""Hand-written kernels of other projects, called the way that is fastest for them."""

import importlib.util

import torch
from torch import Tensor

PACKAGES = {"liger": ("liger_kernel", "liger-kernel"), "fla": ("fla", "fla-core")}


def installed(peer):
    return importlib.util.find_spec(PACKAGES[peer][0]) is not None


def _liger_norm(x, weight):
    from liger_kernel.ops.rms_norm import LigerRMSNormFunction

    return LigerRMSNormFunction.apply(x, weight, 1e-6)


def liger_halves(q, k, cos, sin, *weights):
    """Liger rotates in place."""
    from liger_kernel.ops.rope import LigerRopeFunction

    if weights:
        q, k = map(_liger_norm, (q, k), weights)
    return LigerRopeFunction.apply(q.transpose(1, 2), k.transpose(1, 2), cos, sin)


def liger_complex(q, k, phase, *weights):
    from liger_kernel.ops.llama4_rope import LigerLlama4RopeFunction

    if weights:
        q, k = map(_liger_norm, (q, k), weights)
    return LigerLlama4RopeFunction.apply(q, k, phase)


def tables_as_phase(q, k, cos, sin, *weights):
    """Liger's only kernel for adjacent pairs takes complex factors. This is not timed."""
    return q, k, torch.complex(cos[:, ::2], sin[:, ::2]), *weights


@torch.library.custom_op("peers::fla", mutates_args=())
def _fla(
    q: Tensor, k: Tensor, v: Tensor, gate: Tensor, beta: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """As an op, it neither breaks the graph nor keeps a CUDA graph from capturing it."""
    from fla.ops.gated_delta_rule import fused_recurrent_gated_delta_rule as step

    options = {"initial_state": state, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
    return step(q, k, v, g=gate, beta=beta, **options)


_fla.register_fake(lambda q, k, v, g, beta, state: (v.new_empty(v.shape), state.float().clone()))


def fla_delta(*args):
    """Returns the new state instead of writing it back, which is in FLA's favour."""
    return (_fla(*args)[0][:, 0],)


def fla_step(q, k, v, g, beta, initial_state, **_):
    """With the arguments that transformers passes."""
    return _fla(q, k, v, g, beta, initial_state)
