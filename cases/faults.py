"""The faults that the sweeps find in the pinned releases, one block for each cause. docs/findings.md lists them."""

import numpy as np
from _elementwise import FP8, ISSUE, TILELANG_GPU
from _exact import Exact

from harness import fault, numerics
from harness.declare.reference import differs

TILELANG = "tilelang-*"
CUTE_BASED = ["cute", "tilelang-cutedsl"]
COMPILED = [*TILELANG_GPU, "cute"]

# Casts.

E5M2 = {"reason": "e5m2 loses infinity", "link": ISSUE(2944), "where": lambda a: np.isinf(a)}
fault(["encode", "every_float32_cast"], **E5M2, backends=[*COMPILED, "triton"], params={"dst": "float8_e5m2"})
fault("float_sign", **E5M2, backends=TILELANG_GPU, params={"dtype": "float8_e5m2", "op": "neg"})
fault(
    "unsaturated",
    "sat=False changes nothing",
    link=ISSUE(2944),
    backends=TILELANG_GPU,
    where=lambda a, right: ~np.isfinite(right),
)
fault(
    "decode",
    "e5m2 to bfloat16 treats infinity and NaN as numbers",
    backends="triton",
    params={"src": "float8_e5m2", "dst": "bfloat16"},
    where=lambda a: ~np.isfinite(a),
)


def rounds_otherwise_through_float32(a, dst):
    """Under either overflow policy, since a tie at the maximum goes to infinity or stays."""
    ways = [
        [numerics.convert(a, dst, via=via, overflow=each) for via in (None, "float32")] for each in ("ieee", "clamp")
    ]
    return differs(*ways[0]) | differs(*ways[1])


TWICE = {"reason": "float64 is rounded twice, through float32", "where": rounds_otherwise_through_float32}
fault("encode", **TWICE, backends=COMPILED, params={"src": "float64", "dst": FP8})
fault(
    "float_to_float",
    **TWICE,
    backends=["tilelang-cuda", "tilelang-c"],
    params={"src": "float64", "dst": ["float16", "bfloat16"]},
)
fault(
    "integer_to_float",
    "an integer is rounded twice on its way to bfloat16",
    backends=CUTE_BASED,
    archs=["sm_80", "sm_89"],
    params={"src": ["int32", "uint32", "int64", "uint64"], "dst": "bfloat16"},
    where=rounds_otherwise_through_float32,
)
fault(
    "integer_to_float",
    "int8 to fp8 copies the byte",
    backends=CUTE_BASED,
    params={"src": "int8", "dst": FP8},
    where=lambda a: a != 0,
)

fault(
    "float_to_integer",
    "fp8 to int32 rounds to nearest",
    backends="tilelang-cuda",
    params={"src": FP8, "dst": "int32"},
    where=lambda a: np.rint(a) != np.trunc(a),
)

ZERO_EXTENDS = {"reason": "a signed source is zero-extended to a wider unsigned type", "backends": CUTE_BASED}
fault(
    "integer_cast",
    **ZERO_EXTENDS,
    when=lambda src, dst: src[0] == "i" and dst[0] == "u" and np.dtype(dst).itemsize > np.dtype(src).itemsize,
    where=lambda a: a < 0,
)
fault(
    "narrow_and_back",
    **ZERO_EXTENDS,
    params={"src": "uint32", "via_dtype": ["int8", "int16"]},
    where=lambda a, via_dtype: a.astype(via_dtype) < 0,
)

LOW_BIT = {
    "reason": "a vector cast to bool does not test for zero",
    "backends": "tilelang-cutedsl",
    "when": lambda lanes: lanes > 1,
}
fault("to_bool", **LOW_BIT)
fault("operation", **LOW_BIT, params={"op": "to_bool"})

# Integers.

fault(
    "integer_unary",
    "abs treats an unsigned value as signed",
    backends="cute",
    params={"op": "abs"},
    when=lambda dtype: dtype[0] == "u",
    where=lambda a: a > np.iinfo(a.dtype).max // 2,
)


def differs_unwrapped(a, b, op, right):
    """Where it matters that C computes narrow integers as int."""
    return op(Exact(), a.astype(np.int32), b.astype(np.int32), 1).astype(right.dtype) != right


fault(
    "chain",
    "8-bit and 16-bit results do not wrap before the next operation",
    backends=["tilelang-cuda", "tilelang-c"],
    params={
        "dtype": ["int8", "uint8", "int16", "uint16"],
        "op": ["add_shr", "sub_lt", "mul_widen", "add_float", "not_shr", "not_eq", "add_max"],
    },
    where=differs_unwrapped,
)

CEILDIV = {"reason": "ceildiv is wrong for a negative divisor", "link": ISSUE(2943), "backends": TILELANG}
fault(
    "runtime_divisor",
    **CEILDIV,
    params={"form": "ceildiv"},
    when=lambda dtype: dtype[0] == "i",
    where=lambda a, b: b < 0,
)
fault("literal_dividend", **CEILDIV, params={"form": "ceildiv"}, where=lambda b: b < 0)
fault(["literal_divisor", "index_operand"], **CEILDIV, params={"form": "ceildiv"}, when=lambda divisor: divisor < 0)
fault("integer_literals", **CEILDIV, params={"form": "ceildiv"}, where=lambda: np.arange(6) % 2 == 1)

