"""One road from any cell to its verdict, through forked workers."""

import re
import subprocess

import numpy as np
import pytest

from conftest import REPOSITORY
from harness.core import Blobs, Cell, Outcome, Point, Result, Target, sweeps
from harness.inputs import sweep
from harness.session.checking import check
from harness.session.diagnosis import Block
from harness.store.folder import store_at

GENERATED = """
import pathlib, runpy, sys, tempfile
from dataclasses import dataclass
import numpy as np
from harness.core import Cell, Settings, Target, digest
from harness.core.targets import HOST
from harness.session.context import Context
from harness.session.session import Session

@dataclass(frozen=True)
class Generated:
    path: pathlib.Path
    stamp: str
    revision: str = ""

    def cell(self, target):
        return Cell(origin=self, target=target, file="generated", case=self.path.stem, folder=self.path.stem,
                    builder=lambda: runpy.run_path(str(self.path))["main"],
                    generator=lambda: [np.arange(16, dtype=np.int32)], reference=lambda a: a + 1)

if __name__ == "__main__":
    root, cells = pathlib.Path.cwd(), []
    for step in (1, 2):
        text = f"from _kernels import mapped\\nmain = mapped(lambda x: x + {step})"
        (path := root / f"plus{step}.py").write_text(text)
        cells.append(Generated(path, digest(text)).cell(Target("tilelang-c", HOST)))
    settings = Settings(root, (root / "cases",), root / "snapshots", 60)
    with tempfile.TemporaryDirectory() as folder, Session(Context(pathlib.Path(folder), 60, settings)) as session:
        for _ in range(2):
            results = [(cell, each, session.blobs) for cell, each in zip(cells, session.results(cells))]
            print([each.row.verdict for each in session.check(results)])
"""
# As a backend was written for 0.1.0. It notes each start, and with a library on DRIVER starts that like CUDA's.
BACKEND = """
import ctypes, os
from harness.backends.base import Backend, Launcher, Quote, Recipe, Request, Toolchain, calling, installed, untyped_arguments
from harness.errors import RefusedError
from harness.targets import Target

class NumPy(Backend):
    name, dsl, packages, on_cpu, on_gpu = "numpy", "numpy", ("numpy",), True, False

    def start(self, target: Target):
        with open("starts", "a") as log:
            print(os.getpid(), file=log)
        if path := os.environ.get("DRIVER"):
            self.driver = ctypes.CDLL(path)
            if os.environ.get("START_DRIVER"):
                self.driver.cuInit(0)
        return installed("numpy")

    def launcher(self, request):
        if os.environ.get("DRIVER") and self.driver.cuInit(0):
            raise RefusedError("the driver was started before a fork")
        function = request.kernel()
        return Launcher((), lambda memory, offsets: [function(*request.inputs.values)])
"""
DRIVER = """
#include <unistd.h>
static int owner;
int cuInit(int flags) { if (!owner) owner = getpid(); return owner == getpid() ? 0 : 3; }
int cuDeviceGetCount(int *count) { return owner == getpid() ? 0 : 3; }
"""
DYING = """
import ctypes

@case(dsl="numpy", params={"n": range(12)}, inputs=counting, reference=lambda a: -a)
def negate(n):
    return ctypes.string_at(0) if n % 3 == 0 else np.negative
"""


def starts_with_own_backend(project, **env):
    project.write("plugins/echo-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: echo\nVersion: 1\n")
    project.write("plugins/echo-1.dist-info/entry_points.txt", "[kernel_golden.backends]\nnumpy = echo:NumPy\n")
    project.write("plugins/echo.py", BACKEND)
    project.cases(DYING)
    starts = project.write("starts", "")
    run = project.pytest(PYTHONPATH=str(project.root / "plugins"), **env)
    assert sorted(run.verdicts.values()) == ["new"] * 8 + ["wrong"] * 4, run
    return len(starts.read_text().split())


def test_generated_source_gets_its_verdict_with_no_case_file(project):
    assert project.run("python", project.write("generate.py", GENERATED)).text.splitlines() == ["['new', 'wrong']"] * 2


