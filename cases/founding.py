"""The three reports that this project began with, each beside its controls, and faults that show with no GPU."""

import operator

import numpy as np
from _elementwise import FP8, ISSUE, TILELANG_GPU, elementwise, padded, values_of

from harness import case, fault, inputs, numerics

# Report 1: e5m2 loses infinity.


@elementwise(
    params={"src": ["float32", "float16", "bfloat16"], "dst": FP8},
    variants={"lanes": [1, 2, 4, 8]},
    inputs=values_of,
    is_cast=True,
    allow_refusal=False,
    # CuTe DSL converts fp8 from sm_89 on.
    when=lambda backend, arch: "cute" not in backend or arch != "sm_80",
)
def fp8_infinity(m, a, dst):
    """Infinity stays infinite in e5m2. e4m3fn, which has none, is the control."""
    return m.cast(a, dst)


fault(
    fp8_infinity,
    "e5m2 loses infinity",
    link=ISSUE(2944),
    backends=[*TILELANG_GPU, "cute", "triton"],
    params={"dst": "float8_e5m2"},
    where=lambda a: np.isinf(a),
    gives=lambda a: np.copysign(57344, numerics.widen(a)),
)


# Report 2: UE5M3 decodes its top binade as infinity.


def cute_cast(inputs, dst):
    import _cute_map

    return _cute_map.kernel(lambda m, a: m.cast(a, dst), inputs[0].size, 1, lanes=4)


@case(dsl="cute", archs=["sm_107"], inputs=lambda: [inputs.every("ue5m3")], reference=lambda a: a.astype(np.float32))
def ue5m3_decode(inputs):
    """Codes 248 to 254 are 65536 to 114688."""
    return cute_cast(inputs, "float32")


@case(
    dsl="cute",
    archs=["sm_107"],
    inputs=lambda: values_of("float32", "ue5m3"),
    reference=lambda a, rounding="nearest-even": numerics.convert(a, "ue5m3", rounding=rounding),
)
def ue5m3_encode(inputs):
    """The other direction."""
    return cute_cast(inputs, "float8_e5m3fnu")


@case(
    dsl="cute",
    archs=["sm_89+", "sm_107"],
    inputs=lambda: [inputs.every("float8_e4m3fn")],
    reference=lambda a: a.astype(np.float32),
)
def e4m3fn_decode(inputs):
    """The control for UE5M3."""
    return cute_cast(inputs, "float32")


