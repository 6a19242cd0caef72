"""Captured tests that end, repeat or draw in unusual ways."""

import pytest

pytestmark = pytest.mark.slow

KERNELS = """
import functools, os, random, unittest
import numpy as np, pytest, tilelang, tilelang.language as T, torch

@functools.cache
def step():
    # With MOVED set, only an input of 2 gives other bits.
    extra = int(os.environ.get("MOVED", 0))

    @T.prim_func
    def main(A: T.Tensor((4,), "float32"), C: T.Tensor((4,), "float32")):
        with T.Kernel(4, threads=1) as i:
            C[i] = A[i] + T.if_then_else(A[i] == 2, 1 + extra, 1)

    return tilelang.compile(main, target="c", execution_backend="cython")

def launch(value=2.0):
    step()(torch.full((4,), value), torch.zeros(4))
"""
ON_THE_CPU = """
from kernels import *

def test_ping_pong():
    a, b = torch.zeros(4), torch.zeros(4)
    step()(a, b), step()(b, a), step()(a, b)

def test_written_behind_torch():
    a, b = torch.zeros(4), torch.zeros(4)
    step()(a, b)
    a.data.fill_(2)
    step()(a, b)

def test_timing_loop():
    a, b = torch.zeros(4), torch.zeros(4)
    for _ in range(100):
        step()(a, b)

def test_gives_up():
    launch()
    if "MOVED" in os.environ:
        pytest.xfail("later")

def test_gives_up_unmoved():
    launch(0.0)
    pytest.xfail("later")

def test_skips_as_unittest_does():
    launch(0.0)
    raise unittest.SkipTest("later")

@pytest.mark.xfail("MOVED" in os.environ, reason="broken", strict=True)
def test_passes_against_its_mark():
    launch(0.0)

def test_subtests(subtests):
    for value in (0.0, 2.0):
        with subtests.test(value=value):
            launch(value)

class TestOld(unittest.TestCase):
    def test_moves(self):
        with self.subTest():
            launch()

    @unittest.expectedFailure
    def test_expected(self):
        launch(0.0)
        self.fail()

@pytest.fixture(scope="module")
def shared():
    return torch.rand(4), random.random(), np.random.rand()

def test_late_fixture(request):
    def draws(between):
        torch.manual_seed(0), random.seed(0), np.random.seed(0), torch.rand(1)
        between()
        return torch.rand(1).item(), random.random(), np.random.rand()

    assert draws(lambda: request.getfixturevalue("shared")) == draws(list)

def test_traced():
    torch.fx.symbolic_trace(lambda x: torch.randn_like(x) + torch.empty_like(x))

def test_launcher_gives_the_error():
    with pytest.raises(ValueError, match="device"):
        step()(torch.zeros(4, device="meta"), torch.zeros(4))
"""
WITH_NO_GPU = """
import pickle, pytest, torch, unittest
from concurrent.futures import ThreadPoolExecutor

def reference():
    return torch.rand(8, device="cuda").exp()

def test_wrong_on_the_cpu():
    torch.testing.assert_close(reference().cpu(), torch.zeros(8))

def test_wrong_nan():
    torch.testing.assert_close(reference(), torch.full((8,), torch.nan, device="cuda"))

def test_wrong_by_name():
    raise ValueError("my_cuda_kernel is broken")

def test_wrong_by_one_percent():
    torch.testing.assert_close(values := reference(), values * 1.01)

def test_rounding_in_bfloat16():
    torch.testing.assert_close(values := reference().bfloat16().float(), values * 1.01)

def test_rounding():
    torch.testing.assert_close((values := reference()).cpu(), values.cpu() * 1.001)

@pytest.fixture(scope="module")
def inexact():
    return reference()

@pytest.fixture(scope="module")
def refused():
    torch._int_mm(*torch.ones(2, 32, 32, device="cuda"))

@pytest.mark.parametrize("turn", [1, 2])
class TestShared:
    def test_inexact(self, inexact, turn):
        assert torch.equal(inexact, inexact * 1.001)

    def test_refused(self, refused, turn):
        pass

def test_subtest(subtests):
    with subtests.test():
        torch.cuda.reset_peak_memory_stats()

class TestOld(unittest.TestCase):
    def test_subtest(self):
        with self.subTest():
            torch.cuda.reset_peak_memory_stats()

    def test_raises(self):
        with self.assertRaises(RuntimeError):
            torch.ones(2, device="cuda") + torch.ones(2)

def test_memory():
    values = torch.ones(8, device="cuda")
    assert torch.cuda.memory_allocated() >= values.nbytes

def test_generator():
    state = (generator := torch.Generator("cuda")).get_state()
    first = torch.rand(4, device=generator.device, generator=generator)
    assert torch.equal(first, torch.rand(4, device="cuda", generator=generator.set_state(state)))
    assert torch.ones(4).type_as(first).is_cuda

def test_copies(tmp_path):
    values = torch.ones(4, device="cuda")
    assert not torch.as_tensor(values, device="cpu").is_cuda and torch.accelerator.is_available()
    torch.save([values, values.cpu()], tmp_path / "saved")
    assert [each.is_cuda for each in torch.load(tmp_path / "saved")] == [True, False]
    assert all(each.is_cuda for each in torch.load(tmp_path / "saved", map_location="cuda"))

@pytest.mark.parametrize("way", range(7))
def test_true_on_a_gpu(way):
    x = torch.ones(4, device="cuda")
    assert way != 0 or x.type() == "torch.cuda.FloatTensor"
    assert way != 1 or x.cpu().pin_memory().is_pinned()
    assert way != 2 or x.untyped_storage().device == x.device
    assert way != 3 or torch.from_dlpack(x).is_cuda
    assert way != 4 or pickle.loads(pickle.dumps(x)).is_cuda
    assert way != 5 or ThreadPoolExecutor().submit(lambda: x.device).result() == x.device
    assert way != 6 or torch.cuda.Stream() != torch.cuda.current_stream()

@pytest.fixture
def peak():
    yield
    torch.cuda.reset_peak_memory_stats()

def test_torn_down(peak):
    pass

@pytest.fixture(scope="module")
def shared():
    return torch.rand(4, device="cuda")

def test_late_fixture(request):
    def draws(between):
        torch.manual_seed(0), torch.rand(1, device="cuda")
        between()
        return torch.rand(1, device="cuda").item()

    assert draws(lambda: request.getfixturevalue("shared")) == draws(list)
"""


