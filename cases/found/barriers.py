"""Live faults of barriers and pipelines, each in a kernel that `golden fuzz` can recognise."""

import numpy as np
from _elementwise import ISSUE
from _sequential import BOTH, sequential

from harness import fault


@sequential(BOTH)
def refill_after_read():
    import tilelang.language as T

    @T.prim_func
    def main(A: T.Tensor((6, 128), "int32"), C: T.Tensor((6, 128), "int32")):
        with T.Kernel(1, threads=128):
            last = T.alloc_shared((128,), "int32")
            T.fill(last, -1)
            for step in T.Pipelined(6, num_stages=2):
                for i in T.Parallel(128):
                    C[step, i] = last[i]
                T.copy(A[step, :], last)

    return main.with_attr("tilelang_pass_configs", {"tl.disable_warp_specialized": True})


fault(
    refill_after_read,
    "a pipeline refills a shared tile before its last read",
    link=ISSUE(2668),
    where=lambda a, c: c > 0,
    outcome="raced",
)


@sequential()
def staged_tile_after_its_loop():
    import tilelang.language as T

    @T.prim_func
    def main(A: T.Tensor((2, 4), "int32"), C: T.Tensor((2, 4), "int32"), C_last: T.Tensor((4,), "int32")):
        with T.Kernel(1, threads=32):
            tile = T.alloc_shared((4,), "int32")
            for step in T.Pipelined(2, num_stages=2):
                T.copy(A[step, :], tile)
                T.copy(tile, C[step, :])
            T.copy(tile, C_last)

    return main.with_attr("tilelang_pass_configs", {"tl.disable_warp_specialized": True})


fault(staged_tile_after_its_loop, "after a pipeline, its tile is not that of the last step")


@sequential(BOTH)
def pipeline_with_no_reader():
    import tilelang.language as T

    @T.prim_func
    def main(A: T.Tensor((2, 32), "int32"), C: T.Tensor((32,), "int32")):
        with T.Kernel(1, threads=32):
            tile = T.alloc_shared((32,), "int32")
            for step in T.Pipelined(2, num_stages=2):
                T.copy(A[step, :], tile)
            T.copy(tile, C)

    return main


fault(
    pipeline_with_no_reader,
    "a pipeline that only loads sends all its steps to one tile at once",
    where=lambda a, c: c > 0,
    outcome="raced",
)


@sequential(BOTH)
def view_of_a_staged_tile():
    import tilelang.language as T

    @T.prim_func
    def main(A: T.Tensor((3, 2, 12), "int8"), C: T.Tensor((3, 2, 20), "int8"), C_flat: T.Tensor((24,), "int8")):
        with T.Kernel(1, threads=32):
            tile = T.alloc_shared((2, 12), "int8")
            flat = T.view(tile, (24,))
            for step in T.Pipelined(3, num_stages=3):
                T.copy(A[step, :, :], tile)
                T.copy(tile, C[step, :, 0:12])
            T.copy(flat, C_flat)

    return main


fault(
    view_of_a_staged_tile,
    "a staged tile that has a view gets the memory of one stage",
    where=lambda a, c, flat: (c > 0, flat > 0),
    outcome="out-of-bounds",
)


@sequential(BOTH)
def refill_in_while():
    import tilelang.language as T

    @T.prim_func
    def main(A: T.Tensor((2, 128), "int32"), C: T.Tensor((2, 128), "int32")):
        with T.Kernel(1, threads=128):
            tile = T.alloc_shared((128,), "int32")
            turn = T.alloc_var("int32", init=0)
            while turn < 2:
                T.copy(A[turn, :], tile)
                T.copy(tile, C[turn, :])
                turn += 1

    return main


fault(
    refill_in_while,
    "a while loop gets no barrier between a read of shared memory and the next round's write",
    where=lambda a, c: c > 0,
    outcome="raced",
)


@sequential(BOTH, flag=0)
def barrier_in_a_branch_not_taken():
    import tilelang.language as T

    @T.prim_func
    def main(A: T.Tensor((256,), "int32"), flag: T.int32, C: T.Tensor((2, 256), "int32")):
        with T.Kernel(1, threads=64):
            tile = T.alloc_shared((256,), "int32")
            other = T.alloc_shared((256,), "int32")
            T.copy(A, tile)
            if flag == 1:
                T.fill(other, 1)
                T.copy(other, C[0, :])
            T.copy(tile, C[1, :])

    return main


fault(
    barrier_in_a_branch_not_taken,
    "a barrier inside a branch is taken to order a bulk store after the branch",
    archs="sm_90+",
    where=lambda a, flag, c: np.indices(c.shape)[0] == 1,
    outcome="raced",
)


@sequential(BOTH)
def broadcast_before_a_bulk_store():
    import tilelang.language as T

    @T.prim_func
    def main(A: T.Tensor((16,), "int32"), C: T.Tensor((16,), "int32"), C_copy: T.Tensor((16,), "int32")):
        with T.Kernel(1, threads=32):
            tile = T.alloc_shared((16,), "int32")
            T.copy(A, tile)
            for i in T.Parallel(16):
                C[i] = tile[0]
            T.copy(tile, C_copy[0:16])

    return main


