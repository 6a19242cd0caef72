"""Cumulative sums and maxima."""

import numpy as np
from _elementwise import TILELANG_GPU
from _reducing import OPERATIONS, matrix

from harness import case, numerics


def scanned(a, op, axis, reverse):
    flip = (lambda each: np.flip(each, axis)) if reverse else (lambda each: each)
    return numerics.convert(flip(OPERATIONS[op].accumulate(flip(numerics.widen(a)), axis)), a.dtype)


@case(
    params=[
        {
            "op": ["sum", "max"],
            "dtype": ["float32"],
            "shape": [(4, 64), (5, 33), (40, 8)],
            "axis": [0, 1],
            "reverse": [False, True],
        },
        {
            "op": ["sum", "max"],
            "dtype": ["float16", "bfloat16", "int32", "int64"],
            "shape": [(4, 64)],
            "axis": [1],
            "reverse": [False],
        },
    ],
    variants={"scope": ["shared", "fragment"]},
    inputs=lambda op, dtype, shape: [matrix(shape, dtype, op)],
    reference=scanned,
    backends=TILELANG_GPU,
    allow_refusal=True,
)
def scan(op, dtype, shape, axis, reverse, scope):
    """Along either axis and from either end."""
    import tilelang.language as T

    @T.prim_func
    def main(A: T.Tensor(shape, dtype), C: T.Tensor(shape, dtype)):
        with T.Kernel(1, threads=64):
            tile = getattr(T, f"alloc_{scope}")(shape, dtype)
            T.copy(A, tile)
            getattr(T, f"cum{op}")(tile, dim=axis, reverse=reverse)
            T.copy(tile, C)

    return main


REGIONS = {"rows": (2, 6, 0, 64), "left": (0, 8, 0, 40), "inner": (1, 5, 8, 40)}


def scanned_region(a, op, region, axis):
    part = np.s_[region[0] : region[1], region[2] : region[3]]
    result = a.copy()
    result[part] = scanned(a[part], op, axis, False)
    return result


@case(
    params={"op": ["sum", "max"], "region": REGIONS, "axis": [0, 1]},
    inputs=lambda op: [matrix((8, 64), "float32", op)],
    reference=scanned_region,
    backends=TILELANG_GPU,
    allow_refusal=True,
)
def scan_region(op, region, axis):
    """A sub-region has an offset, and the pitch of its buffer."""
    import tilelang.language as T

    top, bottom, left, right = region

    @T.prim_func
    def main(A: T.Tensor((8, 64), "float32"), C: T.Tensor((8, 64), "float32")):
        with T.Kernel(1, threads=64):
            tile = T.alloc_shared((8, 64), "float32")
            T.copy(A, tile)
            getattr(T, f"cum{op}")(tile[top:bottom, left:right], dim=axis)
            T.copy(tile, C)

    return main


@case(
    params={"op": ["sum", "max"], "size": [7, 32, 100, 256, 1000], "reverse": [False, True]},
    variants=[{"threads": [32, 128], "target": ["apart"]}, {"threads": [64], "target": ["in_place"]}],
    inputs=lambda op, size: [matrix((1, size), "float32", op)[0]],
    reference=lambda a, op, reverse: scanned(a, op, 0, reverse),
    backends=TILELANG_GPU,
    allow_refusal=True,
)
def scan_line(op, size, reverse, threads, target):
    """Negative values along one axis, where a carry crosses warps and the last segment is partial."""
    import tilelang.language as T

    @T.prim_func
    def main(A: T.Tensor((size,), "float32"), C: T.Tensor((size,), "float32")):
        with T.Kernel(1, threads=threads):
            line = T.alloc_shared((size,), "float32")
            result = line if target == "in_place" else T.alloc_shared((size,), "float32")
            T.copy(A, line)
            getattr(T, f"cum{op}")(line, result, reverse=reverse)
            T.copy(result, C)

    return main
