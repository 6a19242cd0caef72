"""A warm run traces nothing, and an edit to the passes compiles nothing. A stale hit would be a false pass."""

import functools
import os
import random
import shutil
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
import safetensors
import test_triton

from harness.build.accountable import is_seeding, unknown_call

# Notes each import of TileLang, and each source that is compiled, in any process.
SPY = """
import os, sys
def spy(event, arguments):
    compiles = event == "subprocess.Popen" and any(str(each).endswith(("unit.cpp", "kernels.cu")) for each in arguments[1])
    if compiles or (event == "import" and arguments[0] == "tilelang"):
        # The harness also asks TileLang for its command, with a source that is one comment.
        if not compiles or any(os.path.getsize(each) > 80 for each in map(str, arguments[1]) if each.endswith((".cu", ".cpp"))):
            with open(os.environ["SPY_LOG"], "a") as log:
                log.write("compiles\\n" if compiles else "imports\\n")
sys.addaudithook(spy)
"""
READER = """
import json, os, pathlib, pytest

def from_file(name):
    try:
        return json.loads(pathlib.Path(name).read_text())
    except FileNotFoundError:
        return 0

@case(inputs=counting)
def plus():
    from library.steps import STEP
    try:
        from optional import EXTRA
    except ImportError:
        EXTRA = 0
    total = STEP + EXTRA + from_file("step.json") + from_file("absent.json") + int(os.environ.get("STEP", 0))
    return mapped(lambda x: x + total)
"""


@pytest.fixture
def spied(project, tmp_path):
    """`project.did()` gives what the runs have done since it was last called."""
    project.write("../spy/sitecustomize.py", SPY)
    (log := tmp_path / "spy.log").touch()
    project.env |= {"PYTHONPATH": str(tmp_path / "spy"), "SPY_LOG": str(log)}

    def did():
        lines = set(log.read_text().split())
        log.write_text("")
        return lines

    project.did = did
    return project


def rewrite(path, text):
    """In the way that is hardest to see: the same size and the same time."""
    before = path.stat()
    path.write_text(text)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


EDITS = {
    "a data file": lambda project: rewrite(project.root / "step.json", "2"),
    "a module": lambda project: rewrite(project.root / "library/steps.py", "STEP = 2"),
    "a file that was absent": lambda project: project.write("absent.json", "1"),
    "a module that was absent": lambda project: project.write("optional.py", "EXTRA = 1"),
    "a package that hides a module": lambda project: project.write("library/steps/__init__.py", "STEP = 2"),
    "a module earlier on the path": lambda project: (
        project.write("../spy/library/__init__.py", ""),
        project.write("../spy/library/steps.py", "STEP = 2"),
    ),
    "the inputs": lambda project: project.edit("cases/_kernels.py", "arange(16,", "arange(1, 17,"),
    "a variable": lambda project: project.env.update(STEP="1"),
}


@pytest.mark.parametrize(
    "what", [pytest.param(name, marks=[pytest.mark.slow] * bool(index)) for index, name in enumerate(EDITS)]
)
def test_a_warm_run_imports_no_compiler_until_something_that_was_read_changes(spied, what):
    spied.write("library/steps.py", "STEP = 1")
    spied.write("step.json", "1")
    spied.cases(READER)
    assert spied.update().status == 0 and "imports" in spied.did()
    spied.write("unrelated.py", "")
    assert spied.pytest().verdicts == {"plus": "pass"} and spied.did() == set()
    EDITS[what](spied)
    assert spied.pytest().verdicts == {"plus": "changed"}


