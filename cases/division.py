"""Division and indices: floor, trunc and ceil forms in all four sign quadrants."""

import numpy as np
from _elementwise import FLOATS, INTEGERS, TILELANG_GPU, elementwise, padded
from _exact import Exact

from harness import case, inputs

FORMS = ["floordiv", "floormod", "truncdiv", "truncmod", "ceildiv"]
OFFSET = 37


def has_form(form, backend):
    # torch has no ceiling division. CuTe DSL has // and %, and its ceil_div is for shapes.
    return form in {"torch": FORMS[:4], "cute": FORMS[:2]}.get(backend, FORMS)


def divisible(dtype, form):
    a, b = inputs.pairs(dtype, op="divide")
    if form == "ceildiv":
        # It is defined as (a + b - 1) // b, so that sum must fit.
        total, limits = a.astype(object) + b.astype(object), np.iinfo(dtype)
        keep = (limits.min + 1 < total) & (total <= limits.max)
        a, b = a[keep], b[keep]
    return padded(a, b)


@elementwise(params={"dtype": INTEGERS, "form": FORMS}, variants={"lanes": [1, 2, 4]}, inputs=divisible, when=has_form)
def runtime_divisor(m, a, b, form):
    """Every pair at 8 bits, and every pair of edges beyond."""
    return getattr(m, form)(a, b)


def around_zero(dtype):
    limits = np.iinfo(dtype)
    near, far = range(-100, 100), [limits.max - 20, limits.max // 3, limits.min + 20]
    return padded(np.array([each for each in (*near, *far) if each >= limits.min], dtype), multiple=256)


@elementwise(
    params=[
        {"dtype": ["int8", "int32", "int64"], "form": FORMS, "divisor": [1, 3, 8, -1, -3, -8]},
        {"dtype": ["uint8", "uint32"], "form": FORMS, "divisor": [3, 8]},
    ],
    variants={"lanes": [1, 4]},
    inputs=around_zero,
    when=has_form,
)
def literal_divisor(m, a, dtype, form, divisor):
    """Powers of two become shifts and masks, which round the other way on negative numbers."""
    return getattr(m, form)(a, m.const(divisor, dtype))


@elementwise(
    params={"form": FORMS, "dividend": [7, -7, 0]},
    inputs=lambda: padded(np.int32([each for each in range(-20, 21) if each]), multiple=64),
    when=has_form,
)
def literal_dividend(m, b, form, dividend):
    """The sign of a literal is known, and that of the divisor is not."""
    return getattr(m, form)(m.const(dividend, "int32"), b)


@case(
    params={"form": FORMS, "divisor": [4, 7, -4, -7], "scale": [1, -3]},
    variants={"index": ["block", "serial", "parallel", "vectorized"]},
    inputs=lambda: [],
    reference=lambda form, divisor, scale: getattr(Exact(), form)(
        np.arange(96, dtype=np.int32) * scale - OFFSET, divisor
    ),
    allow_refusal=True,
)
def index_operand(form, divisor, scale, index):
    """The simplifier knows the range of an index, and rewrites the division with it."""
    import tilelang.language as T

    def value(i):
        return getattr(T, form)(i * scale - OFFSET, divisor)

    @T.prim_func
    def main(C: T.Tensor((96,), "int32")):
        with T.Kernel({"block": 96, "vectorized": 24}.get(index, 1), threads=32 if index == "parallel" else 1) as block:
            if index == "block":
                C[block] = value(block)
            elif index == "serial":
                for i in T.serial(96):
                    C[i] = value(i)
            elif index == "parallel":
                for i in T.Parallel(96):
                    C[i] = value(i)
            else:
                for i in T.vectorized(4):
                    C[block * 4 + i] = value(block * 4 + i)

    return main


GATHERS = {
    "mod": lambda i, j, n: j % n,
    "div": lambda i, j, n: j // n,
    "sum_mod": lambda i, j, n: (i + j) % n,
    "shifted_div": lambda i, j, n: (j + 1) // n,
    "mirrored_mod": lambda i, j, n: (63 - j) % n,
}


@case(
    params={"index": GATHERS, "n": [2, 3, 6, 7, 8], "dtype": ["int16", "int32"]},
    variants={"threads": [32, 128]},
    inputs=lambda dtype: [np.arange(100, 164, dtype=dtype)],
    reference=lambda b, index, n: b[index(*np.indices((16, 64)), n)],
    backends=TILELANG_GPU,
)
def divided_index(index, n, dtype, threads):
    """A gather whose index wraps or steps inside a vector must not be vectorised as if it did not."""
    import tilelang.language as T

    @T.prim_func
    def main(B: T.Tensor((64,), dtype), C: T.Tensor((16, 64), dtype)):
        with T.Kernel(1, threads=threads):
            for i, j in T.Parallel(16, 64):
                C[i, j] = B[index(i, j, n)]

    return main


@case(
    params={"size": [1, 31, 63, 65, 127, 257]},
    variants={"tile": [32, 48, 256], "extent": ["static", "dynamic"]},
    inputs=lambda size: [np.arange(size, dtype=np.int32)],
    reference=lambda a: a * 3 + 1,
)
def ragged_extent(size, tile, extent, backend):
    """The last tile is partial: all of the output is written, and nothing past it."""
    import tilelang.language as T

    n = size if extent == "static" else T.dynamic("n")

    @T.prim_func
    def main(A: T.Tensor((n,), "int32"), C: T.Tensor((n,), "int32")):
        with T.Kernel(T.ceildiv(n, tile), threads=1 if backend == "tilelang-c" else 32) as block:
            for i in T.Parallel(tile):
                C[block * tile + i] = A[block * tile + i] * 3 + 1

    return main


@elementwise(params={"dtype": FLOATS}, variants={"lanes": [1, 2, 4]}, inputs=lambda dtype: padded(*inputs.pairs(dtype)))
def float_divide(m, a, b):
    """Correctly rounded, also among subnormals and by zero."""
    return a / b
