"""How a buffer's elements lie in its bytes, and the poison that marks those which nothing wrote."""

import math

import numpy as np

from harness.core.records import Buffer
from harness.numerics import Array, codes, format_of, from_codes

POISONS = (0xA5, 0x5A)


def _element_span(buffer: Buffer) -> int:
    if buffer.strides is None or 0 in buffer.shape:
        return math.prod(buffer.shape)
    return 1 + sum((extent - 1) * stride for extent, stride in zip(buffer.shape, buffer.strides, strict=True))


def byte_span(buffer: Buffer) -> int:
    return -(-_element_span(buffer) * format_of(buffer.dtype).bits // 8)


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


def read_buffer(raw: Array, buffer: Buffer) -> Array:
    return from_codes(_shaped(_elements(raw, buffer), buffer), buffer.dtype)


def write_buffer(raw: Array, buffer: Buffer, values: Array) -> None:
    flat, bits = _elements(raw, buffer), format_of(buffer.dtype).bits
    _shaped(flat, buffer)[...] = codes(values)
    if bits < 8:
        stream = np.unpackbits(raw, bitorder="little")
        stream[: flat.size * bits] = np.unpackbits(flat[:, None], axis=1, count=bits, bitorder="little").reshape(-1)
        raw[...] = np.packbits(stream, bitorder="little")


def packed(buffer: Buffer, values: Array) -> Array:
    """The bytes of a buffer that holds these values."""
    raw = np.full(byte_span(buffer), POISONS[0], np.uint8)
    write_buffer(raw, buffer, values)
    return raw


def poisoned(values: Array, poison: int = POISONS[0]) -> Array:
    """Which elements of an output still hold the poison that they started with."""
    if format_of(values).bits >= 8:
        return np.asarray(codes(values) == int.from_bytes(bytes([poison]) * values.itemsize))
    like = Buffer("out", format_of(values).name, values.shape)
    return np.asarray(codes(values) == codes(read_buffer(np.full(byte_span(like), poison, np.uint8), like)))
