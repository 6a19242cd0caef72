"""Tensor maps: the 128 bytes that describe a tensor to the copy engine, and where the pieces of a box lie."""

import math
import struct
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from harness.core.errors import CrashedError
from harness.core.records import TensorMap
from harness.numerics import Array
from harness.ptx.errors import UnmodelledError

# As CuTe DSL's host code writes it: the address, flags, strides in 16 bytes and their high bits, then each extent,
# element stride and side of the box less one.
_LAYOUT = struct.Struct("<QI4II5IHx5B68x")
# By the hardware's number of an element type, which up to here is the driver's.
_TYPES = ("u8", "u16", "u32", "s32", "u64", "s64", "f16", "f32", "f32.ftz", "f64", "bf16")
_DRIVERS_TYPES = ("u8", "u16", "u32", "s32", "u64", "s64", "f16", "f32", "f64", "bf16", "f32.ftz")
_RANK, _TYPE, _INTERLEAVE, _SWIZZLE, _NAN_FILL, _ROUNDS = 4, 7, 11, 13, 15, 16
CHUNK = 16
_LONGEST_SIDE = 256


def swizzled(addresses: Array, span: int | Array) -> Array:
    """The bits that number a chunk within `span` bytes are flipped by those that number a row of 128."""
    return np.asarray(addresses ^ (addresses >> 3 & span - CHUNK))


@dataclass(frozen=True)
class Tiling:
    """Innermost dimension first, with strides in bytes."""

    address: int
    type: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    span: int
    fills_with_nan: bool

    @property
    def element_bytes(self) -> int:
        return self.strides[0]

    @property
    def box_bytes(self) -> int:
        return math.prod(self.box) * self.element_bytes

    @property
    def is_ragged(self) -> bool:
        """Whether its rows end inside a chunk."""
        return bool(self.shape[0] * self.element_bytes % CHUNK)

    def pieces(self, corners: Array, starts: Array, size: int) -> tuple[Array, Array, Array]:
        """For each box and piece: its global address, its shared one, and whether it starts inside the tensor."""
        if (corners[:, 0] * self.element_bytes % CHUNK).any():
            raise CrashedError("illegal instruction: a tensor copy does not start at a multiple of 16 bytes")
        places = corners[:, None] + _steps(self.box, size // self.element_bytes)
        in_shared = swizzled(starts[:, None] + np.arange(0, self.box_bytes, size), self.span)
        return self.address + places @ self.strides, in_shared, np.all((places >= 0) & (places < self.shape), 2)


@lru_cache(64)
def _steps(box: tuple[int, ...], every: int) -> Array:
    return np.stack(np.unravel_index(np.arange(0, math.prod(box), every), box, order="F"), 1)


def encode(plan: TensorMap, address: int) -> bytes:
    if plan.element_type >= len(_DRIVERS_TYPES) or plan.swizzle > 3 or set(plan.element_strides) != {1}:
        raise UnmodelledError("its tensor map converts its elements, skips some or has an unknown swizzle")
    if any(each % CHUNK for each in (address, *plan.strides)) or max(plan.box) > _LONGEST_SIDE:
        raise CrashedError("CUDA_ERROR_INVALID_VALUE: a tensor map is not aligned to 16 bytes, or its box is too large")
    flags = len(plan.shape) - 1 << _RANK | _TYPES.index(_DRIVERS_TYPES[plan.element_type]) << _TYPE
    flags |= plan.interleave << _INTERLEAVE | plan.swizzle << _SWIZZLE | plan.oob_fill << _NAN_FILL
    strides = [*(each >> 4 for each in plan.strides), 0, 0, 0, 0][:4]
    extents, box = ([*(each - 1 for each in values), 0, 0, 0, 0][:5] for values in (plan.shape, plan.box))
    high = sum(each >> 32 << 4 * axis for axis, each in enumerate(strides))
    return _LAYOUT.pack(address, flags, *(each % 2**32 for each in strides), high, *extents, 0, *box)


@lru_cache(64)
def decode(data: bytes) -> Tiling:
    address, flags, *fields = _LAYOUT.unpack(data)
    rank, kind = (flags >> _RANK & 7) + 1, flags >> _TYPE & 15
    strides, high, extents, element_strides, box = fields[:4], fields[4], fields[5:10], fields[10], fields[11:]
    # Apart from those that are read here, only the bits that steer caches may be set.
    unknown = flags & (1 | 3 << _INTERLEAVE | 1 << _ROUNDS | 3 << 19 | -1 << 22)
    if unknown or high or element_strides or rank > 5 or kind >= len(_TYPES) or not address:
        raise UnmodelledError("its tensor map is of an unknown kind")
    size = int(_TYPES[kind].removesuffix(".ftz").lstrip("usbf")) // 8
    shape, sides = (tuple(each + 1 for each in values[:rank]) for values in (extents, box))
    span = CHUNK << (flags >> _SWIZZLE & 3)
    if sides[0] * size % CHUNK or (span > CHUNK and sides[0] * size != span):
        raise UnmodelledError("the rows of its tensor map's box do not fill their swizzle")
    steps = (size, *(each << 4 for each in strides[: rank - 1]))
    return Tiling(address, _TYPES[kind], shape, steps, sides, span, bool(flags >> _NAN_FILL & 1))
