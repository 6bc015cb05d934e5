"""Assertions that pin, in a unit test, what fuserope does to a function or a module."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch

from fuserope.compat.isolation import comparable_with_eager
from fuserope.explain import check_backend, compile_and_run
from fuserope.ir.remarks import Reason
from fuserope.options import split_options
from fuserope.report.report import Report
from fuserope.testing.copies import copy_call
from fuserope.testing.differences import first_difference, observe

__all__ = ["assert_fuses", "assert_glue", "assert_refuses"]


def assert_fuses(
    fn: Callable[..., Any],
    /,
    *args: Any,
    count: int | None = None,
    kwargs: Mapping[str, Any] | None = None,
    backend: str = "fuserope",
    tolerance: float | None = None,
    **compile_kwargs: Any,
) -> Report:
    """Assert that `fn(*args, **kwargs)` compiles to `count` fused calls and behaves as in eager.

    Without `count`, one fused call or more will do. A region that is left to Inductor because that
    is faster counts as one.

    Results, arguments and a module's state are compared: values, dtypes, shapes, strides and
    aliasing. Values must have eager's bits. Under Inductor (`fuserope.exact` off), or
    if `tolerance` is given, an element may be off by
    `tolerance * (|element| + RMS of its row)`.

    Both runs work on copies of `fn` and of the arguments.
    """
    __tracebackhide__ = True
    _check_count("count", count)
    report = _run_both(fn, args, kwargs or {}, backend, tolerance, compile_kwargs)
    found = len(report.fused) + sum(m.reason == Reason.LEFT_TO_INDUCTOR for m in report.missed)
    _expect("fused call", count, found, report)
    return report


def assert_glue(
    fn: Callable[..., Any],
    /,
    *args: Any,
    count: int | None = None,
    outside: int | None = None,
    kwargs: Mapping[str, Any] | None = None,
    backend: str = "fuserope",
    tolerance: float | None = None,
    **compile_kwargs: Any,
) -> Report:
    """Like `assert_fuses`, for the regions of `Report.glue`.

    With `outside`, exactly that many ops other than matrix products must run outside any region.
    """
    __tracebackhide__ = True
    _check_count("count", count)
    _check_count("outside", outside)
    if outside is not None and _uses_inductor(compile_kwargs):
        raise ValueError("outside cannot be counted where Inductor compiles the other ops")
    report = _run_both(fn, args, kwargs or {}, backend, tolerance, compile_kwargs)
    _expect("glue region", count, len(report.glue), report)
    if outside is not None:
        _expect("outside op", outside, sum(record.count for record in report.outside), report)
    return report


def assert_refuses(
    fn: Callable[..., Any],
    /,
    *args: Any,
    reason: Reason | str | None = None,
    kwargs: Mapping[str, Any] | None = None,
    backend: str = "fuserope",
    tolerance: float | None = None,
    **compile_kwargs: Any,
) -> Report:
    """Assert that `fn(*args, **kwargs)` gets no call in `Report.fused`, and behaves as in eager.

    With `reason`, a miss must have that code. A crash of fuserope's own is no refusal, unless
    `reason` is "internal_error". The other arguments are those of `assert_fuses`.
    """
    __tracebackhide__ = True
    if reason is not None and reason not in list(Reason):
        raise ValueError(f"unknown reason {reason!r}; the valid ones are {', '.join(Reason)}")
    report = _run_both(fn, args, kwargs or {}, backend, tolerance, compile_kwargs)
    reasons = list(dict.fromkeys(miss.reason for miss in report.missed))
    if report.fused:
        _fail(f"expected no fused call, got {len(report.fused)}", report)
    if reason is not None and reason not in reasons:
        _fail(f"expected a miss with reason {reason}, got {', '.join(reasons) or 'none'}", report)
    if Reason.INTERNAL_ERROR in reasons and reason != Reason.INTERNAL_ERROR:
        _fail("nothing was fused, but only because fuserope failed", report)
    return report


def _uses_inductor(compile_kwargs: Mapping[str, Any]) -> bool:
    return not split_options(compile_kwargs.get("options") or {})[0].exact


def _check_count(name: str, count: int | None) -> None:
    if count is not None and (type(count) is not int or count < 0):
        raise ValueError(f"{name} must be None or an integer from 0 up, not {count!r}")


def _expect(noun: str, count: int | None, found: int, report: Report) -> None:
    __tracebackhide__ = True
    if found == 0 if count is None else found != count:
        wanted = "at least 1" if count is None else count
        _fail(f"expected {wanted} {noun}{'s' * (count not in (None, 1))}, got {found}", report)


def _run_both(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    backend_name: str,
    tolerance: float | None,
    compile_kwargs: Mapping[str, Any],
) -> Report:
    __tracebackhide__ = True
    if not callable(fn):
        raise TypeError(f"the first argument must be callable, not {type(fn).__name__}")
    if tolerance is not None and not tolerance >= 0:
        raise ValueError(f"tolerance must be None or a number from 0 up, not {tolerance!r}")
    check_backend(backend_name)
    inductor = _uses_inductor(compile_kwargs)
    devices = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)

    call = copy_call(fn, args, kwargs)
    with torch.random.fork_rng(devices), torch.compiler.set_stance("force_eager"):
        expected = observe(call, call.fn(*call.args, **call.kwargs))
    call = copy_call(fn, args, kwargs)
    with torch.random.fork_rng(devices), comparable_with_eager(inductor):
        report, result = compile_and_run(*call, compile_kwargs)

    if not report.graphs:
        _fail("torch.compile captured no graph, so nothing was tested", report)
    bitwise = not inductor and tolerance is None
    if difference := first_difference(observe(call, result), expected, bitwise, tolerance):
        _fail(difference, report)
    return report


def _fail(message: str, report: Report) -> NoReturn:
    __tracebackhide__ = True
    raise AssertionError(f"{message}\n\n{report}")