def failed(run):
    return {line.split()[1].rpartition("::")[2] for line in run.text.splitlines() if line.startswith("FAILED test_")}


def test_moved_bits_fail_however_a_test_repeats_or_ends(empty):
    empty.write("kernels.py", KERNELS)
    empty.write("test_edges.py", ON_THE_CPU)
    first = empty.update("--golden-capture")
    assert first.status == 0 and not any(row.get("failed") for row in first.rows.values())
    assert sum("timing_loop" in name for name in first.rows) == 1
    stored, moved = empty.stored(), empty.pytest("--golden-capture", MOVED="1")
    names = "ping_pong", "written_behind_torch", "gives_up", "passes_against_its_mark", "subtests", "moves"
    assert failed(moved) == {f"test_{name}" for name in names} and empty.stored() == stored
    empty.write("pytest.ini", "[pytest]")
    empty.write("below/empty.txt", "")
    below = empty.run("sh", "-c", "cd below && MOVED=1 pytest --golden-capture ../test_edges.py -k pong")
    assert "pytest ../test_edges.py::test_ping_pong --golden-capture" in below.text


def test_the_stand_in_excuses_only_what_may_be_its_doing(empty):
    empty.write("test_edges.py", WITH_NO_GPU)
    empty.write("test_import.py", "import torch\ntorch.cuda.reset_peak_memory_stats()")
    run = empty.pytest("--golden-capture", arch="sm_90")
    assert failed(run) == {"test_wrong_on_the_cpu", "test_wrong_nan", "test_wrong_by_name", "test_wrong_by_one_percent"}
    assert "ERROR" not in run.text and "SUBFAILED" not in run.text and "NOT CHECKED: test_import.py" in run.text


@pytest.mark.slow
def test_nvrtc_is_unchecked_with_or_without_its_headers(empty):
    on_nvrtc = KERNELS.replace('target="c", execution_backend="cython"', 'execution_backend="nvrtc"')
    empty.write("test_it.py", on_nvrtc + "def test_it(): step()(*torch.zeros(2, 4, device='cuda'))")
    run = empty.pytest("--golden-capture", arch="sm_90")
    assert "1 skipped" in run.text and list(run.verdicts.values()) == ["unchecked"], run


def test_a_pass_config_may_be_a_structure(empty):
    empty.write("test_config.py", """
    import pytest, tilelang, tilelang.language as T, torch

    @pytest.mark.parametrize("inlines", [False, True])
    def test_it(inlines):
        @T.prim_func
        def main(C: T.Tensor((1,), "int32")):
            with T.Kernel(1, threads=1):
                C[0] = 1

        configs = {"tl.Simplify": {"enable_simplify_let_inline": inlines}}
        assert tilelang.compile(main, out_idx=[0], pass_configs=configs)().item() == 1
    """)  # fmt: skip
    assert "2 passed" in empty.pytest("--golden-capture", arch="sm_90").text


def test_a_rehearsal_leaves_a_mapped_file_alone(empty):
    empty.write("test_mapped.py", """
    import numpy as np, pytest, tilelang
    counts = np.memmap("counts", "u1", "w+", shape=8)

    @pytest.mark.parametrize("turn", range(8))
    def test_once(turn):
        counts[turn] += 1
        assert counts[turn] == 1
    """)  # fmt: skip
    assert "8 passed" in empty.pytest("--golden-capture", arch="sm_90").text


def test_a_header_that_a_test_edits_is_read_again(empty, tilelang_copy):
    empty.write("test_header.py", """
    import pathlib, tilelang, tilelang.language as T

    def source():
        @T.prim_func
        def main(C: T.Tensor((1,), "int32")):
            with T.Kernel(1, threads=1):
                C[0] = 1

        with (target := tilelang.tvm.target.Target({"kind": "cuda", "arch": "sm_90a"})):
            return tilelang.lower(main, target=target, enable_device_compile=True, enable_host_codegen=True)

    def test_edit():
        source()
        header = pathlib.Path(tilelang.__file__).parent / "src/tl_templates/cuda/common.h"
        header.write_text(header.read_text() + "\\n#error edited")
        source()
    """)  # fmt: skip
    run = empty.pytest("--golden-capture", arch="sm_90", PYTHONPATH=str(tilelang_copy.parent))
    assert run.status == 1 and "#error edited" in run.text
