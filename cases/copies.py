"""Copies and layouts. Each value encodes its position, so a failure shows where an element came from."""

import math

import numpy as np
from _elementwise import TILELANG_GPU
from _tiles import allocator, also_on_c

from harness import case, inputs, numerics

ROUTES = {
    "direct": [],
    "shared": ["shared"],
    "fragment": ["fragment"],
    "shared_fragment": ["shared", "fragment"],
    "fragment_shared": ["fragment", "shared"],
}


def positions(shape, dtype):
    """Narrow types wrap at a prime, so that no power-of-two mistake maps a value onto itself."""
    return (
        (np.arange(math.prod(shape)) % {"int8": 127, "float16": 2039}.get(dtype, 2**24) + 1)
        .astype(dtype)
        .reshape(shape)
    )


def through(T, source, target, shape, dtype, route, **options):
    for scope in route:
        stage = getattr(T, f"alloc_{scope}")(shape, dtype)
        T.evaluate(T.copy(source, stage, **options))
        source = stage
    T.evaluate(T.copy(source, target, **options))


@case(
    params={"dtype": ["int8", "float16", "float32"], "size": [1, 15, 17, 63, 64, 100, 250, 1028]},
    variants={"route": ROUTES},
    inputs=lambda dtype, size: [positions((size,), dtype)],
    reference=lambda a: a,
    allow_refusal=True,
)
def copy_size(dtype, size, route, backend):
    """Sizes on both sides of a multiple of 16 bytes, between each pair of scopes."""
    import tilelang.language as T

    @T.prim_func
    def main(A: T.Tensor((size,), dtype), C: T.Tensor((size,), dtype)):
        with T.Kernel(1, threads=1 if backend == "tilelang-c" else 128):
            through(T, A, C, (size,), dtype, route)

    return main


@case(
    params={"dtype": ["int8", "float16", "float32"], "offset": [1, 2, 4, 8, 16]},
    variants={"start": ["literal", "runtime"], "tma": [True, False]},
    inputs=lambda dtype, offset: [positions((512,), dtype), offset],
    reference=lambda a, n: a[n : n + 256],
    **also_on_c(tma=True),
)
def copy_offset(dtype, offset, start, tma):
    """A source that starts off the alignment which vectors and TMA need."""
    import tilelang.language as T

    @T.prim_func
    def main(A: T.Tensor((512,), dtype), n: T.int32, C: T.Tensor((256,), dtype)):
        with T.Kernel(1, threads=32):
            first = offset if start == "literal" else n
            through(T, A[first : first + 256], C, (256,), dtype, ["shared"], disable_tma=not tma)

    return main


@case(
    params={"dtype": ["float16", "float32"], "shape": [(64, 64), (50, 72), (33, 65), (7, 200)]},
    variants=[
        {"route": {"shared": ["shared"]}, "tma": [True, False]},
        {"route": {name: ROUTES[name] for name in ("fragment", "fragment_shared")}, "tma": [True]},
    ],
    inputs=lambda dtype, shape: [positions(shape, dtype)],
    reference=lambda a: a,
    allow_refusal=True,
    **also_on_c(route=["shared"], tma=True),
)
def copy_tiles(dtype, shape, route, tma):
    """Tiles that hang over both edges write nothing out of range."""
    import tilelang.language as T

    @T.prim_func
    def main(A: T.Tensor(shape, dtype), C: T.Tensor(shape, dtype)):
        with T.Kernel(T.ceildiv(shape[1], 64), T.ceildiv(shape[0], 32), threads=128) as (x, y):
            through(T, A[y * 32, x * 64], C[y * 32, x * 64], (32, 64), dtype, route, disable_tma=not tma)

    return main


