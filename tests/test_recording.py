"""A golden is written only by a test that passes whole, in its one place, and the run says truly whether it was."""

import codecs
import resource
import subprocess
import tracemalloc

import numpy as np
import pytest

from harness import inputs, numerics
from harness.core.errors import GoldenError
from harness.declare.grid import points
from harness.store.folder import store_at

STEP = 'import os\n@case(dsl="torch", inputs=counting, params={{"n": range({})}})\ndef plus(n): return lambda a: a + int(os.environ.get("STEP", 0))\n'
FAILING = """
import os, unittest
import numpy as np, pytest

STEP = int(os.environ.get("STEP", 0))

def test_subtest(tensor_snapshot, subtests):
    assert np.ones(2) + STEP == tensor_snapshot
    with subtests.test():
        assert not STEP

@pytest.fixture
def outer():
    yield
    assert not STEP

def test_teardown(outer, tensor_snapshot):
    assert np.ones(2) + STEP == tensor_snapshot

def test_skips_later(tensor_snapshot):
    assert np.ones(2) + STEP == tensor_snapshot
    STEP and pytest.skip()

class Unit(unittest.TestCase):
    @pytest.fixture(autouse=True)
    def take(self, tensor_snapshot):
        self.snapshot = tensor_snapshot

    def test_plain(self):
        assert np.ones(2) + STEP == self.snapshot
        self.assertFalse(STEP)

    def test_subtest(self):
        assert np.ones(2) + STEP == self.snapshot
        with self.subTest():
            self.assertFalse(STEP)
"""
CHANGING = """
import os
import numpy as np, pytest, torch

STEP = int(os.environ.get("STEP", 0))

@pytest.mark.parametrize("name", ["", "a"])
def test_lost(tensor_snapshot, name):
    for each in range(2 - STEP - (STEP and not name)):
        assert np.ones(2) * each == tensor_snapshot

def test_not_asserted(tensor_snapshot):
    np.ones(2) + STEP == tensor_snapshot

def test_masked(tensor_snapshot):
    assert tensor_snapshot == np.ma.array([0.0, 0.0], mask=[0, STEP])

def test_quantised(tensor_snapshot):
    assert torch.quantize_per_tensor(torch.arange(4.0), 0.5**STEP, 0, torch.qint8) == tensor_snapshot

def test_channels(tensor_snapshot):
    assert torch.quantize_per_channel(torch.zeros(2, 2), torch.ones(2), torch.zeros(2).long(), STEP, torch.qint8) == tensor_snapshot

@pytest.mark.parametrize("dtype", [np.longdouble, np.clongdouble])
def test_long_double(tensor_snapshot, dtype):
    values = np.frombuffer(os.urandom(3 * np.dtype(dtype).itemsize), dtype).copy()
    assert np.add(dtype(1), dtype(2) ** -60 * STEP, out=values) == tensor_snapshot
"""


def test_a_test_that_does_not_pass_whole_records_nothing(project):
    project.write("test_failing.py", FAILING)
    project.cases(STEP.format(1))
    project.write(
        "cases/conftest.py",
        "import os, pytest\n@pytest.fixture(autouse=True)\ndef each():\n    yield\n    assert 'STEP' not in os.environ",
    )
    assert "6 snapshots generated" in project.update().text
    before = project.stored()
    run = project.update(STEP="1")
    assert project.stored() == before and "updated" not in run.text and list(run.verdicts.values()) == ["error"], run


@pytest.mark.slow
def test_tensor_snapshot_sees_all_that_changes(empty):
    empty.write("test_changing.py", CHANGING)
    assert empty.run("pytest", "--snapshot-update").status == empty.run("pytest").status == 0
    before = empty.stored()
    assert empty.run("pytest", "--setup-only", "--snapshot-update").status == 0 and empty.stored() == before
    run = empty.run("pytest", STEP="1")
    assert "8 failed" in run.text and " passed in" not in run.text and "no longer compares" in run.text, run
    assert empty.run("pytest", "--snapshot-update", STEP="1").status == empty.run("pytest", STEP="1").status == 0
    assert empty.run("pytest", "--snapshot-update").status == 0 and before.items() <= empty.stored().items()


def test_a_project_with_its_own_harness_is_left_alone(empty):
    empty.write("tests/harness.py", "def run(): return 1")
    empty.write(
        "tests/test_it.py", "from harness import run\ndef test_it(): assert run()\ndef test_ours(tensor_snapshot): ..."
    )
    run = empty.run("pytest")
    assert "1 passed, 1 error" in run.text and "hides kernel-golden's `harness`" in run.text, run


