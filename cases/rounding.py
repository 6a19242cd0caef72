"""Cast rounding: each midpoint of the destination, and one source ULP to either side."""

import operator

from _elementwise import FLOATS, FP8, INTEGERS, bits, elementwise, padded, values_of

from harness import inputs

LANES = {"lanes": [1, 2, 4, 8]}


@elementwise(
    params={"src": ["float32", "float64"], "dst": FLOATS},
    variants=LANES,
    inputs=values_of,
    is_cast=True,
    # A cast to the same dtype is a copy.
    when=lambda src, dst: src != dst,
)
def float_to_float(m, a, dst):
    """A float64 source shows a detour through float32 as double rounding."""
    return m.cast(a, dst)


@elementwise(
    params={"src": INTEGERS, "dst": [*FLOATS, *FP8]}, variants={"lanes": [1, 2, 4]}, inputs=values_of, is_cast=True
)
def integer_to_float(m, a, dst):
    """259 is 260 in bfloat16."""
    return m.cast(a, dst)


@elementwise(
    params={"src": [*FLOATS, *FP8], "dst": INTEGERS}, variants={"lanes": [1, 4]}, inputs=values_of, is_cast=True
)
def float_to_integer(m, a, dst):
    """The fraction is dropped. Values out of range are left out."""
    return m.cast(a, dst)


@elementwise(
    params={
        "dst": ["float16", "bfloat16", *FP8],
        "op": {"none": lambda a, b: a, "add": operator.add, "mul": operator.mul},
    },
    variants={"lanes": [1, 2, 4]},
    inputs=lambda dst: [inputs.uniform(512, "float32", -8, 8, seed=seed) for seed in (1, 2)],
)
def narrow_operate_widen(m, a, b, dst, op):
    """Each rounding on the way counts, though nothing is stored between them."""
    return m.cast(op(m.cast(a, dst), m.cast(b, dst)), "float32")


@elementwise(
    params={"dtype": FLOATS, "mode": ["floor", "ceil", "trunc", "round", "nearbyint"]},
    variants={"lanes": [1, 4]},
    inputs=lambda dtype: values_of(dtype) if bits(dtype) == 16 else padded(inputs.edges(dtype, to="int64")),
    dsls=["torch"],
)
def to_whole(m, a, mode):
    """Each rounding mode on halves, and on numbers too large to have a fraction."""
    return getattr(m, mode)(a)
