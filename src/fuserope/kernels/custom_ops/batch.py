"""Hands out ops before they are checked, so that their kernels can all be built at one time."""

from __future__ import annotations

import logging
import time
from collections.abc import Hashable, Iterable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from typing import Any

import torch

from fuserope.compat.caches import compile_threads
from fuserope.compat.dispatch import real_execution
from fuserope.compat.value_guards import is_capturing
from fuserope.ir.values import Unsupported
from fuserope.kernels.codegen.code import Program
from fuserope.kernels.custom_ops.library import short_name
from fuserope.kernels.custom_ops.prepare import Request, check_delegation, op_for, prepare
from fuserope.kernels.custom_ops.runner import KernelFailure, Operands, Runner
from fuserope.kernels.exact.probes import Probe
from fuserope.kernels.exact.verify import known_verdict
from fuserope.kernels.launch.builders import Builders, has_threads
from fuserope.kernels.lower import BY_TABLE, Lowered
from fuserope.kernels.target import Target, interpreting, runs_kernels

log = logging.getLogger("fuserope")
QUIET_SECONDS = 5


def _builds_ahead(device: torch.device) -> bool:
    possible = runs_kernels(device) and not (interpreting() or is_capturing())
    return possible and compile_threads() > 1 and has_threads()


def _start(builders: Builders, runner: Runner, at: Operands) -> tuple[Lowered, list[Future[None]]]:
    """Start to build what the check will need if each probe passes. Raises `Unsupported`."""
    programs: list[Program] = []

    def may_pass(probe: Probe) -> bool:
        if (known := probe.known()) is None and probe.choice != BY_TABLE:
            with suppress(Unsupported):
                programs.extend(probe.lowered().programs)
        return known is not False

    with real_execution():
        lowered = runner.lower(at, may_pass)
    if known_verdict(runner.conditions_of(at, lowered)) is None:
        programs[:0] = lowered.programs
    return lowered, [builders.start(program, Target.of(at.device)) for program in programs]


@contextmanager
def building(runners: Iterable[Runner]) -> Iterator[None]:
    """Builds the kernels of loaded plans meanwhile, as far as they are known before a call."""
    with Builders() as builders:
        builds = []
        for runner in runners if torch.cuda.is_available() else ():
            plan, device = runner.plan, torch.device("cuda", torch.cuda.current_device())
            if (
                plan.device == "cuda"
                and not (plan.symbols or plan.numbers)
                and _builds_ahead(device)
            ):
                with suppress(Unsupported):
                    builds += _start(builders, runner, Operands(device, plan.inputs, (), ()))[1]
        yield
        wait(builds)


class Batch:
    """No op that it has handed out may be used unless `check_all` succeeds."""

    def __init__(self, builders: Builders) -> None:
        self.builders, self.began = builders, time.monotonic()
        self._checked: dict[Hashable, tuple[Any, str]] = {}
        self._pending: dict[Hashable, tuple[Request, list[Future[None]]]] = {}

    def prepare(self, request: Request) -> tuple[Any, str]:
        """Like `prepare`, but the op may be provisional, and then comes without its text."""
        if not _builds_ahead(request.operands.device):
            return prepare(request)
        op = op_for(request)
        if (key := (op, request.operands, request.calls_aten)) in self._checked:
            return self._checked[key]
        if key not in self._pending:
            if op.runner.has_variant(request.operands):
                return self._checked.setdefault(key, prepare(request))
            lowered, builds = _start(self.builders, op.runner, request.operands)
            check_delegation(request, lowered)
            if not builds:  # an earlier compile has checked it, and may have refused it
                return self._checked.setdefault(key, prepare(request))
            self._pending[key] = request, builds
        return op, ""

    def check_all(self) -> dict[str, str] | None:
        """The kernel text of each provisional op, by its name. None if one has failed."""
        sources, failed, waiting = {}, False, list(self._pending.values())
        while waiting:
            waiting.sort(key=lambda job: sum(not build.done() for build in job[1]))
            request, builds = waiting.pop(0)
            wait(builds)
            try:
                op, source = prepare(request)
                sources[short_name(op)] = source
            except (Unsupported, KernelFailure):
                failed = True
            if (seconds := time.monotonic() - self.began) > QUIET_SECONDS:
                done, total = len(self._pending) - len(waiting), len(self._pending)
                log.info("built and checked %d of %d kernels, after %.0f s", done, total, seconds)
        return None if failed else sources
