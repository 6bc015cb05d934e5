"""A kernel is timed once under its conditions, without host time and never during a capture."""

from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from fuserope.conditions import Conditions
from fuserope.kernels.exact import speed

pytestmark = pytest.mark.usefixtures("fresh_verdicts")
CPU = torch.device("cpu")


def verdict(size=1):
    return speed.why_slower(Conditions.now(("speed", size), CPU), list)


@pytest.mark.parametrize(
    ("times", "want"), [([9, 6], "6.0 us against 9.0"), ([6.2, 6], ""), ([3, 6], "")]
)
def test_a_verdict_is_kept_under_its_conditions(times, want):
    with mock.patch.object(speed, "device_times", return_value=times) as timer:
        assert verdict() == verdict() == want and timer.call_count == 1
        assert verdict(2) == want and timer.call_count == 2


@pytest.mark.parametrize("failure", [[], torch.OutOfMemoryError()])
def test_a_failed_measurement_is_no_verdict(failure):
    with mock.patch.object(speed, "device_times", side_effect=[failure, [9, 6]]):
        assert not verdict() and verdict()


def test_nothing_is_timed_during_a_capture():
    with mock.patch.object(speed, "device_times", return_value=[9, 6]) as timer:
        with mock.patch.object(speed, "is_capturing", lambda: True):
            assert not verdict() and not timer.called
        assert verdict()


@pytest.mark.parametrize(("needed", "want"), [(0, [7, 3]), (2**24, [7, 3]), (2**30, [])])
def test_times_count_only_if_the_host_was_ahead(needed, want, monkeypatch):
    gpu = SimpleNamespace(ms=0, cycles=0, L2_cache_size=64)

    class Event(SimpleNamespace):
        def record(self):
            self.ms = gpu.ms

        def query(self):
            return gpu.cycles < needed

        def synchronize(self):
            pass

        def elapsed_time(self, end):
            return end.ms - self.ms

    def run(us):
        gpu.ms += (us if gpu.cycles >= needed else 50) / 1e3

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: gpu)
    monkeypatch.setattr(torch, "zeros", lambda *_, **__: torch.ones(1))
    monkeypatch.setattr(speed, "keep_busy", lambda cycles: setattr(gpu, "cycles", cycles))
    times = speed.device_times([lambda: run(7), lambda: run(3)], torch.device("cuda"))
    assert times == pytest.approx(want)


@pytest.mark.gpu
def test_each_call_gets_a_time_on_a_gpu():
    x = torch.ones(2**20, device="cuda")
    times = speed.device_times([x.neg, x.sum], x.device)
    assert len(times) == 2 and min(times) > 0
