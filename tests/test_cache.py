"""A stale hit is a false pass."""

import os
import shutil

import pytest

from harness.backends.tilelang_shared import cute_library
from harness.build import development

PATHS = pytest.mark.parametrize(
    "path", [(), pytest.param(["--golden-native"], marks=pytest.mark.slow)], ids=["fast", "native"]
)


@pytest.mark.slow
@PATHS
def test_an_edit_to_a_helper_is_seen(project, path):
    helper = project.write("library/steps.py", "STEP = 1\n")
    project.cases("""
    @case(inputs=counting)
    def plus():
        from library.steps import STEP
        return mapped(lambda x: x + STEP)
    """)
    assert project.update(*path).status == 0
    # The same size and time, which is all that Python's own bytecode cache looks at.
    stamp = helper.stat().st_mtime_ns
    helper.write_text("STEP = 2\n")
    os.utime(helper, ns=(stamp, stamp))
    assert project.pytest(*path).verdicts == {"plus": "changed"}


@PATHS
def test_an_edit_to_a_header_is_seen(project, tilelang_copy, tmp_path, path):
    project.env["PYTHONPATH"] = str(tilelang_copy.parent)
    # 0.1.17 has moved it from cpp to cpu.
    theirs, ours = min(tilelang_copy.glob("src/tl_templates/cp[pu]/common.h")), tmp_path / "mine.h"
    theirs.write_text(theirs.read_text() + '\nextern "C" inline int theirs() { return 1; }\n')
    ours.write_text('extern "C" inline int ours() { return 1; }\n')
    project.cases(f"""
    @case(inputs=counting, params={{"name": ["theirs", "ours"]}})
    def constant(name):
        import tilelang.language as T

        @T.prim_func
        def main(A: T.Tensor((16,), "int32"), C: T.Tensor((16,), "int32")):
            with T.Kernel(16, threads=1) as i:
                T.import_source('#include "{ours}"')
                C[i] = A[i] + T.call_extern("int32", name)
        return main
    """)
    run = project.update(*path)
    assert run.status == 0 and f"+checkout {tilelang_copy}" in run.text, run
    ours.write_text(ours.read_text().replace("return 1", "return 2"))
    assert project.pytest(*path).verdicts == {"constant[ours]": "changed", "constant[theirs]": "pass"}
    theirs.write_text(theirs.read_text().replace("theirs() { return 1", "theirs() { return 2"))
    assert project.pytest(*path).verdicts["constant[theirs]"] == "changed"


@pytest.mark.slow
def test_a_warm_run_compiles_nothing_and_a_damaged_cache_is_a_miss(project, tmp_path):
    cache, log = tmp_path / "cache", tmp_path / "calls"
    compiler = project.write(
        "bin/g++", f'#!/bin/sh\ncase "$*" in *-shared*) echo >>"{log}";; esac\nexec {shutil.which("g++")} "$@"\n'
    )
    compiler.chmod(0o755)
    project.env |= {"GOLDEN_CACHE": str(cache), "CXX": str(compiler)}
    project.cases('@case(inputs=counting, params={"n": range(20)})\ndef plus(n): return mapped(lambda x: x + n)')
    assert project.update().status == project.pytest().status == 0
    assert log.read_text() == "\n"
    for blob in (cache / "blobs").iterdir():
        blob.write_bytes(blob.read_bytes()[::-1])
    assert project.pytest(GOLDEN_CACHE_MB="0.05").status == 0 and log.read_text() == "\n\n"
    assert 0 < sum(path.stat().st_size for path in cache.rglob("*") if path.is_file()) <= 0.05 * 2**20


@pytest.mark.slow
def test_a_compiler_that_cannot_work_is_no_refusal(project):
    compiler = project.write(
        "bin/g++", '#!/bin/sh\ncase "$*" in -dump*) echo 12;; *) echo "$WORDS" >&2; exit 1;; esac\n'
    )
    compiler.chmod(0o755)
    project.cases("@case(inputs=counting, allow_refusal=True)\ndef plus(): return mapped(lambda x: x + 1)")
    for words in (
        "fatal error: No space left on device",
        "g++: fatal error: Killed signal terminated program cc1plus",
        "",
    ):
        assert project.update(CXX=str(compiler), WORDS=words).verdicts == {"plus": "error"}


@pytest.mark.slow
def test_another_checkout_with_another_header_shares_no_build(project, tmp_path):
    project.write("inc/my.h", 'extern "C" inline int mine(int x) { return x + 1; }')
    project.cases("""
    @case(inputs=counting)
    def plus():
        import tilelang.language as T
        return mapped(lambda x: T.call_extern("int32", "mine", x)).with_attr("tilelang_compile_flags", ["-Iinc -include my.h"])
    """)
    assert project.update().status == 0
    project.root = shutil.copytree(project.root, tmp_path / "other")
    project.edit("inc/my.h", "x + 1", "x + 2")
    assert project.pytest().verdicts == {"plus": "changed"}


