"""Live faults of Hopper's bulk copies, each in a kernel that `golden fuzz` can recognise."""

from _sequential import BOTH, sequential

from harness import fault


@sequential(BOTH)
def store_to_an_odd_start():
    import tilelang.language as T

    @T.prim_func
    def main(A: T.Tensor((4,), "int32"), C: T.Tensor((5,), "int32")):
        with T.Kernel(1, threads=32):
            tile = T.alloc_shared((4,), "int32")
            T.copy(A, tile)
            T.copy(tile, C[1:5])

    return main


fault(store_to_an_odd_start, "TMA is chosen for a start that is not 16-byte aligned", archs="sm_90+", outcome="crashed")


@sequential(BOTH, turns=2)
def store_from_an_odd_start():
    import tilelang.language as T

    @T.prim_func
    def main(A: T.Tensor((8,), "int32"), turns: T.int32, C: T.Tensor((2, 4), "int32")):
        with T.Kernel(1, threads=32):
            tile = T.alloc_shared((8,), "int32")
            T.copy(A, tile)
            for k in T.serial(turns):
                T.copy(tile[4:8], C[k, 0:4])

    return main


fault(
    store_from_an_odd_start, "TMA is chosen for a shared address that is not aligned", archs="sm_90+", outcome="crashed"
)


@sequential()
def store_of_some_columns():
    import tilelang.language as T

    @T.prim_func
    def main(A: T.Tensor((8, 16), "int32"), C: T.Tensor((8, 8), "int32")):
        with T.Kernel(1, threads=32):
            tile = T.alloc_shared((8, 16), "int32")
            T.copy(A, tile)
            T.copy(tile[:, 8:16], C)

    return main


fault(store_of_some_columns, "a bulk copy ignores the pitch of a part of a shared buffer", archs="sm_90+")


@sequential(BOTH)
def stages_of_an_odd_size():
    import tilelang.language as T

    @T.prim_func
    def main(A: T.Tensor((4, 33, 4), "int32"), C: T.Tensor((33, 16), "int32")):
        with T.Kernel(1, threads=32):
            tile = T.alloc_shared((33, 4), "int32")
            for step in T.Pipelined(4, num_stages=2):
                T.copy(A[step, :, :], tile)
                T.copy(tile, C[:, step * 4 : step * 4 + 4])

    return main


fault(
    stages_of_an_odd_size, "the later stages of a pipeline are not aligned for TMA", archs="sm_90+", outcome="crashed"
)


@sequential(BOTH)
def load_after_bulk_store():
    import tilelang.language as T

    @T.prim_func
    def main(A: T.Tensor((8, 128), "int32"), C: T.Tensor((8, 128), "int32"), C_again: T.Tensor((8, 128), "int32")):
        with T.Kernel(1, threads=32):
            tile = T.alloc_shared((8, 128), "int32")
            held = T.alloc_fragment((8, 128), "int32")
            T.copy(A, tile)
            T.copy(tile, C)
            T.sync_threads()
            T.copy(C, held)
            T.copy(held, C_again)

    return main


fault(
    load_after_bulk_store,
    "a barrier does not wait for a bulk store to reach global memory",
    archs="sm_90+",
    where=lambda a, c, again: (c < 0, again > 0),
    outcome="raced",
)


@sequential()
def swizzled_static_tile():
    """A static tile asks for only 16 bytes of alignment. This and the next are right because it comes first."""
    import tilelang.language as T
    from tilelang.layout import make_swizzled_layout

    @T.prim_func
    def main(
        A: T.Tensor((8, 8), "int32"),
        B: T.Tensor((8, 8), "int32"),
        C: T.Tensor((8, 8), "int32"),
        C_other: T.Tensor((8, 8), "int32"),
    ):
        with T.Kernel(1, threads=32):
            other = T.alloc_shared((8, 8), "int32")
            tile = T.alloc_shared((8, 8), "int32", scope="shared")
            T.annotate_layout({tile: make_swizzled_layout(tile)})
            T.copy(A, other)
            T.copy(B, tile)
            T.copy(tile, C)
            T.copy(other, C_other)

    return main


@sequential(high=7)
def gemm_of_a_static_tile():
    import tilelang.language as T

    @T.prim_func
    def main(A: T.Tensor((64, 32), "float16"), B: T.Tensor((32, 32), "float16"), C: T.Tensor((64, 32), "float32")):
        with T.Kernel(1, threads=128):
            a = T.alloc_shared((64, 32), "float16", scope="shared")
            b = T.alloc_shared((32, 32), "float16")
            c = T.alloc_fragment((64, 32), "float32")
            T.copy(A, a)
            T.copy(B, b)
            T.gemm(a, b, c, clear_accum=True)
            T.copy(c, C)

    return main


@sequential()
def second_static_tile():
    import tilelang.language as T

    @T.prim_func
    def main(A: T.Tensor((2, 2), "int64"), C: T.Tensor((2, 6), "int64")):
        with T.Kernel(1, threads=32):
            first = T.alloc_shared((2, 2), "int64", scope="shared")
            second = T.alloc_shared((2, 2), "int64", scope="shared")
            T.copy(A, first)
            T.cumsum(first, second, dim=0)
            T.copy(second, C[0:2, 0:2])

    return main


fault(
    second_static_tile, "a static tile that follows another is not aligned for TMA", archs="sm_90+", outcome="crashed"
)


@sequential(BOTH)
def store_past_an_odd_end():
    import tilelang.language as T

    @T.prim_func
    def main(A: T.Tensor((32,), "float32"), C: T.Tensor((30,), "float32")):
        with T.Kernel(1, threads=32):
            tile = T.alloc_shared((32,), "float32")
            T.copy(A, tile)
            T.copy(tile, C[0])

    return main


fault(
    store_past_an_odd_end,
    "TMA stores past the end of a tensor, up to the next 16 bytes",
    archs="sm_90+",
    outcome="overran",
)
