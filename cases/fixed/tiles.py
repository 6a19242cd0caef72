"""Tile operations and schedules that an old TileLang got wrong or refused. Each names the last release that did."""

import numpy as np
from _sequential import sequential

from harness import case, inputs

CUDA = ["tilelang-cuda"]


def integers(shape, dtype, low=1, high=99):
    return lambda: [inputs.integers(shape, dtype, low, high)]


@case(inputs=lambda: [inputs.inout(np.zeros((3, 11), "int32"))], reference=lambda seen: seen + 1, backends=CUDA)
def a_persistent_grid_visits_each_tile_once():
    """0.1.11, issue 2433."""
    import tilelang.language as T

    @T.prim_func
    def main(C: T.Tensor((3, 11), "int32")):
        with T.Kernel(5, threads=1) as block:
            for row, column in T.Persistent([3, 11], 5, block):
                T.atomic_add(C[row, column], 1)

    return main


@sequential(low=-3, high=3)
def two_warp_groups_keep_their_rows_of_a_gemm():
    """0.1.12, issue 2522."""
    import tilelang.language as T

    @T.prim_func
    def main(A: T.Tensor((256, 16), "float16"), B: T.Tensor((16, 16), "float16"), C: T.Tensor((256, 16), "float32")):
        with T.Kernel(1, threads=256):
            a = T.alloc_shared((256, 16), "float16")
            b = T.alloc_shared((16, 16), "float16")
            c = T.alloc_fragment((256, 16), "float32")
            T.copy(A, a)
            T.copy(B, b)
            T.gemm(a, b, c, clear_accum=True, policy=T.GemmWarpPolicy.FullRow)
            T.copy(c, C)

    return main


@case(inputs=integers((2, 8, 16), "float32"), reference=lambda x: x.sum(axis=1), backends=CUDA)
def a_batched_reduction_has_room_for_all_threads():
    """0.1.12, issue 2524."""
    import tilelang.language as T

    @T.prim_func
    def main(A: T.Tensor((2, 8, 16), "float32"), C: T.Tensor((2, 16), "float32")):
        with T.Kernel(1, threads=128):
            held = T.alloc_fragment((2, 8, 16), "float32")
            sums = T.alloc_fragment((2, 16), "float32")
            T.copy(A, held)
            T.reduce_sum(held, sums, dim=1, batch=2)
            T.copy(sums, C)

    return main


@sequential()
def absmax_leaves_unsigned_values_alone():
    """0.1.13, issue 2624."""
    import tilelang.language as T

    @T.prim_func
    def main(A: T.Tensor((2, 32), "uint32"), C: T.Tensor((2,), "uint32")):
        with T.Kernel(1, threads=32):
            held = T.alloc_fragment((2, 32), "uint32")
            largest = T.alloc_fragment((2,), "uint32")
            T.copy(A, held)
            T.reduce_absmax(held, largest, dim=1)
            T.copy(largest, C)

    return main


@case(inputs=integers((200,), "int32"), reference=lambda x: x, backends=CUDA)
def a_bulk_store_ends_with_its_tensor():
    """0.1.12, issue 2529."""
    import tilelang.language as T

    @T.prim_func
    def main(A: T.Tensor((200,), "int32"), C: T.Tensor((200,), "int32")):
        with T.Kernel(2, threads=128) as block:
            tile = T.alloc_shared((128,), "int32")
            for i in T.Parallel(128):
                tile[i] = A[(block * 128 + i) % 200]
            T.copy(tile, C[block * 128])

    return main


@sequential()
def a_short_row_is_staged():
    """0.1.12, issue 2528."""
    import tilelang.language as T

    @T.prim_func
    def main(A: T.Tensor((128,), "float16"), C: T.Tensor((128,), "float16")):
        with T.Kernel(1, threads=128):
            row = T.alloc_shared((32,), "float16")
            for step in T.Pipelined(4, num_stages=2):
                T.copy(A[step * 32 : step * 32 + 32], row)
                for i in T.Parallel(32):
                    C[step * 32 + i] = row[i]

    return main


@sequential()
def two_pipelines_of_different_depths_share_a_tile():
    """0.1.15, issue 2309."""
    import tilelang.language as T

    @T.prim_func
    def main(A: T.Tensor((8, 128), "float32"), C: T.Tensor((8, 128), "float32")):
        with T.Kernel(1, threads=32):
            row = T.alloc_shared((128,), "float32")
            for step in T.Pipelined(4, num_stages=2):
                T.copy(A[step, :], row)
                for i in T.Parallel(128):
                    C[step, i] = row[i]
            for step in T.Pipelined(4, num_stages=3):
                T.copy(A[step + 4, :], row)
                for i in T.Parallel(128):
                    C[step + 4, i] = row[i]

    return main.with_attr("tilelang_pass_configs", {"tl.disable_warp_specialized": True})