def test_a_failed_write_replaces_neither_ledger_nor_evidence(project):
    project.cases(STEP.format(30))
    assert project.update().status == 0 and project.pytest("--golden-emit=results", STEP="1").status == 1
    before = project.stored()
    command = ["pytest", "-p", "no:cacheprovider", "--golden-results=results", "--snapshot-update"]
    # The ledger is smaller than this, and the evidence is not.
    limit = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (2048, 2048))  # noqa: E731
    done = subprocess.run(command, cwd=project.root, env=project.env, capture_output=True, text=True, preexec_fn=limit)
    assert done.returncode == 1 and "nothing was recorded" in done.stdout and "30 error" in done.stdout, done.stdout
    assert before.items() <= project.stored().items()


@pytest.mark.slow
def test_recording_writes_an_amount_linear_in_the_points(project):
    project.cases(STEP.format(1500))
    project.write(
        "conftest.py",
        """
        import pathlib
        from harness.store import folder as store

        written, format_ledger = [], store.format_ledger
        store.format_ledger = lambda entries: written.append(len(entries)) or format_ledger(entries)

        def pytest_terminal_summary():
            pathlib.Path("written").write_text(str(sum(written)))
        """,
    )
    run = project.update()
    assert run.status == 0 and "1,500 recorded" in run.text, run.text[-2000:]
    assert 1500 < int((project.root / "written").read_text()) < 40 * 1500
    store = store_at(project.root / "snapshots").case("demo/plus")
    assert len(store.entries(*store.targets)) == len(store.provenances(*store.targets)) == 1500


@pytest.mark.slow
def test_a_result_that_may_vary_keeps_its_dtype(project):
    project.cases("""
    @case(dsl="torch", inputs=counting, reference=lambda a: a, deterministic=False)
    def same(): return lambda a: a.float()
    """)
    assert project.update().status == 0
    project.commit()
    project.edit("cases/demo.py", "float()", "half()")
    assert list(project.pytest().verdicts.values()) == ["changed"] and project.update().status == 0
    assert "is float16[16], and was float32[16]" in project.golden("diff").text


@pytest.mark.slow
def test_rootdir_moves_nothing_and_a_list_of_cells_may_be_untidy(project):
    project.cases(STEP.format(4))
    project.write("test_one.py", "def test_one(tensor_snapshot): assert [1] == tensor_snapshot")
    assert project.update().status == 0
    run = project.pytest("--rootdir=..", "cases", "test_one.py")
    assert run.status == 0 and "5 snapshots passed" in run.text, run
    first, second, *_ = (row["id"] for row in run.rows.values())
    for mark, encoding in ((b"", "utf-8"), (codecs.BOM_UTF8, "utf-8"), (codecs.BOM_UTF16_LE, "utf-16-le")):
        (project.root / "ids.txt").write_bytes(mark + f"{first} \r\n\r\n# gone\r\n\t{second}\r\n\r\n".encode(encoding))
        assert "would delete 2 records" in project.golden("prune", "@ids.txt").text


@pytest.mark.slow
def test_torch_gives_the_same_bits_on_another_cpu(project):
    project.cases("""
    @case(dsl="torch", inputs=lambda: [inputs.normal((2, 32, 16, 16)), inputs.normal((32, 32, 3, 3))])
    def conv():
        from torch.nn import functional
        return lambda a, w: (functional.gelu(functional.conv2d(a, w)), a.repeat(9, 1, 1, 1).sum())
    """)
    assert project.update(ONEDNN_MAX_CPU_ISA="AVX2").status == 0
    assert project.pytest(ONEDNN_MAX_CPU_ISA="SSE41", OMP_NUM_THREADS="3").status == 0


def test_generators_keep_their_bits_in_little_memory():
    words = np.random.PCG64(3).random_raw(12 * 40_000) >> np.uint64(16)
    expected = numerics.convert((words * 2.0**-48).reshape(-1, 12).sum(1) - 6, "float16")
    assert inputs.normal(40_000, "float16", seed=3).tobytes() == expected.tobytes()
    tracemalloc.start()
    size = inputs.normal(3_000_000).nbytes
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * size


@pytest.mark.parametrize(
    "too_much",
    [
        lambda: inputs.normal((2**20, 2**20)),
        lambda: inputs.integers(2**40, "int8", 0, 1),
        lambda: points({"seed": range(2**60)}, "params"),
        lambda: points({"seed": iter(int, 1)}, "variants"),
    ],
)
def test_past_a_limit_nothing_is_allocated(too_much):
    with pytest.raises(GoldenError, match=r"over the limit|more than 100,000"):
        too_much()
