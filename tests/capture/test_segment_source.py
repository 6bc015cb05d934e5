import runpy

import pytest

from fuserope.capture.read_backs.segment_source import treats_segments_alike
from fuserope.compat.frames import Frame

SOURCE = """
import torch

def layer(q, k, lengths, attend):
    sizes = lengths.tolist()
    splits = [torch.split(x, sizes, dim=2) for x in (q, k)]
    outputs = [attend(a, b) for a, b in zip(*splits)]
    return torch.cat(outputs, dim=1)
"""


def verdict(path, source, edited=None):
    path.write_text(source)
    names = runpy.run_path(str(path))
    path.write_text(edited or source)
    return treats_segments_alike(Frame(names["layer"].__code__, 0, names, False), [])


def test_the_plain_loop_is_accepted(tmp_path):
    assert verdict(tmp_path / "model.py", SOURCE)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("dim=1)", "dim=1) / len(sizes)"),
        ("dim=1)", "dim=1) / len(splits[0])"),
        ("dim=1)", "dim=1), outputs"),
        ("dim=1)", "dim=1), torch.cat([q for _ in zip(*splits)])"),
        ("dim=1)", "dim=1), locals()"),
        ("cat(outputs", "cat(outputs[::-1]"),
        ("cat(outputs", "cat(outputs + [q]"),
        ("a, b in zip(*splits)", "i, (a, b) in enumerate(zip(*splits))"),
        ("a, b in zip(*splits)", "a, b, c in zip(*splits, range(3))"),
        ("zip(*splits)", "zip(*splits) if a.shape[2] > 1"),
        ("attend(a, b)", "(q := attend(a, q))"),
        ("attend(a, b)", "attend(a, b, max(sizes))"),
        ("    splits =", "    sizes.sort()\n    splits ="),
        ("    splits =", "    if attend: sizes = [1, 2]\n    splits ="),
        ("import torch", "import torch\nfrom itertools import product as zip"),
        ("import torch", "import math as torch"),
    ],
)
def test_code_that_can_see_the_lists_is_refused(tmp_path, old, new):
    assert old in SOURCE
    assert not verdict(tmp_path / "model.py", SOURCE.replace(old, new))


def test_a_file_that_no_longer_matches_the_code_is_refused(tmp_path):
    running = SOURCE.replace("dim=1)", "dim=1) / len(sizes)")
    assert not verdict(tmp_path / "model.py", running, edited=SOURCE)


LOOP = SOURCE.replace(
    "    outputs = [attend(a, b) for a, b in zip(*splits)]\n",
    """    outputs, weights = [], []
    for a, b in zip(*splits):
        output, weight = attend(a, b)
        outputs.append(output)
        weights.append(weight)
""",
)


def test_a_loop_that_only_appends_is_accepted(tmp_path):
    assert verdict(tmp_path / "model.py", LOOP)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("dim=1)", "dim=1), weights"),
        ("dim=1)", "dim=1) + output"),
        ("[], []", "[q], []"),
        ("attend(a, b)", "attend(a, b, len(outputs))"),
        ("output, weight = attend(a, b)", "output, q = attend(a, q); weight = 0"),
        ("outputs.append(output)", "outputs.append(output); outputs.append(a)"),
        ("outputs.append(output)", "outputs.append(output); attend.append(a)"),
        ("outputs.append(output)", "if weight: outputs.append(output)"),
        ("weights.append(weight)", "weights.append(weight); break"),
    ],
)
def test_a_loop_that_does_more_is_refused(tmp_path, old, new):
    assert old in LOOP
    assert not verdict(tmp_path / "model.py", LOOP.replace(old, new))
