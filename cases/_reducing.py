"""Operations and inputs for values that cross threads. Sums are of whole numbers, exact in any order."""

import numpy as np

from harness import inputs, numerics

OPERATIONS = {
    "sum": np.add,
    "abssum": np.add,
    "max": np.maximum,
    "min": np.minimum,
    "absmax": np.maximum,
    "bitand": np.bitwise_and,
    "bitor": np.bitwise_or,
    "bitxor": np.bitwise_xor,
}
NUMERIC, BITWISE = list(OPERATIONS)[:5], list(OPERATIONS)[5:]
ACCUMULATING = [op for op in NUMERIC if op != "abssum"]
REAL, WHOLE = ["float16", "bfloat16", "float32", "float64"], ["int8", "int16", "int32", "uint32", "int64"]


def matrix(shape, dtype, op):
    """Each row has its extremum in another column. Some rows are all negative, and 64-bit ones go beyond 2^32."""
    rows, columns = np.indices(shape)
    peak = columns == rows % shape[1]
    values = inputs.integers(shape, "int64", 1, 3) + 20 * peak
    if op == "bitand":
        values = 127 - (1 << rows % 7) * peak
    if not dtype.startswith("u"):
        values = np.where(rows % 3 == 0, -values, values)
    return numerics.convert(values * (2**33 + 1 if dtype == "int64" else 1), dtype)


def reduced(a, op, axis, start=None):
    wide = np.abs(numerics.widen(a)) if op.startswith("abs") else numerics.widen(a)
    result = OPERATIONS[op].reduce(wide, axis)
    return numerics.convert(result if start is None else OPERATIONS[op](result, numerics.widen(start)), a.dtype)