def test_a_toolchain_is_started_once_however_many_workers_die(project):
    assert starts_with_own_backend(project) == 1


def test_a_server_that_has_started_the_driver_is_not_forked(project):
    library = project.root / "libcuda.so.1"
    source = project.write("driver.c", DRIVER)
    subprocess.run(["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", source, "-o", library], check=True)
    assert starts_with_own_backend(project, DRIVER=str(library)) == 1
    assert starts_with_own_backend(project, DRIVER=str(library), START_DRIVER="1") > 4


def test_a_reference_that_kills_its_process_fails_one_cell(project):
    project.cases(
        """
        import ctypes

        @case(params={"n": range(40)}, inputs=counting, reference=lambda a, n: ctypes.string_at(0) if n == 17 else a)
        def same():
            return mapped(lambda x: x)
        """
    )
    run = project.update()
    assert {name: each for name, each in run.verdicts.items() if each != "new"} == {"same[17]": "error"}, run
    assert "SIGSEGV" in run.rows["same[17]"]["summary"] and "39 recorded" in run.text


def test_a_changed_digest_asks_for_blocks_and_is_then_narrowed_to_an_input(tmp_path):
    blobs, target, number = Blobs(tmp_path), Target("tilelang-cuda", "sm_90"), 0x3F800000 // sweeps.BLOCK
    cell = Cell(
        origin=None,
        target=target,
        file="exhaustive.py",
        case="every_float32_argument",
        point=Point("sqrt", {}, {}),
        builder=None,
        generator=lambda: sweep("float32"),
        exhaustive=True,
    )
    store = store_at(REPOSITORY / "snapshots").case("exhaustive/every_float32_argument")
    golden = store.golden(str(target), "sqrt").entry
    old = store.outputs("sqrt", *golden.files)
    new = old | {sweeps.DIGESTS: old[sweeps.DIGESTS] ^ (np.arange(1024) == number)}
    outcomes = dict.fromkeys(golden.outcomes, Outcome("bits", bits=blobs.put_tensors(new)))
    cell = Cell(**vars(cell) | {"variants": dict.fromkeys(outcomes, Cell.point)})
    result = Result(cell.id, str(target), "", golden.inputs, {}, outcomes, "ran")
    wanted = check(cell, result, store, blobs.get_tensors).wanted_blocks
    assert wanted[0] == Block(str(target), number) and len(wanted) > 1

    def block(digests, changed):
        values = np.zeros(sweeps.BLOCK, np.float32)
        values[0x123] = changed
        return {"any": blobs.put_tensors({sweeps.DIGESTS: digests[number : number + 1], "out0": values})}

    blocks = {wanted[0]: block(new[sweeps.DIGESTS], 2), wanted[1]: block(old[sweeps.DIGESTS], 1)}
    text = "\n".join(check(cell, result, store, blobs.get_tensors, blocks).row.details)
    assert (
        "in the first block, 1 of 4,194,304" in text
        and f"(0x3f800123) gives 2 (0x40000000), {wanted[1].target} 1" in text
    )


def test_references_have_the_conftests_warning_filters_and_fixtures_of_pytests_own_process(project):
    project.write("pytest.ini", "[pytest]\ngolden_cases = cases\nfilterwarnings = error::UserWarning\n")
    project.write("conftest.py", "import builtins\nbuiltins.STEP = 1")
    project.cases(
        """
        import builtins, warnings

        @case(inputs=counting, reference=lambda a: a + getattr(builtins, "STEP", 0))
        def same(): return mapped(lambda x: x)

        @case(inputs=counting, reference=lambda a: warnings.warn("no") or a)
        def warns(): return mapped(lambda x: x)
        """
    )
    assert project.update().verdicts == {"same": "wrong", "warns": "error"}


@pytest.mark.slow
def test_a_fixture_that_holds_a_lock_is_torn_down_before_the_next_stage(project):
    project.write(
        "conftest.py",
        """
        import fcntl, pytest, numpy

        @pytest.fixture(autouse=True, scope="session")
        def the_gpu():
            with open("lock", "w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                yield
        """,
    )
    project.cases("@case(inputs=counting)\ndef same(): return mapped(lambda x: x)")
    assert project.update().status == 0


