"""Gives a program the evidence `model`."""

import math
import time
from collections.abc import Sequence
from functools import cache, lru_cache
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from harness.core import Blobs, Buffer, Outcome, Program, Tensors
from harness.core.buffers import POISONS, byte_span
from harness.core.errors import CrashedError
from harness.core.ptx_text import PtxText
from harness.core.records import Argument, Packed, Pointer, Scalar
from harness.core.targets import sm_number
from harness.core.tolerance import differs
from harness.numerics import Array, format_of
from harness.ptx import tensor_maps
from harness.ptx.doubts import Doubts
from harness.ptx.errors import HazardError, UnmodelledError
from harness.ptx.layout import GLOBAL, Region
from harness.ptx.machine import simulate
from harness.ptx.parser import Kernel, parse
from harness.ptx.shadow import Shadow
from harness.run import arena

# The opcodes of kernels whose simulation gave the bits of a real GPU. benchmarks/model_accuracy.py writes it.
CONFIRMED = Path(__file__).parents[1] / "ptx/confirmed.txt"


@cache
def _confirmed() -> set[str]:
    return set(CONFIRMED.read_text().split())


@lru_cache(64)
def _module(name: str, source: Blobs) -> PtxText:
    return PtxText(source.get(name).decode())


def kernels_of(program: Program, source: Blobs) -> list[Kernel]:
    if program.code.ptx is None:
        raise UnmodelledError("its PTX was not kept")
    module = _module(program.code.ptx, source)
    if not module.entries.keys() >= set(program.code.entries):
        raise UnmodelledError("its PTX lacks one of its kernels")
    return [parse(module.standalone(entry)) for entry in program.code.entries]


class _Runs:
    """Of one program, each on another poison."""

    def __init__(self, program: Program, kernels: list[Kernel], arch: str, seconds: float) -> None:
        self._plan, self._kernels, self._sm = program.plan, kernels, sm_number(arch)
        self.doubts, self.wrote_all = Doubts(0, 0, deadline=time.monotonic() + seconds), False
        self.shared_fills = {each: each for each in POISONS}

    def launch(self, memory: Array, offsets: list[int]) -> list[Array]:
        self.doubts.poison = int(memory[0])
        self.doubts.shared_fill = self.shared_fills[self.doubts.poison]
        regions = _regions(self._plan.buffers, offsets)
        unwritten = [region for region, each in zip(regions, self._plan.buffers, strict=True) if each.role == "out"]
        running: list[Shadow] = []
        for each in self._plan.launches:
            running = running if each.is_dependent else []
            parameters = [_parameter(argument, offsets) for argument in each.arguments]
            kernel = self._kernels[each.entry]
            block = simulate(kernel, each, parameters, memory, regions, self._sm, self.doubts, running).block
            running = [*running, block]
            unwritten = [region for region in unwritten if not block.is_written(region.start, region.stop)]
        self.wrote_all = not unwritten
        return []

    def _is_settled(self) -> bool:
        doubts = self.doubts
        return self.wrote_all and not (doubts.met_junk or doubts.computed_junk or doubts.met_open_nan)

    def observe(self, inputs: Tensors, results: Blobs) -> Outcome:
        def twice() -> Outcome:
            return arena.observe(self._plan.buffers, inputs, self.launch, results, is_settled=self._is_settled)

        outcome = twice()
        if self.doubts.blank_read:
            # Zeros and NaNs show in a test for zero and in a product with zero, where the poisons do not.
            self.shared_fills = dict(zip(POISONS, (0x00, 0xFF), strict=True))
            if twice() != outcome:
                raise self.doubts.blank_read
        return _resolved(outcome, self.doubts, results)


def observe(
    program: Program, inputs: Tensors, source: Blobs, results: Blobs, arch: str, seconds: float = math.inf
) -> Outcome:
    try:
        kernels = kernels_of(program, source)
        outcome = _Runs(program, kernels, arch, seconds).observe(inputs, results)
    except UnmodelledError as reason:
        return Outcome("unchecked", f"it compiles, but cannot be simulated: {reason}")
    except HazardError as hazard:
        return Outcome(hazard.kind, str(hazard))
    except CrashedError as fault:
        return Outcome("crashed", str(fault))
    unconfirmed = sorted({each.opcode for kernel in kernels for each in kernel.instructions} - _confirmed())
    if outcome.kind == "bits" and unconfirmed:
        return replace(outcome, detail=f"no hardware run has confirmed {' '.join(unconfirmed)}")
    return outcome


def _resolved(outcome: Outcome, doubts: Doubts, results: Blobs) -> Outcome:
    """Two simulations differ only by what stood in for the unknown."""
    if outcome.kind == "unstable" and outcome.bits and outcome.other_bits and doubts.met_open_nan:
        first, second = (results.get_tensors(each).values() for each in (outcome.bits, outcome.other_bits))
        if not any(np.any(moved) for moved in map(differs, first, second)):
            outcome = Outcome("bits", bits=outcome.bits)
        elif not (doubts.met_junk or doubts.computed_junk):
            return Outcome("bits", bits=outcome.bits, inexact="it uses the sign or the payload of a NaN")
    # Junk that is stored whole looks just like an element that was never written.
    if (outcome.kind == "unstable" and not doubts.met_blank_buffer) or (
        outcome.kind != "bits" and doubts.computed_junk
    ):
        raise UnmodelledError("its result rests on values that PTX leaves undefined")
    return replace(outcome, inexact=doubts.inexact) if outcome.bits else outcome


def _regions(buffers: Sequence[Buffer], offsets: list[int]) -> list[Region]:
    return [
        Region(
            f"buffer {index} ({each.dtype}{list(each.shape)})",
            offset,
            byte_span(each),
            is_given=each.source is not None and each.strides is None,
            is_input=each.role == "in",
        )
        for index, (each, offset) in enumerate(zip(buffers, offsets, strict=True))
    ]


def _parameter(argument: Argument, offsets: list[int]) -> bytes:
    if isinstance(argument, Pointer):
        return (GLOBAL + offsets[argument.buffer] + argument.offset).to_bytes(8, "little")
    if isinstance(argument, Scalar):
        return argument.code.to_bytes(format_of(argument.dtype).dtype.itemsize, "little")
    if isinstance(argument, Packed):
        return argument.at([GLOBAL + each for each in offsets])
    return tensor_maps.encode(argument, GLOBAL + offsets[argument.buffer] + argument.offset)
