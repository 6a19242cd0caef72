"""Literals and folding: a result must not depend on whether the compiler knows an operand."""

import numpy as np
from _elementwise import FLOATS, FP8, INTEGERS, elementwise, padded
from _exact import Exact
from _literal import literal

from harness import case, inputs, numerics, tolerance

OPERATIONS = {
    "add": lambda m, a, b: a + b,
    "sub": lambda m, a, b: a - b,
    "mul": lambda m, a, b: a * b,
    "div": lambda m, a, b: a / b,
    "max": lambda m, a, b: m.max(a, b),
    "lt": lambda m, a, b: m.cast(a < b, "int32"),
}
LITERALS = ["zero", "minus_zero", "one", "inexact", "subnormal", "largest", "inf"]
IDENTITIES = {
    "x_minus_x": lambda m, x, y: x - x,
    "x_over_x": lambda m, x, y: x / x,
    "x_eq_x": lambda m, x, y: m.cast(x == x, "int32"),
    "x_ne_x": lambda m, x, y: m.cast(x != x, "int32"),
    "x_le_x": lambda m, x, y: m.cast(x <= x, "int32"),
    "add_then_sub": lambda m, x, y: (x + y) - y,
    "sub_then_add": lambda m, x, y: (x - y) + y,
    "not_less": lambda m, x, y: m.cast(~(x < y), "int32"),
    "sum_less": lambda m, x, y: m.cast(x + y < x, "int32"),
    "negated_difference": lambda m, x, y: -(x - y),
}


def either_zero(op):
    return tolerance(ulps=0) if op is OPERATIONS["max"] else None


@elementwise(
    params={"dtype": FLOATS, "op": {name: OPERATIONS[name] for name in ("add", "sub", "mul")}},
    variants={"lanes": [1, 2, 4, 8]},
    inputs=lambda dtype: padded(*inputs.pairs(dtype)),
)
def no_literal(m, a, b, op):
    """Every pair of edges at run time."""
    return op(m, a, b)


@elementwise(
    params={"dtype": FLOATS, "op": OPERATIONS, "value": LITERALS, "side": ["left", "right"]},
    inputs=lambda dtype: padded(inputs.edges(dtype), multiple=64),
    tolerance=either_zero,
)
def one_literal(m, a, dtype, op, value, side):
    """Against every edge, in both orders."""
    known = m.const(literal(value, dtype), dtype)
    return op(m, known, a) if side == "left" else op(m, a, known)


def table(entries, dtype):
    """A kernel that stores constant expressions."""
    import tilelang.language as T
    from _tilelang_map import Operations

    entries = entries(Operations())

    def store_all(C):
        for index, entry in enumerate(entries):
            T.buffer_store(C, entry, [index])

    @T.prim_func
    def main(C: T.Tensor((len(entries),), dtype)):
        with T.Kernel(1, threads=1):
            store_all(C)

    return main


def literal_pairs(dtype, divides):
    values = [literal(name, dtype) for name in ("zero", "one", "inexact", "largest")] + [-2.5, 3.0, 1000.0]
    return [(a, b) for a in values for b in values if b or not divides]


@case(
    params={"dtype": FLOATS, "op": {name: OPERATIONS[name] for name in ("add", "sub", "mul", "div", "max")}},
    inputs=lambda dtype, op: [
        numerics.convert(each, dtype) for each in zip(*literal_pairs(dtype, op is OPERATIONS["div"]), strict=True)
    ],
    reference=lambda a, b, op: op(Exact(), a, b),
    allow_refusal=True,
)
def all_literals(dtype, op):
    """The compiler computes these, and must round each operand and the result as the hardware would.

    The kernel takes the operands as inputs too, and ignores them, so that a failure can name them.
    """
    import tilelang.language as T
    from _tilelang_map import Operations

    pairs = literal_pairs(dtype, op is OPERATIONS["div"])
    first, second, result = (T.Tensor((len(pairs),), dtype) for _ in range(3))

    def store_all(C):
        for index, (a, b) in enumerate(pairs):
            T.buffer_store(C, op(T, Operations.const(a, dtype), Operations.const(b, dtype)), [index])

    @T.prim_func
    def main(A: first, B: second, C: result):
        with T.Kernel(1, threads=1):
            store_all(C)

    return main


@case(
    params={
        "form": ["floordiv", "floormod", "truncdiv", "truncmod", "ceildiv", "min", "max"],
        "dtype": ["int8", "int32", "int64"],
    },
    inputs=lambda: [],
    reference=lambda form, dtype: getattr(Exact(), form)(
        np.array([7, 7, -7, -7, 6, -6], dtype), np.array([3, -3] * 3, dtype)
    ),
)
def integer_literals(form, dtype):
    """Folded in all four sign quadrants."""
    pairs = list(zip([7, 7, -7, -7, 6, -6], [3, -3] * 3, strict=True))
    return table(lambda m: [getattr(m, form)(m.const(a, dtype), m.const(b, dtype)) for a, b in pairs], dtype)


@case(
    params={"src": ["float32", "int32"], "dst": ["int8", "uint8", "int32", "bool", "float16", "bfloat16"]},
    inputs=lambda: [],
    reference=lambda src, dst: numerics.convert(numerics.convert([0, 0.5, 1, 2.5, 100.75, 127], src), dst),
    allow_refusal=True,
)
def cast_literal(src, dst):
    """A folded cast drops fractions and tests for zero as a real one does."""
    values = numerics.convert([0, 0.5, 1, 2.5, 100.75, 127], src).tolist()
    return table(lambda m: [m.cast(m.const(each, src), dst) for each in values], dst)


def filled(dtype, value):
    if dtype in INTEGERS:
        return getattr(np.iinfo(dtype), value)
    return literal(value, dtype)


@case(
    params=[
        {"dtype": [*FLOATS, "float8_e5m2"], "value": [*LITERALS, "inexact_subnormal", "minus_inf", "lowest", "nan"]},
        {"dtype": FP8[1:], "value": LITERALS[:-1]},
        {"dtype": INTEGERS, "value": ["min", "max"]},
    ],
    variants={"how": ["store", "fill"], "written": ["typed", "bare"]},
    inputs=lambda dtype: [inputs.inout(numerics.convert(np.full(144, 2), dtype))],
    reference=lambda c, dtype, value: np.concatenate([numerics.convert([filled(dtype, value)] * 128, dtype), c[128:]]),
    allow_refusal=True,
)
def stored_literal(dtype, value, how, written, backend):
    """A literal, typed or a bare Python number, survives being printed as source, alone and over a vector."""
    import tilelang.language as T
    from _tilelang_map import Operations

    known = filled(dtype, value) if written == "bare" else Operations.const(filled(dtype, value), dtype)

    @T.prim_func
    def main(C: T.Tensor((144,), dtype)):
        with T.Kernel(1, threads=16 if how == "fill" and backend != "tilelang-c" else 1):
            if how == "fill":
                T.fill(C[0:128], known)
            else:
                for i in T.serial(128):
                    C[i] = known

    return main


@elementwise(
    params={"dtype": FLOATS, "identity": IDENTITIES}, inputs=lambda dtype: padded(*inputs.pairs(dtype)), dsls=["torch"]
)
def identity(m, x, y, identity):
    """Algebra that holds for real numbers, and fails for infinity, NaN, signed zero or after rounding."""
    return identity(m, x, y)
