"""A newer torch gets one warning, and a patch whose target has changed is left off."""

import warnings

import pytest
import torch
from torch._inductor.scheduler import Scheduler

from fuserope.compat import partitions, versions
from fuserope.testing import assert_fuses

from support.programs import rope


@pytest.mark.parametrize(
    ("version", "count"), [("2.11.0+cu130", 0), ("2.16.9", 0), ("2.17.0a0+git1", 1), ("3.0.0", 1)]
)
def test_an_untested_torch_warns_once(version, count, monkeypatch):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            assert_fuses(rope, *torch.randn(3, 4, 8))
    assert sum("is tested up to" in str(warning.message) for warning in caught) == count


def test_the_patches_fit_this_torch():
    assert versions.signature_mismatch(*partitions._NEEDED) is None


def test_a_changed_scheduler_is_not_patched(monkeypatch):
    monkeypatch.setattr(Scheduler, "get_graph_partition_signature", changed := lambda self: [])
    with partitions.only_real_inputs():
        assert Scheduler.get_graph_partition_signature is changed
