"""`--golden-capture` on CuTe DSL's launchers, and on the torch operators that wrap them."""

import os

import pytest

from harness.backends.base import locate
from harness.core.targets import hardware

pytestmark = pytest.mark.skipif(not (locate("nvidia-cutlass-dsl") and locate("torch")), reason="needs CuTe DSL, torch")

KERNELS = """
import os

import cutlass
import cutlass.cute as cute
import pytest
import torch
from cuda.bindings.driver import CUstream
from cutlass.cute.runtime import from_dlpack, make_fake_stream, make_fake_tensor, make_ptr

@cute.kernel
def kernel(x: cute.Tensor, y: cute.Tensor, step: cutlass.Float32):
    row, column = cute.arch.block_idx()[0], cute.arch.thread_idx()[0]
    y[row, column] = x[row, column] + step + 0.0

@cute.jit
def add(x: cute.Tensor, y: cute.Tensor, step: cutlass.Float32):
    kernel(x, y, step).launch(grid=[x.shape[0], 1, 1], block=[x.shape[1], 1, 1])

@cute.jit
def add_untyped(x, y, step: cutlass.Float32):
    add(x, y, step)

@cute.jit
def add_on_stream(x: cute.Tensor, y: cute.Tensor, step: cutlass.Float32, stream):
    kernel(x, y, step).launch(grid=[x.shape[0], 1, 1], block=[x.shape[1], 1, 1], stream=stream)

@cute.jit
def add_at(x: cute.Pointer, y: cute.Pointer):
    layout = cute.make_layout((3, 8), stride=(8, 1))
    add(cute.make_tensor(x, layout), cute.make_tensor(y, layout), cutlass.Float32(2))

def through_ffi(takes_stream=False):
    rows = cute.sym_int()
    x, y = (make_fake_tensor(cutlass.Float32, (rows, 8), (cute.sym_int64(), 1), assumed_align=16) for _ in "xy")
    stream = make_fake_stream(use_tvm_ffi_env_stream=not takes_stream)
    return cute.compile(add_on_stream, x, y, cutlass.Float32(0), stream, options="--enable-tvm-ffi")

def pair(rows=3):
    return torch.randn(rows, 8, device="cuda"), torch.empty(rows, 8, device="cuda")

def check(x, y):
    torch.testing.assert_close(y, x + 2, atol=0.1, rtol=0)
"""
WAYS = """
def test_compiled():
    x, y = pair()
    tensors = [from_dlpack(each).mark_layout_dynamic() for each in (x, y)]
    assert cute.compile(add, *tensors, 0.0)(*tensors, 2.0) == 0
    check(x, y)

def test_executor():
    x, y = pair()
    cute.compile(add_untyped, x, y, 0.0).to(None)(x, y, step=2.0)
    check(x, y)

def test_direct():
    x, y = pair()
    add(from_dlpack(x), from_dlpack(y), 2.0)
    check(x, y)

def test_pointers():
    x, y = (each[1:] for each in pair(4))
    add_at(*(make_ptr(cutlass.Float32, each.data_ptr(), cutlass.AddressSpace.gmem) for each in (x, y)))
    check(x, y)

def test_ffi():
    x, y = torch.randn(5, 24, device="cuda")[:, 4:12], pair(5)[1]
    assert through_ffi()(x, y, 2.0) is None
    check(x, y)

def test_object_file(tmp_path):
    through_ffi(takes_stream=True).export_to_c(str(tmp_path / "add.o"), "add")
    (x, y), stream = pair(), CUstream(torch.cuda.current_stream().cuda_stream)
    cute.runtime.load_module(str(tmp_path / "add.o"), enable_tvm_ffi=True)["add"](x, y, 2.0, stream)
    check(x, y)

def test_objections():
    launcher, (x, y) = through_ffi(), pair()
    with pytest.raises(ValueError, match="Mismatched y.shape"):
        launcher(x, y[:2], 2.0)
    with pytest.raises(ValueError, match="Misaligned"):
        launcher(torch.zeros(3, 12, device="cuda")[:, 1:9], y, 2.0)
    launcher(x, y, 2.0)
"""
CAPTURE = "--golden-capture"


def evidence(run):
    return [(row["verdict"], row["evidence"]) for row in run.rows.values()]


@pytest.mark.slow
def test_every_way_to_launch_is_recorded_and_recalled(empty):
    empty.write("test_add.py", KERNELS + WAYS)
    recording = empty.update(CAPTURE, arch="sm_90")
    assert recording.status == 0 and "7 passed" in recording.text, recording
    run = empty.pytest(CAPTURE, arch="sm_90")
    assert run.status == 0 and [verdict for verdict, _ in evidence(run)] == ["pass"] * 7, run


