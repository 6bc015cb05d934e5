"""`python -m fuserope check`."""

import json

import torch

from fuserope.__main__ import main
from fuserope.check import run
from fuserope.kernels.custom_ops import runner


def test_every_kind_of_region_is_fused_and_exact(capsys):
    assert main(["check", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["machine"]["torch"] and len(found["regions"]) == len(run.SAMPLES)
    assert all(region["fused"] and region["exact"] for region in found["regions"])
    regions = zip(found["regions"], run.SAMPLES.values())
    timed = {region["times_copy"] is not None for region, sample in regions if sample.timed}
    assert timed == {torch.cuda.is_available()} == {not found["skipped"]}


def test_a_wrong_bit_gives_status_1(capsys, monkeypatch):
    monkeypatch.setattr(run, "SAMPLES", {"SwiGLU": run.SAMPLES["SwiGLU"]})
    monkeypatch.setattr(run, "chosen_device", lambda: torch.device("cpu"))
    monkeypatch.setattr(runner, "packed", lambda outputs: outputs[0] * 1.01)
    assert main(["check"]) == 1
    printed = capsys.readouterr().out
    assert "WRONG" in printed and "skipped: no GPU" in printed
