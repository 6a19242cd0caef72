"""Build here, run there, judge anywhere."""

import json
import shutil

import msgspec
import pytest
from msgspec.structs import replace

from conftest import Project
from harness.core.blobs import Blobs
from harness.core.records import Outcome, Result, Task, digest
from harness.run import bundle
from harness.store.folder import store_at

CASES = """
@case(inputs=counting, reference=lambda a, n: a + n, params={"n": range(6)})
def plus(n): return mapped(lambda x: x + n)

@case(inputs=counting)
def free(): return mapped(lambda x: x * 2)

@free.kernel("torch")
def _(): return lambda a: a * 2
"""
NO_COMPILERS = "import sys\nsys.modules.update(tilelang=None, cutlass=None, torch=None)\n"


@pytest.fixture(scope="module")
def travelled(tmp_path_factory, cache):
    home, host = (Project(tmp_path_factory.mktemp("travel") / "project", cache) for _ in range(2))
    home.start().cases(CASES)
    run = home.golden("build", "--arch", "cpu", "-o", host.root / "bundle")
    assert run.status == 0 and "cannot travel: torch:" in run.text, run
    host.write("site/sitecustomize.py", NO_COMPILERS)
    run = host.golden("run", "bundle", "-o", home.root / "results", PYTHONPATH=str(host.root / "site"))
    assert run.status == 0, run
    shutil.copytree(host.root / "bundle", home.root / "bundle")
    return home


@pytest.fixture
def home(travelled, empty):
    shutil.copytree(travelled.root, empty.root, dirs_exist_ok=True)
    return empty


def test_results_are_recorded_with_no_compiler_and_equal_a_direct_run(home):
    home.write("site/sitecustomize.py", NO_COMPILERS)
    elsewhere = shutil.move(home.root / "results", home.root.parent / "results")
    run = home.update("--golden-results", elsewhere, arch=None, PYTHONPATH=str(home.root / "site"))
    assert run.status == 0 and "cannot travel in a bundle" in run.text, run
    recorded = home.stored()
    assert set(home.update("--golden-backend=tilelang-c").verdicts.values()) == {"pass"} and home.stored() == recorded


@pytest.mark.parametrize(
    ("name", "old", "new", "words"),
    [
        ("cases/demo.py", "x * 2", "x * 3", "cases/demo.py or a helper changed since the build"),
        ("cases/_kernels.py", "arange(16", "arange(1, 17", "changed since the build"),
        ("cases/demo.py", "range(6)", "range(5)", "cells no longer exist:\n  cases/demo.py::plus[5-"),
        ("results/results.json", '"ran"', '"jit"', "results.json is damaged"),
    ],
)
def test_stale_or_damaged_results_are_refused(home, name, old, new, words):
    home.edit(name, old, new)
    run = home.update("--golden-results=results", arch=None)
    assert run.status and words in run.text and home.stored() == {}, run


def test_comments_and_faults_do_not_outdate_results(home):
    home.edit("cases/demo.py", "@free.kernel", '# A comment.\nfault(plus, "maybe")\n@free.kernel')
    assert home.update("--golden-results=results", arch=None).status == 0


def test_contradicting_results_and_damaged_tensors_are_refused(home):

    results = bundle.read_results(home.root / "results")
    (free, blobs), (plus, _) = (
        next(each for each in results if name in each[0].id) for name in ("free[tilelang", "plus[0")
    )
    free.outcomes["default"] = Outcome("bits", bits=plus.outcomes["default"].bits)
    bundle.write_results(home.root / "other", [free], blobs)
    damaged = blobs.path(results[1][0].outcomes["default"].bits)
    damaged.write_bytes(damaged.read_bytes()[:-1])
    run = home.update("--golden-results=results", "--golden-results=other", arch=None)
    assert (
        "contradict each other" in run.rows["free"]["summary"]
        and f"{damaged.name} is truncated" in run.rows["plus[1]"]["summary"]
    ), run


def test_no_path_leaves_a_bundle(home):

    manifest = json.loads((home.root / "bundle/bundle.json").read_text())
    manifest["cells"][0]["inputs"] = "../../pytest.ini"

    manifest["digest"] = digest(msgspec.convert(manifest["cells"], list[Task]))
    home.write("bundle/bundle.json", json.dumps(manifest))
    run = home.golden("run", "bundle", "-o", "again")
    assert run.status == 1 and "not a plain file inside it" in run.text, run
    assert "holds something else" in home.golden("run", "bundle", "-o", "cases").text


def test_paths_and_ids_choose_what_is_built(home):
    assert "chosen: 6 cells" in home.golden("build", "cases/demo.py::plus", "--arch=cpu", "-o", "chosen").text
    home.write("elsewhere/notes.txt", "")
    run = home.golden("build", "elsewhere", "--arch=cpu", "-o", "chosen")
    assert run.status == 1 and "no cell is selected" in run.text, run


@pytest.mark.slow
def test_shards_cover_each_cell_once_and_merge(home):
    runs = [home.pytest(f"--golden-shard={index}/2", f"--golden-emit=shards/{index}", "-k", "plus") for index in (1, 2)]
    assert [len(run.rows) for run in runs] == [3, 3] and not runs[0].rows.keys() & runs[1].rows.keys()
    assert "6 snapshots generated" in home.update("--golden-results=shards", arch=None).text


@pytest.mark.slow
def test_jit_evidence_never_replaces_a_real_run(corpus):
    """The results are the recorded ones of sm_90, relabelled as a driver's compiler would have given others."""

    corpus.golden("build", "--backend=cute", "--arch=sm_90", "-k", "e4m3fn_decode", "-o", "bundle")
    (task,) = bundle.read_bundle(corpus.root / "bundle")
    store, blobs = (store_at(corpus.root / "snapshots").case("founding/e4m3fn_decode"), Blobs(corpus.root / "blobs"))
    outputs = store.outputs("default", *store.entries("cute:sm_90")["default"].files)
    result = Result(
        task.id,
        task.target,
        task.stamp,
        task.inputs,
        task.toolchain,
        {"default": Outcome("bits", bits=blobs.put_tensors(outputs))},
        "jit",
    )
    outputs["out0"].view("u4")[127] ^= 1
    before = corpus.stored()
    for status, each in enumerate(
        [result, replace(result, outcomes={"default": Outcome("bits", bits=blobs.put_tensors(outputs))})]
    ):
        bundle.write_results(corpus.root / "results", [each], blobs)
        run = corpus.update("--golden-results=results", "-k", "e4m3fn_decode", arch=None)
        assert run.status == status and corpus.stored() == before, run
    assert "does not replace a record from real hardware" in run.text
