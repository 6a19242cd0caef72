"""Capture of Triton's launches, and of the kernels that Triton's and TileLang's autotuners choose."""

import os

import pytest
from test_triton import KERNELS

from harness.core.targets import hardware

CAPTURE = "--golden-capture"
TRITON = (
    KERNELS
    + """
import pytest

@triton.jit
def bump(c, amounts, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK > 2)
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(c + i, tl.load(c + i) + amounts[0] + amounts[1])

def test_plain():
    a = torch.randn(16, device="cuda")
    c = torch.empty_like(a)
    compiled = add[(2,)](a, c, 1, 16, BLOCK=8)
    add[(0,)](a, c, 1, 16, BLOCK=8)
    compiled[(1, 1, 1)](c[8:], a, 1, 16, 8)
    assert compiled.name == "add" and torch.equal(a[:8], a[8:] + 1 + 1)

def test_tuned():
    configs = [triton.Config({"BLOCK": each}) for each in (2, 4, 16)]
    tuned = triton.autotune(configs, key=[], cache_results=True)(bump)
    c = torch.zeros(16, device="cuda")
    tuned[lambda meta: (16 // meta["BLOCK"],)](c, (2, 3))
    assert tuned.best_config is configs[1] and c.tolist() == [5] * 16

def test_refused():
    with pytest.raises(triton.CompilationError):
        bump[(1,)](torch.zeros(16, device="cuda"), (2, 3), BLOCK=2)
"""
)
TILELANG = """
import tilelang
import tilelang.language as T
import torch

@tilelang.autotune(configs=[{"size": 1 << 16}, {"size": 32}, {"size": 64}], ref_prog=lambda a: a + 1)
@tilelang.jit(out_idx=[1])
def plus(size=32):
    @T.prim_func
    def main(A: T.Tensor((32,), "float32"), C: T.Tensor((32,), "float32")):
        with T.Kernel(1, threads=32):
            shared = T.alloc_shared((size,), "float32")
            T.copy(A, shared[size - 32 :])
            for i in T.Parallel(32):
                C[i] = shared[size - 32 + i] + 1
    return main

def test_tilelang():
    torch.manual_seed(0)
    expected = torch.randn(32, device="cuda") + 1
    torch.manual_seed(0)
    kernel = plus()
    assert kernel.config == {"size": 32} and torch.equal(kernel(torch.randn(32, device="cuda")), expected)
"""
LAUNCHES = ["test_plain::launch1", "test_plain::launch2", "test_tuned::launch1"]


def cells(run):
    return {name.partition("[")[0]: (row["verdict"], row["evidence"]) for name, row in run.rows.items()}


@pytest.mark.slow
def test_launches_become_cells_with_no_gpu(empty, triton_site, tmp_path):
    empty.env |= {"PYTHONPATH": str(triton_site), "TRITON_CACHE_DIR": str(tmp_path / "triton")}
    empty.write("test_it.py", TRITON)
    run = empty.update(CAPTURE, "--golden-model", arch="sm_90")
    assert run.status == 0 and "3 passed" in run.text and list(cells(run)) == LAUNCHES, run
    assert not list((tmp_path / "triton").rglob("*.autotune.json"))


@pytest.mark.slow
def test_what_only_a_driver_knows_is_unchecked(empty, triton_site, tmp_path):
    empty.env |= {"PYTHONPATH": str(triton_site), "TRITON_CACHE_DIR": str(tmp_path / "triton")}
    tests = """
def launch(device="cuda", **options):
    return add[(1,)](*torch.zeros(2, 8, device=device), 3, 8, BLOCK=8, **options)

def test_registers(): assert launch().n_regs
def test_timing(): triton.testing.do_bench(launch)
def test_host_memory(): launch("cpu")
def test_cooperative(): launch(launch_cooperative_grid=True)
"""
    empty.write("test_it.py", KERNELS + tests)
    run = empty.pytest(CAPTURE, arch="sm_90")
    assert "4 skipped" in run.text and set(run.verdicts.values()) == {"unchecked"}, run


@pytest.mark.slow
def test_tilelangs_tuner_takes_the_first_config_that_a_gpu_would_launch(empty):
    empty.write("test_it.py", TILELANG)
    run = empty.update(CAPTURE, "--golden-model", arch="sm_90")
    assert run.status == 0 and "1 passed" in run.text and list(cells(run)) == ["test_tilelang::launch1"], run


@pytest.mark.gpu
@pytest.mark.skipif(not hardware().gpu, reason="needs a GPU")
def test_a_gpus_record_serves_with_no_gpu(empty):
    pytest.importorskip("triton")
    empty.write("test_triton.py", TRITON)
    empty.write("test_tilelang.py", TILELANG)
    names, gpu = ["test_tilelang::launch1", *LAUNCHES], os.environ.get("CUDA_VISIBLE_DEVICES", "0")
    run = empty.update(CAPTURE, arch=hardware().gpu, CUDA_VISIBLE_DEVICES=gpu)
    assert run.status == 0 and "4 passed" in run.text, run
    for visible, evidence in ((gpu, "ran"), ("", "same-code")):
        run = empty.pytest(CAPTURE, arch=hardware().gpu, CUDA_VISIBLE_DEVICES=visible)
        assert run.status == 0 and cells(run) == dict.fromkeys(names, ("pass", evidence)), run
