"""Assertions that pin, in a unit test, what fuserope does to a function or a module."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NoReturn

from fuserope.compat.isolation import comparable_with_eager
from fuserope.ir.remarks import Reason
from fuserope.report.report import Report
from fuserope.testing.copies import Call
from fuserope.testing.differences import bit_difference, first_difference
from fuserope.testing.runs import CALLS, Outcome, check_backend, side_by_side, uses_inductor

__all__ = ["assert_exact", "assert_fuses", "assert_glue", "assert_refuses"]


def assert_exact(
    fn: Callable[..., Any],
    /,
    *args: Any,
    backward: bool = False,
    kwargs: Mapping[str, Any] | None = None,
    backend: str = "fuserope",
    **compile_kwargs: Any,
) -> Report:
    """Assert that compiling `fn` changes no bit of `fn(*args, **kwargs)`, whatever is fused.

    Three calls are compared with the uncompiled ones: results, arguments, a module's state, their
    strides, and the state of the random number generators. With `backward`, so are the gradients
    of all parameters and inputs. If eager raises, the compiled call must raise too, and eager's
    exception is then passed on.

    Both sides work on copies of `fn` and of the arguments.
    """
    __tracebackhide__ = True
    if not isinstance(backward, bool):
        raise TypeError(f"backward must be True or False, not {backward!r}")
    given = Call(fn, args, kwargs or {})
    with _both_runs(given, backend, compile_kwargs, backward) as (report, outcomes):
        for number, (got, want) in zip(range(CALLS), outcomes):
            when = f"in call {number + 1}, " if number else ""
            if isinstance(want, Exception):
                if isinstance(got, Exception):
                    raise want
                _fail(f"{when}the compiled call returns, but eager raises {want!r}", report, want)
            if isinstance(got, Exception):
                _fail(f"{when}the compiled call raises {got!r}, but eager returns", report, got)
            if difference := bit_difference(got, want):
                _fail(when + difference, report)
    return report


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
    report = _compare_once(Call(fn, args, kwargs or {}), backend, tolerance, compile_kwargs)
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
    if outside is not None and uses_inductor(compile_kwargs):
        raise ValueError("outside cannot be counted where Inductor compiles the other ops")
    report = _compare_once(Call(fn, args, kwargs or {}), backend, tolerance, compile_kwargs)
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
    report = _compare_once(Call(fn, args, kwargs or {}), backend, tolerance, compile_kwargs)
    reasons = list(dict.fromkeys(miss.reason for miss in report.missed))
    if report.fused:
        _fail(f"expected no fused call, got {len(report.fused)}", report)
    if reason is not None and reason not in reasons:
        _fail(f"expected a miss with reason {reason}, got {', '.join(reasons) or 'none'}", report)
    if Reason.INTERNAL_ERROR in reasons and reason != Reason.INTERNAL_ERROR:
        _fail("nothing was fused, but only because fuserope failed", report)
    return report


def _check_count(name: str, count: int | None) -> None:
    if count is not None and (type(count) is not int or count < 0):
        raise ValueError(f"{name} must be None or an integer from 0 up, not {count!r}")


def _expect(noun: str, count: int | None, found: int, report: Report) -> None:
    __tracebackhide__ = True
    if found == 0 if count is None else found != count:
        wanted = "at least 1" if count is None else count
        _fail(f"expected {wanted} {noun}{'s' * (count not in (None, 1))}, got {found}", report)


@contextmanager
def _both_runs(
    given: Call, backend: str, compile_kwargs: Mapping[str, Any], backward: bool = False
) -> Iterator[tuple[Report, Iterator[tuple[Outcome, Outcome]]]]:
    if not callable(given.fn):
        raise TypeError(f"the first argument must be callable, not {type(given.fn).__name__}")
    check_backend(backend)
    with (
        comparable_with_eager(uses_inductor(compile_kwargs)),
        side_by_side(given, backward, compile_kwargs) as runs,
    ):
        yield runs


def _compare_once(
    given: Call, backend: str, tolerance: float | None, compile_kwargs: Mapping[str, Any]
) -> Report:
    __tracebackhide__ = True
    if tolerance is not None and not tolerance >= 0:
        raise ValueError(f"tolerance must be None or a number from 0 up, not {tolerance!r}")
    with _both_runs(given, backend, compile_kwargs) as (report, outcomes):
        got, want = next(outcomes)
    if isinstance(want, Exception):
        raise want
    if isinstance(got, Exception):
        raise got
    if not report.graphs:
        _fail("torch.compile captured no graph, so nothing was tested", report)
    bitwise = tolerance is None and not uses_inductor(compile_kwargs)
    if difference := first_difference(got, want, bitwise, tolerance):
        _fail(difference, report)
    return report


def _fail(message: str, report: Report, cause: Exception | None = None) -> NoReturn:
    __tracebackhide__ = True
    raise AssertionError(f"{message}\n\n{report}") from cause
