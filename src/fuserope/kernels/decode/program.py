"""A plan's kernels, built for one layout of its inputs, and the ATen calls between them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fuserope.compat.dispatch import allocator, autocast_off
from fuserope.ir.decode import HEAD, VALUE, AtenCall, Buffer, StepPlan
from fuserope.kernels.cache import LruCache
from fuserope.kernels.decode.emit import Source, Stage, StepPrinter
from fuserope.kernels.decode.orders import Choice, Method
from fuserope.kernels.decode.reference import run_aten
from fuserope.kernels.decode.tiles import StepTile, channel_tile, state_tile
from fuserope.kernels.launch.binaries import Kernel, Launch, function_from_source
from fuserope.kernels.target import TYPE_NAMES, Target, interpreting

_LOADED: LruCache[Launch] = LruCache(256)


def choose_tile(plan: StepPlan, batch: int) -> StepTile:
    _, heads, keys, values = plan.extents
    return state_tile(batch * heads, keys, values) if keys > 1 else channel_tile(values)


def make_kernel(
    plan: StepPlan, source: Source, tensors: Sequence[Tensor], tile: StepTile, exact: bool
) -> Kernel:
    signature = {f"t{n}": "*" + TYPE_NAMES[tensors[n].dtype] for n in source.tensors}
    signature |= dict.fromkeys(source.strides, "i64")
    aligned = {f"t{n}" for n in source.tensors if tensors[n].data_ptr() % 16 == 0}
    aligned |= {name for name, stride in source.strides.items() if stride % 16 == 0}
    function = function_from_source(source.text, plan.kind)
    return Kernel(function, signature, frozenset(aligned), tile.warps, contract=not exact)


class _StageLaunch(NamedTuple):
    run: Launch
    tensors: list[int]
    strides: tuple[int, ...]


class StepProgram:
    """Valid for inputs with the strides, alignment and batch size of those it first runs on."""

    def __init__(
        self,
        plan: StepPlan,
        choices: Sequence[Choice],
        batch: int,
        device: torch.device,
        exact: bool,
    ) -> None:
        self.plan, self.batch, self.device = plan, batch, device
        self.exact = exact
        self.choices: Mapping[AtenCall, Choice] = dict(zip(plan.calls, choices))
        self.tile = choose_tile(plan, batch)
        self.programs = batch * plan.extents[HEAD] * -(-plan.extents[VALUE] // self.tile.values)
        self.sources: list[str] = []
        self._calls = [call for call, how in self.choices.items() if how is Method.ATEN]
        self._buffers = [call.buffers for call in self._calls] + [list(plan.outputs)]
        self._layouts = [
            [(plan.shape(b.layout, batch), b.layout.strides, b.layout.dtype) for b in buffers]
            for buffers in self._buffers
        ]
        self._launches: dict[int, _StageLaunch] = {}
        self._allocate = allocator(device)
        self._pointer: Callable[[Tensor], object] = (
            (lambda x: x) if interpreting() else Tensor.data_ptr
        )

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """`device` must be current. The state is written by the last kernel only."""
        tensors = list(inputs)
        for number, call in enumerate(self._calls):
            operands = self._run(number, tensors)
            with autocast_off():
                tensors.append(run_aten(call, operands))
        return self._run(len(self._calls), tensors)

    def _run(self, number: int, known: list[Tensor]) -> list[Tensor]:
        fresh = [self._allocate(*layout) for layout in self._layouts[number]]
        tensors = known + fresh
        run, used, strides = self._launches.get(number) or self._build(number, tensors)
        run(self.programs, *[self._pointer(tensors[n]) for n in used], *strides)
        return fresh

    def _build(self, number: int, tensors: list[Tensor]) -> _StageLaunch:
        plan, first = self.plan, len(self.plan.inputs) + number
        buffers: list[Buffer] = self._buffers[number]
        stores = [(n, store) for n, buffer in enumerate(buffers, first) for store in buffer.stores]
        stores += plan.updates if number == len(self._calls) else ()
        results = {call: n for n, call in enumerate(self._calls[:number], len(plan.inputs))}
        strides, target = [x.stride() for x in tensors], Target.of(self.device)
        emitter = StepPrinter(plan, self.choices, strides, self.tile, target, self.exact)
        source = emitter.emit(Stage(tuple(stores), results))
        kernel = make_kernel(plan, source, tensors, self.tile, self.exact)
        key = (
            source.text,
            tuple(kernel.signature.values()),
            kernel.aligned,
            self.tile,
            self.exact,
            self.device,
        )
        run = _LOADED.get_or_make(key, lambda: kernel.load(self.device))
        self.sources.append(source.text)
        self._launches[number] = _StageLaunch(run, source.tensors, tuple(source.strides.values()))
        return self._launches[number]
