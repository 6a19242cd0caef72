"""GEMM. Operands are whole numbers, so every sum is exact and every tiling gives the same bits."""

import numpy as np
from _elementwise import TILELANG_GPU
from _tiles import allocator, also_on_c

from harness import case, inputs, numerics

# Products go beyond the input type's range or precision, so a narrow product or accumulator shows.
LIMITS = {
    "float16": 300,
    "bfloat16": 200,
    "float32": 300,
    "float64": 2**20,
    "int8": 127,
    "float8_e4m3fn": 4,
    "float8_e5m2": 4,
}
ACCUMULATORS = {"int8": "int32", "float64": "float64"}


def operands(shape=(64, 64, 64), dtype="float16"):
    m, n, k = shape
    limit = LIMITS[dtype]
    a, b = inputs.integers((m, k), dtype, -limit, limit), inputs.integers((k, n), dtype, -limit, limit, seed=1)
    return [a, b, inputs.inout(inputs.integers((m, n), ACCUMULATORS.get(dtype, "float32"), -9, 9, seed=2))]


def product(a, b, c, transposed="none", clear=False):
    a, b = (numerics.widen(each.T if name in transposed else each) for each, name in ((a, "A"), (b, "B")))
    return a @ b + (0 if clear else numerics.widen(c))


def gemm(inputs, backend, scopes="shared_shared", transposed="none", clear=False, policy="Square", threads=128):
    import tilelang.language as T

    A, B, C = (T.Tensor(each.shape, each.dtype.name) for each in inputs)
    first, second = (allocator(scope, backend) for scope in scopes.split("_"))

    @T.prim_func
    def main(A: A, B: B, C: C):
        with T.Kernel(1, threads=threads):
            a = first(A.shape, A.dtype)
            b = second(B.shape, B.dtype)
            c = allocator("fragment", backend)(C.shape, C.dtype)
            T.copy(A, a)
            T.copy(B, b)
            T.copy(C, c)
            T.gemm(a, b, c, "A" in transposed, "B" in transposed, getattr(T.GemmWarpPolicy, policy), clear_accum=clear)
            T.copy(c, C)

    return main


@case(
    params={"transposed": ["none", "A", "B", "AB"], "clear": [False, True]},
    variants={"scopes": ["shared_shared", "fragment_shared", "shared_fragment", "fragment_fragment"]},
    inputs=lambda: operands((32, 32, 32)),
    reference=product,
    allow_refusal=True,
    **also_on_c(scopes="shared_shared"),
)
def gemm_scopes(inputs, transposed, clear, scopes, backend):
    """Each operand in shared memory or registers, transposed or not, onto a dirty accumulator."""
    return gemm(inputs, backend, scopes, transposed, clear)


@case(
    params={"dtype": list(LIMITS), "transposed": ["none", "B"]},
    variants={"scopes": ["shared_shared", "fragment_shared"]},
    inputs=lambda dtype: operands(dtype=dtype),
    reference=product,
    allow_refusal=True,
    **also_on_c(scopes="shared_shared"),
)
def gemm_dtypes(inputs, transposed, scopes, backend):
    """Each input type, on a tile large enough for Hopper's warpgroup instructions."""
    return gemm(inputs, backend, scopes, transposed)


@case(
    params={"shape": [(64, 64, 32), (128, 32, 16), (48, 32, 48), (64, 24, 16), (16, 96, 32)]},
    variants=[
        {"policy": ["Square", "FullRow", "FullCol"], "threads": [128]},
        {"policy": ["Square"], "threads": [32, 256]},
    ],
    inputs=lambda shape: operands(shape),
    reference=product,
    allow_refusal=True,
    **also_on_c(policy="Square", threads=128),
)
def gemm_tiles(inputs, policy, threads, backend):
    """Tiles that the warps divide unevenly, under each warp policy."""
    return gemm(inputs, backend, policy=policy, threads=threads)


