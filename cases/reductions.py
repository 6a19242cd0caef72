"""Values that cross threads: reductions, scans, shuffles and votes. Sums are of whole numbers, exact in any order."""

import numpy as np
from _elementwise import TILELANG_GPU

from harness import case, inputs, numerics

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


def reduction(shape, dtype, op, axis=1, scope="fragment", threads=128, **options):
    import tilelang.language as T

    allocate = getattr(T, f"alloc_{scope}")

    @T.prim_func
    def main(A: T.Tensor(shape, dtype), C: T.Tensor((shape[1 - axis],), dtype)):
        with T.Kernel(1, threads=threads):
            source = allocate(shape, dtype)
            result = allocate((shape[1 - axis],), dtype)
            T.copy(A, source)
            if options.get("clear") is False:
                T.copy(C, result)
            getattr(T, f"reduce_{op}")(source, result, dim=axis, **options)
            T.copy(result, C)

    return main


@case(
    params=[{"op": NUMERIC, "dtype": REAL + WHOLE}, {"op": BITWISE, "dtype": WHOLE}],
    variants=[{"scope": ["fragment"], "threads": [32, 256]}, {"scope": ["shared"], "threads": [128]}],
    inputs=lambda op, dtype: [matrix((32, 32), dtype, op)],
    reference=lambda a, op: reduced(a, op, 1),
    backends=TILELANG_GPU,
    allow_refusal=True,
)
def reduce_dtype(op, dtype, scope, threads):
    """Every operation in every dtype, with the extremum in each position."""
    return reduction((32, 32), dtype, op, 1, scope, threads)


@case(
    params={"op": ["sum", "max"], "shape": [(1, 256), (3, 32), (7, 128), (3, 384), (3, 33)], "axis": [0, 1]},
    variants={"threads": [1, 32, 96, 128]},
    inputs=lambda op, shape: [matrix(shape, "float32", op)],
    reference=lambda a, op, axis: reduced(a, op, axis),
    backends=TILELANG_GPU,
    allow_refusal=True,
)
def reduce_shape(op, shape, axis, threads):
    """Extents and thread counts that are no powers of two, within a warp and across warps.

    TileLang refuses a shape that the threads do not divide, so 3 by 33 compiles for one thread only.
    """
    return reduction(shape, "float32", op, axis, "fragment", threads)


@case(
    params=[{"op": ACCUMULATING, "dtype": ["float32", "float16"]}, {"op": ACCUMULATING + BITWISE, "dtype": ["int32"]}],
    variants={"scope": ["fragment", "shared"]},
    inputs=lambda op, dtype: [
        matrix((8, 64), dtype, op),
        inputs.inout(numerics.convert([1, 50, 7, 0, 30, 2, 100, 5], dtype)),
    ],
    reference=lambda a, start, op: reduced(a, op, 1, start),
    backends=TILELANG_GPU,
    allow_refusal=True,
)
def reduce_into(op, dtype, scope):
    """With clear=False the old value counts once, however many threads hold a copy of it."""
    return reduction((8, 64), dtype, op, 1, scope, clear=False)


@case(
    params={"op": ["sum", "max"], "dtype": ["float32", "float16"]},
    variants={"batch": [1, 2, 4], "threads": [64, 256]},
    inputs=lambda op, dtype: [matrix((16, 256), dtype, op)],
    reference=lambda a, op: reduced(a, op, 1),
    backends=TILELANG_GPU,
    allow_refusal=True,
)
def reduce_batched(op, dtype, batch, threads):
    """Several rows through one exchange."""
    return reduction((16, 256), dtype, op, 1, "fragment", threads, batch=batch)


def with_nans(dtype):
    values = numerics.widen(matrix((32, 32), dtype, "max"))
    values[np.arange(0, 32, 2), np.arange(0, 32, 2)[::-1] + np.arange(16) % 2] = np.nan
    return [numerics.convert(values, dtype)]


@case(
    params={"op": ["max", "min"], "dtype": ["float16", "bfloat16", "float32"], "propagate": [False, True]},
    inputs=with_nans,
    reference=lambda a, op, propagate: getattr(np, op if propagate else f"nan{op}")(numerics.widen(a), 1),
    backends=TILELANG_GPU,
    # TileLang documents nan_propagate for the half types only.
    when=lambda dtype, propagate: dtype != "float32" or not propagate,
    allow_refusal=True,
)
def reduce_nan(op, dtype, propagate):
    """A NaN is skipped, or with nan_propagate wins, wherever it stands."""
    return reduction((32, 32), dtype, op, nan_propagate=propagate)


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


