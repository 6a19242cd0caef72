"""The elementwise kernel in TileLang. Macros stand at the top level, where TileLang prepares them once."""

import tilelang.language as T
from tilelang import tvm

THREADS = 64


class Operations:
    """`tilelang.language`, where `const` makes a literal of a given dtype."""

    const = staticmethod((getattr(tvm, "tirx", None) or tvm.tir).const)

    def __getattr__(self, name):
        return getattr(T, name)


def on_cpu():
    return tvm.target.Target.current().kind.name == "c"


@T.macro
def staged(buffer, block, thread, threads, lanes, scope):
    """Where a thread finds its operands: a buffer, and the index of its first lane."""
    if scope == "shared":
        shared = T.alloc_shared((threads * lanes,), buffer.dtype)
        T.copy(buffer[block * threads * lanes : (block + 1) * threads * lanes], shared)
        return shared, thread * lanes
    else:
        registers = T.alloc_local((lanes,), buffer.dtype)
        for lane in T.vectorized(lanes):
            registers[lane] = buffer[(block * threads + thread) * lanes + lane]
        return registers, 0


def operands(buffers, block, thread, threads, lanes, scope):
    if scope == "global":
        return [(each, (block * threads + thread) * lanes) for each in buffers]
    return [staged(each, block, thread, threads, lanes, scope) for each in buffers]


def value(expression, places, lane):
    return expression(Operations(), *(buffer[first + lane] for buffer, first in places))


@T.macro
def work(expression, buffers, C, block, thread, threads, lanes, scope):
    places = operands(buffers, block, thread, threads, lanes, scope)
    if lanes == 1:
        C[block * threads + thread] = value(expression, places, 0)
    else:
        for lane in T.vectorized(lanes):
            C[(block * threads + thread) * lanes + lane] = value(expression, places, lane)


@T.macro
def launch(expression, buffers, C, size, lanes, scope):
    # The C target has no thread index, so there each thread's share is a block.
    if on_cpu():
        with T.Kernel(size // lanes, threads=1) as block:
            work(expression, buffers, C, block, 0, 1, lanes, scope)
    else:
        with T.Kernel(size // lanes // min(THREADS, size // lanes), threads=min(THREADS, size // lanes)) as block:
            work(expression, buffers, C, block, T.get_thread_binding(), min(THREADS, size // lanes), lanes, scope)


def kernel(expression, size, dtypes, out, lanes, scope):
    first, second, third = (T.Tensor((size,), dtype) for dtype in (dtypes * 3)[:3])
    result = T.Tensor((size,), out)

    def unary(A: first, C: result):
        launch(expression, [A], C, size, lanes, scope)

    def binary(A: first, B: second, C: result):
        launch(expression, [A, B], C, size, lanes, scope)

    def ternary(A: first, B: second, D: third, C: result):
        launch(expression, [A, B, D], C, size, lanes, scope)

    return T.prim_func([unary, binary, ternary][len(dtypes) - 1])
