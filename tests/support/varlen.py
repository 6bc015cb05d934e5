"""Variable-length attention for any device, and ways to count what a compiled call does."""

import itertools
from collections import Counter

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

import fuserope

HEADS, HEAD_SIZE = 2, 16


@torch.library.custom_op("tests::attention", mutates_args=())
def stand_in(x: Tensor, cu_seqlens: Tensor, max_seqlen: int) -> Tensor:
    """Self-attention within each sequence, plus `max_seqlen`, so that a wrong one shows."""
    pieces = [x[a:b].transpose(0, 1) for a, b in itertools.pairwise(cu_seqlens.tolist())]
    outputs = [F.scaled_dot_product_attention(y, y, y).transpose(0, 1) for y in pieces]
    return (torch.cat(outputs) + max_seqlen / 16).contiguous()


stand_in.register_fake(lambda x, *rest: x.new_empty(x.shape))


def longest(cu_seqlens):
    return (cu_seqlens[1:] - cu_seqlens[:-1]).max().item()


def packed(*lengths, device="cpu", dtype=torch.float32):
    """Tokens as [total, heads, channels], and their `cu_seqlens`."""
    ends = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)
    return torch.randn(sum(lengths), HEADS, HEAD_SIZE, device=device, dtype=dtype), ends


def outer_ops(function, *args, **kwargs):
    """How often each op runs in one call, not counting those inside other ops."""

    def is_outermost(event):
        while event := event.cpu_parent:
            if "::" in event.name:
                return False
        return True

    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        function(*args, **kwargs)
    return Counter(event.name for event in profiler.events() if is_outermost(event))


def device_read_backs(function, *args, **kwargs):
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        function(*args, **kwargs)
        torch.cuda.synchronize()
    return sum("DtoH" in event.name for event in profiler.events())


def compile_and_compare(function, *calls, backend="fuserope", **settings):
    """Checks each call against eager, on copies of its tensors. Returns (compiled, report)."""
    options = {"fuserope.glue": False} | settings.pop("options", {})  # so that ops can be counted
    settings |= {"options": options} if isinstance(backend, str) and "mode" not in settings else {}
    compiled = torch.compile(function, backend=backend, **settings)
    exact = {"rtol": 0, "atol": 0} if options.get("fuserope.exact", True) else {}
    with fuserope.record() as report:
        for args in calls:
            results = []
            for run in (compiled, function):
                torch.manual_seed(0)
                copies = [x.clone() if isinstance(x, Tensor) else x for x in args]
                results.append((run(*copies), [x for x in copies if isinstance(x, Tensor)]))
            torch.testing.assert_close(*results, **exact)
    assert not [x for x in report.missed if x.reason == "internal_error"]
    return compiled, report


def hoists(report):
    return {remark.what: remark.removed for remark in report.hoisted}


def stalls(report):
    return [remark for remark in report.missed if remark.reason == "host_sync"]
