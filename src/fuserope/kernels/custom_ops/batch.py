"""Hands out ops before they are checked, so that their kernels can all be built at one time."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch

from fuserope.compat.caches import compile_threads
from fuserope.compat.dispatch import real_execution
from fuserope.compat.foresight import is_capturing
from fuserope.ir.plan_text import StoredOp
from fuserope.ir.values import Unsupported
from fuserope.kernels.custom_ops import prepare
from fuserope.kernels.custom_ops.library import DEFINING
from fuserope.kernels.custom_ops.plan_op import PlanOp
from fuserope.kernels.custom_ops.prepare import Eager, Prepared
from fuserope.kernels.exact.attempts import programs_needed
from fuserope.kernels.exact.request import KernelFailure, Request
from fuserope.kernels.launch.builders import Builders, has_threads
from fuserope.kernels.target import Target, interpreting, runs_kernels

log = logging.getLogger("fuserope")

QUIET_SECONDS = 5


class _Promise(NamedTuple):
    request: Request
    eager: Eager
    builds: list[Future[None]]
    hoped: Prepared


def _builds_ahead(request: Request) -> bool:
    return (
        runs_kernels(request.device)
        and not (interpreting() or is_capturing())
        and compile_threads() > 1
        and has_threads()
    )


@contextmanager
def building(ops: Sequence[StoredOp]) -> Iterator[None]:
    """Builds the kernels of loaded plans meanwhile, as far as they are known before a call."""
    with Builders() as builders:
        builds = []
        for op in ops if torch.cuda.is_available() else ():
            if op.plan.device == "cuda" and not (op.plan.symbols or op.plan.numbers):
                device = torch.device("cuda", torch.cuda.current_device())
                request = Request(op.plan, device, (), (), op.exact, op.inductor)
                with real_execution(), suppress(Unsupported):
                    if _builds_ahead(request):
                        builds += _start(builders, request) or []
        yield
        wait(builds)


def _start(builders: Builders, request: Request) -> list[Future[None]] | None:
    """None if an earlier process has built and checked them."""
    programs = programs_needed(request)
    if programs and prepare.verdict_on(request, programs[0].source).stored():
        return None
    return [builders.start(program, Target.of(request.device)) for program in programs]


class Batch:
    """No op that it has handed out may be used unless `settle` says so."""

    def __init__(self, builders: Builders) -> None:
        self.builders, self.began = builders, time.monotonic()
        self._promises: dict[Hashable, _Promise] = {}

    def prepare(self, request: Request, original: Callable[[], Eager]) -> Prepared:
        key, plan = prepare.key_of(request), request.plan
        if key in self._promises:
            return self._promises[key].hoped
        if any(request.needs_grad) or not _builds_ahead(request) or prepare.is_settled(key):
            return prepare.prepare(request, original)
        with real_execution():
            builds = _start(self.builders, request)
        if builds is None:
            return prepare.prepare(request, original)
        with DEFINING:
            op = PlanOp.named(prepare.op_name(request), plan).overload
        self._promises[key] = _Promise(request, original(), builds, Prepared(op, True, ""))
        return self._promises[key].hoped

    def settle(self) -> dict[Any, Prepared] | None:
        """What has become of each op. None if one has failed, or needs another name."""
        settled, failed, waiting = {}, False, list(self._promises.values())
        while waiting:
            promise = min(waiting, key=lambda p: sum(not build.done() for build in p.builds))
            waiting = [other for other in waiting if other is not promise]
            wait(promise.builds)
            try:
                made = prepare.prepare(promise.request, lambda: promise.eager)  # noqa: B023
                failed |= made.op is not promise.hoped.op
                settled[made.op] = made
            except (Unsupported, KernelFailure):
                failed = True
            if (seconds := time.monotonic() - self.began) > QUIET_SECONDS:
                done, total = len(self._promises) - len(waiting), len(self._promises)
                log.info("built and checked %d of %d kernels, after %.0f s", done, total, seconds)
        return None if failed else settled