fault(
    ["runtime_divisor", "literal_divisor", "literal_dividend"],
    "% takes the sign of the dividend, though // floors",
    backends="cute",
    params={"form": "floormod"},
    when=lambda dtype="int32": dtype[0] == "i",
    where=lambda *operands, right, divisor=None, dividend=None: (
        (right != 0) & (((operands[0] if dividend is None else dividend) < 0) != (right < 0))
    ),
)

fault(
    "integer_literals",
    "truncmod of int8 literals is folded as floormod",
    backends="tilelang-cutedsl",
    params={"form": "truncmod", "dtype": "int8"},
    where=lambda: np.isin(np.arange(6), [1, 2]),
)
fault(
    "literal_divisor",
    "a parameter that nothing reads is dropped, so later arguments shift",
    backends="tilelang-cutedsl",
    params={"form": ["floormod", "truncmod"], "divisor": [1, -1]},
    outcome="overran",
)
fault("divided_index", "a mirrored index is vectorised as if it rose", params={"index": "mirrored_mod", "n": [2, 8]})
fault(
    "divided_index",
    "the range of (j + 1) // n is taken to end one short",
    params={"index": "shifted_div", "n": [2, 8]},
    variants={"threads": 128},
    where=lambda b: np.arange(64) == 63,
)

INT4 = {"reason": "4-bit integers are addressed as whole bytes", "backends": "tilelang-cutedsl"}
fault("sub_byte", **INT4, params={"src": ["int4", "uint4"], "dst": ["int32", "float16", "float32"]}, outcome="unstable")
fault("sub_byte", **INT4, params={"src": "int4", "dst": "int4"}, variants={"lanes": [2, 4]}, outcome="unwritten")
fault("sub_byte", **INT4, params={"src": "int32", "dst": "int4"}, outcome="overran")
fault(
    "scalar_argument",
    "a 64-bit scalar argument is read as 32 bits",
    backends="tilelang-cutedsl",
    params={"dtype": ["int64", "float64"]},
)
fault(
    "largest_scalar",
    "a scalar's text goes into a function's name, where + does not parse",
    backends="tilelang-cutedsl",
    outcome="refused",
)

# Literals and folding.

FOLDED = {
    "reason": "arithmetic with a literal zero is folded as if floats were real numbers",
    "link": ISSUE(2638),
    "backends": TILELANG,
}
ZEROS = ["zero", "minus_zero"]
fault("one_literal", **FOLDED, params={"op": "mul", "value": ZEROS}, where=lambda a: ~np.isfinite(a) | np.signbit(a))
fault(
    "one_literal",
    **FOLDED,
    params={"op": "div", "value": ZEROS, "side": "left"},
    where=lambda a: np.isnan(a) | (a == 0) | np.signbit(a),
)
fault("one_literal", **FOLDED, params={"op": "add", "value": "zero"}, where=lambda a: a == 0)
fault("one_literal", **FOLDED, params={"op": "sub", "value": "minus_zero", "side": "right"}, where=lambda a: a == 0)
fault(
    "all_literals",
    **FOLDED,
    params={"op": ["mul", "div"]},
    where=lambda a, b: ((a == 0) | (b == 0)) & ((a < 0) | (b < 0)),
)

fault(
    "one_literal",
    "division by a scalar multiplies by its reciprocal",
    backends="torch",
    archs="gpu",
    params={"op": "div", "side": "right", "value": ["inexact", "subnormal", "largest"]},
    where=lambda a, right: np.isfinite(a),
)

ALGEBRA = {"reason": "identities of real numbers are applied to floats", "backends": TILELANG}
fault("identity", **ALGEBRA, params={"identity": ["x_eq_x", "x_ne_x"]}, where=lambda x, y: np.isnan(x))
fault("identity", **ALGEBRA, params={"identity": "x_minus_x"}, where=lambda x, y: ~np.isfinite(x))
fault("identity", **ALGEBRA, params={"identity": "add_then_sub"}, where=lambda x, y, right: differs(x, right))
fault("identity", "~ of a comparison flips all bits of an int", backends="tilelang-c", params={"identity": "not_less"})
fault(
    "all_literals",
    "float16 literals are multiplied before they are rounded",
    backends="tilelang-cutedsl",
    params={"dtype": "float16", "op": "mul"},
    where=lambda a, b: (a == np.float16(0.1)) | (b == np.float16(0.1)),
)


def seven_digits(values):
    return np.array([float(f"{each:e}") for each in values.tolist()]).astype(values.dtype)