def test_inputs_that_rest_on_the_hash_seed_are_not_recorded(project):
    project.cases("@case(inputs=lambda: [counting()[0] + hash('a') % 10**9])\ndef same(): return mapped(lambda x: x)")
    assert project.update(PYTHONHASHSEED="random").verdicts == {"same": "error"} and not project.stored()


@pytest.mark.slow
@pytest.mark.parametrize("late", ["", "os.environ['PYTHONHASHSEED'] = '0'"])
def test_workers_start_with_what_collection_has_put_on_the_path_and_in_the_environment(project, late):
    project.write("lib/late.py", "STEP = 3")
    project.write("test_it.py", f"import os, sys\nsys.path.append('lib')\n{late}")
    project.cases("""
    @case(inputs=counting, reference=lambda a: a + 3)
    def plus():
        import late, os, sys
        assert sys.flags.hash_randomization == (os.environ["PYTHONHASHSEED"] != "0")
        return mapped(lambda x: x + late.STEP)
    """)
    assert project.update(PYTHONHASHSEED="random").verdicts == {"plus": "new"}


@pytest.mark.slow
def test_a_judge_loads_each_folders_conftest_before_its_cases(project):
    project.cases("@case(inputs=counting)\ndef a(): return mapped(lambda x: x)", "a")
    project.write("cases/b/conftest.py", "import sys, types\nsys.modules['supplied'] = types.ModuleType('supplied')")
    project.cases("import supplied\n@case(inputs=counting)\ndef b(): return mapped(lambda x: x)", "b/b")
    assert "pinned 2 cells" in project.golden("probe", "--pin", "--arch=cpu", "--baseline=pinned.json").text


def test_a_faults_versions_cover_a_launcher_that_dies(project):
    project.cases(
        """
        import os

        @case(dsl="torch", inputs=counting)
        def dies(): return lambda a: os.abort()

        fault(dies, "it does", outcome="crashed", versions=">=1")
        """
    )
    assert project.update().status == 0


LAUNCHER = """
import pathlib, sys, tempfile
from harness import backends
from harness.core import Blobs, Target
from harness.intercept import compiles
import tilelang
from _kernels import mapped

tilelang.disable_cache()
compiles.install(target := Target("tilelang-cuda", "sm_90"), Blobs(pathlib.Path(tempfile.mkdtemp(dir="."), "blobs").absolute()))
calls = []
sys.addaudithook(lambda event, given: event == "subprocess.Popen" and calls.append(" ".join(map(str, given[1]))))
for step in sys.argv[1:]:
    calls.clear()
    tilelang.compile(mapped(lambda x: x + int(step)), target=backends.get(target.backend).tvm_target(target))
    print("compiles", [any(word in each for each in calls) for word in (".cu", "host.cc")])
"""


@pytest.mark.slow
def test_a_launcher_compiles_only_what_is_new(project, tmp_path):
    script = project.write("cases/_launch.py", LAUNCHER)
    first, second = (project.run("python", script, *steps, GOLDEN_CACHE=tmp_path / "cache") for steps in ("3", "132"))
    assert "compiles [True, True]" in first.text
    # A process's first kernel also asks TileLang for its command.
    assert re.findall("compiles (.*)", second.text)[1:] == ["[False, False]", "[True, False]"]


@pytest.mark.slow
def test_a_cell_is_judged_while_another_is_still_being_built(project):
    project.cases("""
    import pathlib

    def noting(a):
        pathlib.Path("judged").touch()
        return a + 1

    @case(inputs=counting, reference=noting)
    def quick():
        return mapped(lambda x: x + 1)
    """)
    assert project.update().status == 0
    (project.root / "judged").unlink()
    project.cases(
        """
    import pathlib, time

    @case(inputs=counting, reference=lambda a: a + 2)
    def slow():
        deadline = time.monotonic() + 60
        while not pathlib.Path("judged").exists():
            assert time.monotonic() < deadline
            time.sleep(0.05)
        return mapped(lambda x: x + 2)
    """,
        "later",
    )
    assert project.pytest().verdicts == {"quick": "pass", "slow": "new"}
