"""All 2^32 inputs, on a GPU: `pytest -m exhaustive`."""

from _elementwise import FP8, elementwise

from harness import inputs, numerics, tolerance

# Sixteen bytes of input a thread keep memory busy.
OPTIONS = {"exhaustive": True, "variants": {"lanes": [4]}, "archs": ["gpu"], "allow_refusal": False, "is_cast": True}


@elementwise(params={"dst": [*FP8, "float16", "bfloat16"]}, inputs=lambda: inputs.sweep("float32"), **OPTIONS)
def every_float32_cast(m, a, dst):
    """Stored as runs, and held to the reference on every input."""
    return m.cast(a, dst)


@elementwise(inputs=lambda: inputs.sweep("float32"), reference=lambda a: numerics.convert(a, "int32"), **OPTIONS)
def every_float32_to_int32(m, a):
    """C leaves this open out of range. NVIDIA's GPUs clamp, and make NaN zero."""
    return m.cast(a, "int32")


@elementwise(
    params={"function": ["exp", "exp2", "log", "log2", "sqrt", "rsqrt", "sin", "cos", "tanh"]},
    inputs=lambda: inputs.sweep("float32"),
    tolerance=tolerance(ulps=4),
    **OPTIONS,
)
def every_float32_argument(m, a, function):
    """Any changed bit changes a digest. The reference sees about two thousand inputs."""
    return getattr(m, function)(a)


@elementwise(
    params={"dtype": ["float16", "bfloat16"], "op": {"add": lambda a, b: a + b, "mul": lambda a, b: a * b}},
    inputs=lambda dtype: inputs.sweep(dtype, dtype),
    **OPTIONS,
)
def every_half_pair(m, a, b, op):
    """Both operands through all their codes."""
    return op(a, b)
