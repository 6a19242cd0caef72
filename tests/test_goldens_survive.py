"""No run loses or damages a golden."""

import shutil
import signal
import subprocess
import time

import numpy as np
import pytest

from conftest import Project
from harness.core import Blobs, Entry
from harness.core.errors import DamagedError
from harness.store.folder import NO_INPUTS, Limits, Store

CASES = """
@case(inputs=counting, params={"add": [1, 2, 3]})
def plus(add): return mapped(lambda x: x + add)
"""
ORDINARY = "def test_text(snapshot):\n    assert 'a' == snapshot\n"


@pytest.fixture(scope="module")
def template(tmp_path_factory, cache):
    project = Project(tmp_path_factory.mktemp("template") / "my projét", cache).start()
    project.cases(CASES)
    project.cases(CASES, "other")
    project.write("cases/test_ordinary.py", ORDINARY)
    assert project.update().status == 0
    for ledger in (project.root / "snapshots").rglob("*.ledger"):
        shutil.copy(ledger, ledger.with_name("tilelang-cuda.sm_80.ledger"))
    return project


@pytest.fixture
def recorded(template):
    with template.lent():
        yield template


def hook(body):
    return {
        "conftest.py": f"import os, pytest\ndef pytest_runtest_call(item):\n    if '2-' in item.name:\n        {body}\n"
    }


# The files to write, the arguments, and words that show that the run took the course meant.
SCENARIOS = {
    "another arch's files": ({}, [], "7 passed"),
    "a backend is absent": ({"conftest.py": "import sys\nsys.modules['tilelang'] = None"}, [], "1 passed, 6 skipped"),
    "a module is skipped": (
        {"cases/demo.py": "import pytest\npytest.skip('no', allow_module_level=True)"},
        [],
        "4 passed, 1 skipped",
    ),
    "a case raises": ({"cases/_kernels.py": "def counting(): 1 / 0"}, [], "6 failed, 1 passed"),
    "-x stops the run": (hook("1 / 0"), ["-x"], "1 failed, 1 passed"),
    "Ctrl-C stops the run": (hook("raise KeyboardInterrupt"), [], "1 passed in"),
    "collection fails": ({"cases/demo.py": "def ("}, [], "1 error during collection"),
    "a case file is gone": ({"cases/demo.py": ""}, [], "4 passed"),
    "--collect-only": ({}, ["--collect-only"], "7 tests collected"),
    "an xdist worker crashes": (hook("os._exit(1)"), ["-n", "2"], "crashed while running"),
    "syrupy is told to use our folder": (
        {"test_top.py": ORDINARY},
        ["--snapshot-dirname=snapshots"],
        "syrupy cleans up",
    ),
}


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_syrupy_cleans_up_nothing(recorded, scenario):
    files, arguments, words = SCENARIOS[scenario]
    before = recorded.stored()
    for name, text in files.items():
        recorded.write(name, text)
    run = recorded.update(*arguments)
    assert words in run.text and "INTERNALERROR" not in run.text and recorded.stored() == before, run


def test_xdist_records_what_one_process_does_and_traces_each_kernel_once(recorded):
    expected = {name: data for name, data in recorded.stored().items() if "sm_80" not in name}
    shutil.rmtree(recorded.root / "snapshots")
    for name in ("demo", "other"):
        recorded.edit(f"cases/{name}.py", "return mapped", "open('traced', 'a').write('x'); return mapped")
    run = recorded.update("-n", "2")
    assert run.status == 0 and "6 snapshots generated" in run.text and recorded.stored() == expected, run
    assert (recorded.root / "traced").read_text() == "x" * 6


def test_kill_in_mid_update(project):
    project.cases("""
    @case(dsl="torch", inputs=lambda: [inputs.normal(4096)], params={"n": range(150)})
    def many(n): return lambda a: a + n + 0.5
    """)
    assert project.update().status == 0
    before = project.stored()
    project.edit("cases/demo.py", "0.5", "0.25")
    command = ["pytest", "--snapshot-update", "--golden-arch=cpu"]
    with subprocess.Popen(command, cwd=project.root, env=project.env, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None and len(list((project.root / "snapshots/demo/many").iterdir())) < 175:
            time.sleep(0.001)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert all(project.stored()[name] == data for name, data in before.items() if name.endswith("safetensors"))
    run = project.pytest()
    assert set(run.verdicts.values()) == {"pass", "changed"} and "cannot be read" not in run.text, run


def test_damage_is_named_and_an_update_repairs_it(recorded):
    before = recorded.stored()
    flipped, cut, pointer, missing, *_ = sorted((recorded.root / "snapshots").glob("[do]*/plus/*.safetensors"))
    flipped.write_bytes(flipped.read_bytes()[:-1] + b"\x01")
    cut.write_bytes(cut.read_bytes()[:-9])
    pointer.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n")
    missing.unlink()
    run = recorded.pytest()
    assert run.status == 1
    for path, words in {flipped: "damaged", cut: "truncated", pointer: "a Git LFS pointer", missing: "missing"}.items():
        assert f" {path.relative_to(recorded.root)} is {words}" in run.text, run
    assert recorded.update().status == 0 and recorded.stored() == before


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda text: text.replace("\n2 ", "\n<<<<<<< HEAD\n2 "), ".ledger:3: merge conflict"),
        (lambda text: text.replace("ledger 1", "ledger 2"), "has format 2"),
        (lambda text: text[:-20], ".ledger:4: bad record of 3"),
    ],
)
def test_a_bad_ledger_is_an_error_and_is_left_alone(recorded, change, words):
    (ledger,) = (recorded.root / "snapshots/demo/plus").glob("tilelang-c.*.ledger")
    ledger.write_text(change(ledger.read_text()))
    before = recorded.stored()
    run, pruning = recorded.update(), recorded.golden("prune", "--yes")
    assert run.status == pruning.status == 1 and words in run.text and words in pruning.text, run
    assert recorded.stored() == before


