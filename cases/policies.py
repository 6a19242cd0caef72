"""What the backends do on purpose. These hold for every case whose reference takes the setting."""

from _elementwise import FP8

from harness import policy

COMPILED = ["tilelang-cuda", "tilelang-cutedsl", "cute"]

policy(reason="finite overflow saturates, as cvt.satfinite does", backends=COMPILED, params={"dst": "float8_e5m2"}, overflow="saturate")
policy(reason="no infinity, so cvt.satfinite is right", backends=COMPILED, params={"dst": "float8_e4m3fn"}, overflow="saturate")

TORCH_E4M3 = {"backends": "torch", "params": {"dst": "float8_e4m3fn"}}
policy(reason="overflow is NaN in 2.11 and 448 in 2.13", **TORCH_E4M3, versions=">=2.12", overflow="saturate")
policy(reason="so that one record serves both", **TORCH_E4M3, bitwise=False)
policy("ue5m3_encode", "a scale factor rounds up, so that what it scales cannot overflow", rounding="up")
policy(reason="torch.maximum and torch.minimum propagate NaN", backends="torch", nan="propagate")
policy(reason="torch narrows through float32", backends="torch", params={"dst": ["float16", "bfloat16", *FP8]}, via="float32")
