"""Shares a long list of cases between `make test` and `make test-all`."""

import pytest


def every_other(cases, start=0):
    """Marks the second case, the fourth and so on as slow. `start=1` marks the others."""
    slow = [pytest.mark.slow]
    return [pytest.param(case, marks=slow * (n % 2)) for n, case in enumerate(cases, start)]
