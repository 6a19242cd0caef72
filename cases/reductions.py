"""Reductions of a buffer along an axis, and reducers."""

import functools

import numpy as np
from _elementwise import TILELANG_GPU
from _reducing import ACCUMULATING, BITWISE, NUMERIC, REAL, WHOLE, matrix, reduced
from _tiles import allocator, also_on_c

from harness import case, inputs, numerics


def reduction(backend, shape, dtype, op, axis=1, scope="fragment", threads=128, **options):
    import tilelang.language as T

    allocate = allocator(scope, backend)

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
    allow_refusal=True,
    **also_on_c(scope="shared"),
)
def reduce_dtype(op, dtype, scope, threads, backend):
    """Every operation in every dtype, with the extremum in each position."""
    return reduction(backend, (32, 32), dtype, op, 1, scope, threads)


@case(
    params={"op": ["sum", "max"], "shape": [(1, 256), (3, 32), (7, 128), (3, 384), (3, 33)], "axis": [0, 1]},
    variants={"threads": [1, 32, 96, 128]},
    inputs=lambda op, shape: [matrix(shape, "float32", op)],
    reference=lambda a, op, axis: reduced(a, op, axis),
    allow_refusal=True,
    **also_on_c(threads=1),
)
def reduce_shape(op, shape, axis, threads, backend):
    """Extents and thread counts that are no powers of two, within a warp and across warps.

    TileLang refuses a shape that the threads do not divide, so 3 by 33 compiles for one thread only.
    """
    return reduction(backend, shape, "float32", op, axis, "fragment", threads)


@case(
    params=[{"op": ACCUMULATING, "dtype": ["float32", "float16"]}, {"op": ACCUMULATING + BITWISE, "dtype": ["int32"]}],
    variants={"scope": ["fragment", "shared"]},
    inputs=lambda op, dtype: [
        matrix((8, 64), dtype, op),
        inputs.inout(numerics.convert([1, 50, 7, 0, 30, 2, 100, 5], dtype)),
    ],
    reference=lambda a, start, op: reduced(a, op, 1, start),
    allow_refusal=True,
    **also_on_c(scope="shared"),
)
def reduce_into(op, dtype, scope, backend):
    """With clear=False the old value counts once, however many threads hold a copy of it."""
    return reduction(backend, (8, 64), dtype, op, 1, scope, clear=False)


@case(
    params={"op": ["sum", "max"], "dtype": ["float32", "float16"]},
    variants={"batch": [1, 2, 4], "threads": [64, 256]},
    inputs=lambda op, dtype: [matrix((16, 256), dtype, op)],
    reference=lambda a, op: reduced(a, op, 1),
    allow_refusal=True,
    **also_on_c(batch=1, threads=64),
)
def reduce_batched(op, dtype, batch, threads, backend):
    """Several rows through one exchange."""
    return reduction(backend, (16, 256), dtype, op, 1, "fragment", threads, batch=batch)


def with_nans(dtype):
    values = numerics.widen(matrix((32, 32), dtype, "max"))
    values[np.arange(0, 32, 2), np.arange(0, 32, 2)[::-1] + np.arange(16) % 2] = np.nan
    return [numerics.convert(values, dtype)]


def extremum(a, op, propagate, nan="ignore"):
    if nan == "second":
        wins = np.greater if op == "max" else np.less
        return functools.reduce(lambda best, each: np.where(wins(best, each), best, each), a.T)
    return getattr(np, op if propagate else f"nan{op}")(numerics.widen(a), 1)


@case(
    params={"op": ["max", "min"], "dtype": ["float16", "bfloat16", "float32"], "propagate": [False, True]},
    inputs=with_nans,
    reference=extremum,
    allow_refusal=True,
    # TileLang documents nan_propagate for the half types only.
    **also_on_c(lambda dtype, propagate: dtype != "float32" or not propagate, propagate=False),
)
def reduce_nan(op, dtype, propagate, backend):
    """A NaN is skipped, or with nan_propagate wins, wherever it stands."""
    return reduction(backend, (32, 32), dtype, op, nan_propagate=propagate)


@case(
    params={"op": ["sum", "max"], "shape": [(4, 8, 32), (2, 64, 4), (16, 4, 2)], "axis": [0, 1, -1]},
    variants={"threads": [32, 128]},
    inputs=lambda op, shape: [matrix((shape[0] * shape[1], shape[2]), "float32", op).reshape(shape)],
    reference=lambda a, op, axis: reduced(a, op, axis),
    allow_refusal=True,
    **also_on_c(threads=32),
)
def reduce_rank_three(op, shape, axis, threads, backend):
    """The reduced axis has others on both sides, so its threads lie apart."""
    import tilelang.language as T

    rest = tuple(np.delete(shape, axis).tolist())

    @T.prim_func
    def main(A: T.Tensor(shape, "float32"), C: T.Tensor(rest, "float32")):
        with T.Kernel(1, threads=threads):
            source = allocator("fragment", backend)(shape, "float32")
            result = allocator("fragment", backend)(rest, "float32")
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
    allow_refusal=True,
    **also_on_c(),
)
def reduce_extremes(op, dtype, backend):
    """Rows that hold only an end of their type's range show a wrong starting value."""
    return reduction(backend, (4, 64), dtype, op)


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
