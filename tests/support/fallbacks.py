"""Notices a kernel or a pass that failed. The results stay right, so no comparison shows it."""

import warnings
from contextlib import contextmanager
from unittest.mock import patch

import fuserope
from fuserope.kernels.custom_ops.runner import KernelFailure

REASONS = "mismatch", "kernel_failed", "internal_error"


@contextmanager
def watching():
    """Yields a report, and a list that holds each failure's text once the block has ended.

    Refused glue has no miss, and a kernel for a call's new layout has no warning either. So the
    exception that each of them raises inside is noted too.
    """
    raised, failures, make = [], [], KernelFailure.__init__

    def note(self, reason, detail):
        raised.append((reason, detail))
        make(self, reason, detail)

    with (
        patch.object(KernelFailure, "__init__", note),
        warnings.catch_warnings(record=True) as caught,
        fuserope.record() as report,
    ):
        warnings.simplefilter("always")
        yield report, failures
    raised += [(miss.reason, miss.detail) for miss in report.missed]
    failures += [f"{reason}: {detail}" for reason, detail in raised if reason in REASONS]
    failures += [str(w.message) for w in caught if "fuserope: a kernel failed" in str(w.message)]
