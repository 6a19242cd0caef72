"""Integer, bit and selection instructions."""

from typing import Any

import numpy as np

from harness.numerics import Array, codes
from harness.ptx.opcodes import Opcode, instruction

INTEGERS = "s16 s32 s64 u16 u32 u64"
BITS = "b16 b32 b64"
_PLAIN: dict[str, Any] = {"add": np.add, "sub": np.subtract, "min": np.minimum, "max": np.maximum}
_LOGIC: dict[str, Any] = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
_UNARY: dict[str, Any] = {"neg": np.negative, "abs": np.abs, "not": np.invert}


@instruction("add sub min max", "tt", f"{INTEGERS} s16x2 u16x2")
def _plain(op: Opcode, a: Array, b: Array) -> Any:
    return _PLAIN[op.name](a, b)


@instruction("min max", "tt", "s32 s16x2", "relu")
def _extreme_from_zero(op: Opcode, a: Array, b: Array) -> Any:
    return np.maximum(_PLAIN[op.name](a, b), 0)


@instruction("add sub", "tt", "s32", "sat")
def _saturated(op: Opcode, a: Array, b: Array) -> Any:
    return np.clip(_PLAIN[op.name](_doubled(a), b), -(2**31), 2**31 - 1).astype(np.int32)


@instruction("sad", "ttt", INTEGERS)
def _add_distance(op: Opcode, a: Array, b: Array, c: Array) -> Any:
    return c + np.maximum(a, b) - np.minimum(a, b)


@instruction("and or xor", "tt", f"{BITS} pred")
def _logic(op: Opcode, a: Array, b: Array) -> Any:
    return _LOGIC[op.name](a, b)


@instruction("neg abs", "t", "s16 s32 s64")
@instruction("not", "t", f"{BITS} pred")
def _unary(op: Opcode, a: Array) -> Any:
    return _UNARY[op.name](a)


def _doubled(a: Array) -> Array:
    return a.astype(f"{a.dtype.kind}{2 * a.itemsize}")


def high_half(a: Array, b: Array) -> Any:
    if a.itemsize < 8:
        return (_doubled(a) * _doubled(b) >> 8 * a.itemsize).astype(a.dtype)
    x, y, low = codes(a), codes(b), np.uint64(2**32 - 1)
    carry = (x >> 32) * (y & low) + ((x & low) * (y & low) >> 32)
    high = (x >> 32) * (y >> 32) + (carry >> 32) + (((x & low) * (y >> 32) + (carry & low)) >> 32)
    return (high - y * (a < 0) - x * (b < 0)).view(a.dtype)


@instruction("mul", "tt", INTEGERS, "lo hi wide")
@instruction("mad", "ttw", INTEGERS, "lo hi wide")
def _multiply(op: Opcode, a: Array, b: Array, c: Any = 0) -> Any:
    if len(op.modifiers) != 1 or ("wide" in op and a.itemsize == 8):
        raise op.unknown()
    return (_doubled(a) * _doubled(b) if "wide" in op else high_half(a, b) if "hi" in op else a * b) + c


