"""`--golden-capture` on TileLang tests: on the CPU for real, and on sm_90 through the stand-in."""

import pytest

from harness.core.targets import hardware

KERNELS = """
import os, pytest, tilelang, tilelang.language as T, torch

STEP = float(os.environ.get("STEP", 1))

def adding(step, target=None, size=64, **options):
    @T.prim_func
    def add(A: T.Tensor((size,), "float32"), C: T.Tensor((size,), "float32")):
        with T.Kernel(size, threads=1) as i:
            C[i] = A[i] + step

    return tilelang.compile(add, target=target, execution_backend="cython" if target else None, **options)
"""
ON_CPU = """
kernel = adding(STEP, "c")

def test_tolerant():
    a, c = torch.randn(64) * int(os.environ.get("SCALE", 1)), torch.empty(64)
    for _ in range(100):
        kernel(a, c)
    torch.testing.assert_close(c, a + 1, atol=0.1, rtol=0)

def test_failing():
    kernel(torch.randn(64), c := torch.empty(64))
    assert c[0] == 77
"""
ON_GPU = """
@tilelang.testing.requires_cuda
def test_returned():
    a = torch.randn(64, device="cuda")
    assert a.is_cuda and not a.cpu().is_cuda
    torch.testing.assert_close(adding(STEP, out_idx=-1)(a), a + 1, atol=0.1, rtol=0)

def test_aliased():
    a = torch.randint(9, (128,), device="cuda").float()
    before = a.clone()
    adding(2.0)(a[64:], a[64:])
    assert torch.equal(a, before + 2 * (torch.arange(128, device="cuda") >= 64))

def test_raw_pointers():
    @T.prim_func
    def gather(table: T.Tensor((2,), T.ptr), C: T.Tensor((2, 8), "float32")):
        with T.Kernel(2, threads=8) as i:
            row = T.make_tensor(table[i], (8,), "float32")
            C[i, T.get_thread_binding()] = row[T.get_thread_binding()]

    rows = [torch.rand(8, device="cuda") for _ in range(2)]
    table = torch.tensor([each.data_ptr() for each in rows], device="cuda")
    assert torch.equal(tilelang.compile(gather, out_idx=-1)(table), torch.stack(rows))

def test_wrong():
    a = torch.randn(64, device="cuda")
    torch.testing.assert_close(adding(2.0, out_idx=-1)(a), a.exp().log() * 0 + 9)

def test_graph():
    a, c, kernel = torch.ones(64, device="cuda"), torch.zeros(64, device="cuda"), adding(2.0)
    kernel(a, torch.zeros_like(c))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        kernel(a, c)
    graph.replay()
    assert (c == 3).all()

def test_side_effect():
    with open("log", "a") as file:
        file.write("once")
"""
ONLY_ON_GPU = """
def test_atomics():
    @T.prim_func
    def total(A: T.Tensor((1 << 20,), "float32"), C: T.Tensor((1,), "float32")):
        with T.Kernel(4096, threads=256) as i:
            T.atomic_add(C[0], A[i * 256 + T.get_thread_binding()])

    a, c = torch.rand(1 << 20, device="cuda"), torch.zeros(1, device="cuda")
    tilelang.compile(total)(a, c)
    adding(2.0)(c.expand(64).contiguous(), torch.empty(64, device="cuda"))
    torch.testing.assert_close(c[0], a.sum(), rtol=1e-3, atol=0)

def test_gigabytes():
    a = torch.randn(1 << 29, device="cuda")
    torch.testing.assert_close(adding(STEP, size=1 << 29, out_idx=-1)(a), a + 1, atol=0.1, rtol=0)

def test_timing():
    assert adding(2.0, out_idx=-1).get_profiler().do_bench() > 0

def test_error():
    with pytest.raises(RuntimeError, match="dtype mismatch"):
        adding(2.0, out_idx=-1)(torch.zeros(64, device="cuda").half())
"""


def verdicts(run):
    return {name.partition("[")[0]: row["verdict"] for name, row in run.rows.items()}


def test_moved_bits_fail_within_a_tolerance(empty):
    empty.write("test_it.py", KERNELS + ON_CPU)
    run = empty.update("--golden-capture")
    assert verdicts(run) == {"test_tolerant::launch1": "new", "test_failing::launch1": "wrong"}
    assert "repeats of a launch that has a cell: 99" in run.text
    stored = empty.stored()
    assert stored and not any("test_failing" in name for name in stored)
    run = empty.pytest("--golden-capture", "-k", "tolerant", STEP="1.01")
    assert run.status == 1 and "launch1[tilelang-c:" in run.text and "64 of 64 elements of argument 1" in run.text
    assert empty.stored() == stored


@pytest.mark.slow
def test_inputs_repeat_or_are_reported(empty):
    empty.write("pytest.ini", "[pytest]\ngolden_capture = true\n")
    empty.write("test_it.py", KERNELS + "def test_first(): torch.randn(5)\n" + ON_CPU)
    assert empty.update("-k", "not failing").status == 0
    assert verdicts(empty.pytest("-k", "tolerant", "-n2")) == {"test_tolerant::launch1": "pass"}
    run = empty.pytest("-k", "tolerant", SCALE="2")
    assert run.status == 1 and [row["cause"] for row in run.rows.values()] == ["the inputs changed"]
    assert empty.run("pytest", "-k", "tolerant", "--no-golden-capture", SCALE="2").status == 0
    empty.edit("test_it.py", "kernel(a, c)", "c = a + 1")
    run = empty.pytest("-k", "tolerant")
    assert run.status == 1 and "its test no longer launches it" in run.text


def test_cuda_tests_run_with_no_gpu(empty):
    empty.write("test_it.py", f"import tilelang.testing\n{KERNELS}{ON_GPU}")
    run = empty.update("--golden-capture", arch="sm_90")
    assert verdicts(run) == {
        **{f"test_{name}::launch1": "new" for name in ("returned", "aliased", "raw_pointers")},
        **{"test_wrong::launch1": "wrong", "test_graph::launch1": "unchecked", "test_graph::test": "unchecked"},
    }
    assert "1 failed, 4 passed, 1 skipped" in run.text and "it uses a CUDA graph" in run.text
    assert (empty.root / "log").read_text() == "once"


@pytest.mark.gpu
@pytest.mark.skipif(not hardware().gpu, reason="needs a GPU")
def test_what_real_tests_do_on_a_gpu(empty):
    del empty.env["CUDA_VISIBLE_DEVICES"]
    empty.write("test_it.py", f"import tilelang.testing\n{KERNELS}{ON_GPU}{ONLY_ON_GPU}")
    chosen = "--golden-capture", "-k", "not wrong"
    assert empty.update(*chosen, arch=None).status == 0
    assert b" varies:" in next(data for name, data in empty.stored().items() if "atomics" in name and ".ledger" in name)
    run = empty.pytest(*chosen, arch=None, STEP="1.01")
    failed = {name.partition("::")[0] for name, row in run.rows.items() if row.get("failed")}
    assert failed == {"test_returned", "test_gigabytes"} and "it is part of a CUDA graph" in run.text
    arch = next(row["target"] for row in run.rows.values()).partition(":")[2]
    run = empty.pytest("--golden-capture", "-k", "returned or aliased or pointers", arch=arch, CUDA_VISIBLE_DEVICES="")
    assert run.status == 0 and {row["verdict"] for row in run.rows.values()} == {"pass"}
    assert run.rows[f"test_returned::launch1[tilelang-cuda:{arch}]"]["evidence"] == "same-code"
