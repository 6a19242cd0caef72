"""Atomics, on data whose result does not depend on the order of the threads."""

import numpy as np
from _elementwise import TILELANG_GPU
from _tiles import also_on_c

from harness import case, inputs, numerics

OPERATIONS = {"add": np.add, "max": np.maximum, "min": np.minimum, "or": np.bitwise_or}
DTYPES = ["int32", "uint32", "int64", "uint64", "float16", "bfloat16", "float32", "float64"]
BLOCKS = 8


def whole(shape, dtype, seed=0):
    values = inputs.integers(shape, "int64", 0 if dtype.startswith("u") else -9, 9, seed=seed)
    # Beyond 32 bits for the wide types, and into the top bit for uint32.
    return numerics.convert(
        values * {"int64": 2**33 + 1, "uint64": 2**33 + 1, "uint32": 2**28 + 1}.get(dtype, 1), dtype
    )


def operands(dtype):
    return [whole((BLOCKS, 64), dtype), inputs.inout(whole(64, dtype, 1))]


def combined(a, c, op="add"):
    parts = np.concatenate([numerics.widen(numerics.convert(a, c.dtype)), numerics.widen(c)[None]])
    return numerics.convert(OPERATIONS[op].reduce(parts), c.dtype)


@case(
    params=[{"op": ["add", "max", "min"], "dtype": DTYPES}, {"op": ["or"], "dtype": DTYPES[:4]}],
    variants={"place": ["element", "parallel", "slice", "shared"]},
    inputs=lambda dtype: operands(dtype),
    reference=combined,
    allow_refusal=True,
    **also_on_c(place="parallel"),
)
def atomic(op, dtype, place):
    """Each operation on one element, in a loop that may be vectorised, on a slice, and in shared memory."""
    import tilelang.language as T

    apply = getattr(T, f"atomic_{op}")

    @T.prim_func
    def main(A: T.Tensor((BLOCKS, 64), dtype), C: T.Tensor((64,), dtype)):
        with T.Kernel(
            1 if place == "shared" else BLOCKS, threads={"element": 64, "shared": 512}.get(place, 16)
        ) as block:
            thread = T.get_thread_binding()
            if place == "element":
                apply(C[thread], A[block, thread])
            elif place == "parallel":
                for i in T.Parallel(64):
                    apply(C[i], A[block, i])
            elif place == "slice":
                row = T.alloc_fragment((64,), dtype)
                T.copy(A[block, :], row)
                apply(C[0:64], row)
            else:
                total = T.alloc_shared((64,), dtype)
                T.copy(C, total)
                T.sync_threads()
                apply(total[thread % 64], A[thread // 64, thread % 64])
                T.sync_threads()
                T.copy(total, C)

    return main


@case(
    params={"dtype": ["float16", "bfloat16", "float32"], "source": ["float16", "bfloat16", "float32", "int32"]},
    variants={"threads": [8, 32, 64]},
    inputs=lambda dtype, source: [whole(64, source), inputs.inout(whole(64, dtype, 1))],
    reference=lambda a, c: combined(a[None], c),
    allow_refusal=True,
    # `atomic` has the equal dtypes.
    **also_on_c(lambda dtype, source: dtype != source, threads=64),
)
def atomic_mixed(dtype, source, threads):
    """An operand of another dtype is converted, also when several go in one instruction.

    Each address gets one add, so that even a wrong sum does not depend on an order.
    """
    import tilelang.language as T

    @T.prim_func
    def main(A: T.Tensor((64,), source), C: T.Tensor((64,), dtype)):
        with T.Kernel(1, threads=threads):
            for i in T.Parallel(64):
                T.atomic_add(C[i], A[i])

    return main


@case(
    params={"dtype": ["float16", "bfloat16", "float32"], "lanes": [2, 4]},
    inputs=lambda dtype: operands(dtype),
    reference=combined,
    backends=TILELANG_GPU,
    allow_refusal=True,
)
def atomic_wide(dtype, lanes):
    """The explicit two-lane and four-lane forms."""
    import tilelang.language as T

    @T.prim_func
    def main(A: T.Tensor((BLOCKS, 64), dtype), C: T.Tensor((64,), dtype)):
        with T.Kernel(BLOCKS, threads=64 // lanes) as block:
            first = T.get_thread_binding() * lanes
            getattr(T, f"atomic_addx{lanes}")(C[first], A[block, first])

    return main


TARGETS = {"offset": lambda i: i + 1, "halved": lambda i: i // 2, "same": lambda i: i * 0, "strided": lambda i: i * 2}


def scattered(a, c, target):
    result = numerics.widen(c).copy()
    np.add.at(result, target(np.arange(32)), numerics.widen(a))
    return result


@case(
    params={"dtype": ["float16", "float32", "int32"], "target": TARGETS},
    variants={"threads": [8, 32]},
    inputs=lambda dtype: [whole(32, dtype), inputs.inout(whole(64, dtype, 1))],
    reference=scattered,
    **also_on_c(threads=32),
)
def atomic_scatter(dtype, target, threads):
    """Destinations that are unaligned, repeated or apart must not be taken for a vector."""
    import tilelang.language as T

    @T.prim_func
    def main(A: T.Tensor((32,), dtype), C: T.Tensor((64,), dtype)):
        with T.Kernel(1, threads=threads):
            for i in T.Parallel(32):
                T.atomic_add(C[target(i)], A[i])

    return main


@case(
    params={"op": ["add", "max", "min"], "dtype": DTYPES},
    variants={"threads": [16, 64]},
    inputs=lambda dtype: [whole(64, dtype), inputs.inout(whole(64, dtype, 1))],
    reference=lambda a, c, op: (combined(a[None], c, op), c),
    allow_refusal=True,
    **also_on_c(threads=64),
)
def atomic_previous(op, dtype, threads):
    """The returned value is the old one, and the update happens once."""
    import tilelang.language as T

    @T.prim_func
    def main(A: T.Tensor((64,), dtype), C: T.Tensor((64,), dtype), Old: T.Tensor((64,), dtype)):
        with T.Kernel(1, threads=threads):
            for i in T.Parallel(64):
                Old[i] = getattr(T, f"atomic_{op}")(C[i], A[i], return_prev=True)

    return main


@case(
    params={"dtype": ["float16", "bfloat16", "float32"], "lanes": [2, 4]},
    inputs=lambda dtype: [whole(64, dtype), inputs.inout(whole(64, dtype, 1))],
    reference=lambda a, c: (combined(a[None], c), c),
    backends=TILELANG_GPU,
    allow_refusal=True,
)
def atomic_wide_previous(dtype, lanes):
    """The wide forms return the old value of every lane, in order."""
    import tilelang.language as T

    @T.prim_func
    def main(A: T.Tensor((64,), dtype), C: T.Tensor((64,), dtype), Old: T.Tensor((64,), dtype)):
        with T.Kernel(1, threads=64 // lanes):
            first = T.get_thread_binding() * lanes
            Old[T.Ramp(first, 1, lanes)] = getattr(T, f"atomic_addx{lanes}")(C[first], A[first], return_prev=True)

    return main


@case(
    params={"op": ["add", "max", "min"], "dtype": ["int32", "int64", "float16", "bfloat16", "float32"]},
    variants={"order": ["relaxed", "release", "acq_rel"], "threads": [16, 64]},
    inputs=lambda dtype: operands(dtype),
    reference=combined,
    allow_refusal=True,
    # Only add is vectorised when a thread has several elements.
    **also_on_c(lambda op, threads: op == "add" or threads == 64, threads=64),
)
def atomic_ordered(op, dtype, order, threads):
    """A memory order picks other instructions, which must do the same arithmetic."""
    import tilelang.language as T

    @T.prim_func
    def main(A: T.Tensor((BLOCKS, 64), dtype), C: T.Tensor((64,), dtype)):
        with T.Kernel(BLOCKS, threads=threads) as block:
            for i in T.Parallel(64):
                getattr(T, f"atomic_{op}")(C[i], A[block, i], memory_order=order)

    return main


def onto_tile(a, c, op, corner):
    result = c.copy()
    tile = result[corner[0] :, corner[1] :][:16, :32]
    tile[...] = combined(a[:, : tile.shape[0], : tile.shape[1]], tile, op)
    return result


@case(
    params={"op": ["add", "max"], "dtype": ["float16", "float32", "int32"], "corner": [(8, 16), (3, 5), (16, 40)]},
    variants={"source": ["fragment", "shared", "tma"]},
    inputs=lambda dtype: [whole((BLOCKS, 16, 32), dtype), inputs.inout(whole((24, 56), dtype, 1))],
    reference=onto_tile,
    allow_refusal=True,
    # Only atomic_add takes use_tma.
    **also_on_c(lambda op, source: source != "tma" or op == "add", source="shared"),
)
def atomic_tile(op, dtype, corner, source):
    """A tile onto a larger tensor: aligned, unaligned, and hanging over two edges."""
    import tilelang.language as T

    options = {"use_tma": True} if source == "tma" else {}
    top, left = corner

    @T.prim_func
    def main(A: T.Tensor((BLOCKS, 16, 32), dtype), C: T.Tensor((24, 56), dtype)):
        with T.Kernel(BLOCKS, threads=64) as block:
            tile = (T.alloc_fragment if source == "fragment" else T.alloc_shared)((16, 32), dtype)
            T.copy(A[block, :, :], tile)
            getattr(T, f"atomic_{op}")(C[top : top + 16, left : left + 32], tile, **options)

    return main


@case(
    params={"dtype": DTYPES},
    inputs=lambda dtype: [whole(64, dtype)],
    reference=lambda a: a[::-1],
    backends=TILELANG_GPU,
    allow_refusal=True,
)
def atomic_move(dtype):
    """An atomic load and store keep the whole value."""
    import tilelang.language as T

    @T.prim_func
    def main(A: T.Tensor((64,), dtype), C: T.Tensor((64,), dtype)):
        with T.Kernel(1, threads=64):
            thread = T.get_thread_binding()
            T.atomic_store(C[thread], T.atomic_load(A[63 - thread]))

    return main
