"""The calls that one compiled program gets, and what changes between them."""

import contextlib
from typing import NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

OVERLAPS = [None] * 5 + ["k=q", "k~q", "cos~q", "sin=cos", "cache~k", "w~q", "k~cache", "sin~k"]
OVERLAPS += ["cos~cache", "inv~cache"]
"""With `=`, the first starts where the second does. With `~`, it starts a little further in."""
OUTERS = ["no_grad", "no_grad", "grad", "inference", "autocast", *["train"] * 3]
WEIGHT_CHANGES = ["in place", "data in place", "data", "dtype", "strides", "replaced"]


class Call(NamedTuple):
    sizes: tuple[int, int, int]
    """Batch, heads and tokens."""
    overlap: str | None
    outer: str
    setting: str | None = None
    weight: str | None = None
    """What happens to `w` before the call."""
    same_memory: bool = False
    """The last call's tensors get new values, as a replay needs for those that are written."""


def draw_calls(r, dynamic, replays):
    """Two or three runs of calls that are alike. The third of a run can replay a CUDA graph."""

    def size():
        return r.choice([0, 1, 1, 1] + [2, 3, 4, 5] * 4)

    sizes = size(), max(size(), 1), size()
    calls = [call := Call(sizes, r.choice([None] * 15 + OVERLAPS), r.choice(OUTERS))]
    for run in range(r.choice([2, 2, 3])):
        if run:
            call = _changed(r, call, (size(), sizes[1], size()), dynamic)
            calls.append(call)
        calls += [call._replace(weight=None, same_memory=True)] * (2 if replays else 0)
    return calls


def _changed(r, call, sizes, dynamic):
    call = call._replace(weight=None, same_memory=r.random() < 0.5)
    if r.random() < (0.1 if dynamic is False else 0.5):
        call = call._replace(sizes=sizes)
    if r.random() < 0.4:
        call = call._replace(overlap=r.choice(OVERLAPS))
    if r.random() < 0.4:
        call = call._replace(weight=r.choice(WEIGHT_CHANGES))
    if r.random() < 0.25:
        call = call._replace(setting=r.choice(list(SETTINGS)))
    return call._replace(outer=r.choice(OUTERS)) if r.random() < 0.1 else call


@contextlib.contextmanager
def _switched(get, set_to, value):
    before = get()
    set_to(value)
    try:
        yield
    finally:
        set_to(before)


def _flag(owner, name, value):
    return _switched(lambda: getattr(owner, name), lambda x: setattr(owner, name, x), value)


_MATMUL = torch.backends.cuda.matmul
SETTINGS = {
    "deterministic": lambda: _switched(
        torch.are_deterministic_algorithms_enabled,
        lambda on: torch.use_deterministic_algorithms(on, warn_only=on),
        True,
    ),
    "float64 by default": lambda: _switched(
        torch.get_default_dtype, torch.set_default_dtype, torch.float64
    ),
    "tf32": lambda: _flag(_MATMUL, "allow_tf32", True),
    "float16 accumulation": lambda: _flag(_MATMUL, "allow_fp16_accumulation", True),
    "exact reductions": lambda: _flag(_MATMUL, "allow_bf16_reduced_precision_reduction", False),
    "no cuDNN": lambda: _flag(torch.backends.cudnn, "enabled", False),
    "math attention": lambda: sdpa_kernel(SDPBackend.MATH),
}


def setting_of(call):
    return SETTINGS.get(call.setting, contextlib.nullcontext)()


def grad_mode_of(call, device):
    if call.outer == "autocast":
        return torch.autocast(device, torch.bfloat16)
    contexts = {"no_grad": torch.no_grad, "inference": torch.inference_mode}
    return contexts.get(call.outer, contextlib.nullcontext)()