@case(inputs=integers((256,), "int32"), reference=lambda x: x + 1, backends=CUDA)
def warp_group_minus_one_is_every_thread():
    """0.1.15, issue 2978."""
    import tilelang.language as T

    @T.prim_func
    def main(A: T.Tensor((256,), "int32"), C: T.Tensor((256,), "int32")):
        with T.Kernel(1, threads=256):
            tx = T.get_thread_binding()
            C[tx] = A[tx]
            with T.ws(-1):
                C[tx] += 1

    return main


@case(inputs=integers((64,), "int32"), reference=lambda x: x, backends=CUDA, allow_refusal=True)
def a_layout_keeps_its_elements_apart():
    """0.1.12, issue 2632. Later ones refuse it."""
    import tilelang.language as T

    @T.prim_func
    def main(A: T.Tensor((64,), "int32"), C: T.Tensor((64,), "int32")):
        with T.Kernel(1, threads=32):
            tile = T.alloc_shared((64,), "int32")
            T.annotate_layout({tile: T.Layout((64,), lambda i: i % 32 * 4)})
            for i in T.Parallel(64):
                tile[i] = A[i]
            for i in T.Parallel(64):
                C[i] = tile[i]

    return main


@case(inputs=integers((1,), "int8", -99, -1), reference=lambda x: x.repeat(32), backends=CUDA)
def a_byte_is_broadcast_to_32_lanes():
    """0.1.12, issue 2480."""
    import tilelang.language as T

    @T.prim_func
    def main(A: T.Tensor((1,), "int8"), C: T.Tensor((32,), "int8")):
        with T.Kernel(1, threads=1):
            lanes = T.alloc_local((32,), "int8")
            lanes[0:32] = T.Broadcast(A[0], 32)
            for i in T.serial(32):
                C[i] = lanes[i]

    return main


@case(inputs=integers((16,), "float32"), reference=lambda x: x[np.arange(-2, 2)[:, None] + np.arange(4)], backends=CUDA)
def negative_lanes_of_an_index_count_from_the_end():
    """0.1.12, issue 2554."""
    import tilelang.language as T

    @T.prim_func
    def main(A: T.Tensor((16,), "float32"), C: T.Tensor((4, 4), "float32")):
        with T.Kernel(1, threads=4):
            tx = T.get_thread_binding()
            C[tx, 0:4] = A[T.Ramp(tx - 2, 1, 4)]

    return main


@case(inputs=lambda: [inputs.integers((8, 6), "uint32", 1, 99)[:, :2]], reference=lambda x: x[:, 1], backends=CUDA)
def a_raw_load_follows_the_declared_stride():
    """0.1.13, issue 3025."""
    import tilelang.language as T

    @T.prim_func
    def main(A: T.StridedTensor((8, 2), (6, 1), "uint32"), C: T.Tensor((8,), "uint32")):
        with T.Kernel(1, threads=8):
            tx = T.get_thread_binding()
            C[tx] = T.ldg32(A[tx, 1])

    return main


@case(inputs=integers((4, 32), "int32"), reference=lambda x: x[::-1], backends=CUDA)
def a_pipelined_load_waits_for_its_index():
    """0.1.15."""
    import tilelang.language as T

    @T.prim_func
    def main(A: T.Tensor((4, 32), "int32"), C: T.Tensor((4, 32), "int32")):
        with T.Kernel(1, threads=32):
            tx = T.get_thread_binding()
            chosen = T.alloc_shared((32,), "int32")
            row = T.alloc_shared((32,), "int32")
            for step in T.Pipelined(4, num_stages=2):
                chosen[tx] = 3 - step
                T.copy(A[chosen[0], :], row)
                C[step, tx] = row[tx]

    return main.with_attr("tilelang_pass_configs", {"tl.disable_warp_specialized": True})


@sequential()
def a_scan_of_columns_stays_in_its_tile():
    """0.1.10."""
    import tilelang.language as T

    @T.prim_func
    def main(A: T.Tensor((3, 2), "float32"), C: T.Tensor((3, 2), "float32")):
        with T.Kernel(1, threads=256):
            tile = T.alloc_shared((3, 2), "float32")
            T.copy(A, tile)
            T.cumsum(tile, tile, dim=0)
            T.copy(tile, C)

    return main


@sequential()
def a_scan_of_a_fragment_has_its_barriers():
    """0.1.10."""
    import tilelang.language as T

    @T.prim_func
    def main(A: T.Tensor((32, 2), "float32"), C: T.Tensor((32, 2), "float32")):
        with T.Kernel(1, threads=32):
            held = T.alloc_fragment((32, 2), "float32")
            T.copy(A, held)
            T.cumsum(held, dim=0)
            T.copy(held, C)

    return main