fault(
    broadcast_before_a_bulk_store,
    "two short loops share one guard, and their barrier is moved ahead of both",
    where=lambda a, c, copy: (c > 0, copy < 0),
    outcome="raced",
)


@sequential(BOTH)
def part_cleared_in_a_loop():
    import tilelang.language as T

    @T.prim_func
    def main(A: T.Tensor((8,), "float32"), C: T.Tensor((8,), "float32")):
        with T.Kernel(1, threads=32):
            tile = T.alloc_shared((8,), "float32")
            for _ in T.serial(2):
                T.copy(A, tile)
                T.clear(tile[6:8])
            T.copy(tile, C)

    return main


fault(
    part_cleared_in_a_loop,
    "a loop gets no barrier between a fill of a part and the next turn's copy",
    where=lambda a, c: np.arange(8) >= 6,
    outcome="raced",
)


@sequential(BOTH, turns=2)
def refill_before_the_first_read():
    import tilelang.language as T

    @T.prim_func
    def main(A: T.Tensor((4,), "int32"), turns: T.int32, C: T.Tensor((2, 4), "int32")):
        with T.Kernel(1, threads=32):
            tile = T.alloc_shared((2,), "int32")
            T.copy(A[0:2], tile)
            for k in T.Pipelined(turns, num_stages=1):
                T.copy(tile, C[0, k * 2 : k * 2 + 2])
                for i in T.Parallel(2):
                    tile[i] = A[3]
                T.copy(tile, C[1, k * 2 : k * 2 + 2])

    return main


fault(refill_before_the_first_read, "a pipeline refills a shared tile before its last read", link=ISSUE(2668))


@sequential()
def atomic_after_a_short_copy():
    import tilelang.language as T

    @T.prim_func
    def main(A: T.Tensor((4,), "int32"), C: T.Tensor((4,), "int32")):
        with T.Kernel(1, threads=32):
            tile = T.alloc_shared((4,), "int32")
            T.copy(A, tile)
            for _ in T.Parallel(4):
                T.atomic_min(tile[0], 0)
            T.copy(tile, C)

    return main


fault(
    atomic_after_a_short_copy,
    "no barrier parts a short copy from atomics on its tile",
    where=lambda a, c: np.arange(4) == 0,
    archs="sm_90+",
    outcome="raced",
)


@sequential(high=3)
def scan_after_a_gemm():
    import tilelang.language as T

    @T.prim_func
    def main(A: T.Tensor((64, 64), "float16"), B: T.Tensor((16, 64), "float16"), C: T.Tensor((64, 16), "float32")):
        with T.Kernel(1, threads=256):
            a = T.alloc_shared((64, 64), "float16")
            b = T.alloc_shared((16, 64), "float16", scope="shared")
            product = T.alloc_fragment((64, 16), "float32")
            running = T.alloc_fragment((64, 16), "float32")
            T.copy(A, a)
            T.copy(B, b)
            T.gemm(a, b, product, transpose_B=True, clear_accum=True)
            T.cummax(product, running, dim=1)
            T.copy(running, C)

    return main


fault(
    scan_after_a_gemm,
    "a scan's scratch takes the place of an operand that another warp group's GEMM still reads",
    where=lambda a, b, c: np.arange(64)[:, None] < 32,
    archs="sm_90+",
    outcome="raced",
)


@sequential(turns=2)
def memory_reused_after_a_loop():
    import tilelang.language as T

    @T.prim_func
    def main(
        A: T.Tensor((16,), "float64"),
        B: T.Tensor((4,), "float16"),
        turns: T.int32,
        C: T.Tensor((2, 16), "float64"),
        C_later: T.Tensor((4,), "float16"),
    ):
        with T.Kernel(1, threads=32):
            first = T.alloc_shared((16,), "float64")
            second = T.alloc_shared((4,), "float16")
            for k in T.serial(turns):
                T.copy(A, first)
                for i in T.Parallel(16):
                    C[k, i] = first[i]
            T.copy(B, second)
            T.copy(second, C_later)

    return main


fault(
    memory_reused_after_a_loop,
    "no barrier parts a loop's last read of a tile from the next tile in its memory",
    where=lambda a, b, turns, c, later: (np.arange(16) == 0, later > 0),
    outcome="raced",
)


@sequential(high=7)
def copy_of_half_bytes():
    import tilelang.language as T

    @T.prim_func
    def main(A: T.Tensor((8,), "int4"), C: T.Tensor((8,), "int32")):
        with T.Kernel(1, threads=32):
            tile = T.alloc_shared((8,), "int4")
            T.copy(A, tile)
            for i in T.Parallel(8):
                C[i] = T.cast(tile[i], "int32")

    return main


fault(
    copy_of_half_bytes, "a copy gives the halves of one byte to two threads", where=lambda a, c: c > 0, outcome="raced"
)
