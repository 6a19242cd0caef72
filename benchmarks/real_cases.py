"""Other people's kernels as cases. real_kernels.py fetches their sources, and sets SOURCES."""

import importlib
import os
import sys
from pathlib import Path

from harness import bind, case, inputs

SOURCES = Path(os.environ["SOURCES"])
HALF, SINGLE, BRAIN = "float16", "float32", "bfloat16"
TILE = {"block_M": 128, "block_N": 128, "block_K": 32}


def example(name):
    """A module of TileLang's examples."""
    path = SOURCES / "tilelang/examples" / name
    sys.path.append(str(path.parent))
    return importlib.import_module(path.name)


def normals(dtype, *shapes):
    return [inputs.normal(shape, dtype, seed=seed) for seed, shape in enumerate(shapes)]


def of_tilelang(name, kernel, given, *arguments, **options):
    """`kernel` is `module:function`, in the examples or in a library."""
    module, _, function = kernel.partition(":")

    @case(name=name, inputs=given, backends=["tilelang-cuda"])
    def build():
        loaded = example(module) if "/" in module else importlib.import_module(module)
        return bind(getattr(loaded, function), *arguments, **options)


def squares():
    return normals(HALF, (512, 512), (512, 512))


def heads(keys):
    return lambda: normals(HALF, (1, 256, 4, 64), (1, 256, keys, 64), (1, 256, keys, 64))


def layer():
    return normals(SINGLE, (1024, 7168))


of_tilelang("gemm", "gemm/example_gemm:matmul", squares, **TILE)
of_tilelang(
    "gemm_persistent", "gemm/example_gemm_persistent:matmul_non_persistent", squares, **TILE, threads=256, num_stages=3
)
of_tilelang(
    "gemm_fp8",
    "gemm_fp8/example_tilelang_gemm_fp8:matmul",
    lambda: normals("float8_e4m3fn", (512, 512), (512, 512)),
    **TILE | {"block_K": 64},
    dtype="float8_e4m3fn",
)
of_tilelang(
    "gemm_warp_specialised",
    "warp_specialize/example_warp_specialize_gemm_copy_0_gemm_1:matmul_warp_specialize_copy_0_gemm_1",
    squares,
    **TILE | {"block_K": 64},
)
of_tilelang("attention", "flash_attention/example_mha_fwd_bshd:flashattn", heads(4), 1, 4, 256, 64, True)
of_tilelang("grouped_attention", "flash_attention/example_gqa_fwd_bshd:flashattn", heads(2), 1, 4, 256, 64, False, 2)
of_tilelang("rms_norm", "norm/rms_norm:rms_norm", layer, blk_m=1)
of_tilelang("per_token_cast", "cast/example_per_token_cast_to_fp8:per_token_cast_to_fp8", layer, blk_m=8)
of_tilelang("top_k", "topk/example_topk:tl_topk", lambda: normals(SINGLE, (320, 128)), topk=6, blk_m=64)
of_tilelang("gemv", "gemv/example_gemv:naive_gemv", lambda: normals(HALF, 1024, (1024, 1024)), BLOCK_N=128, BLOCK_K=128)
of_tilelang(
    "hadamard",
    "hadamard_transform/example_hadamard:hadamard",
    lambda: normals(SINGLE, (64, 1024)),
    n=1024,
    dtype=SINGLE,
)
of_tilelang(
    "convolution",
    "convolution/example_convolution:convolution",
    lambda: normals(HALF, (2, 32, 32, 64), (3, 3, 64, 128)),
    **TILE | {"block_M": 64, "S": 1, "D": 1, "P": 1, "num_stages": 3, "threads": 256},
)
of_tilelang(
    "expert_gate",
    "tile_kernels.moe.topk_gate_cuda:get_topk_gate_kernel_cuda",
    lambda: normals(SINGLE, (256, 72)),
    72,
    6,
)
of_tilelang(
    "expert_weights",
    "tile_kernels.moe.normalize_weight_cuda:get_normalize_weight_kernel_cuda",
    lambda: [inputs.uniform((256, 6))],
    6,
)


@case(
    dsl="cute",
    params={"width": [7168, 65536]},
    inputs=lambda width: [*normals(BRAIN, (64, width)), inputs.out((64, width), BRAIN)],
)
def softmax(width):
    """The wider one is spread over a cluster."""
    import cutlass
    from quack.softmax import Softmax

    return Softmax(cutlass.BFloat16, width)


@case(dsl="cute", inputs=lambda: [*normals(BRAIN, (64, 4096), (64, 4096)), inputs.out((64, 4096), BRAIN)])
def softmax_backward():
    import cutlass
    from quack.softmax import SoftmaxBackward

    return SoftmaxBackward(cutlass.BFloat16, 4096)


def norm_arguments():
    x, weight = normals(BRAIN, (1024, 7168), 7168)
    return [x, weight, None, None, inputs.out(x.shape, BRAIN), None, inputs.out(1024, SINGLE), None, 1e-6]


@case(dsl="cute", inputs=norm_arguments)
def quack_rms_norm():
    import cutlass
    from quack.rmsnorm import RMSNorm

    return RMSNorm(cutlass.BFloat16, 7168)


def loss_arguments():
    labels = inputs.integers(64, "int32", 0, 4095)
    return [*normals(SINGLE, (64, 4096)), labels, None, inputs.out(64, SINGLE), None, None, None, -100]


@case(dsl="cute", inputs=loss_arguments)
def cross_entropy():
    import cutlass
    from quack.cross_entropy import CrossEntropy

    return CrossEntropy(cutlass.Float32, 4096)


@case(
    dsl="cute", inputs=lambda: [*normals(SINGLE, (64, 256)), inputs.out((64, 8), SINGLE), inputs.out((64, 8), "int32")]
)
def quack_top_k():
    import cutlass
    from quack.topk import TopK

    return TopK(cutlass.Float32, 256, 8)


@case(dsl="triton", inputs=lambda: normals(BRAIN, (1024, 7168)))
def group_cast():
    import torch

    module = example("cast/example_triton_cast_to_fp8")
    return lambda x: module.per_token_group_quant_fp8(x, 128, dtype=torch.float8_e4m3fn)


@case(
    dsl="triton", inputs=lambda: [*normals(HALF, *[(1, 2, 256, 64)] * 3), inputs.integers((1, 2, 4, 4), "bool", 1, 1)]
)
def sparse_attention():
    module = example("blocksparse_attention/block_sparse_attn_triton")
    return lambda q, k, v, mask: module._forward(None, q, k, v, mask, 0.125)


@case(dsl="triton", inputs=lambda: [inputs.out(1024, "uint32")])
def random_words():
    import triton.language as tl

    kernel = example("rand/rand_uint").triton_rand_1d
    return lambda out: kernel[(8,)](out, 1024, tl.constexpr(32), 42)