@pytest.mark.slow
def test_a_warm_run_skips_the_passes_of_each_kernel_that_is_unchanged(empty, tmp_path):
    counting = """
import sys

def test_passes():
    from cutlass.base_dsl.compiler import Compiler
    calls, code = [], Compiler.compile.__wrapped__.__code__
    sys.setprofile(lambda frame, event, _: calls.append(1) if event == "call" and frame.f_code is code else None)
    check_both(*pair())
    sys.setprofile(None)
    assert len(calls) == int(os.environ["PASSES"])

def check_both(x, y):
    through_ffi()(x, y, 2.0)
    add(from_dlpack(x), from_dlpack(y.zero_()), cutlass.Float32(2))
    check(x, y)
"""
    empty.write("test_add.py", KERNELS + counting)
    cache = str(tmp_path / "cache")
    assert empty.update(CAPTURE, arch="sm_90", GOLDEN_CACHE=cache, PASSES="2").status == 0
    empty.edit("test_add.py", "import os\n", "import os\n\n")
    warm = empty.pytest(CAPTURE, arch="sm_90", GOLDEN_CACHE=cache, PASSES="0")
    assert warm.status == 0 and list(warm.verdicts.values()) == ["pass"] * 2, warm
    empty.edit("test_add.py", "+ 0.0", "+ 0.02")
    edited = empty.pytest(CAPTURE, arch="sm_90", GOLDEN_CACHE=cache, PASSES="2")
    assert list(edited.verdicts.values()) == ["changed"] * 2 and "assert" not in edited.text, edited


@pytest.mark.slow
def test_a_change_within_the_tolerance_fails(empty):
    empty.write("test_add.py", KERNELS + WAYS)
    assert empty.update(CAPTURE, arch="sm_90").status == 0
    empty.edit("test_add.py", "+ 0.0", "+ 0.01")
    run = empty.pytest(CAPTURE, arch="sm_90")
    assert run.status == 1 and list(run.verdicts.values()) == ["changed"] * 7, run


@pytest.mark.slow
def test_what_only_a_gpu_can_run_is_unchecked(empty):
    tests = """
def test_object_file_from_elsewhere():
    cute.runtime.load_module("add.o", enable_tvm_ffi=True)["add"](*pair(), 2.0)

def test_tensor_of_the_cpu():
    through_ffi()(torch.zeros(3, 8), torch.zeros(3, 8), 2.0)

if __name__ == "__main__":
    through_ffi().export_to_c("add.o", "add")
"""
    empty.write("test_add.py", KERNELS + tests)
    assert empty.run("python", "test_add.py", CUTE_DSL_ARCH="sm_80").status == 0
    run = empty.pytest(CAPTURE, arch="sm_90")
    assert "2 skipped" in run.text and set(run.verdicts.values()) == {"unchecked"}, run


@pytest.mark.slow
def test_custom_operators_run_their_cuda_kernels(empty):
    tests = """
@torch.library.custom_op("demo::add", mutates_args=(), device_types="cuda")
def plus(x: torch.Tensor, step: float) -> torch.Tensor:
    assert x.is_cuda
    y = torch.empty(x.shape, device=x.device)
    through_ffi()(x, y, step)
    return y

plus.register_autograd(lambda context, gradient: (plus(gradient.contiguous(), 0.0), None))

library = torch.library.Library("both", "DEF")
library.define("place(Tensor x) -> int")
library.impl("place", lambda x: 1 + x.is_cuda, "CUDA")
library.impl("place", lambda x: 0, "CPU")

def test_forward_and_backward():
    x, gradient = pair()[0].requires_grad_(), pair()[0]
    y = plus(x, 2.0)
    y.backward(gradient)
    check(x, y)
    assert y.is_cuda and x.grad.is_cuda and torch.equal(x.grad, gradient)

def test_each_device_has_its_own_kernel():
    assert [torch.ops.both.place(torch.zeros(1, device=each)) for each in ("cpu", "cuda")] == [0, 2]
    with pytest.raises(NotImplementedError):
        plus(torch.zeros(3, 8), 2.0)
"""
    empty.write("test_add.py", KERNELS + tests)
    run = empty.update(CAPTURE, arch="sm_90")
    assert run.status == 0 and "2 passed" in run.text and len(run.rows) == 2, run


@pytest.mark.gpu
@pytest.mark.skipif(not hardware().gpu, reason="needs a GPU")
def test_what_a_gpu_has_recorded_is_the_same_code_with_none(empty):
    empty.write("test_add.py", KERNELS + WAYS)
    gpu = {"arch": hardware().gpu, "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0")}
    assert empty.update(CAPTURE, **gpu).status == 0
    run = empty.pytest(CAPTURE, **gpu)
    assert run.status == 0 and evidence(run) == [("pass", "ran")] * 7, run
    run = empty.pytest(CAPTURE, arch=hardware().gpu)
    assert run.status == 0 and evidence(run) == [("pass", "same-code")] * 7, run
