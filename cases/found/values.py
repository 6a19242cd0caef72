"""Live faults of names, indices and fragments, each in a kernel that `golden fuzz` can recognise."""

import numpy as np
from _elementwise import ISSUE
from _sequential import BOTH, sequential

from harness import fault


@sequential(backends=["tilelang-cuda", "tilelang-c"])
def literal_bound_under_if():
    import tilelang.language as T

    @T.prim_func
    def main(A: T.Tensor((16,), "int32"), C: T.Tensor((16,), "int32")):
        with T.Kernel(16, threads=1) as i:
            capped = A[i]
            if capped > 50:
                capped = 50
            C[i] = capped

    return main


fault(
    literal_bound_under_if,
    "a literal that a branch binds to a name holds on both paths",
    link=ISSUE(2977),
    where=lambda a, c: a < 50,
    gives=lambda a, c: 50,
)


@sequential(BOTH)
def fragment_in_serial_loop():
    import tilelang.language as T

    @T.prim_func
    def main(A: T.Tensor((32,), "int32"), C: T.Tensor((32,), "int32")):
        with T.Kernel(1, threads=32):
            held = T.alloc_fragment((32,), "int32")
            T.copy(A, held)
            for k in T.serial(32):
                C[k] = held[k]

    return main


fault(
    fragment_in_serial_loop,
    "a serial loop reads a fragment as if each thread held all of it",
    link=ISSUE(2396),
    where=lambda a, c: c > 0,
    outcome="raced",
)


@sequential(low=0, high=3)
def vote_on_annotated_row():
    import tilelang.language as T

    @T.prim_func
    def main(A: T.Tensor((32, 4), "int32"), C: T.Tensor((32,), "int32")):
        with T.Kernel(1, threads=32):
            tile = T.alloc_shared((32, 4), "int32")
            T.annotate_layout({tile: T.Layout((32, 4), lambda i, j: (j, i))})
            T.copy(A, tile)
            for row in T.Parallel(32):
                C[row] = T.all_of(tile[row, :])

    return main


fault(vote_on_annotated_row, "a vote scans a row of an annotated tile as if it were contiguous", link=ISSUE(2714))


@sequential(BOTH)
def mirrored_remainder():
    import tilelang.language as T

    @T.prim_func
    def main(A: T.Tensor((4,), "int32"), C: T.Tensor((128,), "int32")):
        with T.Kernel(1, threads=128):
            tx = T.get_thread_binding()
            C[tx] = A[(127 - tx) % 4]

    return main


fault(mirrored_remainder, "(63 - j) % n is simplified to -j % n")


@sequential(BOTH, shift=4)
def swizzled_negative_remainder():
    import tilelang.language as T
    from tilelang.layout import make_swizzled_layout

    @T.prim_func
    def main(A: T.Tensor((8, 8), "float32"), shift: T.int32, C: T.Tensor((8,), "float32")):
        with T.Kernel(1, threads=32):
            tx = T.get_thread_binding()
            tile = T.alloc_shared((8, 8), "float32")
            T.annotate_layout({tile: make_swizzled_layout(tile)})
            T.copy(A, tile)
            if tx < 8:
                C[tx] = tile[5, (tx - shift) % 8]

    return main


fault(swizzled_negative_remainder, "a swizzled index is wrong where it is the remainder of a negative number")


@sequential(BOTH)
def loop_of_one_turn_or_none():
    import tilelang.language as T

    @T.prim_func
    def main(A: T.Tensor((2,), "int32"), C: T.Tensor((2,), "int32")):
        with T.Kernel(2, threads=1) as bx:
            last = T.alloc_var("int32", init=A[0])
            for _ in T.serial(T.ceildiv(bx, 2)):
                last = A[1]
            C[bx] = last

    return main


fault(loop_of_one_turn_or_none, "a loop of ceildiv(i, 2) turns takes one when i is 0")


@sequential(BOTH)
def loop_over_half_a_fragment():
    import tilelang.language as T

    @T.prim_func
    def main(A: T.Tensor((4, 16), "int32"), C: T.Tensor((4, 16), "int32"), C_half: T.Tensor((2, 16), "int32")):
        with T.Kernel(1, threads=32):
            first = T.alloc_fragment((4, 16), "int32")
            second = T.alloc_fragment((4, 16), "int32")
            half = T.alloc_fragment((2, 16), "int32")
            T.copy(A, first)
            for i, j in T.Parallel(4, 16):
                second[i, j] = first[i, j]
            for i, j in T.Parallel(2, 16):
                half[i, j] = second[i, j]
            T.copy(second, C)
            T.copy(half, C_half)

    return main


fault(loop_over_half_a_fragment, "a loop over part of a fragment shrinks the whole fragment")


@sequential(BOTH)
def reducer_of_few_elements():
    import tilelang.language as T

    @T.prim_func
    def main(A: T.Tensor((2, 2), "int32"), C: T.Tensor((2,), "int32")):
        with T.Kernel(1, threads=256):
            source = T.alloc_fragment((2, 2), "int32")
            result = T.alloc_fragment((2,), "int32")
            total = T.alloc_reducer((2,), "int32", op="sum")
            T.copy(A, source)
            T.reducer_init(total)
            for i, j in T.Parallel(2, 2):
                T.reducer_update(total[i], source[i, j])
            T.finalize_reducer(total, result)
            T.copy(result, C)

    return main


