"""The survey must be able to fail, and to outlive a trial. `python -m survey` is the real run."""

import itertools

import pytest
import torch

from fuserope.passes import pipeline

from support.workers import TIMED_OUT, run_all


@pytest.mark.parametrize("step", ["inference", pytest.param("training", marks=pytest.mark.slow)])
def test_a_family_is_built_and_judged(step, monkeypatch):
    from survey.trial import EXACT, WRONG, try_family, verdict  # slow to import

    job = "transformers", "poolformer", step
    assert verdict(try_family("cpu", job)) == EXACT
    monkeypatch.setattr(pipeline, "fuse", lambda flow, context: 1 / 0)
    assert verdict(try_family("cpu", job)) == WRONG


def test_a_model_that_does_not_repeat_itself_is_not_judged():
    from survey.trial import NOT_TRIED, judge

    count = itertools.count()
    noise = torch.compiler.disable(lambda: next(count))
    result = judge(lambda x: x + noise(), dict(x=torch.ones(2)), "inference")
    assert result["verdict"] == NOT_TRIED and "eager varies" in result["detail"]


@pytest.mark.slow
def test_a_worker_that_dies_or_spins_is_replaced():
    tasks = ["1 + 1", "__import__('os')._exit(3)", "any(iter(int, 1))", "2 + 2"]
    found = [outcome for _, *outcome in run_all(eval, tasks, jobs=1, task_seconds=1)]
    ended = "the process ended with code 3"
    assert found == [[2, None], [None, ended], [None, TIMED_OUT], [4, None]]
