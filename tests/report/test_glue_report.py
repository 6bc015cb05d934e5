"""The glue's part of the report, its assertion, and its option."""

import json

import pytest
import torch
import torch.nn.functional as F

import fuserope
from fuserope.testing import assert_glue, assert_refuses


def layers(x, w, count=40):
    for _ in range(count):
        x = x + F.silu(x @ w)
        x = F.rms_norm(x, (8,)) @ w
        x = x.softmax(-1)
    return x.cumsum(0)


def arguments():
    return torch.randn(4, 8), torch.randn(8, 8)


def explain(**settings):
    return fuserope.explain(layers, **settings)(*arguments())


def test_it_lists_regions_and_ends_with_the_costliest_ops_outside_on_one_screen(tmp_path):
    report = explain(options={"fuserope.strict": True})
    assert not report.fused and len(report.glue) == 40 and report.glue[0].op.startswith("glue")
    outside = [(record.op, record.count, record.bytes) for record in report.outside]
    assert outside == [("softmax", 40, 40 * 256), ("cumsum", 1, 256)]
    assert report.outside[0].location.code == "x = x.softmax(-1)"
    lines = str(report).splitlines()
    assert len(lines) < 24 and "softmax" in lines[-2] and "cumsum" in lines[-1]
    report.save(tmp_path)
    assert len(json.loads((tmp_path / "report.json").read_text())["glue"]) == 40
    assert (tmp_path / f"kernel_{report.glue[0].op}.py").exists()
    assert "RMSNorm over 8 channels" in (tmp_path / "index.html").read_text(encoding="utf-8")


def test_the_option_turns_it_off():
    report = explain(options={"fuserope.glue": False})
    assert not report.glue and not report.diff()


def test_the_assertions_count_glue_apart_from_rotations():
    assert_refuses(layers, *arguments(), 2)
    assert_glue(layers, *arguments(), 2, count=2, outside=3)
    with pytest.raises(AssertionError, match="expected 1 glue region, got 2"):
        assert_glue(layers, *arguments(), 2, count=1)
    with pytest.raises(AssertionError, match="expected 0 outside ops, got 3"):
        assert_glue(layers, *arguments(), 2, outside=0)
