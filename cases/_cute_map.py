"""The elementwise kernel in CuTe DSL, and TileLang's operation names for it."""

import operator

import cutlass
from cutlass import cute

from harness.backends.cute import element_type

THREADS = 64


class Operations:
    floordiv, floormod = operator.floordiv, operator.mod
    min, max, abs = cutlass.min, cutlass.max, abs
    if_then_else = cutlass.select_

    @staticmethod
    def cast(a, dtype):
        return a != 0 if dtype == "bool" else a.to(element_type(dtype))

    @staticmethod
    def const(value, dtype):
        return element_type(dtype)(value)

    @staticmethod
    def ceildiv(a, b):
        return cute.ceil_div(a, b)


def kernel(expression, size, count, lanes):
    """On scalars, or on register vectors of `lanes` elements."""
    threads = min(THREADS, size // lanes)
    shape = {"grid": (size // threads // lanes, 1, 1), "block": (threads, 1, 1)}

    def element(tensors, c):
        index = cute.arch.block_idx()[0] * threads + cute.arch.thread_idx()[0]
        if lanes == 1:
            c[index] = c.element_type(expression(_Namespace(), *(each[index] for each in tensors)))
        else:
            *loaded, target = (cute.local_tile(each, (lanes,), (index,)) for each in (*tensors, c))
            target.store(expression(_Namespace(), *(each.load() for each in loaded)))

    @cute.kernel
    def mapped(tensors, c):
        element(tensors, c)

    @cute.jit
    def unary(a, c):
        mapped((a,), c).launch(**shape)

    @cute.jit
    def binary(a, b, c):
        mapped((a, b), c).launch(**shape)

    @cute.jit
    def ternary(a, b, d, c):
        mapped((a, b, d), c).launch(**shape)

    return [unary, binary, ternary][count - 1]


class _Namespace:
    def __getattr__(self, name):
        return getattr(Operations, name, None) or getattr(cute.math, name)
