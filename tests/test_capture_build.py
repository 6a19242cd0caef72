"""What capture builds ahead of the tests and keeps for the next run, and what it takes for an address."""

import ctypes
import mmap
import re
import subprocess
import tempfile

import numpy as np
import pytest

from harness.core.errors import NoPlanError
from harness.core.targets import hardware

ROOTS = """
import os, pathlib, sys, unittest.mock, pytest, tilelang, tilelang.language as T, torch

def roots(size, **options):
    @T.prim_func
    def main(A: T.Tensor((size,), "float32"), C: T.Tensor((size,), "float32")):
        with T.Kernel(1, threads=size):
            for i in T.Parallel(size):
                C[i] = T.sqrt(A[i])

    return tilelang.compile(main, **options or {"target": "cutedsl"})

if "PATCH" in os.environ:
    import tilelang.contrib.cutedsl as library

    library.sqrt = lambda x, **_: x
"""
needs_gpu = pytest.mark.skipif(not hardware().gpu, reason="needs a GPU")


@pytest.mark.slow
def test_a_cutedsl_cubin_is_kept_while_its_library_and_settings_stand(empty, tmp_path):
    # Only the linker asks for the driver.
    subprocess.run(["gcc", "-shared", "-xc", "/dev/null", "-o", tmp_path / "libcuda.so"], check=True)
    empty.write("roots.py", ROOTS)
    empty.write("test_it.py", """
    from roots import *
    from harness.intercept import tilelang_cutedsl

    def test_it(capsys):
        if "ONCE_SET" in os.environ:
            with unittest.mock.patch.dict(os.environ, CUTE_DSL_LINEINFO="1"):
                import tilelang.contrib.cutedsl
        adapter, layout = roots(32).adapter, tilelang_cutedsl._Layout(torch.float32, (32,), (1,))
        folder = pathlib.Path(os.environ["TMPDIR"])
        call = tilelang_cutedsl.FirstCall(adapter.host_func, adapter.launcher_cpp_code, (layout, layout))
        tilelang_cutedsl.compile_for(call)
        how = "traced" if "tilelang.contrib.cutedsl" in sys.modules else "found"
        with capsys.disabled():
            print(f"<{how}>" if any(folder.rglob("kernel.cubin")) else "<left to its test>")
    """)  # fmt: skip

    def way(**env):
        scratch = tempfile.mkdtemp(dir=tmp_path)
        run = empty.pytest("--golden-capture", arch="sm_90", LIBRARY_PATH=str(tmp_path), TMPDIR=scratch, **env)
        return re.findall("<(.*)>", run.text)[0]

    assert [way(), way()] == ["traced", "found"]
    assert way(PATCH="1") == way(ONCE_SET="1") == "left to its test"


@pytest.mark.slow
def test_a_cython_library_is_kept_until_a_header_is_edited(empty, tmp_path, tilelang_copy):
    subprocess.run(["gcc", "-shared", "-xc", "/dev/null", "-o", tmp_path / "libcuda.so"], check=True)
    empty.write("test_it.py", """
    import os, pathlib, sys, tilelang
    from harness.intercept import tilelang_cython

    def test_it(capsys):
        started = []
        sys.addaudithook(lambda event, given: event == "subprocess.Popen" and started.extend(given[1]))
        if "EDIT" in os.environ:
            pathlib.Path(tilelang.env.TILELANG_TEMPLATE_PATH, "new.h").touch()
        tilelang_cython.compile_for('{"kind": "cuda", "arch": "sm_90a"}', "__global__ void k() {}", b"{}")
        with capsys.disabled():
            print("compiled" if "--shared" in started else "found")
    """)  # fmt: skip
    env = {"LIBRARY_PATH": str(tmp_path), "PYTHONPATH": str(tilelang_copy.parent)}
    runs = [empty.pytest("--golden-capture", arch="sm_90", **env, **more).text for more in ({}, {}, {"EDIT": "1"})]
    assert [("1 passed" in each, "compiled" in each) for each in runs] == [(True, True), (True, False), (True, True)]


def test_a_rehearsal_passes_only_assertions_on_values(empty):
    empty.write("guarded", "mine")
    empty.write("test_it.py", """
    import ctypes, pytest, tilelang, torch
    from harness.intercept import current

    @pytest.mark.parametrize("name", ["guarded", "a", "b", "c"])
    def test_it(name):
        assert torch.ones(1, device="cuda").item() == 1
        assert name != "guarded"
        is_rehearsal = current().is_rehearsal
        ctypes.CDLL(None).creat(b"rehearsed" if is_rehearsal and name == "a" else name.encode(), 0o644)
    """)  # fmt: skip
    assert "1 failed, 3 passed" in empty.pytest("--golden-capture", arch="sm_90").text
    assert (empty.root / "guarded").read_text() == "mine" and (empty.root / "rehearsed").exists()


