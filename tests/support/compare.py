"""Runs one scenario in eager and compiled, and compares what it returns."""

import torch

import fuserope


def assert_as_eager(scenario, function, backend="fuserope", tolerance=0, **settings):
    """`scenario` gets the function, makes its own inputs, and calls it. Returns the report."""
    torch.manual_seed(0)
    want = scenario(function)
    torch.manual_seed(0)
    with fuserope.record() as report:
        got = scenario(torch.compile(function, backend=backend, **settings))
    torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance)
    assert not {"internal_error", "kernel_failed"} & reasons(report)
    return report


def reasons(report):
    return {str(miss.reason) for miss in report.missed}
