"""Faults of casts in the pinned releases, one block for each cause. docs/findings.md lists them."""

import numpy as np
from _elementwise import FP8, ISSUE, TILELANG_GPU

from harness import fault, numerics
from harness.core.tolerance import differs

CUTE_BASED = ["cute", "tilelang-cutedsl"]
COMPILED = [*TILELANG_GPU, "cute"]

# Infinity and NaN.

E5M2 = {
    "reason": "e5m2 loses infinity",
    "link": ISSUE(2944),
    "where": lambda a: np.isinf(a),
    "gives": lambda a, right: numerics.convert(right, "float8_e5m2", overflow="clamp"),
}
fault(["encode", "every_float32_cast"], **E5M2, backends=[*COMPILED, "triton"], params={"dst": "float8_e5m2"})
fault("float_sign", **E5M2, backends=TILELANG_GPU, params={"dtype": "float8_e5m2", "op": "neg"})
fault(
    "unsaturated",
    "sat=False changes nothing",
    link=ISSUE(2944),
    backends=TILELANG_GPU,
    gives=lambda a, dst: numerics.convert(a, dst, overflow="clamp"),
)
fault(
    "decode",
    "e5m2 to bfloat16 treats infinity and NaN as numbers",
    backends="triton",
    params={"src": "float8_e5m2", "dst": "bfloat16"},
    where=lambda a: ~np.isfinite(a),
    gives=lambda a: np.where(np.signbit(a), -(2.0**16), 2.0**16) * (1 + numerics.codes(a) % 4 / 4),
)

# Rounding.


def rounds_otherwise_through_float32(a, dst):
    """Under either overflow policy, since a tie at the maximum goes to infinity or stays."""
    ways = [
        [numerics.convert(a, dst, via=via, overflow=each) for via in (None, "float32")] for each in ("ieee", "clamp")
    ]
    return differs(*ways[0]) | differs(*ways[1])


THROUGH_FLOAT32 = {
    "where": rounds_otherwise_through_float32,
    "gives": lambda a, dst: numerics.convert(a, dst, via="float32"),
}
FLOAT_TWICE = {"reason": "float64 is rounded twice, through float32", **THROUGH_FLOAT32}
TO_FP8, TO_HALVES = {"src": "float64", "dst": FP8}, {"src": "float64", "dst": ["float16", "bfloat16"]}
fault("encode", **FLOAT_TWICE, backends=COMPILED, params=TO_FP8)
fault("float_to_float", **FLOAT_TWICE, backends="tilelang-c", params=TO_HALVES)
for reach in ({"versions": "<=0.1.16"}, {"versions": ">0.1.16", "variants": {"lanes": 1}}):
    fault("float_to_float", **FLOAT_TWICE, backends="tilelang-cuda", params=TO_HALVES, **reach)
# On the CPU, torch 2.13 has it and 2.16 does not. On a GPU only 2.11 has been tried.
for reach in ({"archs": "gpu"}, {"archs": "cpu", "versions": "<2.16"}):
    fault("encode", **FLOAT_TWICE, backends="torch", params=TO_FP8, **reach)
    fault("float_to_float", **FLOAT_TWICE, backends="torch", params=TO_HALVES, **reach)

INTEGER_TWICE = {
    "reason": "an integer is rounded twice on its way to bfloat16",
    "params": {"src": ["int32", "uint32", "int64", "uint64"], "dst": "bfloat16"},
    **THROUGH_FLOAT32,
}
fault("integer_to_float", **INTEGER_TWICE, backends=CUTE_BASED, archs=["sm_80", "sm_89"])
fault("integer_to_float", **INTEGER_TWICE, backends="torch")

# Up to 0.1.16 every width truncates, which cases/policies.py takes as meant.
fault(
    "integer_to_float",
    "a scalar integer is truncated on its way to bfloat16, though a vector is rounded",
    link=ISSUE(2483),
    backends="tilelang-cuda",
    params={"src": ["int16", "uint16", "int32", "uint32"], "dst": "bfloat16"},
    variants={"lanes": 1},
    versions=">0.1.16",
    gives=lambda a, dst: numerics.convert(a, dst, rounding="toward-zero", via="float32"),
)

fault(
    "float_to_integer",
    "fp8 to int32 rounds to nearest",
    backends="tilelang-cuda",
    params={"src": FP8, "dst": "int32"},
    gives=lambda a: np.rint(numerics.widen(a)),
)

# Integer sources and bool.

fault(
    "integer_to_float",
    "int8 to fp8 copies the byte",
    backends=CUTE_BASED,
    params={"src": "int8", "dst": FP8},
    gives=lambda a, dst: a.view(dst),
)

ZERO_EXTENDS = {"reason": "a signed source is zero-extended to a wider unsigned type", "backends": CUTE_BASED}
fault(
    "integer_cast",
    **ZERO_EXTENDS,
    when=lambda src, dst: src[0] == "i" and dst[0] == "u" and np.dtype(dst).itemsize > np.dtype(src).itemsize,
    gives=lambda a: numerics.codes(a),
)
fault(
    "narrow_and_back",
    **ZERO_EXTENDS,
    params={"src": "uint32", "via_dtype": ["int8", "int16"]},
    gives=lambda a, via_dtype: numerics.codes(a.astype(via_dtype)),
)

TO_BOOL = {
    "reason": "a vector cast to bool does not test for zero",
    "backends": "tilelang-cutedsl",
    "when": lambda lanes: lanes > 1,
    "gives": lambda a, *_: a == 0 if numerics.format_of(a).is_float else a % 2 == 1,
}
fault("to_bool", **TO_BOOL)
fault("operation", **TO_BOOL, params={"op": "to_bool"})

# Sub-byte types.


def signed_bytes(a):
    low, high = numerics.codes(a).reshape(-1, 2).T
    return (high << 4 | low).view(np.int8)


INT4 = {"reason": "4-bit integers are addressed as whole bytes", "backends": "tilelang-cutedsl"}
fault("sub_byte_load", **INT4, variants={"lanes": 1}, gives=signed_bytes)
fault("sub_byte_load", **INT4, variants={"lanes": [2, 4]}, gives=lambda a, lanes: a.reshape(-1, lanes)[::2].ravel())
fault("sub_byte", **INT4, params={"dst": "int4"}, outcome="overran")
fault("sub_byte", **INT4, params={"src": "uint4", "dst": "uint4"}, variants={"lanes": [8, 16]}, outcome="overran")