@case(
    params={"dtype": ["float16", "float32"], "corner": [(8, 16), (-4, 0), (0, 24), (30, 44)]},
    variants={"scope": ["shared", "fragment"], "stages": [0, 2]},
    inputs=lambda dtype: [positions((40, 48), dtype)],
    reference=lambda a, corner: np.pad(a, 32)[32 + corner[0] :, 32 + corner[1] :][:32, :32],
    allow_refusal=True,
    **also_on_c(scope="shared"),
)
def copy_out_of_range(dtype, corner, scope, stages):
    """What lies outside the source reads as zero, also when the load is asynchronous."""
    import tilelang.language as T

    @T.prim_func
    def main(A: T.Tensor((40, 48), dtype), C: T.Tensor((32, 32), dtype)):
        with T.Kernel(1, threads=128):
            tile = getattr(T, f"alloc_{scope}")((16, 32), dtype)
            for half in T.Pipelined(2, num_stages=stages):
                T.copy(A[corner[0] + half * 16, corner[1]], tile)
                for i, j in T.Parallel(16, 32):
                    C[half * 16 + i, j] = tile[i, j]

    return main


@case(
    params={"dtype": ["float16", "float32"], "strides": [(64, 1), (72, 1), (65, 1), (1, 16), (130, 2)]},
    variants={"scope": ["shared", "fragment"], "side": ["source", "target"]},
    inputs=lambda dtype: [positions((16, 64), dtype)],
    reference=lambda a: a,
    allow_refusal=True,
    **also_on_c(scope="shared"),
)
def copy_strided(dtype, strides, scope, side):
    """Padded rows, column-major order and gaps between elements. The gaps stay untouched."""
    import tilelang.language as T

    dense, strided = T.Tensor((16, 64), dtype), T.StridedTensor((16, 64), strides, dtype)
    source, target = (strided, dense) if side == "source" else (dense, strided)

    @T.prim_func
    def main(A: source, C: target):
        with T.Kernel(1, threads=64):
            through(T, A, C, (16, 64), dtype, [scope])

    return main


REGIONS = {
    "plane": np.s_[1:2, 0:8, 0:32],
    "slab": np.s_[1:3, 2:6, 0:32],
    "box": np.s_[0:4, 4:8, 8:24],
    "column": np.s_[0:4, 0:8, 5:6],
}


def with_region(a, c, region):
    result = c.copy()
    result[region] = a[region]
    return result


@case(
    params={"dtype": ["float16", "float32"], "region": REGIONS},
    variants={"scope": ["shared", "fragment"], "tma": [True, False]},
    inputs=lambda dtype: [positions((4, 8, 32), dtype), inputs.inout(-positions((4, 8, 32), dtype))],
    reference=with_region,
    allow_refusal=True,
    # TMA serves shared memory only, so for a fragment the two kernels are one.
    **also_on_c(lambda scope, tma: tma or scope == "shared", scope="shared", tma=True),
)
def copy_region(dtype, region, scope, tma):
    """A part of a rank-3 tensor is contiguous along some axes only."""
    import tilelang.language as T

    shape = tuple(each.stop - each.start for each in region)

    @T.prim_func
    def main(A: T.Tensor((4, 8, 32), dtype), C: T.Tensor((4, 8, 32), dtype)):
        with T.Kernel(1, threads=32):
            through(T, A[region], C[region], shape, dtype, [scope], disable_tma=not tma)

    return main


PERMUTATIONS = {
    "same": lambda i, n: i,
    "rotated": lambda i, n: (i + 1) % n,
    "mirrored": lambda i, n: n - 1 - i,
    "swapped": lambda i, n: i // 2 * 2 + 1 - i % 2,
    "halved": lambda i, n: i // 2,
    "first": lambda i, n: 0,
}


@case(
    params={"index": PERMUTATIONS, "size": [64, 128, 512]},
    variants={"scope": ["fragment", "shared"]},
    inputs=lambda size: [positions((size,), "float32")],
    reference=lambda a, index, size: np.broadcast_to(a[index(np.arange(size), size)], size),
    allow_refusal=True,
    **also_on_c(scope="shared"),
)
def permuted_read(index, size, scope):
    """A fragment's element may belong to another thread: the compiler must fetch it, or refuse."""
    import tilelang.language as T

    @T.prim_func
    def main(A: T.Tensor((size,), "float32"), C: T.Tensor((size,), "float32")):
        with T.Kernel(1, threads=128):
            held = getattr(T, f"alloc_{scope}")((size,), "float32")
            for i in T.Parallel(size):
                held[i] = A[i]
            for i in T.Parallel(size):
                C[i] = held[index(i, size)]

    return main


