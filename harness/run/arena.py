"""One block of bytes that holds a kernel's buffers, with poison around them and in its outputs."""

from collections.abc import Callable, Sequence

import numpy as np

from harness.core import Blobs, Buffer, Outcome, Tensors
from harness.core.buffers import POISONS, byte_span, poisoned, read_buffer, write_buffer
from harness.core.errors import GoldenError
from harness.core.inputs import input_name, output_name
from harness.core.records import Kind
from harness.core.tensors import check_size
from harness.numerics import Array, codes

GUARD = 4096
_ALIGNMENT = 1024


def layout(buffers: Sequence[Buffer]) -> tuple[list[int], int]:
    """The offset of each buffer, and the size of the block."""
    offsets, end = [], 0
    for buffer in buffers:
        offsets.append(-(-end // _ALIGNMENT) * _ALIGNMENT + GUARD)
        end = offsets[-1] + byte_span(buffer)
    return offsets, end + GUARD


def _filled(size: int, poison: int) -> Array:
    block = np.full(size + _ALIGNMENT, poison, np.uint8)
    start = -block.ctypes.data % _ALIGNMENT
    return block[start : start + size]


LaunchFunction = Callable[[Array, list[int]], list[Array]]


def observe(
    buffers: Sequence[Buffer],
    inputs: Tensors,
    launch: LaunchFunction,
    blobs: Blobs,
    *,
    is_settled: Callable[[], bool] = lambda: False,
) -> Outcome:
    """Run once on each poison, so that unwritten elements, overruns and races show.

    The second run is skipped only if `is_settled` knows that the first wrote all outputs, and from nothing unknown.
    """
    for what, roles in (("inputs", ("in", "inout")), ("outputs", ("out", "inout")), ("scratch memory", ("scratch",))):
        check_size(sum(byte_span(each) for each in buffers if each.role in roles), f"the {what}")
    runs: list[list[Array]] = []
    for poison in POISONS:
        outputs = _run(buffers, inputs, launch, poison)
        if isinstance(outputs, Outcome):
            return outputs
        check_size(sum(each.nbytes for each in outputs), "the outputs")
        runs.append(outputs)
        if is_settled():
            break

    def put(outputs: list[Array]) -> str:
        return blobs.put_tensors({output_name(index): each for index, each in enumerate(outputs)})

    first, second = runs[0], runs[-1]
    if not sum(each.size for each in first):
        raise GoldenError("the kernel has no output: return a tensor, or mark one with inputs.inout(array)")
    if [(each.shape, each.dtype) for each in first] != [(each.shape, each.dtype) for each in second]:
        return Outcome("unstable", "the shapes of the outputs differ between two runs")
    unwritten = varied = 0
    for a, b in zip(first, second, strict=True):
        if (moved := codes(a) != codes(b)).any():
            untouched = poisoned(a) & poisoned(b, POISONS[1])
            unwritten += int(untouched.sum())
            varied += int((moved & ~untouched).sum())
    if varied:
        cause = f", and {unwritten:,} are unwritten" if unwritten else ": a race, or a read of what nothing wrote"
        return Outcome("unstable", f"{varied:,} elements differ between two runs{cause}", put(first), put(second))
    kind: Kind = "unwritten" if unwritten else "bits"
    return Outcome(kind, f"{unwritten:,} elements" if unwritten else "", put(first))


def _run(buffers: Sequence[Buffer], inputs: Tensors, launch: LaunchFunction, poison: int) -> list[Array] | Outcome:
    offsets, size = layout(buffers)
    spans = [slice(offset, offset + byte_span(buffer)) for offset, buffer in zip(offsets, buffers, strict=True)]
    memory = _filled(size, poison)
    for index, (buffer, span) in enumerate(zip(buffers, spans, strict=True)):
        if buffer.role != "in":
            # Its own poison, or a copy that runs past the end of both buffers would change nothing.
            own = poison ^ (1 + index % 254)
            memory[span.start - GUARD // 2 : span.start] = memory[span.stop : span.stop + GUARD // 2] = own
        if buffer.source is not None:
            write_buffer(memory[span], buffer, inputs[input_name(buffer.source)])
    expected = memory.copy()
    returned = launch(memory, offsets)

    outputs = []
    for buffer, span in zip(buffers, spans, strict=True):
        if buffer.role != "in":
            values = read_buffer(memory[span], buffer)
            write_buffer(expected[span], buffer, values)
            outputs += [] if buffer.role == "scratch" else [values]
    if not np.array_equal(memory, expected):
        return Outcome("overran", describe_stray_write(int(np.argmax(memory != expected)), buffers, offsets))
    return outputs + returned


def describe_stray_write(position: int, buffers: Sequence[Buffer], offsets: list[int]) -> str:
    index = max([0, *(index for index, offset in enumerate(offsets) if offset - GUARD // 2 <= position)])
    buffer, inside = buffers[index], position - offsets[index]
    name = f"buffer {index} ({buffer.dtype}{list(buffer.shape)})"
    if inside < 0:
        return f"it wrote {-inside} bytes before {name}"
    if inside >= byte_span(buffer):
        return f"it wrote past the end of {name}, from {inside - byte_span(buffer)} bytes on"
    if buffer.role == "in":
        return f"it wrote to its input, {name}; inputs.inout() allows that"
    return f"it wrote between the elements of {name}"
