import gc

import pytest
import torch

from fuserope.compat.collector import without_full_gc


def test_full_collections_wait_until_a_compile_has_ended_or_failed():
    before, during = gc.get_threshold(), []

    @torch.compiler.assume_constant_result
    def look():
        during.append(gc.get_threshold())

    def model(x):
        look()
        return x + x.view(3, 3)

    compiled = torch.compile(model, backend="fuserope", fullgraph=True)
    compiled(torch.ones(3, 3))
    with pytest.raises(RuntimeError, match="invalid for input"):
        compiled(torch.ones(2))
    assert during[0][:2] == before[:2] and during[0][2] > before[2]
    assert gc.get_threshold() == before


def test_compiles_may_end_in_any_order():
    before, first, second = gc.get_threshold(), without_full_gc(), without_full_gc()
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    second.__exit__(None, None, None)
    assert gc.get_threshold() == before
