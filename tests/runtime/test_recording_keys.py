"""What tells one recording from another, which needs no GPU."""

import torch

from fuserope.runtime.cuda_graphs import Replays
from fuserope.runtime.spec import CudaGraphSpec


def test_a_key_follows_the_addresses_that_a_recording_holds():
    places = dict(bound=(0, 2), copied=(1,), numbers=(), on_host=(), written=())
    plan = CudaGraphSpec(torch.device("cpu"), failure=None, **places)
    key = Replays(print, lambda: print, plan, print)._key
    weight, tokens, cache, other = torch.zeros(4, 64, dtype=torch.int64)
    first = key([weight, tokens, cache])
    assert key([weight, other, cache]) == first
    moved = key([weight, tokens, other]), key([other, tokens, cache]), key([cache, tokens, weight])
    assert len({first, *moved}) == 4
    assert key([weight, tokens, cache]) == first
