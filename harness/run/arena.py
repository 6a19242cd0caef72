"""One block of bytes that holds a kernel's buffers, with poison around them and in its outputs."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from harness.blobs import Blobs
from harness.declare.given import input_name, output_name
from harness.errors import GoldenError
from harness.numerics import Array, codes, format_of, from_codes
from harness.records import Buffer, Outcome
from harness.tensors import Tensors, check_size

POISONS = (0xA5, 0x5A)
GUARD = 4096
_ALIGNMENT = 1024


def _element_span(buffer: Buffer) -> int:
    if buffer.strides is None or 0 in buffer.shape:
        return math.prod(buffer.shape)
    return 1 + sum((extent - 1) * stride for extent, stride in zip(buffer.shape, buffer.strides, strict=True))


def byte_span(buffer: Buffer) -> int:
    return -(-_element_span(buffer) * format_of(buffer.dtype).bits // 8)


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


def _elements(raw: Array, buffer: Buffer) -> Array:
    """The codes in a buffer's bytes: a view, or for sub-byte formats a copy, lowest bits first."""
    bits = format_of(buffer.dtype).bits
    if bits >= 8:
        return raw.view(f"u{bits // 8}")
    rows = np.unpackbits(raw, count=_element_span(buffer) * bits, bitorder="little").reshape(-1, bits)
    return np.packbits(rows, axis=1, bitorder="little").reshape(-1)


def _shaped(flat: Array, buffer: Buffer) -> Array:
    if buffer.strides is None:
        return flat.reshape(buffer.shape)
    return np.lib.stride_tricks.as_strided(flat, buffer.shape, [each * flat.itemsize for each in buffer.strides])


def _read(raw: Array, buffer: Buffer) -> Array:
    return from_codes(_shaped(_elements(raw, buffer), buffer), buffer.dtype)


def _write(raw: Array, buffer: Buffer, values: Array) -> None:
    flat, bits = _elements(raw, buffer), format_of(buffer.dtype).bits
    _shaped(flat, buffer)[...] = codes(values)
    if bits < 8:
        stream = np.unpackbits(raw, bitorder="little")
        stream[: flat.size * bits] = np.unpackbits(flat[:, None], axis=1, count=bits, bitorder="little").reshape(-1)
        raw[...] = np.packbits(stream, bitorder="little")


def packed(buffer: Buffer, values: Array) -> Array:
    """The bytes of a buffer that holds these values."""
    raw = np.full(byte_span(buffer), POISONS[0], np.uint8)
    _write(raw, buffer, values)
    return raw


def poisoned(values: Array, poison: int = POISONS[0]) -> Array:
    """Which elements of an output still hold the poison that they started with."""
    if format_of(values).bits >= 8:
        return np.asarray(codes(values) == int.from_bytes(bytes([poison]) * values.itemsize))
    like = Buffer("out", format_of(values).name, values.shape)
    return np.asarray(codes(values) == codes(_read(np.full(byte_span(like), poison, np.uint8), like)))


Launch = Callable[[Array, list[int]], list[Array]]


def observe(
    buffers: Sequence[Buffer],
    inputs: Tensors,
    launch: Launch,
    blobs: Blobs,
    *,
    may_vary: Callable[[], bool] = lambda: True,
) -> Outcome:
    """Run once on each poison, so that unwritten elements, overruns and races show.

    The second run is skipped only if the first left no poison and `may_vary` rules out another result.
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
        if not may_vary() and not any(poisoned(each).any() for each in outputs):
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
        cause = (
            f", and {unwritten:,} are unwritten" if unwritten else ": a race, or a read of memory that nothing wrote"
        )
        return Outcome("unstable", f"{varied:,} elements differ between two runs{cause}", put(first), put(second))
    return (
        Outcome("unwritten", f"{unwritten:,} elements", put(first)) if unwritten else Outcome("bits", bits=put(first))
    )


def _run(buffers: Sequence[Buffer], inputs: Tensors, launch: Launch, poison: int) -> list[Array] | Outcome:
    offsets, size = layout(buffers)
    spans = [slice(offset, offset + byte_span(buffer)) for offset, buffer in zip(offsets, buffers, strict=True)]
    memory = _filled(size, poison)
    for index, (buffer, span) in enumerate(zip(buffers, spans, strict=True)):
        if buffer.role != "in":
            # Its own poison, or a copy that runs past the end of both buffers would change nothing.
            own = poison ^ (1 + index % 254)
            memory[span.start - GUARD // 2 : span.start] = memory[span.stop : span.stop + GUARD // 2] = own
        if buffer.source is not None:
            _write(memory[span], buffer, inputs[input_name(buffer.source)])
    expected = memory.copy()
    returned = launch(memory, offsets)

    outputs = []
    for buffer, span in zip(buffers, spans, strict=True):
        if buffer.role != "in":
            values = _read(memory[span], buffer)
            _write(expected[span], buffer, values)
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
    return (
        f"it wrote to its input, {name}; inputs.inout() allows that"
        if buffer.role == "in"
        else f"it wrote between the elements of {name}"
    )
