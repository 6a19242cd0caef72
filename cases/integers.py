"""Integer sign and width: all eight types at their edges and above 2^32, from every kind of memory."""

import operator

import numpy as np
from _elementwise import INTEGERS, SIGNED, bits, elementwise, padded, values_of

from harness import case, inputs, numerics

PLACES = [{"lanes": [1, 4], "scope": ["global"]}, {"lanes": [1], "scope": ["register"]}]
ARITHMETIC = {
    "add": lambda m, a, b: a + b,
    "sub": lambda m, a, b: a - b,
    "mul": lambda m, a, b: a * b,
    "and": lambda m, a, b: a & b,
    "or": lambda m, a, b: a | b,
    "xor": lambda m, a, b: a ^ b,
    "min": lambda m, a, b: m.min(a, b),
    "max": lambda m, a, b: m.max(a, b),
}
CHAINS = {
    "add_shr": lambda m, a, b, one: (a + b) >> one,
    "sub_lt": lambda m, a, b, one: m.cast(a - b < b, "int32"),
    "mul_widen": lambda m, a, b, one: m.cast(a * b, "int64"),
    "add_float": lambda m, a, b, one: m.cast(a + b, "float64"),
    "not_shr": lambda m, a, b, one: ~a >> one,
    "not_eq": lambda m, a, b, one: m.cast(~a == b, "int32"),
    "add_max": lambda m, a, b, one: m.max(a + b, b),
    "select_widen": lambda m, a, b, one: m.cast(m.if_then_else(a < b, a, b), "int64"),
}


def pairs(dtype):
    return padded(*inputs.pairs(dtype))


@elementwise(
    params={"src": INTEGERS, "dst": INTEGERS}, variants=PLACES, inputs=lambda src: values_of(src), is_cast=True
)
def integer_cast(m, a, dst):
    """The source's sign decides the extension, and narrowing keeps the low bits."""
    return m.cast(a, dst)


@elementwise(params={"dtype": INTEGERS, "op": ARITHMETIC}, variants=PLACES, inputs=pairs)
def integer_arithmetic(m, a, b, op):
    """Results wrap."""
    return op(m, a, b)


@elementwise(
    params={"dtype": INTEGERS, "op": {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}},
    variants=PLACES,
    inputs=pairs,
)
def integer_compare(m, a, b, op):
    """The top bit is a sign in signed types only."""
    return m.cast(op(a, b), "int32")


@elementwise(
    params={"dtype": INTEGERS, "op": {"shl": operator.lshift, "shr": operator.rshift}},
    variants=PLACES,
    inputs=lambda dtype: padded(*inputs.pairs(dtype, op="shift")),
)
def shift(m, a, b, op):
    """By every count below the width."""
    return op(a, b)


FROM_SHARED = {
    "widen": lambda m, a, b: m.cast(a, "int64") + m.cast(m.cast(b, "float32") < 0, "int64"),
    "lt": lambda m, a, b: m.cast(a < b, "int32"),
    "max": ARITHMETIC["max"],
}


@elementwise(
    params={"dtype": INTEGERS, "op": FROM_SHARED},
    variants={"lanes": [1, 4], "scope": ["shared"]},
    inputs=pairs,
    dsls=(),
)
def from_shared(m, a, b, op):
    """An operand keeps its sign on the way through shared memory."""
    return op(m, a, b)


def negatable(dtype):
    (values,) = values_of(dtype)
    return [np.where(values == np.iinfo(dtype).min, values.dtype.type(0), values)]


@elementwise(
    params=[
        {"dtype": SIGNED, "op": {"neg": lambda m, a: -a}},
        {"dtype": INTEGERS, "op": {"abs": lambda m, a: m.abs(a), "not": lambda m, a: ~a}},
    ],
    variants=PLACES,
    inputs=negatable,
)
def integer_unary(m, a, op):
    """Without the most negative value, which has no opposite."""
    return op(m, a)


@elementwise(params={"dtype": INTEGERS}, variants={"lanes": [1, 4]}, inputs=lambda dtype: values_of(dtype), dsls=())
def popcount(m, a):
    """Sign extension would count bits that are not there."""
    return m.popcount(a)