@instruction("div rem", "tt", INTEGERS)
def _divide(op: Opcode, a: Array, b: Array) -> Any:
    a, b = np.broadcast_arrays(a, b)
    undefined = (b == 0) | ((a == np.iinfo(a.dtype).min) & (b < 0) & (codes(~b) == 0))
    b = np.where(undefined, 1, b)
    remainder = np.fmod(a, b)
    return np.ma.array(remainder if op.name == "rem" else (a - remainder) // b, mask=undefined)


@instruction("shl", "tu", BITS)
@instruction("shr", "tu", f"{BITS} {INTEGERS}")
def _shift(op: Opcode, a: Array, count: Array) -> Any:
    # NumPy, like PTX, shifts everything out at the width and beyond.
    count = np.minimum(count, op.type.bits).astype(a.dtype)
    return a << count if op.name == "shl" else a >> count


@instruction("shf", "ttu", "b32", "l r wrap clamp")
def _funnel_shift(op: Opcode, low: Array, high: Array, count: Array) -> Any:
    if len(op.modifiers & {"l", "r"}) != 1 or len(op.modifiers) != 2:
        raise op.unknown()
    both, count = _doubled(high) << 32 | low, np.minimum(count, 32) if "clamp" in op else count & 31
    return (both << count >> 32 if "l" in op else both >> count).astype(np.uint32)


@instruction("bfe", "tuu", "s32 s64 u32 u64")
def _extract(op: Opcode, a: Array, start: Array, length: Array) -> Any:
    width = op.type.bits
    start, length = (np.minimum(each & 0xFF, width).astype(a.dtype) for each in (start, length))
    spare = width - length
    return np.where(length == 0, 0, (a >> start) << spare >> spare).astype(a.dtype)


@instruction("bfi", "ttuu", "b32 b64")
def _insert(op: Opcode, part: Array, into: Array, start: Array, length: Array) -> Any:
    start, length = ((each & 0xFF).astype(part.dtype) for each in (start, length))
    mask = ~(~part.dtype.type(0) << length) << start
    return into & ~mask | part << start & mask


@instruction("prmt", "ttt", "b32")
def _permute(op: Opcode, low: Array, high: Array, selectors: Array) -> Any:
    both, result = _doubled(high) << 32 | low, np.zeros(1, np.uint32)
    for position in range(4):
        selector = selectors >> 4 * position
        byte = (both >> (selector & 7) * 8).astype(np.uint32) & 0xFF
        if (selector & 8).any():
            byte = np.where(selector & 8, (byte >> 7) * 0xFF, byte)
        result = result | byte << 8 * position
    return result


@instruction("lop3", "tttu", "b32")
def _any_logic(op: Opcode, a: Array, b: Array, c: Array, table: Array) -> Any:
    result = np.zeros(1, np.uint32)
    for row in range(8):
        result = result | (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c) * (table >> row & 1)
    return result


@instruction("dp4a", "ttt", "s32 u32", arity=2)
def _dot_bytes(op: Opcode, a: Array, b: Array, c: Array) -> Any:
    pairs = zip((a, b), op.types, strict=True)
    x, y = (each.view(f"{kind.dtype.kind}1").reshape(-1, 4).astype(np.int32) for each, kind in pairs)
    return (x * y).sum(1, dtype=np.int32) + c.view(np.int32)


@instruction("dp2a", "ttt", "s32 u32", "lo hi", arity=2)
def _dot_halves(op: Opcode, a: Array, b: Array, c: Array) -> Any:
    if len(op.modifiers) != 1:
        raise op.unknown()
    x = a.view(f"{op.types[0].dtype.kind}2").reshape(-1, 2).astype(np.int32)
    y = b.view(f"{op.types[1].dtype.kind}1").reshape(-1, 2, 2)[:, int("hi" in op)]
    return (x * y).sum(1, dtype=np.int32) + c.view(np.int32)


@instruction("popc", "t", "b32 b64")
def _count_ones(op: Opcode, a: Array) -> Any:
    return np.bitwise_count(a).astype(np.uint32)


@instruction("clz", "t", "b32 b64")
def _leading_zeros(op: Opcode, a: Array) -> Any:
    for step in (1, 2, 4, 8, 16, 32):
        a = a | a >> step
    return np.bitwise_count(~a).astype(np.uint32)


@instruction("bfind", "t", "s32 s64 u32 u64", "shiftamt")
def _highest_bit(op: Opcode, a: Array) -> Any:
    zeros = _leading_zeros(op, codes(np.where(a < 0, ~a, a)))
    return np.where(
        zeros == op.type.bits, np.uint32(2**32 - 1), zeros if "shiftamt" in op else op.type.bits - 1 - zeros
    )


@instruction("brev", "t", "b32 b64")
def _reverse(op: Opcode, a: Array) -> Any:
    return np.packbits(np.unpackbits(a.byteswap().view(np.uint8)), bitorder="little").view(a.dtype)


@instruction("selp", "ttp", f"{BITS} {INTEGERS} f32 f64")
def _select(op: Opcode, a: Array, b: Array, condition: Array) -> Any:
    return np.where(condition, codes(a), codes(b))