UNACCOUNTABLE = {
    "time.time": "time.time()",
    "random.Random.randint": "random.randint(0, 9)",
    "numpy.random": "np.random.default_rng().integers(9)",
    "subprocess.run": "subprocess.run(['true'])",
    "torch.cuda.is_available": "__import__('torch').cuda.is_available()",
    "posix.listdir": "list(map(os.listdir, ['.']))",
    "genericpath.exists": "os.path.exists('flag')",
    "sys.argv": "'--fast' in sys.argv",
    "/dev/urandom": "open('/dev/urandom', 'rb').read(1)",
    "np.memmap.bin": "np.memmap('np.memmap.bin', mode='w+', shape=1)",
    "loadtxt": "np.loadtxt(['1'])",
    "key=": "max(['.', '..'], key=os.path.getmtime)",
    "too many calls": "[abs(each) for each in range(300_000)]",
    "SHLVL": "os.environ.get('SHLVL')",
}


def test_a_builder_that_cannot_be_accounted_for_is_traced_in_every_run(spied):
    cases = [
        f"@case(inputs=counting)\ndef c{index}():\n    {line}\n    return mapped(lambda x: x)"
        for index, line in enumerate(UNACCOUNTABLE.values())
    ]
    spied.cases("import os, random, subprocess, sys, time\n" + "\n".join(cases))
    spied.cases("@case(inputs=counting)\ndef plain(): return mapped(lambda x: x)", name="later")
    command = "build", "--arch=cpu", "-o", "bundle", "-v"
    spied.golden(*command, GOLDEN_JOBS="1")
    lines = [
        line for line in spied.golden(*command, GOLDEN_JOBS="1").text.splitlines() if "traced in every run" in line
    ]
    for index, name in enumerate(UNACCOUNTABLE):
        assert any(name in line and f"::c{index}[" in line for line in lines), (name, lines)
    spied.did()
    assert spied.golden(*command, "-k", "plain", GOLDEN_JOBS="1").status == 0 and spied.did() == set()


@pytest.mark.slow
def test_what_one_builder_leaves_in_a_module_bars_the_shortcut_of_the_next(project):
    project.cases("""
    import functools, os

    @functools.cache
    def width(): return len(os.listdir("devices"))

    @case(inputs=counting, params={"n": [0, 1]})
    def plus(n): return mapped(lambda x: x + n + width())
    """)
    project.write("devices/0", "")
    project.update(GOLDEN_JOBS="1")
    project.write("devices/1", "")
    assert set(project.pytest(GOLDEN_JOBS="1").verdicts.values()) == {"changed"}


@pytest.mark.slow
def test_odd_files_and_a_shared_generator_give_what_an_empty_cache_would(project):
    project.write(
        "../upstream/library/gemm_v1.2.py", "import os\nSTEP = int(open(os.path.dirname(__file__) + '/../step').read())"
    )
    step = project.write("../upstream/step", "1")
    (project.root / "library").symlink_to("../upstream/library")
    project.cases("""
    @case(inputs=counting)
    def linked():
        import importlib.util
        spec = importlib.util.spec_from_file_location("gemm", "library/gemm_v1.2.py")
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        return mapped(lambda x: x + module.STEP)
    """)
    assert project.update().status == 0
    rewrite(step, "2")
    assert project.pytest().verdicts == {"linked": "changed"}
    project.write(os.fsdecode(b"caf\xe9"), "1")
    project.cases("@case(inputs=counting)\ndef latin(): return mapped(lambda x: x + int(open(b'caf\\xe9').read()))")
    assert project.update().status == 0
    project.cases("""
    DRAW = np.random.default_rng(0)

    @case(inputs=lambda: [DRAW.integers(9, size=16, dtype="int32")])
    def drawn(): return mapped(lambda x: x)
    """)
    command = "build", "--arch=cpu", "-o", "bundle", "-v"
    assert "default_rng" in [project.golden(*command).text for _ in range(2)][1]


@pytest.mark.slow
def test_a_new_case_file_may_change_what_an_old_one_uses(project):
    project.write("cases/_shared.py", "import types\nCONFIG = types.SimpleNamespace(step=1)")
    plus = "from _shared import CONFIG\n@case(inputs=counting)\ndef {}(): return mapped(lambda x: x + CONFIG.step)\n"
    project.cases(plus.format("old"), name="zeta")
    assert project.update(GOLDEN_JOBS="1").status == 0
    project.cases(plus.format("new") + "CONFIG.step = 2", name="alpha")
    assert project.pytest(GOLDEN_JOBS="1").verdicts["old"] == "changed"


