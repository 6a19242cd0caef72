"""Kernels whose records were made on an H100."""

from harness import bind, case, inputs, numerics, tolerance, torch_reference

GPU = ["tilelang-cuda"]


def matrices(dtype, limit):
    return [
        inputs.integers((256, 512), dtype, -limit, limit),
        inputs.integers((128, 512), dtype, -limit, limit, seed=1),
    ]


def times_transpose(a, b):
    return numerics.widen(a) @ numerics.widen(b).T


@case(
    params={"dtype": ["float16", "float8_e4m3fn"]},
    variants={"stages": [1, 3]},
    inputs=lambda dtype: matrices(dtype, 2),
    reference=times_transpose,
    backends=GPU,
    when=lambda dtype, arch: dtype == "float16" or arch != "sm_80",
)
def pipelined_gemm(dtype, stages):
    """A lazy @tilelang.jit kernel with out_idx. On Hopper it loads through TMA."""
    import tilelang
    import tilelang.language as T

    @tilelang.jit(out_idx=[-1])
    def gemm(m, n, k, tile=128, depth=64):
        @T.prim_func
        def main(A: T.Tensor((m, k), dtype), B: T.Tensor((n, k), dtype), C: T.Tensor((m, n), "float32")):
            with T.Kernel(n // tile, m // tile, threads=128) as (x, y):
                a = T.alloc_shared((tile, depth), dtype)
                b = T.alloc_shared((tile, depth), dtype)
                c = T.alloc_fragment((tile, tile), "float32")
                T.clear(c)
                for step in T.Pipelined(k // depth, num_stages=stages):
                    T.copy(A[y * tile, step * depth], a)
                    T.copy(B[x * tile, step * depth], b)
                    T.gemm(a, b, c, transpose_B=True)
                T.copy(c, C[y * tile, x * tile])

        return main

    return bind(gemm, 256, 128, 512)


def attention(q, k, v):
    import torch

    return torch.nn.functional.scaled_dot_product_attention(q.double(), k.double(), v.double(), is_causal=True)


@case(
    inputs=lambda: [inputs.normal((2, 128, 64), "float16", seed=seed) for seed in range(3)],
    reference=torch_reference(attention),
    tolerance=tolerance(rel=4e-3, abs=2e-3),
    backends=GPU,
)
def flash_attention():
    """Pass configs on the kernel, and a torch reference with a tolerance."""
    import tilelang
    import tilelang.language as T

    @tilelang.jit(out_idx=[3], pass_configs={"tl.enable_fast_math": True})
    def causal_attention(heads, length, width, tile=64):
        shape, scale = (heads, length, width), width**-0.5 * 1.4426950408889634

        @T.prim_func
        def main(
            Q: T.Tensor(shape, "float16"),
            K: T.Tensor(shape, "float16"),
            V: T.Tensor(shape, "float16"),
            Out: T.Tensor(shape, "float16"),
        ):
            with T.Kernel(length // tile, heads, threads=128) as (row, head):
                q = T.alloc_shared((tile, width), "float16")
                k = T.alloc_shared((tile, width), "float16")
                v = T.alloc_shared((tile, width), "float16")
                scores = T.alloc_fragment((tile, tile), "float32")
                weights = T.alloc_fragment((tile, tile), "float16")
                total = T.alloc_fragment((tile, width), "float32")
                peak = T.alloc_fragment((tile,), "float32")
                fade = T.alloc_fragment((tile,), "float32")
                part = T.alloc_fragment((tile,), "float32")
                mass = T.alloc_fragment((tile,), "float32")
                T.copy(Q[head, row * tile : (row + 1) * tile, :], q)
                T.clear(total)
                T.clear(mass)
                T.fill(peak, -T.infinity("float32"))
                for step in T.Pipelined(row + 1, num_stages=2):
                    T.copy(K[head, step * tile : (step + 1) * tile, :], k)
                    for i, j in T.Parallel(tile, tile):
                        scores[i, j] = T.if_then_else(row * tile + i >= step * tile + j, 0, -T.infinity("float32"))
                    T.gemm(q, k, scores, transpose_B=True, policy=T.GemmWarpPolicy.FullRow)
                    T.copy(peak, fade)
                    T.reduce_max(scores, peak, dim=1, clear=False)
                    for i in T.Parallel(tile):
                        fade[i] = T.exp2((fade[i] - peak[i]) * scale)
                    for i, j in T.Parallel(tile, tile):
                        scores[i, j] = T.exp2((scores[i, j] - peak[i]) * scale)
                    T.reduce_sum(scores, part, dim=1)
                    for i in T.Parallel(tile):
                        mass[i] = mass[i] * fade[i] + part[i]
                    for i, j in T.Parallel(tile, width):
                        total[i, j] *= fade[i]
                    T.copy(scores, weights)
                    T.copy(V[head, step * tile : (step + 1) * tile, :], v)
                    T.gemm(weights, v, total, policy=T.GemmWarpPolicy.FullRow)
                for i, j in T.Parallel(tile, width):
                    total[i, j] /= mass[i]
                T.copy(total, Out[head, row * tile : (row + 1) * tile, :])

        return main

    return bind(causal_attention, 2, 128, 64)


@case(inputs=lambda: [inputs.integers((8, 64), "float32", -9, 9)], reference=lambda x: x - x.sum(0), backends=GPU)
def centre_columns():
    """Two kernels in one function, with a scratch buffer between them."""
    import tilelang.language as T

    @T.prim_func
    def main(X: T.Tensor((8, 64), "float32"), Y: T.Tensor((8, 64), "float32")):
        sums = T.alloc_global((64,), "float32")
        with T.Kernel(1, threads=64):
            for j in T.Parallel(64):
                sums[j] = X[0, j]
                for i in T.serial(1, 8):
                    sums[j] += X[i, j]
        with T.Kernel(8, threads=64) as row:
            for j in T.Parallel(64):
                Y[row, j] = X[row, j] - sums[j]

    return main


@case(
    dsl="cute",
    inputs=lambda: [
        2.0,
        inputs.integers((4, 96), "float32", -99, 99),
        inputs.inout(inputs.integers((4, 96), "float32", -9, 9, seed=1)),
    ],
    reference=lambda alpha, x, y: alpha * x + y,
)
def cute_axpy():
    """A CuTe DSL kernel with its own launcher, a scalar and a stream."""
    import cutlass
    from cuda.bindings.driver import CUstream
    from cutlass import cute

    @cute.kernel
    def kernel(alpha: cutlass.Float32, x: cute.Tensor, y: cute.Tensor):
        place = (cute.arch.block_idx()[0], cute.arch.thread_idx()[0])
        y[place] = alpha * x[place] + y[place]

    @cute.jit
    def axpy(alpha: cutlass.Float32, x: cute.Tensor, y: cute.Tensor, stream: CUstream):
        kernel(alpha, x, y).launch(grid=(x.shape[0], 1, 1), block=(x.shape[1], 1, 1), stream=stream)

    return axpy
