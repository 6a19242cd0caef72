"""Faults of integer arithmetic, indices and arguments, one block for each cause. docs/findings.md lists them."""

import numpy as np
from _elementwise import ISSUE
from _exact import Exact
from _trace import trace_of

from harness import fault, numerics

# Sign and width.

fault(
    "integer_unary",
    "abs treats an unsigned value as signed",
    backends="cute",
    params={"op": "abs"},
    when=lambda dtype: dtype[0] == "u",
    gives=lambda a, dtype: np.abs(a.view(dtype[1:])),
)
fault(
    "chain",
    "8-bit and 16-bit results do not wrap before the next operation",
    backends=["tilelang-cuda", "tilelang-c"],
    params={
        "dtype": ["int8", "uint8", "int16", "uint16"],
        "op": ["add_shr", "sub_lt", "mul_widen", "add_float", "not_shr", "not_eq", "add_max"],
    },
    # C computes narrow integers as int.
    gives=lambda a, b, op: op(Exact(), a.astype(np.int32), b.astype(np.int32), 1),
)

# Division.

# The operands of `integer_literals`.
DIVIDENDS, DIVISORS = np.array([7, 7, -7, -7, 6, -6]), np.array([3, -3] * 3)


def as_if_positive(a, b):
    """The ceiling of a / b, by the formula that holds for b > 0."""
    return (a + b - 1) // b


NEGATIVE_DIVISOR = {"reason": "ceildiv is wrong for a negative divisor", "link": ISSUE(2943), "backends": "tilelang-*"}
CEILDIV = {**NEGATIVE_DIVISOR, "params": {"form": "ceildiv"}}
fault("runtime_divisor", **CEILDIV, when=lambda dtype: dtype[0] == "i", gives=as_if_positive)
fault("literal_dividend", **CEILDIV, gives=lambda b, dividend: as_if_positive(dividend, b))
fault(
    "literal_divisor", **CEILDIV, when=lambda divisor: divisor < 0, gives=lambda a, divisor: as_if_positive(a, divisor)
)
fault(
    "index_operand",
    **CEILDIV,
    when=lambda divisor: divisor < 0,
    gives=lambda divisor, scale: as_if_positive(np.arange(96) * scale - 37, divisor),
)
fault("integer_literals", **CEILDIV, gives=lambda: as_if_positive(DIVIDENDS, DIVISORS))


def miscounted_loop(given):
    """A loop whose step is known only at run time counts its iterations with ceildiv."""
    start, stop, step = given.tolist()
    return trace_of(start + step * each for each in range(as_if_positive(stop - start, step)))


fault("loop_range", **NEGATIVE_DIVISOR, params={"bounds": "9x-1x-1"}, variants={"known": "none"}, gives=miscounted_loop)

TRUNCATES = {
    "reason": "% takes the sign of the dividend, though // floors",
    "backends": "cute",
    "params": {"form": "floormod"},
    "when": lambda dtype="int32": dtype[0] == "i",
}
fault("runtime_divisor", **TRUNCATES, gives=lambda a, b: np.fmod(a, b))
fault("literal_divisor", **TRUNCATES, gives=lambda a, divisor: np.fmod(a, divisor))
fault("literal_dividend", **TRUNCATES, gives=lambda b, dividend: np.fmod(dividend, b))

fault(
    "integer_literals",
    "truncmod of int8 literals is folded as floormod",
    backends="tilelang-cutedsl",
    params={"form": "truncmod", "dtype": "int8"},
    gives=lambda: DIVIDENDS % DIVISORS,
)

# Indices.

fault(
    "divided_index",
    "(63 - j) % n is simplified to -j % n",
    params={"index": "mirrored_mod", "n": [2, 8]},
    gives=lambda b, n: b[-np.arange(64) % n],
)
fault(
    "divided_index",
    "the range of (j + 1) // n is taken to end one short",
    params={"index": "shifted_div", "n": [2, 8]},
    variants={"threads": 128},
    where=lambda b: np.arange(64) == 63,
    gives=lambda b: b[0],
)

# Arguments.


def low_halves(c, *scalars):
    narrow = np.float32 if numerics.format_of(c).is_float else np.int32
    return np.array(scalars, c.dtype).view(narrow)[::2]


fault(
    "scalar_argument",
    "a 64-bit scalar argument is read as 32 bits",
    backends="tilelang-cutedsl",
    params={"dtype": ["int64", "float64"]},
    gives=low_halves,
)
fault(
    "largest_scalar",
    "a scalar's text goes into a function's name, where + does not parse",
    backends="tilelang-cutedsl",
    outcome="refused",
)

DROPPED = {
    "reason": "a parameter that nothing reads is dropped, so later arguments shift",
    "backends": "tilelang-cutedsl",
    "variants": {"lanes": 1},
    "outcome": "overran",
}
fault("literal_divisor", **DROPPED, params={"dtype": "int8", "form": ["floormod", "truncmod"], "divisor": 1})
fault("literal_divisor", **DROPPED, params={"dtype": ["int32", "int64"], "form": "floormod", "divisor": -1})
