"""Marks that say which cases run, and with which options."""

import pytest

INDUCTOR = {"fuserope.exact": False}
with_and_without_inductor = pytest.mark.parametrize(
    "options", [{}, INDUCTOR], ids=["exact", "inductor"]
)


def every_other(cases, start=0):
    """Marks the second case, the fourth and so on as slow. `start=1` marks the others."""
    slow = [pytest.mark.slow]
    return [pytest.param(case, marks=slow * (n % 2)) for n, case in enumerate(cases, start)]


def slow(cases):
    return [pytest.param(case, marks=pytest.mark.slow) for case in cases]