@case(
    params={"dtype": ["float16", "int8"], "transposed": ["none", "B"], "along": ["k", "m", "n", "stack"]},
    variants={"threads": [32, 128]},
    inputs=lambda dtype, transposed: operands((128, 128, 128), dtype),
    reference=lambda a, b, c, transposed: product(a, b, c, transposed),
    allow_refusal=True,
    # One warp's unrolled tile is slow to compile, and before Hopper 128 threads use the same instructions.
    **also_on_c(lambda along, threads: threads == 128 or along == "k", threads=128),
)
def gemm_slices(inputs, dtype, transposed, along, threads, backend):
    """Operands that are halves of a shared buffer start inside it, and keep its pitch and swizzle."""
    import tilelang.language as T

    A, B, C = (T.Tensor(each.shape, each.dtype.name) for each in inputs)

    def parts(half):
        m, n, k = (np.s_[half * 64 : half * 64 + 64] if along == axis else np.s_[0:128] for axis in "mnk")
        return (m, k), (n, k) if transposed == "B" else (k, n), (m, n)

    @T.macro
    def step(a, b, C, half):
        c = allocator("fragment", backend)((64 if along == "m" else 128, 64 if along == "n" else 128), C.dtype)
        T.copy(C[parts(half)[2]], c)
        T.gemm(a[1, :, :] if along == "stack" else a[parts(half)[0]], b[parts(half)[1]], c, False, transposed == "B")
        T.copy(c, C[parts(half)[2]])
        T.sync_threads()

    @T.prim_func
    def main(A: A, B: B, C: C):
        with T.Kernel(1, threads=threads):
            a = allocator("shared", backend)((2, 128, 128) if along == "stack" else (128, 128), dtype)
            b = allocator("shared", backend)((128, 128), dtype)
            T.copy(A, a[1, :, :] if along == "stack" else a)
            T.copy(B, b)
            step(a, b, C, 0)
            if along != "stack":
                step(a, b, C, 1)

    return main


@case(
    params={"shape": [(64, 64, 32), (64, 64, 160), (72, 40, 88)], "clear": ["before", "first_step"]},
    variants={"stages": [0, 2, 3]},
    inputs=lambda shape: operands(shape),
    reference=lambda a, b, c: product(a, b, c, clear=True),
    allow_refusal=True,
    **also_on_c(),
)
def gemm_loop(inputs, shape, clear, stages, backend):
    """The usual loop over K, with fewer steps than stages, ragged edges, and a clear that is decided at run time."""
    import tilelang.language as T

    A, B, C = (T.Tensor(each.shape, each.dtype.name) for each in inputs)

    @T.prim_func
    def main(A: A, B: B, C: C):
        with T.Kernel(T.ceildiv(shape[0], 64), threads=128) as block:
            a = allocator("shared", backend)((64, 32), A.dtype)
            b = allocator("shared", backend)((32, 64), B.dtype)
            c = allocator("fragment", backend)((64, 64), C.dtype)
            T.fill(c, 0 if clear == "before" else 7)
            for k in T.Pipelined(T.ceildiv(shape[2], 32), num_stages=stages):
                T.copy(A[block * 64, k * 32], a)
                T.copy(B[k * 32, 0], b)
                T.gemm(a, b, c, clear_accum=False if clear == "before" else k == 0)
            T.copy(c, C[block * 64, 0])

    return main


EPILOGUES = {
    "through_shared": lambda c, b: c,
    "transposed": lambda c, b: c.T,
    "row_max": lambda c, b: c - c.max(1, keepdims=True),
    "column_sum": lambda c, b: c - c.sum(0),
    "second_gemm": lambda c, b: c @ b,
}


@case(
    params={"then": list(EPILOGUES), "size": [32, 64]},
    variants={"policy": ["FullRow", "FullCol", "Square"]},
    inputs=lambda size: [inputs.integers((size, size), "float16", -4, 4, seed=seed) for seed in (0, 1)],
    reference=lambda a, b, then: EPILOGUES[then](numerics.widen(a) @ numerics.widen(b), numerics.widen(b)),
    backends=TILELANG_GPU,
    allow_refusal=True,
)
def gemm_epilogue(then, size, policy):
    """What follows must know which thread holds which element of the accumulator."""
    import tilelang.language as T

    shape, warps = (size, size), getattr(T.GemmWarpPolicy, policy)

    @T.prim_func
    def main(A: T.Tensor(shape, "float16"), B: T.Tensor(shape, "float16"), C: T.Tensor(shape, "float32")):
        with T.Kernel(1, threads=128):
            a = T.alloc_shared(shape, "float16")
            b = T.alloc_shared(shape, "float16")
            c = T.alloc_fragment(shape, "float32")
            T.copy(A, a)
            T.copy(B, b)
            T.gemm(a, b, c, policy=warps, clear_accum=True)
            if then in ("row_max", "column_sum"):
                line = T.alloc_fragment((size,), "float32")
                (T.reduce_max if then == "row_max" else T.reduce_sum)(c, line, dim=int(then == "row_max"))
                for i, j in T.Parallel(size, size):
                    C[i, j] = c[i, j] - line[i if then == "row_max" else j]
            elif then == "second_gemm":
                narrow = T.alloc_fragment(shape, "float16")
                d = T.alloc_fragment(shape, "float32")
                T.copy(c, narrow)
                T.gemm(narrow, b, d, policy=warps, clear_accum=True)
                T.copy(d, C)
            else:
                staged = T.alloc_shared(shape, "float16")
                T.copy(c, staged)
                for i, j in T.Parallel(size, size):
                    C[i, j] = staged[j, i] if then == "transposed" else staged[i, j]

    return main
