"""The elementwise kernel in TileLang. Macros stand at the top level, where TileLang prepares them once."""

import tilelang.language as T
from tilelang import tvm

THREADS = 64


class Operations:
    """`tilelang.language`, where `const` makes a literal of a given dtype."""

    const = staticmethod((getattr(tvm, "tirx", None) or tvm.tir).const)

    def __getattr__(self, name):
        return getattr(T, name)


# Each of these says where a thread finds an operand: a buffer, and the index of its first lane.


def in_global(buffer, block, thread, threads, lanes):
    return buffer, (block * threads + thread) * lanes


@T.macro
def in_shared(buffer, block, thread, threads, lanes):
    shared = T.alloc_shared((threads * lanes,), buffer.dtype)
    T.copy(buffer[block * threads * lanes : (block + 1) * threads * lanes], shared)
    return shared, thread * lanes


@T.macro
def in_registers(buffer, block, thread, threads, lanes):
    registers = T.alloc_local((lanes,), buffer.dtype)
    for lane in T.vectorized(lanes):
        registers[lane] = buffer[(block * threads + thread) * lanes + lane]
    return registers, 0


@T.macro
def scalar(C, index, value, lanes):
    C[index(0)] = value(0)


@T.macro
def vector(C, index, value, lanes):
    for lane in T.vectorized(lanes):
        C[index(lane)] = value(lane)


def kernel(expression, size, dtypes, out, lanes, scope):
    # The C target has no thread index, so there each thread's share is a block.
    on_cpu = tvm.target.Target.current().kind.name == "c"
    threads = 1 if on_cpu else min(THREADS, size // lanes)
    place = {"global": in_global, "shared": in_shared, "register": in_registers}[scope]
    store = scalar if lanes == 1 else vector

    def work(buffers, C, block):
        thread = 0 if on_cpu else T.get_thread_binding()
        places = [place(each, block, thread, threads, lanes) for each in buffers]

        def value(lane):
            return expression(Operations(), *(buffer[first + lane] for buffer, first in places))

        store(C, lambda lane: (block * threads + thread) * lanes + lane, value, lanes)

    blocks = size // lanes // threads
    first, second, third = (T.Tensor((size,), dtype) for dtype in (dtypes * 3)[:3])
    result = T.Tensor((size,), out)

    def unary(A: first, C: result):
        with T.Kernel(blocks, threads=threads) as block:
            work([A], C, block)

    def binary(A: first, B: second, C: result):
        with T.Kernel(blocks, threads=threads) as block:
            work([A, B], C, block)

    def ternary(A: first, B: second, D: third, C: result):
        with T.Kernel(blocks, threads=threads) as block:
            work([A, B, D], C, block)

    return T.prim_func([unary, binary, ternary][len(dtypes) - 1])
