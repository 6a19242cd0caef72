"""How kernels are launched: host code, launch attributes, limits, and the ways in which outputs come back.

Run it with and without --golden-native: both must give the recorded bits. The cases named `launcher_*` ask for
something that no launch plan holds, on one backend at least, and then go through the toolchain's own launcher.
"""

import numpy as np
from _elementwise import TILELANG_GPU

from harness import bind, case, fault, inputs

SIZE = 256
# What a block may have, in KiB.
SHARED = {"sm_80": 163, "sm_89": 99, "sm_90": 227}


def ramp():
    return [np.arange(3, 3 * SIZE + 3, 3, dtype=np.int32)]


def vector():
    import tilelang.language as T

    return T.Tensor((SIZE,), "int32")


def reverse_through(static_words, dynamic_words):
    """It uses the last word of each kind of shared memory."""
    import tilelang.language as T

    @T.prim_func
    def main(A: vector(), C: vector()):
        with T.Kernel(1, threads=SIZE):
            i = T.get_thread_binding()
            fixed = T.alloc_shared((static_words,), "int32", scope="shared")
            sized = T.alloc_shared((dynamic_words,), "int32")
            fixed[static_words - 1 - i] = A[i]
            T.sync_threads()
            sized[dynamic_words - 1 - i] = fixed[static_words - SIZE + i]
            T.sync_threads()
            C[SIZE - 1 - i] = sized[dynamic_words - SIZE + i]

    return main


@case(
    variants={"kib": {"small": (1, 1), "sum_over_48": (40, 12), "dynamic_over_48": (1, 64)}},
    inputs=ramp,
    reference=lambda a: a[::-1],
    backends=["tilelang-cuda"],
)
def static_and_dynamic_shared(kib):
    """Past 48 KiB of both kinds together, a launch must opt in."""
    return reverse_through(256 * kib[0], 256 * kib[1])


@case(inputs=ramp, reference=lambda a: a[::-1], backends=["tilelang-cuda"], archs=["sm_80+"])
def all_shared_memory(arch):
    return reverse_through(256, 256 * (SHARED.get(arch, 99) - 1))


@case(
    params={
        "extents": {
            "most_threads": ((1, 1, 1), (1024, 1, 1)),
            "block_3d": ((2, 3, 2), (8, 4, 2)),
            "tallest_grid": ((1, 65535, 1), (1, 1, 1)),
        }
    },
    inputs=lambda: [np.int32([5])],
    reference=lambda a, extents: np.arange(np.prod(extents), dtype=np.int32) + a,
    backends=TILELANG_GPU,
)
def launch_extents(extents):
    """Each thread stores its own number."""
    import tilelang.language as T

    (gx, gy, gz), (tx, ty, tz) = extents

    @T.prim_func
    def main(A: T.Tensor((1,), "int32"), C: T.Tensor((int(np.prod(extents)),), "int32")):
        with T.Kernel(gx, gy, gz, threads=(tx, ty, tz)) as (x, y, z):
            thread = (T.get_thread_binding(2) * ty + T.get_thread_binding(1)) * tx + T.get_thread_binding(0)
            number = ((z * gy + y) * gx + x) * (tx * ty * tz) + thread
            C[number] = number + A[0]

    return main


@case(inputs=ramp, reference=lambda a: (a - 1, a + 1), variants={"order": ["as_declared", "counted_back"]})
def returned_outputs(order):
    """With out_idx the launcher allocates the outputs, which on CUDA is another host ABI."""
    import tilelang
    import tilelang.language as T

    @tilelang.jit(out_idx=[0, 2] if order == "as_declared" else [-1, -3])
    def neighbours():
        n = T.dynamic("n")

        @T.prim_func
        def main(Below: T.Tensor((n,), "int32"), A: T.Tensor((n,), "int32"), Above: T.Tensor((n,), "int32")):
            with T.Kernel(n, threads=1) as i:
                Below[i] = A[i] - 1
                Above[i] = A[i] + 1

        return main

    return bind(neighbours)


