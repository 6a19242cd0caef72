"""GEMM. Operands are whole numbers, so every sum is exact and every tiling gives the same bits."""

from _elementwise import TILELANG_GPU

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


def gemm(inputs, scopes="shared_shared", transposed="none", clear=False, policy="Square", threads=128):
    import tilelang.language as T

    A, B, C = (T.Tensor(each.shape, each.dtype.name) for each in inputs)
    first, second = (getattr(T, f"alloc_{scope}") for scope in scopes.split("_"))

    @T.prim_func
    def main(A: A, B: B, C: C):
        with T.Kernel(1, threads=threads):
            a = first(A.shape, A.dtype)
            b = second(B.shape, B.dtype)
            c = T.alloc_fragment(C.shape, C.dtype)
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
    backends=TILELANG_GPU,
    allow_refusal=True,
)
def gemm_scopes(inputs, transposed, clear, scopes):
    """Each operand in shared memory or registers, transposed or not, onto a dirty accumulator."""
    return gemm(inputs, scopes, transposed, clear)


@case(
    params={"dtype": list(LIMITS), "transposed": ["none", "B"]},
    variants={"scopes": ["shared_shared", "fragment_shared"]},
    inputs=lambda dtype: operands(dtype=dtype),
    reference=product,
    backends=TILELANG_GPU,
    allow_refusal=True,
)
def gemm_dtypes(inputs, transposed, scopes):
    """Each input type, on a tile large enough for Hopper's warpgroup instructions."""
    return gemm(inputs, scopes, transposed)


@case(
    params={"shape": [(64, 64, 32), (128, 32, 16), (48, 32, 48), (64, 24, 16), (16, 96, 32)]},
    variants=[
        {"policy": ["Square", "FullRow", "FullCol"], "threads": [128]},
        {"policy": ["Square"], "threads": [32, 256]},
    ],
    inputs=lambda shape: operands(shape),
    reference=product,
    backends=TILELANG_GPU,
    allow_refusal=True,
)
def gemm_tiles(inputs, policy, threads):
    """Tiles that the warps divide unevenly, under each warp policy."""
    return gemm(inputs, policy=policy, threads=threads)
