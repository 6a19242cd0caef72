"""Forty of TileLang's own GEMM and attention kernels, compiled for sm_90: cold, warm, and after an edit to TileLang."""

import os
import subprocess

from real_kernels import fetched
from scratch import Scratch, report

from harness.backends.base import locate

KERNELS = """
import itertools

GEMMS = list(itertools.product([64, 128], [64, 128], [32, 64], [256, 512, 1024]))
ATTENTIONS = list(itertools.product([256, 512], [64, 128], [False, True], [1, 2]))
"""
CASES = """
from _grid import ATTENTIONS, GEMMS
from harness import bind, case, inputs

def halves(*shapes):
    return [inputs.normal(shape, "float16", seed=seed) for seed, shape in enumerate(shapes)]

@case(params={"at": range(len(GEMMS))}, inputs=lambda at: halves(*[(GEMMS[at][3],) * 2] * 2))
def gemm(at):
    from example_gemm import matmul
    return bind(matmul, **dict(zip(("block_M", "block_N", "block_K"), GEMMS[at])))

def heads(at):
    return halves(*[(1, ATTENTIONS[at][0], 4, ATTENTIONS[at][1])] * 3)

@case(params={"at": range(len(ATTENTIONS))}, inputs=heads)
def attention(at):
    from example_mha_fwd_bshd import flashattn
    length, width, is_causal, stages = ATTENTIONS[at]
    return bind(flashattn, 1, 4, length, width, is_causal, num_stages=stages)
"""
STOCK = """
import pytest, tilelang
from _grid import ATTENTIONS, GEMMS
from example_gemm import matmul
from example_mha_fwd_bshd import flashattn

TARGET = {"kind": "cuda", "arch": "sm_90a"}

@pytest.mark.parametrize("m, n, k, size", GEMMS)
def test_gemm(m, n, k, size):
    tilelang.compile(matmul.get_tir(M=size, N=size, K=size, block_M=m, block_N=n, block_K=k), target=TARGET)

@pytest.mark.parametrize("length, width, is_causal, stages", ATTENTIONS)
def test_attention(length, width, is_causal, stages):
    jit = flashattn.jit_impl
    function = jit.get_tir(1, 4, length, width, is_causal, num_stages=stages)
    tilelang.compile(function, out_idx=[3], target=TARGET, pass_configs=jit.pass_configs)
"""


def editable_tilelang(site):
    original = locate("tilelang")[1]
    site.mkdir()
    subprocess.run(["cp", "-a", original, site], check=True)
    for each in [*original.parent.glob("tilelang*.libs"), original.parent / "z3", original.parent / "tvm_ffi"]:
        (site / each.name).symlink_to(each)
    return site / "tilelang"


def run(folder):
    cores, examples = len(os.sched_getaffinity(0)), fetched() / "tilelang/examples"
    tilelang = editable_tilelang(folder / "site")
    files = {"pytest.ini": "[pytest]\ngolden_cases = cases\n", "cases/_grid.py": KERNELS, "cases/real.py": CASES}
    ours, stock = (
        Scratch(folder / "ours", files),
        Scratch(folder / "stock", {"_grid.py": KERNELS, "test_real.py": STOCK}),
    )
    for project in (ours, stock):
        project.env["PYTHONPATH"] = f"{tilelang.parent}:{examples / 'gemm'}:{examples / 'flash_attention'}"

    def build():
        return ours.run("harness", "build", "--backend=tilelang-cuda", "--arch=sm_90", "-o", "bundle").seconds

    title = f"40 kernels on {cores} cores"
    report(f"cold, {title}", build(), stock.stock("-n", cores).seconds)
    warm = min(stock.stock("-n", workers).seconds for workers in (0, cores))
    report(f"warm, {title}", build(), warm, "stock: the better of -n 0 and all cores")
    with (tilelang / "engine/lower.py").open("a") as passes:
        passes.write("\n# An edit that changes no generated source.\n")
    uncached = stock.stock("-n", cores, TILELANG_DISABLE_CACHE="1").seconds
    report(f"after an edit to TileLang, {title}", build(), uncached, "stock: with its cache off")