@case(
    params={"shape": [(16, 16), (8, 64), (24, 40)], "dtype": ["float16", "float32"]},
    variants={"how": ["fragment", "shared", "transpose"]},
    inputs=lambda shape, dtype: [positions(shape, dtype)],
    reference=lambda a: a.T,
    allow_refusal=True,
    **also_on_c(how="transpose"),
)
def transposed(shape, dtype, how, backend):
    """Written in one index order and read in the other."""
    import tilelang.language as T

    @T.prim_func
    def main(A: T.Tensor(shape, dtype), C: T.Tensor(shape[::-1], dtype)):
        with T.Kernel(1, threads=64):
            held = allocator("fragment" if how == "fragment" else "shared", backend)(shape, dtype)
            T.copy(A, held)
            if how == "transpose":
                turned = allocator("shared", backend)(shape[::-1], dtype)
                T.transpose(held, turned)
                T.copy(turned, C)
            else:
                for j, i in T.Parallel(shape[1], shape[0]):
                    C[j, i] = held[i, j]

    return main


@case(
    params={"size": [128, 200], "part": [1, 32, 50, 100]},
    variants={"threads": [32, 128]},
    inputs=lambda size: [positions((size,), "float32")],
    reference=lambda a, part: np.concatenate([a[:part] * 2, a[part:]]),
    # On C its fault overruns the stack, with another result in each run.
    backends=TILELANG_GPU,
    allow_refusal=True,
)
def partial_loop(size, part, threads):
    """One fragment under loops of several extents, which must agree on who owns what."""
    import tilelang.language as T

    @T.prim_func
    def main(A: T.Tensor((size,), "float32"), C: T.Tensor((size,), "float32")):
        with T.Kernel(1, threads=threads):
            held = T.alloc_fragment((size,), "float32")
            T.copy(A, held)
            for i in T.Parallel(part):
                held[i] = held[i] * 2
            T.copy(held, C)

    return main


@case(
    params={
        "types": [
            ("float32", "float16"),
            ("float32", "bfloat16"),
            ("float16", "float32"),
            ("float16", "bfloat16"),
            ("int8", "float16"),
            ("int32", "float32"),
            ("float32", "int32"),
        ]
    },
    variants=[
        {"scope": ["shared", "fragment"], "converts": ["load", "store"], "stages": [0]},
        {"scope": ["shared"], "converts": ["load"], "stages": [2]},
    ],
    inputs=lambda types: [inputs.integers((64, 64), types[0], -100, 100)],
    reference=lambda a, types: numerics.convert(a, types[1]),
    allow_refusal=True,
    **also_on_c(scope="shared"),
)
def copy_converting(types, scope, converts, stages):
    """A copy between dtypes converts, also where they are equally wide and a bulk copy would fit."""
    import tilelang.language as T

    @T.prim_func
    def main(A: T.Tensor((64, 64), types[0]), C: T.Tensor((64, 64), types[1])):
        with T.Kernel(1, threads=128):
            tile = getattr(T, f"alloc_{scope}")((32, 64), types[converts == "load"])
            for half in T.Pipelined(2, num_stages=stages):
                T.copy(A[half * 32, 0], tile)
                T.copy(tile, C[half * 32, 0])

    return main


@case(
    params={"dtype": ["int8", "float16", "float32"], "region": REGIONS | {"odd": np.s_[1:4, 3:6, 1:14]}},
    variants={"scope": ["global", "shared", "fragment"]},
    inputs=lambda dtype: [inputs.inout(positions((4, 8, 32), dtype))],
    reference=lambda c, region: with_region(np.full_like(c, -3), c, region),
    allow_refusal=True,
    **also_on_c(scope="shared"),
)
def fill_region(dtype, region, scope, backend):
    """A fill covers its region from its start, and nothing else."""
    import tilelang.language as T

    @T.prim_func
    def main(C: T.Tensor((4, 8, 32), dtype)):
        with T.Kernel(1, threads=32):
            if scope == "global":
                T.fill(C[region], -3)
            else:
                held = allocator(scope, backend)((4, 8, 32), dtype)
                T.copy(C, held)
                T.fill(held[region], -3)
                T.copy(held, C)

    return main


