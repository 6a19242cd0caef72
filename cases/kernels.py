"""Production kernels, written as their authors would, to copy from. Each shows another way to hand one over."""

import numpy as np

from harness import bind, case, inputs, numerics, tolerance, torch_reference

GPU = ["tilelang-cuda", "tilelang-cutedsl"]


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
    # Tensor cores take fp8 from sm_89 on.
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


def dequantised(a, packed, scales):
    weights = np.stack([packed & 15, packed >> 4], -1).reshape(len(packed), -1).astype(np.float64) - 8
    return times_transpose(a, weights * numerics.widen(scales)[:, None])


@case(
    inputs=lambda: [
        inputs.integers((64, 256), "float16", -3, 3),
        inputs.integers((64, 128), "uint8", 0, 255, seed=1),
        np.float16([0.5, 1, 2, 4] * 16),
    ],
    reference=dequantised,
    backends=GPU,
)
def int4_gemm():
    """A plain PrimFunc: weights are unpacked and scaled on their way to the tensor cores."""
    import tilelang.language as T

    @T.prim_func
    def main(
        A: T.Tensor((64, 256), "float16"),
        W: T.Tensor((64, 128), "uint8"),
        S: T.Tensor((64,), "float16"),
        C: T.Tensor((64, 64), "float32"),
    ):
        with T.Kernel(1, threads=128):
            a = T.alloc_shared((64, 64), "float16")
            packed = T.alloc_shared((64, 32), "uint8")
            weights = T.alloc_shared((64, 64), "float16")
            c = T.alloc_fragment((64, 64), "float32")
            T.clear(c)
            for step in T.serial(4):
                T.copy(A[0, step * 64], a)
                T.copy(W[0, step * 32], packed)
                for i, j in T.Parallel(64, 64):
                    nibble = T.cast(packed[i, j // 2], "int32") >> j % 2 * 4 & 15
                    weights[i, j] = T.cast(nibble - 8, "float16") * S[i]
                T.gemm(a, weights, c, transpose_B=True)
            T.copy(c, C)

    return main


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


def normalised(x, weight, epsilon):
    wide = numerics.widen(x)
    return wide / np.sqrt((wide**2).mean(1, keepdims=True) + epsilon) * numerics.widen(weight)


@case(
    params={"rows": [1, 9]},
    inputs=lambda rows: [inputs.normal((rows, 320), "float16")[:, :256], inputs.uniform(256, "float16", 0.5, 2), 1e-5],
    reference=normalised,
    tolerance=tolerance(ulps=1),
    backends=GPU,
)
def rms_norm():
    """An eager @tilelang.jit kernel with a dynamic row count, a strided input and a scalar."""
    import tilelang
    import tilelang.language as T

    @tilelang.jit
    def norm(X, Weight, epsilon: T.float32):
        rows, pitch = T.dynamic("rows"), T.dynamic("pitch")
        width = T.const("width")
        X: T.StridedTensor[[rows, width], [pitch, 1], T.float16]
        Weight: T.Tensor[[width], T.float16]
        Y = T.empty((rows, width), T.float16)
        with T.Kernel(rows, threads=64) as row:
            squares = T.alloc_fragment((1, width), "float32")
            total = T.alloc_fragment((1,), "float32")
            for j in T.Parallel(width):
                squares[0, j] = T.cast(X[row, j], "float32") * T.cast(X[row, j], "float32")
            T.reduce_sum(squares, total, dim=1)
            for j in T.Parallel(width):
                Y[row, j] = T.cast(X[row, j], "float32") * T.rsqrt(total[0] / width + epsilon) * Weight[j]
        return Y

    return bind(norm)


def quantised(x):
    scales = np.abs(x).max(1) / np.float32(256)
    return numerics.convert(x / scales[:, None], "float8_e4m3fn"), scales


@case(inputs=lambda: [inputs.normal((16, 128), "float32", 5.0)], reference=quantised, backends=GPU, archs=["sm_89+"])
def block_quantiser():
    """Two outputs: fp8 values, and a scale for each block of 128."""
    import tilelang.language as T

    @T.prim_func
    def main(
        X: T.Tensor((16, 128), "float32"), Y: T.Tensor((16, 128), "float8_e4m3fn"), Scales: T.Tensor((16,), "float32")
    ):
        with T.Kernel(2, threads=128) as block:
            x = T.alloc_fragment((8, 128), "float32")
            scale = T.alloc_fragment((8,), "float32")
            T.copy(X[block * 8, 0], x)
            T.reduce_absmax(x, scale, dim=1)
            for i in T.Parallel(8):
                scale[i] = scale[i] / 256
            for i, j in T.Parallel(8, 128):
                Y[block * 8 + i, j] = T.cast(x[i, j] / scale[i], "float8_e4m3fn")
            T.copy(scale, Scales[block * 8])

    return main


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


@case(inputs=lambda: [np.arange(256, dtype=np.int32)], reference=lambda x: (x + 1)[::-1] + 1)
def host_wrapper():
    """Any callable runs through TileLang's own launcher, and may mix kernels with torch."""
    import tilelang
    import tilelang.language as T

    @tilelang.jit(out_idx=[1])
    def increment(size):
        @T.prim_func
        def main(X: T.Tensor((size,), "int32"), Y: T.Tensor((size,), "int32")):
            with T.Kernel(size, threads=1) as i:
                Y[i] = X[i] + 1

        return main

    return lambda x: increment(len(x))(increment(len(x))(x).flip(0))


@case(
    inputs=lambda: [inputs.normal(4096), inputs.inout(np.zeros(1, np.float32))],
    reference=lambda x, total: numerics.widen(x).sum(keepdims=True),
    tolerance=tolerance(abs=1e-3),
    deterministic=False,
    backends=GPU,
)
def atomic_sum():
    """Float atomics land in any order, so the bits are free and the tolerance judges."""
    import tilelang.language as T

    threads = 128

    @T.prim_func
    def main(X: T.Tensor((4096,), "float32"), Total: T.Tensor((1,), "float32")):
        with T.Kernel(4096 // threads, threads=threads) as block:
            T.atomic_add(Total[0], X[block * threads + T.get_thread_binding()])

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
