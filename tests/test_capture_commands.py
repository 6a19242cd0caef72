"""The `golden` commands on captured launches and `tensor_snapshot` tests, in projects with no ini file."""

import json
import os

import pytest

HOST = f"tilelang-c:{os.uname().machine}"
KERNEL = """
import tilelang
import tilelang.language as T
import torch


def mapped(expression, values, target="c"):
    @T.prim_func
    def main(A: T.Tensor((16,), "float32"), C: T.Tensor((16,), "float32")):
        with T.Kernel(16, threads=1) as i:
            C[i] = expression(A[i])

    options = {"execution_backend": "cython"} if target == "c" else {}
    kernel, out = tilelang.compile(main, target=target, **options), torch.zeros_like(values)
    kernel(values, out)
    return out
"""
PLAIN = """
import os
import numpy as np
import pytest
import library

def test_values(tensor_snapshot):
    assert np.arange(4) * library.FACTOR == tensor_snapshot

def test_holds():
    if library.STATE == "skips":
        pytest.skip("not today")
    if library.STATE == "unbuilt":
        import no_such_module
    if library.STATE == "aborts":
        os.abort()
    assert library.STATE == "fine"

def test_last():
    pass
"""


def probe(project, *arguments):
    return project.golden("probe", "--baseline=../pinned.json", "--arch=cpu", *arguments)


@pytest.mark.slow
def test_probe_follows_snapshots_and_tests_that_launch_nothing(empty):
    empty.write("test_plain.py", PLAIN)
    empty.write("library.py", "FACTOR, STATE = 1, 'fine'")
    assert "pinned 4 cells" in probe(empty, "--pin", "test_plain.py").text
    steps = [(1, "fine", 0), (20, "fine", 1), (1, "fails", 1), (1, "skips", 125), (1, "unbuilt", 125), (1, "aborts", 1)]
    for factor, state, status in steps:
        empty.write("library.py", f"FACTOR, STATE = {factor}, {state!r}")
        assert (run := probe(empty)).status == status
    assert "test_last: the old result" in run.text and probe(empty, "-k", "values").status == 0
    empty.write("library.py", "raise RuntimeError('not built')")
    assert probe(empty).status == 125 and not (empty.root / "snapshots").exists()


@pytest.mark.slow
def test_git_bisect_finds_one_ulp_in_a_header_with_no_gpu(empty, tilelang_copy):
    empty.write("kernels.py", KERNEL)
    empty.write("test_exp.py", """
    from kernels import *

    def test_exp():
        values = torch.rand(16, device="cuda")
        out = mapped(lambda x: T.call_extern("float32", "tl::doubled", x), values, "cuda")
        torch.testing.assert_close(out, 2 * values)
    """)  # fmt: skip
    checkout = type(empty)(tilelang_copy.parent, empty.env["GOLDEN_CACHE"])
    checkout.env["PYTHONPATH"] = str(checkout.root)
    header = tilelang_copy / "src/tl_templates/cuda/common.h"
    original, commits = header.read_text(), []
    checkout.git("init", "-q")
    for number, ulps in enumerate((0, 0, 1, 1)):
        body = f"return __int_as_float(__float_as_int(x + x) + {ulps});"
        header.write_text(
            f"{original}\n// {number}\nnamespace tl {{ TL_DEVICE float doubled(float x) {{ {body} }} }}\n"
        )
        checkout.git("add", header)
        checkout.git("commit", "-qm", str(number))
        commits.append(checkout.git("rev-parse", "HEAD"))
        if number == 0:
            assert "pinned 2 cells" in checkout.golden("probe", "--pin", "test_exp.py", "--project", empty.root).text
    checkout.git("bisect", "start", commits[-1], commits[0])
    text = checkout.git("bisect", "run", "golden", "probe")
    assert f"{commits[2]} is the first bad commit" in text
    assert "test_exp::launch1[tilelang-cuda:sm_90]: different, and right" in text
    empty.edit("test_exp.py", "torch.rand(", "torch.randn(")
    assert checkout.golden("probe").status == 125


SHAPES = """
import os
import numpy as np
import pytest

@pytest.mark.parametrize("size", [1.5, "A b", 3])
def test_literal(size, tensor_snapshot):
    assert np.arange(3) * 1j == tensor_snapshot("Odd name")

@pytest.mark.parametrize("size", range(int(os.environ.get("CARDS", 1))))
def test_by_machine(size, tensor_snapshot):
    assert np.arange(3) + size == tensor_snapshot

if "CARDS" in os.environ:
    def test_hidden(tensor_snapshot):
        assert np.arange(4) == tensor_snapshot

class TestLayer:
    def test_goes(self, tensor_snapshot):
        assert np.arange(5) == tensor_snapshot

    def test_stays(self, tensor_snapshot):
        assert np.arange(6) == tensor_snapshot
"""
ONE = "import numpy as np\ndef test_one(tensor_snapshot):\n    assert np.arange(2) == tensor_snapshot\n"


def listed(project, *arguments):
    return {line.rpartition("  ")[0] for line in project.golden("list", *arguments).text.splitlines() if "::" in line}


