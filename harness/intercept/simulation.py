"""Carries a call out on the simulator, in the memory of the stand-in's tensors. It imports torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace

from harness.build import limits
from harness.core import Blobs, Buffer, Outcome, Plan, Program, Tensors
from harness.core.errors import NoPlanError
from harness.core.inputs import input_name
from harness.core.records import Argument, Packed, Pointer, Scalar, TensorMap
from harness.core.tensors import as_array, content_digest
from harness.intercept import memory, stand_in
from harness.intercept.calls import Call, current, needs_gpu
from harness.numerics import FORMATS, Array
from harness.ptx.errors import TOO_SLOW
from harness.ptx.layout import GLOBAL
from harness.run import arena

_MOST_BYTES = 1 << 28


@dataclass(frozen=True)
class _InMemory(Blobs):
    held: dict[str, Tensors] = field(default_factory=dict)

    def put_tensors(self, arrays: Mapping[str, Array]) -> str:
        self.held[name := content_digest(arrays)] = dict(arrays)
        return name

    def get_tensors(self, name: str) -> Tensors:
        return self.held[name]


def carry_out(call: Call) -> Any:
    """With no cell to judge it by."""
    if not (current().stands_in and call.on_gpu):
        return call.run()
    try:
        program = program_of(call)
        returned, allocated = call.allocate(program.plan)
        outcome = simulate(call, program, allocated)
    except NoPlanError as reason:
        needs_gpu(str(reason))
    if outcome.kind != "bits":
        needs_gpu(outcome.detail if outcome.kind == "unchecked" else f"{call.name}: {outcome.kind}: {outcome.detail}")
    return returned


def program_of(call: Call) -> Program:
    """Raises NoPlanError where only the real launcher knows what would happen."""
    if not all(stand_in.is_on_gpu(each) for each in call.arguments if isinstance(each, torch.Tensor)):
        raise NoPlanError("it is given a tensor of the CPU")
    program = call.program()
    if reason := limits.breach(program, current().arch):
        raise NoPlanError(reason)
    return program


def simulate(call: Call, program: Program, allocated: Sequence[Any]) -> Outcome:
    """`allocated` are the tensors of its `out` buffers. All are written only if the outcome is `bits`."""
    from harness.run import model  # It is slow to import.

    with torch._C.DisableTorchFunction():
        reach, made = memory.reach_of(call.arguments), iter(allocated)
        tensors = [
            None if each.role == "scratch" else next(made) if each.source is None else call.arguments[each.source]
            for each in program.plan.buffers
        ]
        storages = _by_storage([*(each for each in tensors if each is not None), *reach.pointed])
        if sum(each.nbytes() for each in storages) > _MOST_BYTES:
            return Outcome("unchecked", f"it has more than {_MOST_BYTES >> 20} MiB of tensors to simulate")
        arrays = [_array(storage, tensor) for storage, tensor in storages.items()]
        plan, inputs = _on_storages(program.plan, tensors, list(storages), arrays, reach, call.arguments)
        # Reads of a buffer that nothing may write are far cheaper to simulate, so that is the first guess.
        guess = [replace(each, role="in") if _looks_like_input(inputs, each) else each for each in plan.buffers]
        guess = guess if any(each.role == "inout" for each in guess) else list(plan.buffers)
        for buffers in dict.fromkeys([tuple(guess), plan.buffers]):
            results, trial = _InMemory(current().blobs.folder), Program(program.code, replace(plan, buffers=buffers))
            outcome = model.observe(trial, inputs, current().blobs, results, current().arch, current().timeout)
            if outcome.kind == "bits" or TOO_SLOW in outcome.detail:
                break
        if outcome.kind == "bits":
            written = [each.source for each in buffers if each.role == "inout" and each.source is not None]
            for index, values in zip(written, results.get_tensors(str(outcome.bits)).values(), strict=True):
                now, before = (each.reshape(-1).view(np.uint8) for each in (values, inputs[input_name(index)]))
                np.copyto(arrays[index].reshape(-1).view(np.uint8), now, where=now != before)
            current().doubt = outcome.inexact or current().doubt
    return outcome


def _by_storage(tensors: Sequence[Any]) -> dict[Any, Any]:
    """Each with the first tensor that lies in it."""
    found: dict[Any, Any] = {}
    for each in tensors:
        found.setdefault(each.untyped_storage(), each)
    return found


def _array(storage: Any, tensor: Any) -> Array:
    """A storage's own memory, as the tensor's dtype where that is plain, so that its NaNs and its name are known."""
    form = FORMATS.get(str(tensor.dtype).removeprefix("torch."))
    if form is None or tensor.dtype == torch.bool or form.bits < 8 or storage.nbytes() % tensor.itemsize:
        return as_array(memory.whole(storage))
    array = as_array(memory.whole(storage, tensor.dtype))
    return array.reshape(tensor.shape) if tensor.is_contiguous() and array.size == tensor.numel() else array


def _looks_like_input(inputs: Tensors, buffer: Buffer) -> bool:
    """Outputs mostly start as one value throughout."""
    if buffer.source is None:
        return False
    values = inputs[input_name(buffer.source)].reshape(-1)
    raw = values.view(np.uint8).reshape(values.size, values.itemsize)
    return bool((raw != raw[:1]).any())


def _on_storages(
    plan: Plan, tensors: list[Any], storages: list[Any], arrays: list[Array], reach: memory.Reach, given: Sequence[Any]
) -> tuple[Plan, Tensors]:
    """The same launches with one buffer for each storage, so that arguments may overlap."""
    buffers = [Buffer("inout", each.dtype.name, each.shape, index) for index, each in enumerate(arrays)]
    places = []
    for buffer, tensor in zip(plan.buffers, tensors, strict=True):
        if tensor is None:
            places.append(Pointer(len(buffers)))
            buffers.append(buffer)
        else:
            places.append(Pointer(storages.index(tensor.untyped_storage()), tensor.storage_offset() * tensor.itemsize))
    offsets = arena.layout(buffers)[0]

    def base(index: int) -> int:
        return GLOBAL + offsets[storages.index(reach.pointed[index].untyped_storage())]

    def moved(argument: Argument) -> Any:
        if isinstance(argument, Pointer | TensorMap):
            place = places[argument.buffer]
            return replace(argument, buffer=place.buffer, offset=argument.offset + place.offset)
        if isinstance(argument, Packed):
            return replace(argument, pointers=tuple((at, moved(each)) for at, each in argument.pointers))
        if argument.dtype.endswith("int64") and reach.tables:
            return Scalar(argument.dtype, int(reach.relocated(np.array(argument.code, np.uint64), base)))
        return argument

    inputs = {input_name(index): each.copy() for index, each in enumerate(arrays)}
    for table in (given[position] for position in reach.tables if isinstance(given[position], torch.Tensor)):
        words = inputs[input_name(storages.index(table.untyped_storage()))].reshape(-1).view(np.int64)
        words[...] = reach.relocated(words, base)
    launches = [replace(each, arguments=tuple(map(moved, each.arguments))) for each in plan.launches]
    return Plan(tuple(buffers), tuple(launches)), inputs