@pytest.mark.slow
def test_what_a_compiler_builds_while_it_is_edited_is_not_kept(project, tilelang_copy):
    project.env["PYTHONPATH"] = str(tilelang_copy.parent)
    project.cases("@case(inputs=counting)\ndef same(): return mapped(lambda x: x)")
    assert project.update().status == 0
    # Once imported, it is replaced on disk by one that refuses everything.
    start = tilelang_copy / "__init__.py"
    broken = start.read_text() + "\ndef lower(*_, **__): raise ValueError('broken')\n"
    start.write_text(start.read_text() + f"\nPath(__file__).write_text({broken!r})\n")
    assert project.pytest().verdicts == {"same": "pass"}
    assert project.pytest().verdicts == {"same": "wrong"}


NEW_PASS = """
_whole = lower_with_context
def lower_with_context(*arguments, **options):
    import os, new_pass
    made = _whole(*arguments, **options)
    made.kernel_source = made.kernel_source.replace("77", os.environ.get("OTHER_STEP", new_pass.STEP))
    return made
"""


@pytest.mark.slow
def test_a_checkout_may_read_any_variable_and_modules_beside_it(project, tilelang_copy):
    project.env["PYTHONPATH"] = str(site := tilelang_copy.parent)
    with (tilelang_copy / "engine/lower.py").open("a") as file:
        file.write(NEW_PASS)
    (site / "other-1.dist-info").mkdir()
    (site / "new_pass").mkdir()
    (site / "new_pass/loop").symlink_to(site)
    (site / "new_pass/__init__.py").write_text("from its_helper import STEP")
    (site / "its_helper.py").write_text("STEP = '1'")
    project.cases("@case(inputs=counting)\ndef plus(): return mapped(lambda x: x + 77)")
    assert project.update().status == 0
    assert project.pytest(OTHER_STEP="2").verdicts == {"plus": "changed"}
    # This run finds the lowering in the cache, and so leaves a shortcut without having imported the pass.
    project.edit("cases/demo.py", "x + 77)", "x + 77)  # As before.")
    assert project.pytest().verdicts == {"plus": "pass"}
    (site / "its_helper.py").write_text("STEP = '22'")
    assert project.pytest().verdicts == {"plus": "changed"}


def test_a_release_that_is_edited_in_place_or_built_from_source_is_in_development(tmp_path):
    (package := tmp_path / "tilelang").mkdir()
    (about := tmp_path / "tilelang-1.dist-info").mkdir()
    (package / "passes.py").touch()
    assert not development._is_as_released("tilelang", package)
    (about / "RECORD").touch()
    assert development._is_as_released("tilelang", package)
    (about / "direct_url.json").write_text('{"dir_info": {}}')
    assert not development._is_as_released("tilelang", package)
    (about / "direct_url.json").write_text('{"archive_info": {}}')
    assert development._is_as_released("tilelang", package)
    os.utime(about / "RECORD", (0, 0))
    assert not development._is_as_released("tilelang", package)


@pytest.mark.slow
@pytest.mark.parametrize("flag", ["-Wl,-L.,-lmine", "mine.cxx"])
def test_what_is_linked_in_is_never_stale(project, flag):
    def build(step):
        project.write("mine.cxx", f'extern "C" int mine(int x) {{ return x + {step}; }}')
        assert project.run("sh", "-c", "g++ -fPIC -c mine.cxx && ar rc libmine.a mine.o").status == 0

    project.write("my.h", 'extern "C" int mine(int);')
    project.cases(f"""
    @case(inputs=counting)
    def plus():
        import tilelang.language as T
        return mapped(lambda x: T.call_extern("int32", "mine", x)).with_attr("tilelang_compile_flags", ["-include my.h", "{flag}"])
    """)
    build(1)
    assert project.update().status == 0
    build(2)
    assert project.pytest().verdicts == {"plus": "changed"}


@pytest.mark.slow
@PATHS
def test_fast_math_stays_with_its_kernel_and_a_path_object_does_no_harm(project, path):
    project.cases("""
    import pathlib, sys
    sys.path.append(pathlib.Path("src"))

    @case(params={"flag": ["-O1", "-ffast-math", "-O2"]}, inputs=lambda: [np.full(16, 1e-40, "float32")], reference=lambda a: a + a)
    def double(flag): return mapped(lambda x: x + x, "float32", "float32").with_attr("tilelang_compile_flags", [flag])
    """)
    verdicts = project.update(*path, GOLDEN_JOBS="1").verdicts
    assert [each for name, each in verdicts.items() if "fast" not in name] == ["new", "new"], verdicts


LATE_READS = """
_first, _whole = Path({folder!r}, "at_start").read_text(), lower_with_context
def lower_with_context(*arguments, **options):
    import sys
    sys.path.append({folder!r})
    from late import STEP
    made = _whole(*arguments, **options)
    made.kernel_source = made.kernel_source.replace("77", _first + STEP + Path({folder!r}, "later").read_text())
    return made
"""