@case(
    dsl="cute",
    archs=["sm_100", "sm_107", "sm_120"],
    params={"src": ["float4_e2m1fn", "float6_e2m3fn", "float6_e3m2fn", "float8_e8m0fnu"]},
    inputs=lambda src: padded(inputs.every(src)),
    reference=lambda a: a.astype(np.float32),
)
def narrow_decode(src):
    """The report's open question: whether the other narrow formats share the fault."""
    import cutlass
    from cutlass import cute

    from harness.backends.cute import element_type

    lanes = 16
    width = lanes * numerics.format_of(src).bits // 8

    @cute.kernel
    def kernel(a, c):
        # CuTe DSL has no copy for six-bit elements, so bytes are loaded and then reinterpreted.
        index = cute.arch.thread_idx()[0]
        raw = cute.make_tensor(cute.recast_ptr(a.iterator, dtype=cutlass.Uint8) + index * width, (width,))
        narrow = raw.load().bitcast(element_type(src))
        cute.local_tile(c, (lanes,), (index,)).store(narrow.to(cutlass.Float32))

    @cute.jit
    def launch(a, c):
        kernel(a, c).launch(grid=(1, 1, 1), block=(cute.size(c) // lanes, 1, 1))

    return launch


fault(
    ue5m3_decode,
    "UE5M3 decodes its top binade as infinity",
    link="https://github.com/NVIDIA/cutlass/issues/3602",
    where=lambda a: (numerics.codes(a) >= 248) & (numerics.codes(a) <= 254),
    gives=lambda a: np.inf,
)


# Report 3: unsigned loads turn signed on TileLang's CuTeDSL backend. Fixed in 0.1.16, so no fault is declared.

UNSIGNED = ["uint8", "uint16", "uint32"]
WIDER = [
    {"src": ["uint8"], "dst": ["int16", "uint16", "int32", "uint32", "int64", "float16", "float32"]},
    {"src": ["uint16"], "dst": ["int32", "uint32", "int64", "float32"]},
    {"src": ["uint32"], "dst": ["int64", "float32", "float64"]},
]
ORDERS = {"lt": operator.lt, "gt": operator.gt, "le": operator.le}
CONTROLS = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "eq": operator.eq,
    "and": operator.and_,
    "or": operator.or_,
}
BY_LITERAL = {"shr": operator.rshift, "floordiv": operator.floordiv, "mod": operator.mod}


def operands(src):
    return padded(*inputs.pairs(src))


@elementwise(params=WIDER, inputs=lambda src: values_of(src), is_cast=True, allow_refusal=False)
def unsigned_cast(m, a, dst):
    """An unsigned source is zero-extended."""
    return m.cast(a, dst)


@elementwise(params={"src": UNSIGNED, "op": ORDERS}, inputs=operands, allow_refusal=False)
def unsigned_compare(m, a, b, op):
    """A value with its top bit set is large, not negative."""
    return m.cast(op(a, b), "int32")


@elementwise(params={"src": UNSIGNED, "op": ["min", "max"]}, inputs=operands, allow_refusal=False)
def unsigned_min_max(m, a, b, op):
    """max(200, 50) is 200."""
    return getattr(m, op)(a, b)


@elementwise(params={"src": UNSIGNED, "op": CONTROLS}, inputs=operands, allow_refusal=False)
def control_arithmetic(m, a, b, src, op):
    """Operations that the report found right."""
    return m.cast(op(a, b), src)


@elementwise(params={"src": UNSIGNED, "op": BY_LITERAL}, inputs=lambda src: values_of(src), allow_refusal=False)
def control_by_literal(m, a, src, op):
    """Right with an unsigned literal. With a loaded operand they were wrong too: see `shift` and `runtime_divisor`."""
    return m.cast(op(a, m.const(3, src)), src)


@elementwise(
    params=[{"src": [each], "dst": [each]} for each in UNSIGNED] + [{"src": ["int8"], "dst": ["int32"]}],
    inputs=lambda src: values_of(src),
    is_cast=True,
    allow_refusal=False,
)
def control_copy(m, a, dst):
    """Plain copies, and a signed source, which is rightly sign-extended."""
    return m.cast(a, dst)


# Faults that the C backend shares, so that a machine with no GPU meets real ones.


@elementwise(
    inputs=lambda: padded(
        np.repeat(np.arange(-9, 10, dtype=np.int32), 6), np.tile(np.int32([-4, -3, -1, 1, 3, 4]), 19)
    ),
    dsls=(),
    allow_refusal=False,
)
def ceildiv_signs(m, a, b):
    """ceildiv(7, -3) is -2."""
    return m.ceildiv(a, b)


@elementwise(inputs=lambda: values_of("float32"), allow_refusal=False)
def times_zero(m, a):
    """Infinity times zero is NaN, and a negative number times zero is -0."""
    return a * 0.0


@case(inputs=lambda: [inputs.inout(np.int32([1, 7]))], reference=lambda c: np.int32([0, c[1]]))
def changed_condition():
    """The second `if` sees what the first one stored. Wrong in 0.1.12 (report 2744)."""
    import tilelang.language as T

    @T.prim_func
    def main(C: T.Tensor((2,), "int32")):
        with T.Kernel(1, threads=1):
            if C[0] > 0:
                C[0] = 0
            if C[0] > 0:
                C[1] = 1

    return main


fault(ceildiv_signs, "ceildiv is wrong for a negative divisor", link=ISSUE(2943), gives=lambda a, b: (a + b - 1) // b)
fault(times_zero, "x * 0.0 is folded to 0", link=ISSUE(2638), backends="tilelang-*", gives=lambda a: 0)
