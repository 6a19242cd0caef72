"""One elementwise kernel for each DSL. A case supplies the expression, and the template the loops and memory."""

from harness import numerics

THREADS = 64


def padded(*arrays, multiple=512):
    """Repeat the elements up to a length that every lane count divides."""
    import numpy as np

    return [np.resize(each, -(-each.size // multiple) * multiple) for each in arrays]


def dtype_of(array):
    return numerics.format_of(array).name


def tilelang_map(expression, inputs, out, lanes=1, scope="global"):
    """`expression(T, a, ...)` on one to three inputs, `lanes` at a time, read from global or shared memory or registers."""
    import tilelang.language as T

    size, dtypes = inputs[0].size, [dtype_of(each) for each in inputs]
    threads = min(THREADS, size // lanes)
    tile = threads * lanes
    assert size % tile == 0

    @T.macro
    def stage(buffer, block, thread):
        if scope == "shared":
            staged = T.alloc_shared((tile,), buffer.dtype)
            T.copy(buffer[block * tile : (block + 1) * tile], staged)
            return staged, thread * lanes
        else:
            staged = T.alloc_local((lanes,), buffer.dtype)
            for lane in T.vectorized(lanes):
                staged[lane] = buffer[block * tile + thread * lanes + lane]
            return staged, 0

    def placed(buffers, block, thread):
        if scope == "global":
            return [(each, block * tile + thread * lanes) for each in buffers]
        return [stage(each, block, thread) for each in buffers]

    def value(places, lane):
        return expression(T, *(buffer[first + lane] for buffer, first in places))

    @T.macro
    def work(buffers, C, block, thread):
        places = placed(buffers, block, thread)
        if lanes == 1:
            C[block * tile + thread] = value(places, 0)
        else:
            for lane in T.vectorized(lanes):
                C[block * tile + thread * lanes + lane] = value(places, lane)

    @T.macro
    def body(buffers, C):
        # The C target has no thread index, so there each element group is a block of its own.
        if on_cpu():
            with T.Kernel(size // tile, threads=1) as block:
                for thread in T.serial(threads):
                    work(buffers, C, block, thread)
        else:
            with T.Kernel(size // tile, threads=threads) as block:
                work(buffers, C, block, T.get_thread_binding())

    first, second, third = (dtypes * 3)[:3]
    if len(inputs) == 1:

        @T.prim_func
        def main(A: T.Tensor((size,), first), C: T.Tensor((size,), out)):
            body([A], C)

    elif len(inputs) == 2:

        @T.prim_func
        def main(A: T.Tensor((size,), first), B: T.Tensor((size,), second), C: T.Tensor((size,), out)):
            body([A, B], C)

    else:

        @T.prim_func
        def main(A: T.Tensor((size,), first), B: T.Tensor((size,), second), D: T.Tensor((size,), third), C: T.Tensor((size,), out)):
            body([A, B, D], C)

    return main


def on_cpu():
    from tilelang import tvm

    return tvm.target.Target.current().kind.name == "c"


def cute_map(expression, inputs, lanes=1):
    """`expression(a, ...)` on one or two inputs: on scalars, or on register vectors of `lanes` elements."""
    import cutlass
    from cutlass import cute

    size = inputs[0].size
    threads = min(THREADS, size // lanes)

    def element(tensors, c):
        index = cute.arch.block_idx()[0] * threads + cute.arch.thread_idx()[0]
        if lanes == 1:
            result = expression(*(each[index] for each in tensors))
            c[index] = cutlass.Uint8(result) if isinstance(result, cutlass.Boolean) else result
        else:
            *loaded, target = (cute.local_tile(each, (lanes,), (index,)) for each in (*tensors, c))
            target.store(expression(*(each.load() for each in loaded)))

    @cute.kernel
    def kernel(tensors, c):
        element(tensors, c)

    @cute.jit
    def unary(a, c):
        kernel((a,), c).launch(grid=(size // threads // lanes, 1, 1), block=(threads, 1, 1))

    @cute.jit
    def binary(a, b, c):
        kernel((a, b), c).launch(grid=(size // threads // lanes, 1, 1), block=(threads, 1, 1))

    return unary if len(inputs) == 1 else binary


def tilelang_cast(inputs, dst, lanes=1):
    return tilelang_map(lambda T, a: T.cast(a, dst), inputs, dst, lanes)


def cute_cast(inputs, dst, lanes=1):
    from harness.backends.cute import element_type

    return cute_map(lambda a: a.to(element_type(dst)), inputs, lanes)


def torch_cast(dst):
    import torch

    return lambda a: a.to(getattr(torch, dst))