def test_ledgers_survive_a_crlf_checkout(recorded):
    for path in (recorded.root / "snapshots").rglob("tilelang-*"):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    before = recorded.stored()
    run = recorded.update()
    assert set(run.verdicts.values()) == {"pass"} and recorded.stored() == before, run


@pytest.mark.parametrize("code", ["ENOSPC", "EROFS"])
def test_a_disk_that_takes_no_more_loses_nothing(recorded, code):
    before = recorded.stored()
    recorded.edit("cases/demo.py", "x + add", "x - add")
    recorded.write(
        "conftest.py",
        f"""
        import errno, os, pathlib
        write = pathlib.Path.write_bytes

        def partly(path, data):
            if "snapshots" not in path.parts:
                return write(path, data)
            write(path, data[:10])
            raise OSError(errno.{code}, os.strerror(errno.{code}), str(path))

        pathlib.Path.write_bytes = partly
        """,
    )
    run = recorded.update("cases/demo.py")
    assert (
        set(run.verdicts.values()) == {"error"} and "nothing was recorded" in run.text and recorded.stored() == before
    ), run


def test_prune(recorded):
    recorded.write("test_tensors.py", "def test_one(tensor_snapshot):\n    assert [1.5] == tensor_snapshot\n")
    recorded.edit("cases/demo.py", "[1, 2, 3]", "[1, 2]")
    (recorded.root / "cases/other.py").unlink()
    recorded.write("snapshots/demo/plus/notes.txt", "mine")
    assert recorded.update().status == 0
    before = recorded.stored()
    assert "would delete 8 records" in recorded.golden("prune").text and recorded.stored() == before
    recorded.write("cases/broken.py", "import missing_module")
    assert recorded.golden("prune", "--yes").status == 1 and recorded.stored() == before
    (recorded.root / "cases/broken.py").unlink()

    assert recorded.golden("prune", "--yes").status == 0
    left = recorded.stored()
    assert not any(name.startswith(("other/", "demo/plus/3.")) for name in left)
    assert {
        name for name in before if name.startswith("_") or "notes" in name or "demo/plus/tilelang" in name
    } <= left.keys()
    assert recorded.golden("prune", "--target", "tilelang-cuda:sm_80", "--yes").status == 0
    assert left.keys() - recorded.stored().keys() == {"demo/plus/tilelang-cuda.sm_80.ledger"}
    assert recorded.pytest().status == 0


def test_an_update_says_which_targets_are_left_behind(recorded):
    recorded.edit("cases/demo.py", "x + add", "x - add")
    before = recorded.stored()
    run = recorded.update("-k", "demo and 2-")
    assert "tilelang-cuda:sm_80 still holds the old bits of 1 cell" in run.text, run
    assert len([name for name, data in recorded.stored().items() if before.get(name) != data]) == 3
    forget = next(line for line in run.text.splitlines() if "or forget: " in line).partition(": ")[2]
    assert "deleted 1 record and" in recorded.run("sh", "-c", forget).text


def test_after_ctrl_c_only_what_was_written_counts_as_generated(project):
    test = "@pytest.mark.parametrize('n', range(99))\ndef test_n(tensor_snapshot, n):\n"
    project.write(
        "test_n.py", f"import pytest\n{test}    if n == 90: raise KeyboardInterrupt\n    assert [n] == tensor_snapshot"
    )
    run = project.update()
    (ledger,) = (data for name, data in project.stored().items() if name.endswith(".ledger"))
    assert 70 < (written := ledger.count(b"bits:")) < 90 and f"{written} snapshots generated" in run.text, run


def test_a_file_that_is_damaged_during_a_run_is_not_stored(tmp_path):
    made, store = Blobs(tmp_path / "blobs"), Store(tmp_path / "snapshots").case("demo/plus")
    bits = made.put_tensors({"out0": np.arange(4)})
    made.path(bits).write_bytes(made.path(bits).read_bytes()[:-1] + b"\x01")
    with pytest.raises(DamagedError):
        store.keep_files(
            "default", Entry(NO_INPUTS, {"default": ("bits", bits)}), made.get_tensors, Limits(999, 999), made
        )
    assert not store.root.exists()