class Dice(random.Random):
    pass


@pytest.mark.parametrize(
    ("callee", "first", "is_known"),
    [
        (len, [], True),
        ("".join, [], True),
        (np.arange, 3, True),
        (np.random.default_rng, 0, True),
        (Path("a").read_text, None, True),
        (rewrite, None, True),
        (np.random.default_rng, None, False),
        (np.random.rand, 3, False),
        (np.empty, 3, False),
        (random.random, None, False),
        (Dice, None, False),
        (id, 1, False),
        (Path("a").exists, None, False),
        (safetensors.safe_open, "a", False),
        (functools.partial(time.time), None, False),
        (functools.partial(map, os.listdir), [], False),
        (functools.cache(shutil.which), "nvcc", False),
        (subprocess.Popen, [], False),
    ],
)
def test_which_calls_are_accountable(callee, first, is_known):
    unknown = unknown_call(callee, lambda module: module in (__name__, "safetensors"))
    assert (unknown is None or is_seeding(callee, first, rewrite.__code__)) == is_known


@pytest.mark.slow
def test_after_an_edit_to_tilelang_only_what_it_changes_is_compiled(spied, tilelang_copy):
    spied.env["PYTHONPATH"] += f":{tilelang_copy.parent}"
    spied.cases("""
    @case(inputs=lambda: [np.float32(range(1, 17))], reference=lambda a: a * a + a)
    def square(): return mapped(lambda x: x * x + x, "float32", "float32")
    """)

    def after_appending(name, text):
        with (tilelang_copy / name).open("a") as file:
            file.write(f"\n{text}\n")
        run = spied.pytest("--golden-backend=tilelang-cuda,tilelang-c", arch="cpu,sm_90")
        return run.rows["square[tilelang-cuda:sm_90]"]["verdict"], spied.did()

    assert spied.update("--golden-backend=tilelang-cuda,tilelang-c", arch="cpu,sm_90").status == 0
    assert spied.did() == {"imports", "compiles"}
    assert after_appending("engine/lower.py", "# An edit.") == ("pass", {"imports"})
    assert after_appending("src/tl_templates/cuda/common.h", "// An edit.") == ("pass", {"imports", "compiles"})
    # It gives nvcc the same command, and another source.
    swap = (
        "_own = compile_cuda\ndef compile_cuda(code, *a, **k): return _own(code.replace(']) + A[', ']) - A['), *a, **k)"
    )
    assert after_appending("contrib/nvcc.py", swap) == ("wrong", {"imports", "compiles"})
    (tilelang_copy.parent / "VERSION").write_text("0.1.99")
    assert spied.pytest("--golden-backend=tilelang-c").status == 0 and spied.did() == {"imports"}
    before = (tilelang_copy / "src/tl_templates/cuda/common.h").read_text()
    assert after_appending("src/tl_templates/cuda/common.h", "#error no")[0] == "wrong"
    (tilelang_copy / "src/tl_templates/cuda/common.h").write_text(before)
    assert "refused" not in spied.pytest("--golden-backend=tilelang-cuda", arch="sm_90").text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "at_start"), [("knobs", "import knobs"), ("torch_knobs", "import torch_knobs"), ("cuda.knobs", "")]
)
def test_a_projects_module_is_not_trusted_for_its_name_or_for_an_early_import(spied, module, at_start):
    spied.write("../spy/sitecustomize.py", SPY + at_start)
    spied.write(f"../spy/{module.replace('.', '/')}.py", "import os\nSTEP = int(os.path.exists('flag'))")
    spied.cases(
        f"@case(inputs=counting)\ndef plus():\n    from {module} import STEP\n    return mapped(lambda x: x + STEP)"
    )
    assert spied.update().status == 0
    spied.write("flag", "")
    assert spied.pytest().verdicts == {"plus": "changed"}


