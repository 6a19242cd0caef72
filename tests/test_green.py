"""A run is green only for what it has checked, and its reports say so."""

import json
import re

import numpy as np
import pytest

from conftest import Project
from harness.core import Blobs, Outcome
from harness.run import bundle
from harness.run.runner import result_of

TORCH = (
    '@case(dsl="torch", archs=["cpu"], inputs=counting, reference=lambda a: a + 1)\ndef {}(): return lambda a: a + 1\n'
)
MISSING = """
@case(inputs=counting, allow_refusal=True)
def missing():
    import tilelang.language as T
    return mapped(lambda x: T.call_extern("int32", "first_name", x))
"""


@pytest.mark.slow
def test_a_refusal_is_counted_apart_and_its_reason_is_recorded(project):
    project.cases(MISSING)
    assert "1 refused in" in project.update().text
    project.commit()
    project.edit("cases/demo.py", "@case", "\n\n@case")
    run = project.pytest("--golden-require=ran", LC_ALL="C")
    assert (run.status, run.verdicts) == (0, {"missing": "refused"}) and "passed in" not in run.text, run
    assert "1 refused" in project.golden("report", project.root.parent / "cells.json").text
    run = project.golden("build", "--arch=cpu", "-o", "bundle")
    assert run.status == 0 and "refused: cases/demo.py::missing" in run.text and "first_name" in run.text, run

    project.edit("cases/demo.py", "first_name", "second_name")
    run = project.pytest()
    assert run.verdicts == {"missing": "changed"} and "refused for another reason" in run.text, run
    assert project.update().status == 0 and "before: undefined reference to 'first_name'" in project.golden("diff").text
    project.edit("cases/demo.py", ", allow_refusal=True", "")
    run = project.golden("build", "--arch=cpu", "-o", "bundle")
    assert run.status == 1 and "no allow_refusal or fault covers" in run.text, run


def test_a_lost_job_fails_a_requirement(empty):
    empty.golden("init")
    assert empty.update().status == 0
    assert empty.pytest("--golden-backend=torch", "--golden-emit=results/torch").status == 0
    judge = ["--golden-results=results", "--golden-require=ran"]
    run = empty.pytest(*judge, arch=None)
    assert run.status == 1 and run.rows["widen_u8"]["failed"], run
    assert empty.pytest(*judge, "--golden-backend=torch", arch=None).status == 0
    # A job that fails before it has results leaves none of an earlier run.
    assert empty.pytest("--golden-emit=results/torch", "--golden-shard=9/1").status == 4
    assert empty.pytest(*judge, "--golden-backend=torch", arch=None).status == 4


@pytest.fixture(scope="module")
def with_timed_kernel(tmp_path_factory, cache):
    """A kernel that reads the clock, which no simulator can, with the record that a GPU would give."""
    tmp_path = tmp_path_factory.mktemp("timed")
    project = Project(tmp_path / "project", cache).start()
    project.cases("""
    @case(inputs=counting, reference=lambda a: a, backends="tilelang-cuda")
    def timed():
        import tilelang.language as T

        @T.prim_func
        def main(A: T.Tensor((16,), "int32"), C: T.Tensor((16,), "int32")):
            with T.Kernel(16, threads=1) as i:
                C[i] = T.if_then_else(T.call_extern("int64", "clock64") == 0, -1, A[i])

        return main
    """)
    project.golden("build", "--arch=sm_90", "-o", "bundle")
    (task,), blobs = bundle.read_bundle(project.root / "bundle"), Blobs(tmp_path / "blobs")
    outcome = Outcome("bits", bits=blobs.put_tensors({"out0": np.arange(16, dtype=np.int32)}))
    bundle.write_results(project.root / "results", [result_of(task, "ran", {"default": outcome})], blobs)
    assert project.update("--golden-results=results", arch=None).status == 0
    return project


@pytest.fixture
def timed(with_timed_kernel):
    with with_timed_kernel.lent() as project:
        yield project


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("== 0, -1,", "== 0, -2,", "its code changed"),
        ("inputs=counting", "inputs=lambda: [counting()[0] + 1]", "its inputs changed"),
        ("return main", 'return main.with_attr("my.hint", 1)', "it has no launch plan any more"),
    ],
    ids=["code", "inputs", "plan"],
)
def test_a_change_that_gets_no_values_fails(timed, old, new, words):
    timed.edit("cases/demo.py", old, new)
    before = timed.stored()
    run = timed.update(arch="sm_90")
    (row,) = run.rows.values()
    assert (run.status, row["verdict"]) == (1, "changed") and row["summary"].startswith(words), run
    assert timed.stored() == before


def test_other_code_from_the_same_source_is_no_change(timed):
    """The record is made to say that nvcc gave other instructions then, as it may in another batch."""
    path = timed.root / "snapshots/demo/timed/tilelang-cuda.sm_90.evidence"
    path.write_text(re.sub(r'\["[0-9a-f]{16}\.', '["0000000000000000.', path.read_text()))
    run = timed.pytest(arch="sm_90")
    assert list(run.verdicts.values()) == ["unchecked"], run


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("cases/test_gemm.py", TORCH.format("lost")),
        ("tests/gemm_test.py", TORCH.format("lost")),
        ("conftest.py", TORCH.format("lost")),
        ("tests/test_late.py", "def test_late():\n    case(inputs=counting)(lambda: None)\n"),
    ],
    ids=["among-cases", "among-tests", "conftest", "in-a-test"],
)
def test_a_case_runs_or_is_an_error(project, name, text):
    project.cases(TORCH.format("fine"))
    project.write(name, "from harness import case\ncounting = list\n" + text)
    run = project.update()
    assert run.status and f"{name}:" in run.text and "this declaration would be lost" in run.text, run
    if name.startswith("cases/"):
        assert project.golden("prune", "--yes").status == project.golden("list").status == 1