SEVEN_DIGITS = {"reason": "float literals are printed with seven digits", "backends": "tilelang-c"}
fault(
    ["one_literal", "stored_literal"],
    **SEVEN_DIGITS,
    params={"dtype": ["float32", "float64"], "value": ["largest", "lowest"]},
)
fault("stored_literal", **SEVEN_DIGITS, params={"dtype": "float64", "value": "inexact_subnormal"})
fault(
    "all_literals",
    **SEVEN_DIGITS,
    params={"dtype": ["float32", "float64"]},
    where=lambda a, b, right: right != seven_digits(right),
)
fault(
    "stored_literal",
    "a subnormal literal that needs rounding becomes infinity",
    link=ISSUE(2975),
    backends="tilelang-cuda",
    params={"dtype": ["float32", "bfloat16"], "value": "inexact_subnormal"},
)

# Math.

fault(
    "float_compare",
    "!= is false on NaN",
    backends="tilelang-cuda",
    params={"dtype": ["float16", "bfloat16"], "op": "ne"},
    variants={"lanes": 1},
    where=lambda a, b: np.isnan(a) | np.isnan(b),
)
fault(
    "plain",
    "sigmoid is zero once exp(-x) overflows",
    backends=[*TILELANG_GPU, "torch"],
    params={"function": "sigmoid", "dtype": ["float16", "bfloat16"]},
    where=lambda a: np.isinf(Exact().exp(-a)),
)
fault(
    "every_float32_argument",
    "sinf and cosf are not defined",
    backends="tilelang-cutedsl",
    params={"function": ["sin", "cos"]},
    outcome="refused",
)

# Reductions and atomics.

ABSMAX = {
    "reason": "integer absmax misses a negative extremum, though the CUDA source is right",
    "backends": "tilelang-cuda",
}
fault(
    ["reduce_dtype", "reduce_into"],
    **ABSMAX,
    params={"op": "absmax", "dtype": ["int8", "int16", "int32"]},
    where=lambda a, *_: a[:, 0] < 0,
)
fault(
    "warp_reduce",
    "64-bit and and or are reduced in 32 bits",
    backends="tilelang-cutedsl",
    params={"op": ["bitand", "bitor"], "dtype": "int64"},
)

fault(
    "reducer",
    "a reducer with more threads than elements never combines their parts",
    params={"shape": "8x8"},
    variants={"threads": 128},
)

SHARED = {
    "reason": "an atomic on shared memory uses a global-memory instruction",
    "variants": {"place": "shared"},
    "outcome": "crashed",
}
fault("atomic", **SHARED, backends="tilelang-cuda", params={"op": "or", "dtype": ["int32", "uint32"]})
fault("atomic", **SHARED, backends="tilelang-cutedsl", params={"op": "add", "dtype": "float16"})
fault("atomic", **SHARED, backends="tilelang-cutedsl", params={"op": ["max", "min"], "dtype": "float32"})


def has_top_bit(a, c):
    return (np.atleast_2d(a) >= 2**31).any(0) | (c >= 2**31)


fault(
    ["atomic", "atomic_previous"],
    "atomic max and min compare uint32 as signed",
    backends="tilelang-cutedsl",
    params={"op": ["max", "min"], "dtype": "uint32"},
    where=has_top_bit,
)
# Garbage adds up differently in each order.
fault(
    "atomic_mixed",
    "a vectorised atomic add reinterprets an operand of another dtype",
    backends="tilelang-cuda",
    params={"dtype": ["float16", "bfloat16"], "source": ["float16", "bfloat16", "int32"]},
    variants={"threads": [8, 32]},
    outcome="unstable",
)

# Copies, control flow and barriers.

fault(
    "copy_out_of_range",
    "TMA is chosen for a start that is not 16-byte aligned",
    archs="sm_90+",
    params={"dtype": "float16", "corner": "30x44"},
    variants={"scope": "shared", "stages": 2},
    outcome="crashed",
)
# What it reads there was never written.
fault(
    "copy_shared_part",
    "a bulk copy ignores the pitch of a part of a shared buffer",
    backends="tilelang-cuda",
    archs="sm_90+",
    variants={"layout": "plain", "how": "tma"},
    outcome="unstable",
)
fault(
    "copy_shared_part",
    "TMA is chosen for a shared address that is not aligned",
    archs="sm_90+",
    params={"dtype": "float16", "corner": ["3x8", "8x32"]},
    when=lambda backend, layout, how: how == "tma" and (layout == "swizzled" or backend == "tilelang-cutedsl"),
    outcome="crashed",
)
fault(
    "partial_loop",
    "a loop over part of a fragment shrinks the whole fragment",
    when=lambda size, part, threads: (size, part, threads) in [(128, 32, 32), (200, 32, 32), (200, 100, 128)],
    where=lambda a, size, part: np.arange(size) >= part,
    outcome="unwritten",
)
fault(
    "early_exit",
    "after a break, a while loop stays broken when it is entered again",
    backends="tilelang-cutedsl",
    params={"leave": "break", "inner": True},
    variants={"loop": "while"},
)
fault(
    "pipeline",
    "a pipelined loop whose body is under a guard loses its barriers",
    params={"guarded": True, "steps": [3, 8]},
    # Only Hopper has the warp specialisation that avoids it.
    when=lambda specialised, stages, arch: stages > 0 and (not specialised or arch != "sm_90"),
    outcome="unstable",
)
