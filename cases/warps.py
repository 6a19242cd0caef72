"""Values that cross the lanes of a warp: reductions, shuffles and votes."""

import numpy as np
from _elementwise import TILELANG_GPU
from _reducing import BITWISE, REAL, WHOLE, matrix, reduced

from harness import case, numerics


@case(
    params=[{"op": ["sum", "max", "min"], "dtype": REAL + WHOLE[2:]}, {"op": BITWISE[:2], "dtype": WHOLE[2:]}],
    inputs=lambda op, dtype: [matrix((32, 32), dtype, op)],
    reference=lambda a, op: np.repeat(reduced(a, op, 1)[:, None], 32, 1),
    backends=TILELANG_GPU,
    allow_refusal=True,
)
def warp_reduce(op, dtype):
    """Every lane gets the result, in the full width of its type."""
    import tilelang.language as T

    @T.prim_func
    def main(A: T.Tensor((32, 32), dtype), C: T.Tensor((32, 32), dtype)):
        with T.Kernel(32, threads=32) as row:
            lane = T.get_thread_binding()
            C[row, lane] = getattr(T, f"warp_reduce_{op}")(A[row, lane])

    return main


SOURCE_LANES = {
    "xor": lambda lane, width: lane ^ 3,
    "down": lambda lane, width: np.where(lane % width + 3 < width, lane + 3, lane),
    "up": lambda lane, width: np.where(lane % width >= 3, lane - 3, lane),
    "sync": lambda lane, width: lane // width * width + 3,
}


@case(
    params=[
        {"op": list(SOURCE_LANES), "dtype": ["float32"], "width": [8, 32]},
        {"op": ["xor", "down"], "dtype": [*REAL[:2], "float64", *WHOLE], "width": [32]},
    ],
    inputs=lambda dtype: [matrix((32, 32), dtype, "max")],
    reference=lambda a, op, width: a[:, SOURCE_LANES[op](np.arange(32), width)],
    backends=TILELANG_GPU,
    allow_refusal=True,
)
def shuffle(op, dtype, width):
    """A value crosses lanes whole, and stays inside its group."""
    import tilelang.language as T

    @T.prim_func
    def main(A: T.Tensor((32, 32), dtype), C: T.Tensor((32, 32), dtype)):
        with T.Kernel(32, threads=32) as row:
            lane = T.get_thread_binding()
            C[row, lane] = getattr(T, f"shfl_{op}")(A[row, lane], 3, width=width)

    return main


def truths(dtype):
    """No lane, every lane, each one alone and all but each. True is a value whose low bits are zero."""
    rows = np.concatenate([np.zeros((1, 32)), np.ones((1, 32)), np.eye(32), 1 - np.eye(32)])
    return [numerics.convert(rows * {"int8": 64, "int32": 2**16, "int64": 2**32}.get(dtype, 1), dtype)]


VOTES = {
    "any_sync": lambda a: a.any(1),
    "all_sync": lambda a: a.all(1),
    "ballot": lambda a: a @ 2 ** np.arange(32),
    "syncthreads_count": lambda a: a.sum(1),
    "any_of": lambda a: a.any(1),
    "all_of": lambda a: a.all(1),
}


@case(
    params={"op": list(VOTES), "dtype": ["bool", "int8", "int32", "int64"]},
    inputs=truths,
    reference=lambda a, op: np.repeat(VOTES[op](a != 0).astype(np.int64)[:, None], 32, 1),
    backends=TILELANG_GPU,
    allow_refusal=True,
)
def vote(op, dtype):
    """Over the lanes of a warp, or over a row of a buffer. All but zero is true."""
    import tilelang.language as T

    @T.prim_func
    def main(A: T.Tensor((66, 32), dtype), C: T.Tensor((66, 32), "int64")):
        with T.Kernel(66, threads=32) as row:
            lane = T.get_thread_binding()
            result = T.cast(getattr(T, op)(A[row, :] if op.endswith("_of") else A[row, lane]), "int64")
            C[row, lane] = result if op in ("ballot", "syncthreads_count") else T.cast(result != 0, "int64")

    return main