@pytest.mark.slow
def test_prune_takes_only_what_is_surely_gone(empty):
    empty.write("test_shapes.py", SHAPES)
    for name in ("skipped", "broken", "deleted"):
        empty.write(f"sub/test_{name}.py", ONE)
    assert empty.run("pytest", "--snapshot-update", CARDS="2").status == 0
    before = listed(empty)
    assert len(before) == 11 and "test_shapes.py::TestLayer::test_stays::snapshot[any]" in before
    assert len(listed(empty, "test_shapes.py::test_literal[A b]")) == 1
    empty.edit("test_shapes.py", ", 3])", "])")
    empty.edit("test_shapes.py", "test_goes", "helper")
    empty.write("sub/test_skipped.py", "import pytest\npytest.importorskip('no_such_module')")
    empty.write("sub/test_broken.py", "def (")
    empty.write("conftest.py", "def pytest_collection_modifyitems(items):\n    items.clear()")
    (empty.root / "sub/test_deleted.py").unlink()
    assert "would delete 1 record and 1 file" in empty.golden("prune", "sub").text
    assert "deleted 3 records and 3 files" in empty.golden("prune", "--yes").text
    gone = {each.rpartition("::")[0].partition("::")[2] for each in before - listed(empty)}
    assert gone == {"test_literal[3]", "TestLayer::test_goes", "test_one"}
    assert "deleted 1 record" in empty.golden("prune", "--yes", "test_shapes.py::test_hidden::snapshot[any]").text
    assert empty.golden("prune", "test_shapes.py::test_hidden::snapshot[any]").status == 1


@pytest.mark.slow
def test_show_diff_and_report_serve_snapshots(empty):
    empty.write("test_a.py", ONE)
    empty.write("test_b.py", ONE + "    assert np.ones(2) * 1j == tensor_snapshot('complex')\n")
    empty.run("pytest", "--snapshot-update")
    empty.commit()
    assert "result: complex128[2]" in empty.golden("show", "-k", "test_b").text
    empty.edit("test_a.py", "arange(2)", "arange(2) * 70")
    report = empty.golden("report").text
    assert "1 cell failed" in report and "test_a.py::test_one::snapshot[any]" in report
    empty.run("pytest", "--snapshot-update")
    assert "test_a.py::test_one::snapshot[any]: 1 of 2 elements" in empty.golden("diff", "HEAD", "test_a.py").text
    assert "no differences" in empty.golden("diff", "test_b.py").text


STEPS = """
from kernels import *

STEP = getattr(tilelang, "STEP", 0)

def test_twice():
    first = mapped(lambda x: x + 1 + (STEP > 0) * 2.0**-20, torch.arange(16.0))
    if not os.environ.get("ONCE"):
        assert torch.allclose(mapped(lambda x: x * 2, first), 2 * torch.arange(16.0) + 2)

def test_no_launch():
    assert STEP < 2
"""


@pytest.mark.slow
def test_the_commands_serve_launches_recorded_with_the_flag_alone(empty):
    empty.write("kernels.py", "import os" + KERNEL)
    empty.write("test_steps.py", STEPS)
    assert empty.update("--golden-capture").status == 0
    empty.commit()
    first, second = (f"test_steps.py::test_twice::launch{number}[{HOST}]" for number in (1, 2))
    before = empty.stored()
    assert (
        listed(empty, "-k", "twice") == {first, second}
        and "argument 1: float32[16]" in empty.golden("show", first).text
    )
    assert "nothing to prune" in empty.golden("prune", "--yes").text and empty.stored() == before
    assert "2 pass" in empty.golden("report", "test_steps.py").text
    empty.edit("test_steps.py", "x + 1 +", "x + 3 +")
    assert empty.update("--golden-capture", ONCE="1").status == 0
    assert f"{first}: 16 of 16 elements of argument 1" in empty.golden("diff").text
    assert "deleted 1 record" in empty.golden("prune", "--yes", second).text and listed(empty) == {first}
    assert empty.pytest("--golden-capture", ONCE="1").status == 0


@pytest.mark.slow
def test_bisect_follows_launches_and_failures_across_releases(empty, tilelang_copy):
    empty.write("kernels.py", "import os" + KERNEL)
    empty.write("test_steps.py", STEPS)
    (empty.root / "releases").mkdir()
    for step in range(3):
        empty.run("cp", "-al", tilelang_copy.parent, f"releases/1.{step}")
        text = (start := empty.root / f"releases/1.{step}/tilelang/__init__.py").read_text()
        start.unlink()
        start.write_text(f"{text}\nSTEP = {step}\n")
    options = "--arch=cpu", "--releases=releases", "--old=1.0", "--new=1.2", "--json=answer.json"
    run = empty.golden("bisect", "test_steps.py", *options)
    cells = {
        each["id"].partition("::")[2]: each for each in json.loads((empty.root / "answer.json").read_text())["cells"]
    }
    assert {name: each["first_changed"] for name, each in cells.items()} == {
        "test_no_launch": "1.2",
        "test_twice": None,
        f"test_twice::launch1[{HOST}]": "1.1",
        f"test_twice::launch2[{HOST}]": None,
    }
    assert "cannot be told" in cells[f"test_twice::launch2[{HOST}]"]["summary"]
    assert "a regression" in run.text and "elements of argument 1" in run.text


@pytest.mark.slow
def test_cases_and_tests_side_by_side_under_xdist(project):
    project.write("pytest.ini", "[pytest]\ngolden_cases = cases\naddopts = -n 2 -x\n")
    project.cases("@case(inputs=counting)\ndef plus():\n    return mapped(lambda x: x + 1)")
    project.write("test_plain.py", PLAIN)
    project.write("library.py", "FACTOR, STATE = 1, 'fine'")
    assert project.update("-n0", "--golden-backend=tilelang-c").status == 0
    case, snapshot = f"cases/demo.py::plus[{HOST}]", "test_plain.py::test_values::snapshot[any]"
    assert {case, snapshot} <= listed(project) and listed(project, "test_plain.py") == {snapshot}
    assert listed(project, case) == {case} and "nothing to prune" in project.golden("prune").text
    assert "pinned 5 cells" in probe(project, "--pin", "--backend=tilelang-c").text
    project.write("library.py", "FACTOR, STATE = 1, 'fails'")
    assert probe(project).status == 1 and probe(project, snapshot).status == 0
