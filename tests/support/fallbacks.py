"""Notices a kernel or a pass that failed. The results stay right, so no comparison shows it."""

import logging
import re
import warnings
from contextlib import contextmanager
from logging.handlers import BufferingHandler

import fuserope

_FAILURE = re.compile("mismatch|kernel_failed|internal_error|a kernel failed|is given up")


@contextmanager
def watching():
    """Yields a report, and a list that holds each failure's text once the block has ended.

    Glue that is refused has no miss, a warning comes once in a process, and a kernel for which a
    safer one stands in is only logged. So all three are read.
    """
    log, handler, failures = logging.getLogger("fuserope"), BufferingHandler(10**9), []
    level = log.level
    log.setLevel(logging.DEBUG)
    log.addHandler(handler)
    try:
        with warnings.catch_warnings(record=True) as caught, fuserope.record() as report:
            warnings.simplefilter("always")
            yield report, failures
    finally:
        log.setLevel(level)
        log.removeHandler(handler)
    failures += [f"{m.reason}: {m.detail}" for m in report.missed if _FAILURE.match(m.reason)]
    said = [str(w.message) for w in caught if str(w.message).startswith("fuserope")]
    said += [record.getMessage() for record in handler.buffer]
    failures += filter(_FAILURE.search, said)
