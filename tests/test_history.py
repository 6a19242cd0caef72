"""Across releases and commits."""

import importlib.util
import json
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest


def answer(project, command, *arguments):
    run = project.golden(command, *arguments, "--json", "answer.json")
    assert run.status == 0, run
    return run.text, {
        cell["id"].partition("::")[2].partition("[")[0]: cell
        for cell in json.loads((project.root / "answer.json").read_text())["cells"]
    }


@pytest.mark.slow
def test_a_real_fix_is_found_among_real_releases(corpus):
    before = corpus.stored()
    text, cells = answer(
        corpus,
        "bisect",
        "-k",
        "changed_condition or times_zero",
        "--backend=tilelang-c",
        "--old=0.1.11",
        "--new=0.1.14",
    )
    assert (cells["changed_condition"]["first_changed"], cells["times_zero"]["first_changed"]) == ("0.1.13", None), text
    assert "a fix" in text and "compare/v0.1.12...v0.1.13" in text and "`golden history` shows whether" in text
    assert "--- 0.1.12 default" in text and any(
        each[0] == "+" for each in cells["changed_condition"]["source_diff"][2:]
    )
    assert corpus.stored() == before


@pytest.mark.slow
def test_history_of_local_folders_with_a_change_that_comes_back(project, tilelang_copy):
    """Each release is the installed one plus a few lines."""
    store = project.root / "releases"
    endings = {"1.0": "STEP = 1", "1.1": "import os; os.abort()", "1.2": "", "1.3": "STEP = 2", "1.4": "STEP = 1"}
    for version, ending in endings.items():
        project.run("cp", "-al", tilelang_copy.parent, project.write(f"releases/.{version}", "").with_name(version))
        start = store / version / "tilelang/__init__.py"
        text = start.read_text()
        start.unlink()
        start.write_text(f"{text}\n{ending}\n")
    project.cases("""
    @case(inputs=counting, reference=lambda a: a + 1)
    def plus():
        import tilelang
        return mapped(lambda x: x + tilelang.STEP)
    """)
    options = ["--arch=cpu", "--releases", store, "--old=1.0"]
    assert project.golden("history", *options, "--new=1.4", "--bundle=bundle").status == 0
    assert project.golden("run", "bundle", "-o", "results").status == 0
    options.append("--results=results")
    text, cells = answer(project, "history", *options, "--new=1.4")
    assert list(cells["plus"]["releases"].values()) == ["right", "untestable", "untestable", "wrong", "right"], text
    assert [line.split()[-2:] for line in text.splitlines()[1:5]] == [
        ["A", "right"],
        ["1.2", "untestable"],
        ["B", "wrong"],
        ["A", "right"],
    ]
    text, cells = answer(project, "bisect", *options, "--new=1.3")
    assert cells["plus"]["candidates"] == ["1.1", "1.2", "1.3"] and "a regression" in text
    assert answer(project, "bisect", *options, "--new=1.4")[1]["plus"]["first_changed"] is None
    shutil.rmtree(store)


@pytest.mark.slow
def test_git_bisect_lands_on_the_planted_commit(project):
    project.cases("@case(inputs=counting)\ndef plus():\n    import library\n    return mapped(library.step)")
    commits = []
    for number in range(32):
        project.write(
            "library.py",
            "def (" if number in (7, 23, 24) else f"# {number}\ndef step(x): return x + {1 + (number >= 19)}\n",
        )
        project.write("build.sh", f"exit {int(number in (15, 16))}\n")
        commits.append(project.commit(str(number)))
    assert project.golden("probe").status == project.golden("probe", "--no-such-option").status == 125
    project.git("checkout", "-q", commits[0])
    assert project.golden("probe", "--pin", "--arch=cpu").status == 0
    assert project.golden("probe", "-k", "nothing").status == 125
    project.git("checkout", "-q", commits[7])
    assert project.golden("probe").status == 125
    project.git("bisect", "start", commits[-1], commits[0])
    text = project.git("bisect", "run", "golden", "probe", "--build", "sh build.sh")
    assert f"{commits[19]} is the first bad commit" in text and "skip: the build command failed" in text


@pytest.fixture
def two_releases(project, tilelang_copy):
    """The options for a history over two copies of the installed release, in which STEP is 1 and then 0."""
    for version, step in (("1.0", 1), ("1.1", 0)):
        folder = project.root / "releases" / version
        folder.parent.mkdir(exist_ok=True)
        project.run("cp", "-al", tilelang_copy.parent, folder)
        text = (start := folder / "tilelang/__init__.py").read_text()
        start.unlink()
        start.write_text(f"{text}\nimport os\nSTEP, SAW_THE_SETTING = {step}, 'SET_BY_THE_CASES' in os.environ\n")
        shutil.copy(importlib.util.find_spec("typing_extensions").origin, folder)
    return ["--arch=cpu", "--releases=releases", "--old=1.0", "--new=1.1"]