@case(
    params={"op": ["sum", "max"], "shape": [(4, 8, 32), (2, 64, 4), (16, 4, 2)], "axis": [0, 1, -1]},
    variants={"threads": [32, 128]},
    inputs=lambda op, shape: [matrix((shape[0] * shape[1], shape[2]), "float32", op).reshape(shape)],
    reference=lambda a, op, axis: reduced(a, op, axis),
    backends=TILELANG_GPU,
    allow_refusal=True,
)
def reduce_rank_three(op, shape, axis, threads):
    """The reduced axis has others on both sides, so its threads lie apart."""
    import tilelang.language as T

    rest = tuple(np.delete(shape, axis).tolist())

    @T.prim_func
    def main(A: T.Tensor(shape, "float32"), C: T.Tensor(rest, "float32")):
        with T.Kernel(1, threads=threads):
            source = T.alloc_fragment(shape, "float32")
            result = T.alloc_fragment(rest, "float32")
            T.copy(A, source)
            getattr(T, f"reduce_{op}")(source, result, dim=axis)
            T.copy(result, C)

    return main


def extremes(dtype):
    form = numerics.format_of(dtype)
    ends = [form.min, form.max, -np.inf, np.inf] if form.is_float else [form.min, form.max] * 2
    return [np.stack([numerics.convert(np.full(64, each), dtype) for each in ends])]


@case(
    params={"op": ["max", "min"], "dtype": [*REAL, *WHOLE, "uint8", "uint64"]},
    inputs=extremes,
    reference=lambda a: a[:, 0],
    backends=TILELANG_GPU,
    allow_refusal=True,
)
def reduce_extremes(op, dtype):
    """Rows that hold only an end of their type's range show a wrong starting value."""
    return reduction((4, 64), dtype, op)


@case(
    params={
        "op": ["sum", "max", "absmax"],
        "types": [("float16", "float32"), ("bfloat16", "float32"), ("int8", "int32"), ("int32", "int64")],
    },
    variants={"scope": ["fragment", "shared"]},
    inputs=lambda types: [inputs.integers((8, 256), types[0], 0, 2**30 if types[0] == "int32" else 127)],
    reference=lambda a, op, types: reduced(numerics.convert(a, types[1]), op, 1),
    backends=TILELANG_GPU,
    allow_refusal=True,
)
def reduce_wider(op, types, scope):
    """A sum that only the result's type can hold."""
    import tilelang.language as T

    @T.prim_func
    def main(A: T.Tensor((8, 256), types[0]), C: T.Tensor((8,), types[1])):
        with T.Kernel(1, threads=128):
            source = getattr(T, f"alloc_{scope}")((8, 256), types[0])
            result = getattr(T, f"alloc_{scope}")((8,), types[1])
            T.copy(A, source)
            getattr(T, f"reduce_{op}")(source, result, dim=1)
            T.copy(result, C)

    return main


@case(
    params={"op": ["sum", "max", "min"], "dtype": ["float32", "int32"], "shape": [(4, 128), (8, 8), (2, 384)]},
    variants={"threads": [32, 128]},
    inputs=lambda op, dtype, shape: [matrix(shape, dtype, op)],
    reference=lambda a, op: reduced(a, op, 1),
    backends=TILELANG_GPU,
    allow_refusal=True,
)
def reducer(op, dtype, shape, threads):
    """Each contribution counts once, also where there are more threads than elements."""
    import tilelang.language as T

    combine = {"sum": lambda a, b: a + b, "max": T.max, "min": T.min}[op]

    @T.prim_func
    def main(A: T.Tensor(shape, dtype), C: T.Tensor(shape[:1], dtype)):
        with T.Kernel(1, threads=threads):
            source = T.alloc_fragment(shape, dtype)
            total = T.alloc_reducer(shape[:1], dtype, op=op, replication="all")
            T.copy(A, source)
            T.fill(total, {"sum": 0, "max": -999, "min": 999}[op])
            for i, j in T.Parallel(*shape):
                total[i] = combine(total[i], source[i, j])
            T.finalize_reducer(total)
            T.copy(total, C)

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
