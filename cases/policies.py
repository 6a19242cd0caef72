"""What the backends do on purpose. Each holds for every case whose reference takes the setting."""

from _elementwise import INTEGERS

from harness import policy

COMPILED = ["tilelang-cuda", "tilelang-cutedsl", "cute", "triton"]

# Overflow.
policy(reason="as cvt.satfinite", backends="tilelang-cuda", params={"dst": "float8_e5m2"}, overflow="saturate")
policy(reason="as cvt.satfinite", backends=COMPILED[1:], params={"dst": "float8_e5m2"}, overflow="saturate")
policy(reason="as cvt.satfinite", backends=COMPILED, params={"dst": "float8_e4m3fn"}, overflow="saturate")
TORCH_E4M3 = {"backends": "torch", "params": {"dst": "float8_e4m3fn"}}
policy(reason="overflow is NaN in 2.11 and 448 in 2.13", **TORCH_E4M3, versions=">=2.12", overflow="saturate")
# The reference is exact, so this leaves only the sign and payload of a NaN unchecked.
policy(
    ["fp8_infinity", "encode", "fp8_to_fp8", "integer_to_float"],
    "the CPU's record of an overflow must serve both releases",
    **TORCH_E4M3,
    archs="cpu",
    when=lambda src: src not in ("int8", "uint8"),
    bitwise=False,
)

# Rounding.
policy("ue5m3_encode", "a scale factor rounds up, so that what it scales cannot overflow", rounding="up")
policy(
    reason="CUTLASS's bfloat16 truncates an integer, and the fix was declined",
    link="https://github.com/tile-ai/tilelang/issues/2483",
    backends="tilelang-cuda",
    params={"src": INTEGERS, "dst": "bfloat16"},
    versions="<=0.1.16",
    rounding="toward-zero",
    via="float32",
)
policy("to_whole", "C's round()", backends="tilelang-c", params={"mode": "round"}, ties="nearest-away")

# NaN in min and max.
policy(reason="as IEEE 754-2019's minimum and maximum", backends=["torch", "cute"], nan="propagate")
policy(reason="TileLang leaves it to the target, and C's is a > b ? a : b", backends="tilelang-c", nan="second")

# The host's math library differs from machine to machine, so only the reference judges what calls it.
policy(["plain", "two_arguments", "literal_power", "literal_argument"], "libm", archs="cpu", bitwise=False)
policy(["plain", "two_arguments"], "each torch brings its own CUDA math library", backends="torch", bitwise=False)