@pytest.mark.parametrize("temporary", ["", "t" * 120], ids=["forked", "tmpdir-too-long-for-a-socket"])
@pytest.mark.slow
def test_each_release_has_its_own_compiler_and_its_own_crashes(project, two_releases, temporary):
    project.write("pickletools.py", "raise SystemExit('a file in the working folder hid a module')")
    project.cases("""
    import os, tilelang

    os.environ["SET_BY_THE_CASES"] = "1"

    @case(inputs=counting, reference=lambda a: a + 1)
    def plus():
        import typing_extensions
        assert tilelang.SAW_THE_SETTING and "/releases/" in typing_extensions.__file__
        assert "/releases/" in os.environ["TVM_LIBRARY_PATH"] and "/releases/" in os.environ["TL_TEMPLATE_PATH"]
        return mapped(lambda x: x + tilelang.STEP)

    @case(inputs=counting, reference=lambda a: a)
    def aborts():
        return mapped(lambda x: x) if tilelang.STEP else os.abort()

    @case(inputs=counting, reference=lambda a: a + 1)
    def wrapper():
        return lambda a: a + tilelang.STEP
    """)
    if temporary:
        project.env["TMPDIR"] = str(project.write(f"{temporary}/.keep", "").parent)
    text, cells = answer(project, "history", *two_releases)
    assert {name: list(cell["releases"].values()) for name, cell in cells.items()} == {
        name: ["right", "wrong"] for name in ("plus", "aborts", "wrapper")
    }, text
    assert "SIGABRT" in cells["aborts"]["details"][0]


@pytest.mark.slow
def test_a_release_is_not_blamed_for_a_case_file_that_dies_on_import(project, two_releases):
    same = "@case(inputs=counting, reference=lambda a: a)\ndef {}():\n    return mapped(lambda x: x)"
    project.cases("import os, tilelang\ngetattr(tilelang, 'STEP', 1) or os.abort()\n" + same.format("dying"))
    project.cases(same.format("neighbour"), "other")
    text, cells = answer(project, "history", *two_releases)
    assert list(cells["dying"]["releases"].values()) == ["right", "untestable"] and "dies as it is imported" in text
    assert list(cells["neighbour"]["releases"].values()) == ["right", "right"]


def test_a_torch_that_does_not_load_is_named(project, two_releases):
    project.env["PYTHONPATH"] = str(project.write("broken/torch.py", "raise OSError('no libtorch.so')").parent)
    project.cases("@case(inputs=counting)\ndef same():\n    return mapped(lambda x: x)")
    run = project.golden("history", *two_releases)
    assert run.status == 1 and "no release could be tested" in run.text and "Traceback" not in run.text
    assert "1.0 is untestable" in run.text and "no libtorch.so" in run.text


def test_a_release_that_python_would_not_import_is_untestable(project, two_releases):
    """The finder of an editable install comes before any folder."""
    finder = f"""
    import importlib.machinery, sys

    class Editable:
        def find_spec(name, path=None, target=None):
            if name == "tilelang":
                return importlib.machinery.PathFinder.find_spec(name, [{str(project.root / "releases/1.0")!r}])

    sys.meta_path.insert(0, Editable)
    """
    project.env["PYTHONPATH"] = str(project.write("hook/sitecustomize.py", finder).parent)
    project.cases("@case(inputs=counting, reference=lambda a: a)\ndef same():\n    return mapped(lambda x: x)")
    text, cells = answer(project, "history", *two_releases)
    assert cells["same"]["releases"] == {"1.0": "right", "1.1": "untestable"} and "Python finds tilelang at" in text


@pytest.mark.slow
def test_ctrl_c_stops_a_history_and_its_workers(project, two_releases):
    project.cases("""
    @case(inputs=counting)
    def slow():
        import os, time
        open(f"{os.getpid()}.pid", "w").close()
        time.sleep(600)
    """)
    process = subprocess.Popen(
        ["golden", "history", *two_releases],
        cwd=project.root,
        env=project.env,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )
    while len(workers := list(project.root.glob("*.pid"))) < 2:
        assert process.poll() is None, process.stdout.read()
        time.sleep(0.1)
    os.killpg(process.pid, signal.SIGINT)
    assert process.communicate(timeout=120)[0].split() == ["Aborted!"]
    assert not any(Path("/proc", each.stem, "exe").exists() for each in workers)


@pytest.mark.parametrize("place", ["import tilelang.utils.target\n", ""], ids=["file", "builder"])
@pytest.mark.slow
def test_the_release_that_breaks_a_case_is_named_though_it_is_the_installed_one(project, place):
    project.cases(
        f"{place}@case(inputs=counting)\ndef old():\n    import tilelang.utils.target\n    return mapped(lambda x: x)"
    )
    text, cells = answer(project, "bisect", "--arch=cpu", "--old=0.1.11", "--new=0.1.14")
    assert (
        cells["old"]["first_changed"] == "0.1.12"
        and "No module named 'tilelang.utils.target'" in cells["old"]["summary"]
    ), text