def test_cases_are_lost_neither_behind_a_link_nor_to_a_filter_nor_without_the_ini_option(project):
    project.cases(TORCH.format("linked"), "../elsewhere/demo")
    (project.root / "cases/more").symlink_to(project.root / "elsewhere")
    (project.root / "elsewhere/loop").symlink_to(project.root / "elsewhere")
    assert list(project.pytest("cases/more/demo.py").verdicts.values()) == ["new"]
    project.cases("@case(inputs=counting, when=lambda: False)\ndef never(): ...")
    assert "this case has no target" in project.golden("list").text
    project.write("pytest.ini", "[pytest]")
    project.write("test_one.py", "from harness import case\n@case(inputs=list)\ndef one(): ...\ndef test_other(): ...")
    assert "this declaration would be lost" in project.run("pytest", "test_one.py").text


@pytest.mark.parametrize("arch", [None, "sm_90"], ids=["listed", "built"])
@pytest.mark.slow
def test_a_cases_own_error_shows_with_no_gpu(project, arch):
    project.cases("""
    GPU = {"archs": ["gpu"], "inputs": counting}

    def timed():
        import tilelang.language as T

        @T.prim_func
        def main(A: T.Tensor((16,), "int32"), C: T.Tensor((16,), "int32")):
            with T.Kernel(1, threads=16):
                C[T.get_thread_binding()] = T.call_extern("int32", "clock")
        return main

    @case(**GPU, backends="tilelang-cuda", reference=lambda a: 1 / 0)
    def reference(): return timed()

    @case(**GPU, backends="tilelang-cuda", variants={"n": [1, 0]})
    def builder(n): return 1 / n and timed()

    @case(**GPU, dsl="torch")
    def torch_builder(): return no_such_name

    @case(**GPU, dsl="torch", reference=torch_reference(lambda a: a.cuda()))
    def needs_a_gpu():
        import torch
        assert torch.cuda.is_available()
    """)
    for _ in ("cold", "remembered"):
        verdicts = {name.partition("[")[0]: each for name, each in project.pytest(arch=arch).verdicts.items()}
        assert verdicts == {
            "reference": "error",
            "builder": "error",
            "torch_builder": "error",
            "needs_a_gpu": "unchecked",
        }


@pytest.fixture(scope="module")
def passing(tmp_path_factory, cache):
    project = Project(tmp_path_factory.mktemp("passing") / "project", cache).start()
    project.cases(
        '@case(inputs=counting, archs="cpu", params={"n": [1, 2]})\ndef plus(n): return mapped(lambda x: x + n)'
    )
    assert project.update().status == 0 and project.run("pytest", "--golden-json=cells.json").status == 0
    assert "FAILED" not in project.golden("report", "cells.json").text
    return project


FIXTURE = "import pytest\n@pytest.fixture(autouse=True)\ndef each():\n    {}\n    yield\n    {}\n"
FAILURES = {
    "usage": ({}, ["--golden-results=nowhere"], "did not finish"),
    "option": ({}, ["--no-such-option"], "did not finish"),
    "conftest": ({"conftest.py": "import nope"}, [], "did not finish"),
    "collection": ({"cases/other.py": "import nope"}, ["-n1"], "cases/other.py"),
    "set-up": ({"conftest.py": FIXTURE.format("1 / 0", "")}, [], "ZeroDivisionError"),
    "tear-down": ({"conftest.py": FIXTURE.format("", "1 / 0")}, [], "ZeroDivisionError"),
    "ordinary test": ({"test_other.py": "def test_other(): assert 0"}, [], "test_other"),
    "interrupt": ({"test_other.py": "def test_other(): raise KeyboardInterrupt"}, [], "status 2"),
    "killed": ({"test_other.py": "import os\ndef test_other(): os.kill(os.getpid(), 9)"}, [], "did not finish"),
}


@pytest.mark.parametrize("failure", FAILURES)
def test_reports_show_a_failed_run_as_failed(passing, failure):
    files, arguments, words = FAILURES[failure]
    with passing.lent() as project:
        for name, text in files.items():
            project.write(name, text)
        assert project.run("pytest", "--golden-json=cells.json", *arguments).status != 0
        assert json.loads((project.root / "cells.json").read_text())["failed"] is True
        assert project.golden("report", "cells.json", "-o", "page.html", "--markdown=summary.md").status == 0
        for text in ((project.root / name).read_text() for name in ("page.html", "summary.md")):
            assert "FAILED" in text and words in text, text[:2000]


@pytest.mark.slow
def test_a_report_of_a_missing_file_replaces_the_earlier_page(empty):
    page = empty.write("page.html", "all is well")
    assert empty.golden("report", "cells.json", "-o", page).status == 1 and "The run failed" in page.read_text()