@pytest.mark.slow
def test_a_checkout_may_open_any_file_and_still_has_warm_runs(project, tilelang_copy, tmp_path):
    project.env["PYTHONPATH"] = str(tilelang_copy.parent)
    with (tilelang_copy / "engine/lower.py").open("a") as file:
        file.write("from pathlib import Path\n" + LATE_READS.format(folder=str(project.root / "knobs")))
        file.write(f"Path({str(imported := tmp_path / 'imported')!r}).touch()")
    files = {"at_start": "1", "later": "1", "late.py": "STEP = '1'"}
    for name, text in files.items():
        project.write(f"knobs/{name}", text)
    project.cases("@case(inputs=counting)\ndef plus(): return mapped(lambda x: x + 77)")
    assert project.update().status == 0
    imported.unlink()
    assert project.pytest().verdicts == {"plus": "pass"} and not imported.exists()
    for name, text in files.items():
        project.write(f"knobs/{name}", text.replace("1", "22"))
        assert project.update().verdicts == {"plus": "changed"}, name


# It counts CuTe DSL's compiles, each of which runs one of TileLang's wrappers.
COUNTING_WRAPPERS = """
import sys
def count(event, arguments):
    if event == "exec" and getattr(arguments[0], "co_name", "") == "<module>":
        if "_generate_cubin_if_needed" in arguments[0].co_names:
            with open({log!r}, "a") as file:
                file.write(".")
sys.addaudithook(count)
"""


@pytest.mark.slow
def test_cute_dsl_compiles_again_only_what_an_edit_to_tilelang_can_reach(project, tilelang_copy, tmp_path):
    log, library = tmp_path / "compiles", tilelang_copy / "contrib/cutedsl/__init__.py"
    (tilelang_copy.parent / "sitecustomize.py").write_text(COUNTING_WRAPPERS.format(log=str(log)))
    project.env |= {"PYTHONPATH": str(tilelang_copy.parent), "GOLDEN_JOBS": "1"}
    project.cases("""
    @case(inputs=counting, reference=lambda a: a + 77, backends="tilelang-cutedsl")
    def plus():
        import tilelang.language as T
        return mapped(lambda x: T.call_extern("int32", "tl.step", x + 70))
    """)

    def after(path, added):
        """Whether the kernel is right, and how often it was compiled."""
        with (tilelang_copy / path).open("a") as file:
            file.write(f"\n{added}\n")
        log.write_text("")
        (verdict,) = project.pytest(arch="sm_90").verdicts.values()
        return verdict != "wrong", len(log.read_text())

    assert after(library, "def step(x): return x + 7") == (True, 1)
    assert after("cuda/pipeline.py", "# nothing") == (True, 0)
    assert after(library, "def step(x): return x + 8") == (False, 1)
    (tilelang_copy.parent / "new_pass.py").write_text("STEP = '69'")
    assert after("engine/lower.py", NEW_PASS.replace("77", "70")) == (True, 1)
    # Another module patches the library, with a value from a third.
    (tilelang_copy / "knobs.py").write_text("STEP = 9")
    (tilelang_copy / "mend.py").write_text(
        "from tilelang.contrib import (\n cutedsl,\n)\nfrom .knobs import STEP\ncutedsl.step = lambda x: x + STEP"
    )
    assert after("layout/__init__.py", "from tilelang import mend") == (False, 1)
    assert after("knobs.py", "STEP = 8") == (True, 1)


@pytest.mark.parametrize(
    ("path", "text"),
    [
        ("mend.py", "def late():\n    import torch, cutlass"),
        ("mend.py", "from cutlass.cute import math"),
        ("mend.py", "from tilelang.contrib import (\n    nvcc,\n    cutedsl,\n)"),
        ("mend.py", "import tilelang\ntilelang.contrib.cutedsl.step = 1"),
        ("mend.py", "import sys\nsys.modules.get('cutlass').step = 1"),
        ("mend.py", "import importlib\nimportlib.import_module('tilelang.contrib.cutedsl')"),
        ("contrib/mend.py", "from . import cutedsl"),
        ("contrib/cutedsl/more.py", "def late():\n    from tilelang.knobs import STEP"),
        ("contrib/cutedsl/more.py", "from ..nvcc import STEP"),
        ("contrib/cutedsl/more.py", "import numpy\nnumpy.load(__file__ + '/../../table.npy')"),
    ],
)
def test_tilelangs_cute_library_is_keyed_apart_only_if_nothing_crosses_its_border(tmp_path, path, text):
    (library := tmp_path / "contrib/cutedsl").mkdir(parents=True)
    (library / "__init__.py").write_text("import cutlass\nfrom .more import *")
    (tmp_path / "wrapper.py").write_text('TEMPLATE = """\nimport cutlass\n"""')
    assert cute_library.if_apart(tmp_path) == library
    (tmp_path / path).write_text(text)
    assert cute_library.if_apart(tmp_path) is None