fault(reducer_of_few_elements, "a reducer with more threads than elements never combines their parts")


@sequential(BOTH)
def view_of_a_reducers_result():
    import tilelang.language as T

    @T.prim_func
    def main(A: T.Tensor((4, 32), "float32"), C: T.Tensor((32,), "float32"), C_rows: T.Tensor((8, 4), "float32")):
        with T.Kernel(1, threads=32):
            result = T.alloc_fragment((32,), "float32")
            total = T.alloc_reducer((32,), "float32", op="sum")
            rows = T.view(result, (8, 4))
            T.reducer_init(total)
            for i, j in T.Parallel(4, 32):
                T.reducer_update(total[j], A[i, j])
            T.finalize_reducer(total, result)
            T.copy(result, C)
            T.copy(rows, C_rows)

    return main


fault(view_of_a_reducers_result, "a view of a reducer's result gives its fragment a second layout")


@sequential(BOTH)
def copy_from_an_odd_swizzled_column():
    import tilelang.language as T
    from tilelang.layout import make_swizzled_layout

    @T.prim_func
    def main(A: T.Tensor((16, 16), "float32"), C: T.Tensor((8,), "float32")):
        with T.Kernel(1, threads=32):
            tile = T.alloc_shared((16, 16), "float32")
            part = T.alloc_shared((8,), "float32")
            T.annotate_layout({tile: make_swizzled_layout(tile)})
            T.copy(A, tile)
            T.copy(tile[6, 1:9], part)
            T.copy(part, C)

    return main


fault(copy_from_an_odd_swizzled_column, "a copy from an odd column of a swizzled tile reads other elements")


@sequential(BOTH)
def thread_index_in_a_swizzled_row():
    import tilelang.language as T

    @T.prim_func
    def main(A: T.Tensor((32, 32), "float32"), C: T.Tensor((32, 40), "float32")):
        with T.Kernel(1, threads=32):
            tx = T.get_thread_binding()
            tile = T.alloc_shared((32, 32), "float32")
            T.copy(A, tile)
            tile[14, tx] = T.cast(tx, "float32")
            T.copy(tile, C[:, 0:32])

    return main


fault(
    thread_index_in_a_swizzled_row,
    "the swizzle of a fixed row is simplified to a rotation",
    archs="sm_90+",
    where=lambda a, c: np.indices(c.shape)[0] == 14,
)


@sequential()
def atomic_add_of_an_integer():
    import tilelang.language as T

    @T.prim_func
    def main(A: T.Tensor((8, 8), "float16"), C: T.Tensor((8, 8), "float16")):
        with T.Kernel(1, threads=32):
            tile = T.alloc_shared((8, 8), "float16")
            T.copy(A, tile)
            for i, j in T.Parallel(8, 8):
                T.atomic_add(tile[i, j], -1)
            T.copy(tile, C)

    return main


fault(atomic_add_of_an_integer, "a vectorised atomic add reinterprets an operand of another dtype")


@sequential(BOTH)
def index_over_a_negative_literal():
    import tilelang.language as T

    @T.prim_func
    def main(C: T.Tensor((3, 12), "int32")):
        with T.Kernel(1, threads=32):
            for i, j in T.Parallel(3, 12):
                quotient = T.alloc_var("int32", init=j // -4)
                C[i, j] = quotient

    return main


fault(
    index_over_a_negative_literal,
    "a loop index over a negative literal wraps too early",
    where=lambda c: np.indices(c.shape)[1] % 4 > 0,
)


@sequential(["tilelang-cutedsl"])
def half_added_to_a_shared_tile():
    import tilelang.language as T

    @T.prim_func
    def main(A: T.Tensor((2,), "float16"), C: T.Tensor((2,), "float16")):
        with T.Kernel(1, threads=32):
            tile = T.alloc_shared((2,), "float16")
            T.copy(A, tile)
            for i in T.Parallel(2):
                T.atomic_add(tile[i], A[0])
            for i in T.Parallel(2):
                C[i] = tile[i]

    return main


fault(half_added_to_a_shared_tile, "an atomic on shared memory uses a global-memory instruction", outcome="crashed")


@sequential(low=0, high=1)
def bool_fragment_written_twice():
    import tilelang.language as T

    @T.prim_func
    def main(
        A: T.Tensor((64,), "bool"),
        B: T.Tensor((64,), "bool"),
        C: T.Tensor((64,), "bool"),
        C_later: T.Tensor((64,), "bool"),
    ):
        with T.Kernel(1, threads=32):
            flags = T.alloc_fragment((64,), "bool")
            T.copy(A, flags)
            T.copy(flags, C)
            for i in T.Parallel(64):
                flags[i] = B[i]
            T.copy(flags, C_later)

    return main


fault(bool_fragment_written_twice, "a vector load of bools is used again after a store to them")


@sequential()
def global_atomic_add_of_an_integer():
    import tilelang.language as T

    @T.prim_func
    def main(C: T.Tensor((8, 8), "float16")):
        with T.Kernel(1, threads=32):
            for i, j in T.Parallel(8, 8):
                T.atomic_add(C[i, j], 3)

    return main


fault(global_atomic_add_of_an_integer, "a vectorised atomic add reinterprets an operand of another dtype")