def without_signed_overflow(dtype):
    """It is undefined from 32 bits up, where a compiler may reason from its absence."""
    a, b = inputs.pairs(dtype)
    if dtype in ("int32", "int64"):
        limit = 2 ** (bits(dtype) // 2 - 1)
        keep = (-limit < a) & (a < limit) & (-limit < b) & (b < limit)
        a, b = a[keep], b[keep]
    return padded(a, b)


@elementwise(params={"dtype": INTEGERS, "op": CHAINS}, variants={"lanes": [1, 4]}, inputs=without_signed_overflow)
def chain(m, a, b, dtype, op):
    """Two operations with no store between them: the first wraps to its type all the same."""
    return op(m, a, b, m.const(1, dtype))


@elementwise(
    params={"src": ["int32", "uint32", "int64"], "via_dtype": ["int8", "uint8", "int16", "uint16"]},
    variants={"lanes": [1, 4]},
    inputs=lambda src: values_of(src),
)
def narrow_and_back(m, a, src, via_dtype):
    """Two casts that must not cancel."""
    return m.cast(m.cast(a, via_dtype), src)


@elementwise(
    params={
        "types": [("int8", "int32"), ("uint8", "int32"), ("uint16", "int64"), ("int32", "int64"), ("uint32", "int64")],
        "op": {"xor": ARITHMETIC["xor"], "max": ARITHMETIC["max"], "lt": FROM_SHARED["lt"]},
    },
    variants={"lanes": [1, 4]},
    inputs=lambda types: padded(*(each.ravel() for each in np.meshgrid(*map(inputs.edges, types)))),
    dsls=(),
)
def mixed_widths(m, a, b, op):
    """The narrower operand is widened by its own sign, though no cast is written."""
    return op(m, a, b)


@elementwise(
    params={
        "dtype": ["uint8", "int16", "uint32", "int64", "uint64"],
        "op": {name: FROM_SHARED.get(name) or ARITHMETIC[name] for name in ("and", "xor", "max", "lt")},
    },
    variants={"lanes": [1, 4]},
    inputs=lambda dtype: values_of(dtype),
    dsls=(),
)
def large_literal(m, a, dtype, op):
    """A literal that needs the whole width of its type, and for an unsigned one the top bit."""
    return op(m, a, m.const(np.iinfo(dtype).max // 4 * 3, dtype))


@elementwise(
    params={"dtype": ["int32", "uint32", "int64", "uint64"]},
    inputs=lambda dtype: values_of(dtype),
    reference=lambda a, dtype: np.int32([bits(dtype) - int(each).bit_length() for each in numerics.codes(a)]),
    dsls=(),
)
def leading_zeros(m, a):
    """Counted over the width of the type."""
    return m.clz(a)


def stores_scalars(dtype):
    import tilelang.language as T

    kind = getattr(T, dtype)

    @T.prim_func
    def main(C: T.Tensor((2,), dtype), low: kind, high: kind):
        with T.Kernel(1, threads=1):
            C[0] = low
            C[1] = high

    return main


def ends(dtype):
    form = numerics.format_of(dtype)
    # Above 2^63, a launcher that takes Python's integers has none to pass.
    return np.array([-0.1, 1 / 3] if form.is_float else [form.min, min(form.max, 2**63 - 1)], dtype)


@case(
    params={"dtype": [*INTEGERS, "bool", "float32", "float64"]},
    inputs=lambda dtype: [inputs.inout(np.zeros(2, dtype)), *ends(dtype)],
    reference=lambda c, low, high: np.array([low, high], c.dtype),
    # TileLang's launchers for the GPU take no others.
    when=lambda backend, dtype: backend == "tilelang-c" or (bits(dtype) >= 32 and dtype != "uint64"),
    allow_refusal=True,
)
def scalar_argument(dtype):
    """Both ends of an integer's range, and every digit of a float, arrive."""
    return stores_scalars(dtype)


@case(
    inputs=lambda: [inputs.inout(np.zeros(2, np.float32)), np.finfo(np.float32).min, np.finfo(np.float32).max],
    reference=lambda c, low, high: np.float32([low, high]),
)
def largest_scalar():
    """A scalar's value must not decide whether the kernel compiles."""
    return stores_scalars("float32")
