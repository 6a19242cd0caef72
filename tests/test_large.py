"""Goldens that are too large to commit whole."""

import shutil

import pytest

from harness.core import Blobs, Outcome, Result
from harness.core.records import with_code
from harness.run import bundle

LAYER = """
SHAPE = (1024, 7168)

@case(dsl="torch", inputs=lambda: [inputs.uniform(SHAPE, "bfloat16")], reference=lambda a: a * 2, tolerance=tolerance(ulps=1))
def layer():
    import torch

    def double(a):
        c = a * 2
        c.view(torch.int16)[ROWS] += STEP
        return c

    return double

ROWS, STEP = slice(0, 0), 1
"""


@pytest.fixture
def uncached(project, tmp_path):
    project.env["GOLDEN_CACHE"] = str(tmp_path / "own-cache")
    return project


@pytest.mark.slow
def test_a_layer_takes_little_room_and_is_still_bitwise(uncached, tmp_path):
    project = uncached
    project.cases(LAYER)
    assert project.update().status == 0 and sum(map(len, project.stored().values())) < 200_000
    project.commit()

    def text():
        (row,) = project.pytest().rows.values()
        return "\n".join([row["verdict"], row["summary"], *row.get("details", ())])

    project.edit("cases/demo.py", "slice(0, 0), 1", "(700, 33), 1")
    assert text().startswith("changed\n1 of 7,340,032 elements of output 0; the reference accepts it")
    shutil.rmtree(tmp_path / "own-cache")
    assert text().startswith("changed\n1 of 1,024 blocks of output 0 differ: rows 700 to 700; the reference accepts it")
    project.edit("cases/demo.py", "(700, 33), 1", "slice(64, 128), 5")
    assert text().startswith("wrong\n458,752 of 7,340,032 elements of output 0: in rows 64 to 127")
    project.edit("cases/demo.py", "128), 5", "128), 1")
    assert project.update().status == 0
    assert "64 of 1,024 blocks of output 0 differ: rows 64 to 127" in project.golden("diff").text
    shutil.rmtree(tmp_path / "own-cache")
    assert "as digests and a sample of 4,096" in project.golden("show", "--arch=cpu").text
    assert text().startswith("pass") and list((tmp_path / "own-cache/whole").iterdir())

    for path in (project.root / "snapshots/demo/layer").glob("*.safetensors"):
        path.write_bytes(path.read_bytes()[:-1] + b"?")
    assert "the golden cannot be read" in text()


def test_the_limit_can_be_raised_and_holds_for_ordinary_tests(uncached, tmp_path):
    project = uncached
    test = "import numpy as np\ndef test_it(tensor_snapshot):\n    x = np.random.default_rng(0).random((2, 99999))\n    x[1, 5] += 0\n    assert {'x': x, 'z': x[0] * 1j, 'one': 1} == tensor_snapshot"
    project.write("test_it.py", test)
    assert project.run("pytest", "--snapshot-update", "-o", "golden_max_kb=9999").status == 0
    assert sum(map(len, project.stored().values())) > 2_000_000
    shutil.rmtree(project.root / "snapshots")
    assert project.run("pytest", "--snapshot-update").status == 0 and sum(map(len, project.stored().values())) < 200_000
    project.edit("test_it.py", "+= 0", "+= 1")
    assert "1 of 199,998 elements of result['x']" in project.run("pytest").text
    shutil.rmtree(tmp_path / "own-cache")
    assert "blocks of result['x'] differ: elements" in project.run("pytest").text


@pytest.mark.slow
def test_same_code_calls_an_abridged_golden_right_only_by_a_reference_that_saw_it(uncached, tmp_path):
    project, target = uncached, ["--golden-backend=tilelang-cuda", "--golden-arch=sm_90"]
    project.cases("""
    def right(a):
        c = a.copy()
        c[0:0] += 1
        return c

    @case(inputs=lambda: [inputs.uniform(1 << 19)], reference=right)
    def copy(): return mapped(lambda x: x, "float32", "float32", 1 << 19)
    """)
    project.golden("build", "--backend=tilelang-cuda", "--arch=sm_90", "-o", "bundle")
    (task,), blobs = bundle.read_bundle(project.root / "bundle"), Blobs(tmp_path / "blobs")
    # What a GPU would give for a copy.
    bits = blobs.put_tensors({"out0": bundle.blobs_in(project.root / "bundle").get_tensors(task.inputs)["in0"]})
    outcomes = {"default": with_code(Outcome("bits", bits=bits), task.variants["default"])}
    bundle.write_results(
        project.root / "results",
        [Result(task.id, task.target, task.stamp, task.inputs, task.toolchain, outcomes, "ran")],
        blobs,
    )
    assert project.update("--golden-results=results", arch=None).status == 0

    def verdict():
        (row,) = project.pytest(*target, arch=None).rows.values()
        return row["verdict"], row["evidence"]

    project.edit("cases/demo.py", "0:0", "77:78")
    assert verdict() == ("wrong", "same-code")
    shutil.rmtree(tmp_path / "own-cache/whole")
    assert verdict() == ("unchecked", None)
    project.edit("cases/demo.py", "77:78", "0:9999")
    assert verdict() == ("wrong", "same-code")
    project.edit("cases/demo.py", "0:9999", "5:5")
    assert verdict() == ("pass", "same-code")
