"""Faults of float literals, folding and math functions, one block for each cause. docs/findings.md lists them."""

import numpy as np
from _elementwise import ISSUE, TILELANG_GPU
from _exact import Exact
from _literal import literal

from harness import fault, numerics

# Folding.

FOLDED = {
    "reason": "arithmetic with a literal zero is folded as if floats were real numbers",
    "link": ISSUE(2638),
    "backends": "tilelang-*",
}
ZEROS = ["zero", "minus_zero"]
fault(
    "one_literal", **FOLDED, params={"op": "mul", "value": ZEROS}, gives=lambda a, value, dtype: literal(value, dtype)
)
fault(
    "one_literal",
    **FOLDED,
    params={"op": "div", "value": ZEROS, "side": "left"},
    gives=lambda a, value, dtype: literal(value, dtype),
)
fault("one_literal", **FOLDED, params={"op": "add", "value": "zero"}, gives=lambda a: a)
fault("one_literal", **FOLDED, params={"op": "sub", "value": "minus_zero", "side": "right"}, gives=lambda a: a)
fault(
    "all_literals",
    **FOLDED,
    params={"op": ["mul", "div"]},
    where=lambda a, b: (a == 0) | (b == 0),
    gives=lambda a, b: 0,
)

ALGEBRA = {"reason": "identities of real numbers are applied to floats", "backends": "tilelang-*"}
fault("identity", **ALGEBRA, params={"identity": "x_eq_x"}, gives=lambda x, y: 1)
fault("identity", **ALGEBRA, params={"identity": ["x_ne_x", "x_minus_x"]}, gives=lambda x, y: 0)
fault("identity", **ALGEBRA, params={"identity": "add_then_sub"}, gives=lambda x, y: x)


def unrounded(values):
    return np.where(values == np.float16(0.1), 0.1, numerics.widen(values))


fault(
    "all_literals",
    "float16 literals are multiplied before they are rounded",
    backends="tilelang-cutedsl",
    params={"dtype": "float16", "op": "mul"},
    gives=lambda a, b: unrounded(a) * unrounded(b),
)


def times_reciprocal(a, dtype, value):
    """torch computes the half types in float32."""
    holder = np.float64 if dtype == "float64" else np.float32
    return a.astype(holder) * (1 / Exact().const(literal(value, dtype), dtype).astype(holder))


fault(
    "one_literal",
    "division by a scalar multiplies by its reciprocal",
    backends="torch",
    archs="gpu",
    params={"op": "div", "side": "right", "value": ["inexact", "subnormal", "largest"]},
    gives=times_reciprocal,
)

# Literals in source code.


def seven_digits(values):
    return np.array([float(f"{each:e}") for each in values.tolist()]).astype(values.dtype)


def with_printed_literal(a, dtype, op, value, side):
    known = seven_digits(Exact().const(literal(value, dtype), dtype))
    return op(Exact(), known, a) if side == "left" else op(Exact(), a, known)


SEVEN_DIGITS = {"reason": "float literals are printed with seven digits", "backends": "tilelang-c"}
WIDE = {"dtype": ["float32", "float64"]}
fault("one_literal", **SEVEN_DIGITS, params=WIDE | {"value": "largest"}, gives=with_printed_literal)

PRINTED_RESULT = {**SEVEN_DIGITS, "gives": lambda *_, right: seven_digits(right)}
fault("stored_literal", **PRINTED_RESULT, params=WIDE | {"value": ["largest", "lowest"]})
fault("stored_literal", **PRINTED_RESULT, params={"dtype": "float64", "value": "inexact_subnormal"})
fault("all_literals", **PRINTED_RESULT, params=WIDE)

fault(
    "stored_literal",
    "a subnormal literal that needs rounding becomes infinity",
    link=ISSUE(2975),
    backends="tilelang-cuda",
    params={"dtype": ["float32", "bfloat16"], "value": "inexact_subnormal"},
    where=lambda c, right: right != c,
    gives=lambda c: np.inf,
)

# Comparisons and math functions.

fault(
    "identity",
    "~ of a comparison flips all bits of an int",
    backends="tilelang-c",
    params={"identity": "not_less"},
    gives=lambda x, y: ~(x < y).astype(np.int32),
)
fault(
    "float_compare",
    "!= is false on NaN",
    backends="tilelang-cuda",
    params={"dtype": ["float16", "bfloat16"], "op": "ne"},
    variants={"lanes": 1},
    gives=lambda a, b: (a < b) | (a > b),
)
fault(
    "plain",
    "sigmoid is zero once exp(-x) overflows",
    backends=[*TILELANG_GPU, "torch"],
    params={"function": "sigmoid", "dtype": ["float16", "bfloat16"]},
    where=lambda a: np.isinf(Exact().exp(-a)),
    gives=lambda a: 0,
)
fault(
    "every_float32_argument",
    "sinf and cosf are not defined",
    backends="tilelang-cutedsl",
    params={"function": ["sin", "cos"]},
    outcome="refused",
)