@pytest.mark.gpu
@needs_gpu
def test_cython_kernels_that_were_built_ahead_run_on_a_gpu(empty):
    del empty.env["CUDA_VISIBLE_DEVICES"]
    empty.write("test_it.py", ROOTS + """
started = []
sys.addaudithook(lambda event, given: event == "subprocess.Popen" and started.extend(given[1]))

@pytest.mark.parametrize("size", [32, 64, 96, 128])
def test_roots(size):
    a = torch.rand(size, device="cuda")
    roots(size, target="cuda", execution_backend="cython")(a, c := torch.empty_like(a))
    torch.testing.assert_close(c, a.sqrt())
    assert "--shared" not in started
""")  # fmt: skip
    run = empty.update("--golden-capture", arch=None)
    assert run.status == 0 and len(run.rows) == 4


@pytest.mark.gpu
@needs_gpu
def test_cutedsl_kernels_that_were_built_ahead_run_on_a_gpu(empty):
    del empty.env["CUDA_VISIBLE_DEVICES"]
    empty.write("test_it.py", ROOTS + """
@pytest.mark.parametrize("size", [32, 64, 96, 128])
def test_roots(size):
    a = torch.rand(size, device="cuda")
    roots(size)(a, c := torch.empty_like(a))
    assert c.max() <= 1
    print("traced" if "tilelang.contrib.cutedsl" in sys.modules else "found")
""")  # fmt: skip
    run = empty.update("--golden-capture", "-s", arch=None)
    assert run.status == 0 and len(run.rows) == 4 and "traced" not in run.text
    assert set(empty.pytest("--golden-capture", arch=None, PATCH="1").verdicts.values()) == {"changed"}


def addresses(*values):
    import torch

    from harness.intercept import memory

    return memory.reach_of([torch.tensor(values)])


@pytest.fixture
def intercepting(monkeypatch):
    from harness.intercept import Interception

    monkeypatch.setattr(Interception, "active", Interception("sm_90", False, None, None, 1), raising=False)


def test_a_number_is_no_address_where_memory_is_only_reserved(intercepting):
    with mmap.mmap(-1, 4096) as block:
        address = np.frombuffer(block, "u1").ctypes.data
        with pytest.raises(NoPlanError, match="belongs to no tensor"):
            addresses(address)
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(address), 4096, 0) == 0
        assert addresses(address).tables == []


@pytest.mark.gpu
@needs_gpu
def test_only_what_a_gpu_has_allocated_is_an_address(intercepting):
    import torch

    tensor = torch.zeros(4, device="cuda")
    assert addresses(1 << 40, (1 << 40) + 7, 1 << 41).tables == []
    with pytest.raises(NoPlanError, match="belongs to no tensor"):
        addresses(tensor.untyped_storage().data_ptr())


@pytest.mark.slow
@pytest.mark.parametrize("options, scheduler", [((), "WorkStealing"), (("--dist=load",), "Load")])
def test_xdist_steals_work_unless_it_is_told_how_to_deal(empty, options, scheduler):
    empty.write("test_it.py", "def test_it(): pass")
    assert f"via {scheduler}Scheduling" in empty.pytest("--golden-capture", "-n2", "-v", *options).text


@pytest.mark.slow
def test_a_kernel_that_reads_other_code_is_not_kept(empty):
    empty.write("test_it.py", """
    import types, tilelang
    from harness.intercept import tilelang_cutedsl, tilelang_cython

    def is_kept(header):
        target = tilelang.tvm.target.Target({"kind": "cuda", "arch": "sm_90a"})
        given = dict(target=target, lib_code=f"#include {header}", pass_configs={}, compile_flags=[], verbose=False)
        return bool(tilelang_cython._key(types.SimpleNamespace(**given)))

    def test_includes():
        assert is_kept("<tl_templates/cuda/reduce.h>")
        assert not any(map(is_kept, ['"mine.h"', "<mine.h>", "<tl_templates/../mine.h>", "MINE"]))

    def test_imports():
        assert tilelang_cutedsl._reads_toolchain_only("import math, cutlass.cute")
        others = "import math, mine", "from . import mine", "import importlib", "exec(text)"
        assert not any(map(tilelang_cutedsl._reads_toolchain_only, others))
    """)  # fmt: skip
    assert "2 passed" in empty.pytest("--golden-capture", arch="sm_90").text