@case(inputs=ramp, reference=lambda a: np.repeat(a, 2), backends=["tilelang-cuda"])
def computed_output_shape():
    import tilelang
    import tilelang.language as T

    @tilelang.jit(out_idx=[1])
    def repeat():
        n = T.dynamic("n")

        @T.prim_func
        def main(A: T.Tensor((n,), "int32"), C: T.Tensor((2 * n,), "int32")):
            with T.Kernel(2 * n, threads=1) as i:
                C[i] = A[i // 2]

        return main

    return bind(repeat)


def square():
    return np.arange(48, dtype=np.int32).reshape(6, 8)


@case(
    dsl="torch",
    params={
        "view": {
            "transposed": lambda: square().T,
            "stepped": lambda: square()[:, ::2],
            "broadcast": lambda: np.broadcast_to(square()[1], (6, 8)),
        }
    },
    inputs=lambda view: [view()],
    reference=lambda a: a + 100 * (a.strides[0] // 4) + 10_000 * (a.strides[1] // 4),
)
def strides_arrive():
    """The result holds the strides that the kernel was given."""
    return lambda a: a + 100 * a.stride(0) + 10_000 * a.stride(1)


@strides_arrive.kernel("cute")
def _():
    from cutlass import cute

    @cute.kernel
    def kernel(a: cute.Tensor, c: cute.Tensor):
        place = (cute.arch.block_idx()[0], cute.arch.thread_idx()[0])
        c[place] = a[place] + 100 * a.stride[0] + 10_000 * a.stride[1]

    @cute.jit
    def launch(a: cute.Tensor, c: cute.Tensor):
        kernel(a, c).launch(grid=(a.shape[0], 1, 1), block=(a.shape[1], 1, 1))

    return launch


@case(inputs=lambda: [inputs.inout(*ramp())], reference=lambda a: 8 * a, backends=TILELANG_GPU)
def launcher_host_loop():
    import tilelang.language as T

    @T.prim_func
    def main(A: vector()):
        for _ in T.serial(3):
            with T.Kernel(1, threads=SIZE):
                A[T.get_thread_binding()] *= 2

    return main


@case(
    params={"limit": [0, 9]},
    inputs=lambda limit: [inputs.inout(*ramp()), limit],
    reference=lambda a, limit_: a + (limit_ > 4),
    backends=TILELANG_GPU,
)
def launcher_host_branch():
    import tilelang.language as T

    @T.prim_func
    def main(A: vector(), limit: T.int32):
        if limit > 4:
            with T.Kernel(1, threads=SIZE):
                A[T.get_thread_binding()] += 1

    return main


ONCE = {"reason": "the launcher runs each launch once, whatever loop or branch is around it"}
fault(launcher_host_loop, **ONCE, backends="tilelang-cutedsl", gives=lambda a: 2 * a)
fault(launcher_host_branch, **ONCE, backends="tilelang-cutedsl", params={"limit": 0}, gives=lambda a, _: a + 1)


@case(inputs=ramp, reference=lambda a: (2 * a, np.roll(2 * a, 64)), backends=TILELANG_GPU)
def launcher_cooperative():
    """Each block reads what another wrote before the grid's barrier."""
    import tilelang.language as T

    @T.prim_func
    def main(A: vector(), Doubled: vector(), Rolled: vector()):
        with T.Kernel(4, threads=64) as block:
            i = block * 64 + T.get_thread_binding()
            Doubled[i] = 2 * A[i]
            T.sync_grid()
            Rolled[i] = Doubled[(i + SIZE - 64) % SIZE]

    return main


@case(inputs=ramp, reference=lambda a: (a + 1, a[::-1] + 1), backends=TILELANG_GPU, archs=["sm_90+"])
def launcher_dependent():
    """Programmatic dependent launch: the second kernel may start early, and waits for the first."""
    import tilelang.language as T

    @T.prim_func
    def main(A: vector(), B: vector(), C: vector()):
        with T.Kernel(1, threads=SIZE):
            T.pdl_trigger()
            B[T.get_thread_binding()] = A[T.get_thread_binding()] + 1
        with T.Kernel(1, threads=SIZE):
            T.pdl_sync()
            C[T.get_thread_binding()] = B[SIZE - 1 - T.get_thread_binding()]

    return main


@case(inputs=ramp, reference=lambda a: a + np.arange(SIZE) // 64 % 2, backends=["tilelang-cuda"], archs=["sm_90+"])
def launcher_cluster():
    import tilelang.language as T

    @T.prim_func
    def main(A: vector(), C: vector()):
        with T.ClusterKernel(4, threads=64, cluster_dims=2) as block:
            i = block * 64 + T.get_thread_binding()
            C[i] = A[i] + T.block_rank_in_cluster()

    return main


@case(
    params={"launcher": ["nvrtc", "cython"]},
    inputs=ramp,
    reference=lambda a, launcher: a + (launcher == "nvrtc"),
    backends=["tilelang-cuda"],
)
def launcher_of_choice(launcher):
    """The result says which compiler built the kernel."""
    import tilelang
    import tilelang.language as T

    source = """
    #ifdef __CUDACC_RTC__
    __device__ int is_nvrtc() { return 1; }
    #else
    __device__ int is_nvrtc() { return 0; }
    #endif
    """

    @tilelang.jit(out_idx=[1], execution_backend=launcher)
    def tell():
        @T.prim_func
        def main(A: vector(), C: vector()):
            with T.Kernel(1, threads=SIZE):
                T.import_source(source)
                C[T.get_thread_binding()] = A[T.get_thread_binding()] + T.call_extern("int32", "is_nvrtc")

        return main

    return bind(tell)
