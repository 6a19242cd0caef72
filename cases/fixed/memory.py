"""Copies, barriers and pipelines that an old TileLang got wrong. Each names the last release that did."""

from _sequential import sequential


@sequential()
def a_copy_keeps_its_odd_tail():
    """0.1.12, issue 2525."""
    import tilelang.language as T

    @T.prim_func
    def main(A: T.Tensor((63,), "float32"), C: T.Tensor((63,), "float32")):
        with T.Kernel(1, threads=128):
            tile = T.alloc_shared((63,), "float32")
            T.copy(A, tile)
            T.copy(tile, C)

    return main


@sequential()
def a_fill_waits_for_the_copy_before_it():
    """0.1.15, issue 2698."""
    import tilelang.language as T

    @T.prim_func
    def main(A: T.Tensor((128,), "float32"), C: T.Tensor((128,), "float32")):
        with T.Kernel(1, threads=128):
            tile = T.alloc_shared((128,), "float32")
            T.copy(A, tile)
            T.fill(tile[40:60], -5)
            T.copy(tile, C)

    return main


@sequential()
def a_pipelined_load_waits_for_its_atomic():
    """0.1.12, issue 2595."""
    import tilelang.language as T

    @T.prim_func
    def main(C: T.Tensor((6, 128), "int32"), C_seen: T.Tensor((6, 128), "int32")):
        with T.Kernel(1, threads=128):
            row = T.alloc_shared((128,), "int32")
            for step in T.Pipelined(6, num_stages=2):
                for i in T.Parallel(128):
                    T.atomic_add(C[step, i], 1000)
                for i in T.Parallel(128):
                    row[i] = C[step, i]
                for i in T.Parallel(128):
                    C_seen[step, i] = row[i]

    return main.with_attr("tilelang_pass_configs", {"tl.disable_warp_specialized": True})


@sequential()
def a_reshaped_swizzled_tile_is_stored():
    """0.1.13."""
    import tilelang.language as T
    from tilelang.layout import make_swizzled_layout

    @T.prim_func
    def main(A: T.Tensor((64, 16), "int32"), C: T.Tensor((1024,), "int32")):
        with T.Kernel(1, threads=32):
            tile = T.alloc_shared((64, 16), "int32")
            T.annotate_layout({tile: make_swizzled_layout(tile)})
            flat = T.reshape(tile, (1024,))
            T.copy(A, tile)
            T.copy(flat, C)

    return main


@sequential()
def a_tile_used_before_its_pipeline_gets_all_stages():
    """0.1.15."""
    import tilelang.language as T

    @T.prim_func
    def main(A: T.Tensor((2, 33), "float32"), B: T.Tensor((4, 2, 33), "float32"), C: T.Tensor((14, 33), "float32")):
        with T.Kernel(1, threads=32):
            tile = T.alloc_shared((2, 33), "float32")
            T.copy(A, tile)
            for step in T.Pipelined(4, num_stages=2):
                for i, j in T.Parallel(2, 33):
                    tile[i, j] = B[step, i, j]
                T.copy(tile, C[step * 2 : step * 2 + 2, :])

    return main


@sequential()
def a_static_tile_is_staged():
    """0.1.12."""
    import tilelang.language as T

    @T.prim_func
    def main(A: T.Tensor((2, 2, 4, 24), "float32"), C: T.Tensor((2, 2, 4, 24), "float32")):
        with T.Kernel(1, threads=32):
            tile = T.alloc_shared((2, 4, 24), "float32", scope="shared")
            for step in T.Pipelined(2, num_stages=3):
                T.copy(A[step, :, :, :], tile)
                for i, j, h in T.Parallel(2, 4, 24):
                    C[step, i, j, h] = tile[i, j, h]

    return main


@sequential()
def the_end_of_a_row_is_stored():
    """0.1.9."""
    import tilelang.language as T

    @T.prim_func
    def main(A: T.Tensor((2, 96), "float32"), C: T.Tensor((2, 48), "float32")):
        with T.Kernel(1, threads=32):
            tile = T.alloc_shared((2, 96), "float32")
            T.copy(A, tile)
            T.copy(tile[1:2, 48:96], C[0:1, 0:48])

    return main


@sequential()
def a_bulk_store_keeps_the_gaps_between_rows():
    """0.1.12."""
    import tilelang.language as T

    @T.prim_func
    def main(A: T.Tensor((2, 2, 100), "int32"), C: T.StridedTensor((4, 2, 100), (208, 104, 1), "int32")):
        with T.Kernel(1, threads=32):
            tile = T.alloc_shared((2, 2, 100), "int32")
            T.copy(A, tile)
            T.copy(tile, C[0:2, 0:2, 0:100])

    return main


@sequential()
def a_branch_waits_until_all_have_read_its_condition():
    """0.1.12."""
    import tilelang.language as T

    @T.prim_func
    def main(A: T.Tensor((2, 2), "int32"), B: T.Tensor((2, 2), "int32"), C: T.Tensor((2, 2), "int32")):
        with T.Kernel(1, threads=32):
            tile = T.alloc_shared((2, 2), "int32")
            T.copy(A, tile)
            if tile[0, 0] > 0:
                T.copy(B, tile)
                T.copy(tile, C)

    return main


@sequential(low=0, high=1)
def a_vote_waits_for_the_copy_before_it():
    """0.1.12."""
    import tilelang.language as T

    @T.prim_func
    def main(A: T.Tensor((100,), "float16"), C: T.Tensor((100,), "float16"), C_copy: T.Tensor((2,), "float16")):
        with T.Kernel(1, threads=128):
            tile = T.alloc_shared((100,), "float16")
            T.copy(A[0:100], tile)
            for i in T.Parallel(100):
                C[i] = T.any_of(tile[98:100])
            T.copy(tile[0:2], C_copy)

    return main


@sequential()
def a_reduction_by_three_warps_stays_in_its_scratch():
    """0.1.12. Later ones refuse it."""
    import tilelang.language as T

    @T.prim_func
    def main(A: T.Tensor((96,), "float32"), C: T.Tensor((1,), "float32")):
        with T.Kernel(1, threads=96):
            tile = T.alloc_shared((96,), "float32")
            least = T.alloc_shared((1,), "float32")
            T.copy(A, tile)
            T.reduce_min(tile, least, dim=0)
            for i in T.Parallel(1):
                C[i] = least[i]

    return main
