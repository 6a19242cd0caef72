"""Values that an old TileLang got wrong. Each names the last release that did."""

from _sequential import sequential


@sequential(backends=["tilelang-cutedsl"], low=128, high=255)
def unsigned_loads_stay_unsigned():
    """0.1.15, issue 2974."""
    import tilelang.language as T

    @T.prim_func
    def main(A: T.Tensor((32,), "uint8"), C: T.Tensor((32,), "int32")):
        with T.Kernel(1, threads=32):
            tx = T.get_thread_binding()
            C[tx] = T.cast(A[tx], "int32")

    return main


@sequential(backends=["tilelang-cutedsl"], low=-99, high=-1)
def truncdiv_rounds_toward_zero():
    """0.1.15, issue 2973."""
    import tilelang.language as T

    @T.prim_func
    def main(A: T.Tensor((32,), "int32"), C: T.Tensor((32,), "int32")):
        with T.Kernel(1, threads=32):
            tx = T.get_thread_binding()
            C[tx] = T.truncdiv(A[tx], 3)

    return main


@sequential(backends=["tilelang-c"])
def a_guard_is_read_again_after_its_body():
    """0.1.12, issue 2744."""
    import tilelang.language as T

    @T.prim_func
    def main(C: T.Tensor((2,), "int32")):
        with T.Kernel(1, threads=1):
            if C[0] > 0:
                C[0] = 0
            if C[0] > 0:
                C[1] = 100

    return main


@sequential(backends=["tilelang-c"], low=300, high=400)
def float16_gemm_multiplies_in_its_sum_type():
    """0.1.14, issue 2917."""
    import tilelang.language as T

    @T.prim_func
    def main(A: T.Tensor((4, 4), "float16"), B: T.Tensor((4, 4), "float16"), C: T.Tensor((4, 4), "float32")):
        with T.Kernel(1, threads=1):
            a = T.alloc_local((4, 4), "float16")
            b = T.alloc_local((4, 4), "float16")
            c = T.alloc_local((4, 4), "float32")
            T.copy(A, a)
            T.copy(B, b)
            T.gemm(a, b, c, clear_accum=True)
            T.copy(c, C)

    return main


@sequential(low=2**33, high=2**34)
def warp_sum_keeps_64_bits():
    """0.1.12, issue 2754."""
    import tilelang.language as T

    @T.prim_func
    def main(A: T.Tensor((32,), "int64"), C: T.Tensor((32,), "int64")):
        with T.Kernel(1, threads=32):
            tx = T.get_thread_binding()
            C[tx] = T.warp_reduce_sum(A[tx])

    return main


@sequential()
def a_remainder_index_is_not_vectorized():
    """0.1.13, issue 2955."""
    import tilelang.language as T

    @T.prim_func
    def main(A: T.Tensor((7,), "float32"), C: T.Tensor((16, 64), "float32")):
        with T.Kernel(1, threads=128):
            for i, j in T.Parallel(16, 64):
                C[i, j] = A[j % 7]

    return main


@sequential()
def a_fragment_is_not_read_across_threads():
    """0.1.13, issue 2948. Later ones refuse it."""
    import tilelang.language as T

    @T.prim_func
    def main(A: T.Tensor((128,), "int32"), C: T.Tensor((128,), "int32")):
        with T.Kernel(1, threads=128):
            held = T.alloc_fragment((128,), "int32")
            T.copy(A, held)
            for i in T.Parallel(128):
                C[i] = held[(i + 1) % 128]

    return main


@sequential()
def atomic_max_converts_its_operand():
    """0.1.12, issue 2758."""
    import tilelang.language as T

    @T.prim_func
    def main(A: T.Tensor((32,), "float32"), C: T.Tensor((32,), "float16")):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(32):
                T.atomic_max(C[i], A[i])

    return main


@sequential()
def atomics_on_one_element_are_not_vectorized():
    """0.1.14."""
    import tilelang.language as T

    @T.prim_func
    def main(C: T.Tensor((8,), "float32")):
        with T.Kernel(1, threads=32):
            for i, _j, _h in T.Parallel(2, 8, 8):
                T.atomic_add(C[i], -1.0)

    return main


@sequential()
def a_scan_runs_in_the_second_warp_group():
    """0.1.15."""
    import tilelang.language as T

    @T.prim_func
    def main(A: T.Tensor((2, 2), "float32"), C: T.Tensor((2, 2), "float32")):
        with T.Kernel(1, threads=256):
            held = T.alloc_fragment((2, 2), "float32")
            with T.ws(1):
                T.copy(A, held)
                T.cumsum(held, dim=1)
                T.copy(held, C)

    return main


@sequential()
def an_atomic_adds_one_value_to_each_lane():
    """0.1.13."""
    import tilelang.language as T

    @T.prim_func
    def main(C: T.Tensor((8, 8), "float16")):
        with T.Kernel(1, threads=32):
            for i, j in T.Parallel(8, 8):
                T.atomic_add(C[i, j], T.cast(i, "float16"))

    return main
