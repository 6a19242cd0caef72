"""Vectors and packing: 1 to 32 lanes of negative, lane-distinct values, sub-byte types and bool."""

import numpy as np
from _elementwise import FP8, TILELANG_GPU, bits, elementwise

from harness import case, inputs, numerics

LANES = {"lanes": [1, 2, 4, 8, 16, 32]}
DTYPES = ["int8", "uint8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64"]
SIZE = 256
OPERATIONS = {
    "copy": lambda m, a, b, dtype: a,
    "add": lambda m, a, b, dtype: a + b,
    "max": lambda m, a, b, dtype: m.max(a, b),
    "broadcast": lambda m, a, b, dtype: a + m.const(200 if dtype == "uint8" else -3, dtype),
    "select": lambda m, a, b, dtype: m.Select(a < b, a, b),
}


def distinct(dtype, seed=0, size=SIZE):
    low, high = (
        max(numerics.format_of(dtype).min, -60),
        min(numerics.format_of(dtype).max, 250 if dtype == "uint8" else 60),
    )
    return inputs.integers(size, dtype, int(low), int(high), seed=seed)


@elementwise(
    params={"dtype": DTYPES, "op": OPERATIONS},
    variants=LANES,
    inputs=lambda dtype: [distinct(dtype), distinct(dtype, 1)],
    dsls=(),
    vectors_on_c=True,
)
def lanewise(m, a, b, dtype, op):
    """No lane's sign may leak into its neighbour."""
    return op(m, a, b, dtype)


@elementwise(
    params=[
        {"src": ["int8", "uint8", "float16", "bfloat16", *FP8], "dst": ["float32"]},
        {"src": ["float32"], "dst": ["int8", "float16", "bfloat16", *FP8]},
        {"src": ["int8", "uint8"], "dst": ["int16", "int32"]},
    ],
    variants={"lanes": [8, 16, 32]},
    inputs=lambda src: [distinct(src)],
    dsls=(),
)
def wide_cast(m, a, dst):
    """Vectors wider than a register on one side."""
    return m.cast(a, dst)


def nibbles(dtype, size):
    return numerics.from_codes(inputs.integers(size, "uint8", 0, 15), dtype)


@elementwise(
    params=[
        {"src": ["float4_e2m1fn"], "dst": ["int32", "float16", "float32"]},
        {"src": ["int32"], "dst": ["int4", "uint4"]},
        *({"src": [each], "dst": [each]} for each in ("int4", "uint4", "float4_e2m1fn")),
    ],
    variants={"lanes": [1, 2, 4, 8, 16]},
    inputs=lambda src: [inputs.integers(SIZE, "int32", -8, 15) if src == "int32" else nibbles(src, SIZE)],
    dsls=(),
    # Two threads that each wrote half a byte would race.
    when=lambda dst, lanes: bits(dst) * lanes >= 8,
)
def sub_byte(m, a, dst):
    """Two elements to a byte, the first in the low half."""
    return m.cast(a, dst)