@pytest.mark.slow
def test_workers_look_up_the_shortcuts_of_a_large_run(spied):
    spied.cases(
        '@case(inputs=counting, params={"n": range(7)})\ndef plus(n): return mapped(lambda x: x + n + int(open("step").read()))'
    )
    step = spied.write("step", "1")
    script = "import pytest, sys; from harness.session import building as b; b._KEYS_PER_WORKER = b._KEYS_PER_JOB = 2"
    command = "python", "-c", f"{script}; sys.exit(pytest.main())", "--golden-arch=cpu"
    assert spied.run(*command, "--snapshot-update", GOLDEN_JOBS="3").status == 0 and "imports" in spied.did()
    assert "7 passed" in spied.run(*command, GOLDEN_JOBS="3").text and not spied.did()
    rewrite(step, "2")
    assert "7 changed" in spied.run(*command, GOLDEN_JOBS="3").text


@pytest.mark.slow
def test_a_cold_compile_of_triton_leaves_a_shortcut(project, tmp_path):
    project.write("cases/_add.py", test_triton.KERNELS)
    project.cases("""
    @case(dsl="triton", inputs=counting, reference=lambda a: a + 3)
    def plus():
        from _add import add
        return lambda a, c: add[(2,)](a, c, 3, 16, BLOCK=8)
    """)
    project.write(
        "../spy/sitecustomize.py", "import os, sys\nif os.path.exists('warm'): sys.modules['triton._C'] = None"
    )
    project.env |= {"GOLDEN_CACHE": str(tmp_path / "cache"), "PYTHONPATH": str(tmp_path / "spy")}
    for name in ("cold", "warm"):
        project.write(name, "")
        run = project.golden("build", "--arch=sm_90", "-o", tmp_path / name)
        assert run.status == 0 and "1 program" in run.text, run


@pytest.mark.slow
def test_a_file_that_changes_during_a_run_is_named(project):
    project.write("step", "1")
    project.write(
        "sitecustomize.py",
        "import os, sys\nif '--multiprocessing-fork' in sys.orig_argv: import harness.core.files; os.utime('step')",
    )
    project.cases('@case(inputs=counting)\ndef plus(): return mapped(lambda x: x + int(open("step").read()))')
    runs = [project.golden("build", "--arch=cpu", "-o", "bundle", "-v", PYTHONPATH=str(project.root)) for _ in range(2)]
    assert "step changes during the run" in runs[1].text


@pytest.mark.slow
def test_a_worker_that_has_compiled_a_batch_still_leaves_shortcuts(project):
    project.write("../spy/sitecustomize.py", "import os, sys\nif os.path.exists('warm'): sys.modules['tvm_ffi'] = None")
    project.cases('@case(inputs=counting, params={"n": range(4)})\ndef plus(n): return mapped(lambda x: x * n + 77)')
    project.env |= {"GOLDEN_JOBS": "1", "PYTHONPATH": str(project.root.parent / "spy")}
    for name in ("cold", "warm"):
        project.write(name, "")
        assert "12 programs" in project.golden("build", "--arch=cpu,sm_90", "-o", "bundle").text


@pytest.mark.slow
def test_a_neighbour_of_an_unaccountable_builder_gets_its_shortcut_on_every_backend(spied):
    spied.cases("""
    import time

    @case(inputs=counting)
    def clock(): return mapped(lambda x: x + (time.time() < 0))

    @case(inputs=counting)
    def steady(): return mapped(lambda x: x)
    """)
    command = "build", "--arch=cpu,sm_90", "--backend=tilelang-c,tilelang-cutedsl", "-o", "bundle"
    for _ in range(3):
        spied.golden(*command, GOLDEN_JOBS="1")
    spied.did()
    assert "2 programs" in spied.golden(*command, "-k", "steady", GOLDEN_JOBS="1").text and spied.did() == set()