@case(
    params={"dtype": ["float16", "float32"], "corner": [(16, 0), (0, 64), (8, 32), (3, 8)]},
    variants={"layout": ["plain", "swizzled"], "how": ["copy", "tma", "async"]},
    inputs=lambda dtype: [positions((16, 64), dtype)],
    reference=lambda a: (a, a),
    allow_refusal=True,
    **also_on_c(how="copy"),
)
def copy_shared_part(dtype, corner, layout, how):
    """Into and out of a part of a shared buffer, which has the pitch and the swizzle of the whole."""
    import tilelang.language as T
    from tilelang.layout import make_swizzled_layout

    part = np.s_[corner[0] : corner[0] + 16, corner[1] : corner[1] + 64]

    @T.prim_func
    def main(A: T.Tensor((16, 64), dtype), C: T.Tensor((16, 64), dtype), D: T.Tensor((16, 64), dtype)):
        with T.Kernel(1, threads=128):
            whole = T.alloc_shared((32, 128), dtype)
            if layout == "swizzled":
                T.annotate_layout({whole: make_swizzled_layout(whole)})
            elif how == "tma":
                # So that a row which the copy misses holds a known value.
                T.fill(whole, -1)
                T.sync_threads()
            for _ in T.Pipelined(2, num_stages=1 if how == "tma" else 0):
                if how == "async":
                    T.async_copy(A, whole[part])
                    T.ptx_wait_group(0)
                    T.sync_threads()
                else:
                    T.copy(A, whole[part], disable_tma=how != "tma")
                for i, j in T.Parallel(16, 64):
                    C[i, j] = whole[corner[0] + i, corner[1] + j]
                T.copy(whole[part], D, disable_tma=how != "tma")

    return main


@case(
    params={"dtype": ["float16", "float32"], "shape": [(40, 64), (33, 72), (5, 3), (32, 65)]},
    variants={"scope": ["shared", "fragment"], "unknown": ["rows", "both"]},
    inputs=lambda dtype, shape: [positions(shape, dtype)],
    reference=lambda a: a,
    allow_refusal=True,
    **also_on_c(scope="shared"),
)
def copy_dynamic(dtype, shape, scope, unknown):
    """Extents that are known only at run time may not be taken for multiples of a vector."""
    import tilelang.language as T

    rows, columns = T.dynamic("rows"), T.dynamic("columns") if unknown == "both" else shape[1]

    @T.prim_func
    def main(A: T.Tensor((rows, columns), dtype), C: T.Tensor((rows, columns), dtype)):
        with T.Kernel(T.ceildiv(columns, 64), T.ceildiv(rows, 32), threads=128) as (x, y):
            through(T, A[y * 32, x * 64], C[y * 32, x * 64], (32, 64), dtype, [scope], disable_tma=True)

    return main


@case(
    params={
        "seen": [("int32", 8, 64), ("int32", 32, 16), ("float32", 16, 32), ("int16", 16, 64), ("int64", 16, 16)],
        "written": ["before", "through"],
    },
    variants={"scope": ["shared", "fragment"], "threads": [32, 128]},
    inputs=lambda seen, written: [
        inputs.integers((16, 32), "int32", 2**23, 2**30)
        if written == "before"
        else inputs.integers((16, 32), "int32", 2**23, 2**30).view(seen[0]).reshape(seen[1:])
    ],
    reference=lambda a, seen, written: (
        a.view(seen[0]).reshape(seen[1:]) if written == "before" else a.view("int32").reshape(16, 32)
    ),
    allow_refusal=True,
    **also_on_c(scope="shared", threads=32),
)
def viewed(seen, written, scope, threads):
    """Another shape or dtype over the same memory, in both directions."""
    import tilelang.language as T

    own, other = T.Tensor((16, 32), "int32"), T.Tensor(seen[1:], seen[0])
    source, target = (own, other) if written == "before" else (other, own)

    @T.prim_func
    def main(A: source, C: target):
        with T.Kernel(1, threads=threads):
            held = getattr(T, f"alloc_{scope}")((16, 32), "int32")
            view = T.view(held, seen[1:], seen[0])
            T.copy(A, held if written == "before" else view)
            T.copy(view if written == "before" else held, C)

    return main