@case(
    params={"src": ["int4", "uint4"], "dst": ["int32", "float16", "float32"]},
    variants={"lanes": [1, 2, 4, 8, 16]},
    inputs=lambda src: [nibbles(src, 2 * SIZE)],
    reference=lambda a, dst: numerics.convert(a[:SIZE], dst),
    backends=TILELANG_GPU,
    allow_refusal=True,
)
def sub_byte_load(src, dst, lanes):
    """Half of the input is spare, so that a load which takes elements for bytes still reads known values."""
    import _tilelang_map
    import tilelang.language as T

    store = _tilelang_map.scalar if lanes == 1 else _tilelang_map.vector

    @T.prim_func
    def main(A: T.Tensor((2 * SIZE,), src), C: T.Tensor((SIZE,), dst)):
        with T.Kernel(1, threads=SIZE // lanes):
            first = T.get_thread_binding() * lanes
            store(C, lambda lane: first + lane, lambda lane: T.cast(A[first + lane], dst), lanes)

    return main


@elementwise(
    params={
        "op": {"copy": lambda a, b: a, "and": lambda a, b: a & b, "or": lambda a, b: a | b, "eq": lambda a, b: a == b}
    },
    variants={"lanes": [1, 2, 4, 8, 16]},
    inputs=lambda: [inputs.integers(SIZE, "bool", 0, 1, seed=seed) for seed in (0, 1)],
    dsls=(),
)
def booleans(m, a, b, op):
    """A bool is one byte that holds 0 or 1."""
    return op(a, b)


@elementwise(
    params={"dtype": ["int8", "int32", "float16", "float32"]},
    variants={"lanes": [1, 2, 4, 8]},
    inputs=lambda dtype: [distinct(dtype)],
    dsls=(),
)
def to_bool(m, a):
    """All but zero is true."""
    return m.cast(a, "bool")


@elementwise(
    params=[
        {"src": [a], "dst": [b]}
        for a, b in [
            ("float32", "int32"),
            ("uint32", "float32"),
            ("float16", "int16"),
            ("bfloat16", "uint16"),
            ("int8", "uint8"),
            ("float64", "int64"),
        ]
    ],
    variants={"lanes": [1, 2, 4, 8]},
    inputs=lambda src: [distinct(src)],
    dsls=(),
)
def reinterpret(m, a, dst):
    """The bits stay, in every lane."""
    return m.reinterpret(a, dst)


SHAPES = {
    "scalar": lambda a, i, first, lanes: a[first],
    "mirrored": lambda a, i, first, lanes: a[first + lanes - 1 - (i - first)],
    "strided": lambda a, i, first, lanes: a[i * 2],
    "unaligned": lambda a, i, first, lanes: a[i + 1],
}


@case(
    params={"dtype": ["int8", "int16", "float16", "float32"], "access": SHAPES, "lanes": [2, 4, 16]},
    inputs=lambda dtype: [distinct(dtype, size=2 * SIZE)],
    reference=lambda a, access, lanes: access(a, np.arange(SIZE), np.arange(SIZE) // lanes * lanes, lanes),
    allow_refusal=True,
)
def lane_access(dtype, access, lanes):
    """A run-time value broadcast over the lanes, and loads that no single vector load can serve."""
    import tilelang.language as T

    @T.prim_func
    def main(A: T.Tensor((2 * SIZE,), dtype), C: T.Tensor((SIZE,), dtype)):
        with T.Kernel(SIZE // lanes, threads=1) as block:
            for lane in T.vectorized(lanes):
                C[block * lanes + lane] = access(A, block * lanes + lane, block * lanes, lanes)

    return main


@case(
    params={"dtype": ["int8", "float16", "float32"], "limit": [61, 62, 64]},
    variants={"lanes": [2, 4, 8], "guard": ["literal", "runtime", "select"]},
    inputs=lambda dtype, limit: [distinct(dtype), limit, inputs.inout(distinct(dtype, 1))],
    reference=lambda a, n, c: np.where(np.arange(SIZE) < n, a, c),
    backends=TILELANG_GPU,
)
def guarded(dtype, limit, lanes, guard):
    """A condition that changes inside a vector holds lane by lane."""
    import tilelang.language as T

    @T.prim_func
    def main(A: T.Tensor((SIZE,), dtype), n: T.int32, C: T.Tensor((SIZE,), dtype)):
        with T.Kernel(1, threads=SIZE // lanes):
            first = T.get_thread_binding() * lanes
            for lane in T.vectorized(lanes):
                if guard == "select":
                    C[first + lane] = T.if_then_else(first + lane < limit, A[first + lane], C[first + lane])
                elif first + lane < (limit if guard == "literal" else n):
                    C[first + lane] = A[first + lane]

    return main


PAIRED = {
    "add2": np.add,
    "sub2": np.subtract,
    "mul2": np.multiply,
    "max2": np.maximum,
    "min2": np.minimum,
    "abs2": np.abs,
    "fma2": lambda a, b, c: a * b + c,
}


@case(
    params={"dtype": ["float16", "bfloat16", "float32"], "op": list(PAIRED)},
    inputs=lambda dtype: [inputs.integers((3, SIZE), dtype, -11, 11)],
    reference=lambda a, op: PAIRED[op](*numerics.widen(a)[: {"abs2": 1, "fma2": 3}.get(op, 2)]),
    backends=TILELANG_GPU,
    allow_refusal=True,
)
def paired(dtype, op):
    """The explicit two-lane instructions."""
    import tilelang.language as T

    def value(A, pair):
        return getattr(T, op)(*(A[row, pair] for row in range({"abs2": 1, "fma2": 3}.get(op, 2))))

    @T.prim_func
    def main(A: T.Tensor((3, SIZE), dtype), C: T.Tensor((SIZE,), dtype)):
        with T.Kernel(1, threads=SIZE // 2):
            first = T.get_thread_binding() * 2
            C[T.Ramp(first, 1, 2)] = value(A, T.Ramp(first, 1, 2))

    return main


@case(
    params={"dtype": ["int8", "uint8"]},
    inputs=lambda dtype: [distinct(dtype), distinct(dtype, 1), inputs.inout(distinct("int32", size=SIZE // 4))],
    reference=lambda a, b, c: c + (a.astype(np.int32) * b).reshape(-1, 4).sum(1),
    backends=TILELANG_GPU,
    allow_refusal=True,
)
def dot_of_four(dtype):
    """Each byte counts with its own sign."""
    import tilelang.language as T

    @T.prim_func
    def main(A: T.Tensor((SIZE,), dtype), B: T.Tensor((SIZE,), dtype), C: T.Tensor((SIZE // 4,), "int32")):
        with T.Kernel(1, threads=SIZE // 4):
            thread = T.get_thread_binding()
            T.dp4a(A[thread * 4], B[thread * 4], C[thread])

    return main
