"""What a run prints, and the paths in its reports."""

from pathlib import Path

import pytest
from test_workflow import TEST

from harness.core import Row, Run
from harness.report.pages import markdown
from harness.report.paths import relative

CASES = """
@case(inputs=counting, params={"n": range(150)}, dsl="torch", reference=lambda a, n: a + n, tolerance=tolerance(abs=1))
def plus(n): return lambda a: a + n
"""


@pytest.mark.slow
def test_a_green_run_is_short_and_a_red_one_leads_with_its_causes(project):
    project.cases(CASES)
    green = project.update("-q").text.splitlines()
    assert len(green) <= 6 and any(line.endswith("150 new (evidence: 150 ran); 150 recorded") for line in green), green
    project.edit("cases/demo.py", "lambda a: a + n", "lambda a: a + n + 1 if n else 1 // n")
    project.write("test_mine.py", "def test_mine(): assert 'mine' == 'yours'")
    run = project.pytest("-q", "--junit-xml=junit.xml")
    lines = run.text.splitlines()
    first = next(index for index, line in enumerate(lines) if "150 cells failed, with 2 causes" in line)
    assert first <= 1 and lines[first + 1].startswith("1 error: ") and lines[first + 2].startswith("149 changed: ")
    assert len(lines) < 45 and "148 more failures" in run.text and "151 failed" in lines[-1] and "yours" in run.text
    assert (project.root / "junit.xml").read_text().count("<failure") == 151
    assert project.pytest("-v").text.count("\nFAILED ") == 151
    report = project.golden("report", project.root.parent / "cells.json").text
    assert "cases/demo.py:" in report and str(project.root) not in report + "".join(lines[first:]).partition("xml")[0]


def test_paths_lose_only_a_whole_prefix():
    text = "/a/b/c.py:1 '/a/b/d' /x/a/b/e /a/bb/f /home/me/env/lib/python3.14/site-packages/tilelang/g.py"
    assert relative(text, Path("/a/b")) == "c.py:1 'd' /x/a/b/e /a/bb/f tilelang/g.py"
    assert relative("/a/b", Path("/")) == "/a/b"


def test_markdown_cuts_a_long_line_between_words():
    text = markdown(Run(cells=[Row("a::b[torch:sm_90]", "torch:sm_90", "wrong", "ran", "elements " * 99)]))
    assert "elements … `" in text and set(text.partition("**: ` ")[2].partition(" …")[0].split()) == {"elements"}


@pytest.mark.slow
def test_a_simulated_pass_with_no_golden_is_named_and_rounding_gets_a_tolerance(project):
    project.cases("""
    @case(inputs=lambda: [np.ones(16, "float32")], params={"off": [0, 2]}, reference=lambda a, off: a + off * 2.0**-23)
    def same(): return mapped(lambda x: x, "float32", "float32")
    """)
    run = project.pytest("--golden-backend=tilelang-cuda", arch="sm_90")
    assert "NO GOLDEN: 1 cell, " in run.text and "tolerance=harness.tolerance(ulps=2)" in run.text
    assert "NO GOLDEN: 1 cell, " in project.golden("report", project.root.parent / "cells.json").text
    assert "NO GOLDEN" not in project.update("--golden-backend=tilelang-cuda", arch="sm_90").text


def test_capture_fails_where_the_tests_that_launch_were_skipped_for_want_of_a_gpu(empty):
    empty.write("test_it.py", "import pytest\ndef test_host(): pass\ndef test_kernel(): pytest.skip('no CUDA')")
    run = empty.pytest("--golden-capture", arch=None)
    assert run.status == 1 and "add --golden-arch sm_90" in run.text and "checked nothing" in run.text
    assert empty.pytest("--golden-capture", "-k", "host", arch=None).status == 0


@pytest.mark.slow
def test_a_renamed_test_needs_a_golden_even_where_it_is_simulated(empty):
    empty.write("test_it.py", TEST)
    assert "NO GOLDEN: 1 cell, such as test_it.py::test_double::" in empty.pytest("--golden-capture", arch="sm_90").text
    assert empty.update("--golden-capture", arch="sm_90").status == 0
    empty.edit("test_it.py", "test_double", "test_twice")
    run = empty.pytest("--golden-capture", arch="sm_90")
    assert run.status == 1 and list(run.verdicts.values()) == ["new"]
    assert empty.update("--golden-capture", arch="sm_90").status == 0
