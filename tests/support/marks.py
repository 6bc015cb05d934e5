"""Shares a long list of cases between `make test` and `make test-all`."""

import pytest


def every_other(cases):
    """Marks the second case, the fourth and so on as slow."""
    slow = [pytest.mark.slow]
    return [pytest.param(case, marks=slow * (place % 2)) for place, case in enumerate(cases)]
