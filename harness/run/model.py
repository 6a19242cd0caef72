"""Gives a program the evidence `model`."""

from functools import cache, lru_cache
from pathlib import Path

from msgspec.structs import replace

from harness.core import Blobs, Outcome, Program, Tensors
from harness.core.errors import CrashedError
from harness.core.ptx_text import PtxText
from harness.core.records import Argument, Packed, Pointer, Scalar
from harness.numerics import Array, format_of
from harness.ptx.checks import check
from harness.ptx.machine import Machine
from harness.ptx.memory import GLOBAL
from harness.ptx.parser import Kernel, UnmodelledError, parse
from harness.run import arena

# The opcodes of kernels whose evaluation gave the bits of a real GPU. benchmarks/model_accuracy.py writes it.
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
    if any(launch.shared_bytes for launch in program.plan.launches):
        raise UnmodelledError("it uses shared memory")
    module = _module(program.code.ptx, source)
    if any(".shared" in module.entries[entry] for entry in program.code.entries):
        raise UnmodelledError("it uses shared memory")
    kernels = [parse("".join([*module.variables_of(entry), module.entries[entry]])) for entry in program.code.entries]
    for kernel in kernels:
        check(kernel)
    return kernels


def observe(program: Program, inputs: Tensors, source: Blobs, results: Blobs) -> Outcome:
    met_junk = computed_junk = False

    def launch(memory: Array, offsets: list[int]) -> list[Array]:
        nonlocal met_junk, computed_junk
        for each in program.plan.launches:
            parameters = [_parameter(argument, offsets) for argument in each.arguments]
            machine = Machine(kernels[each.entry], memory, parameters, each.grid, each.block)
            machine.run()
            met_junk |= machine.met_junk
            computed_junk |= machine.computed_junk
        return []

    try:
        kernels = kernels_of(program, source)
        outcome = arena.observe(program.plan.buffers, inputs, launch, results, may_vary=lambda: met_junk)
        # An undefined quotient that is stored whole looks just like an element that was never written.
        if (outcome.kind == "unstable" and met_junk) or (outcome.kind == "unwritten" and computed_junk):
            raise UnmodelledError("its result rests on values that PTX leaves undefined")
    except UnmodelledError as reason:
        return Outcome("unchecked", f"it compiles, but has no GPU here and cannot be evaluated: {reason}")
    except CrashedError as fault:
        return Outcome("crashed", str(fault))
    unconfirmed = sorted({each.opcode for kernel in kernels for each in kernel.instructions} - _confirmed())
    if outcome.kind == "bits" and unconfirmed:
        return replace(outcome, detail=f"no hardware run has confirmed {' '.join(unconfirmed)}")
    return outcome


def _parameter(argument: Argument, offsets: list[int]) -> bytes:
    if isinstance(argument, Pointer):
        return (GLOBAL + offsets[argument.buffer] + argument.offset).to_bytes(8, "little")
    if isinstance(argument, Scalar):
        return argument.code.to_bytes(format_of(argument.dtype).dtype.itemsize, "little")
    if isinstance(argument, Packed):
        return argument.at([GLOBAL + each for each in offsets])
    raise UnmodelledError("it uses a tensor map")
