"""tests/stores holds a project for each released format, as that release recorded it."""

import shutil

import pytest

from conftest import REPOSITORY
from harness.core.blobs import Blobs
from harness.core.records import Outcome, Result
from harness.run import bundle, runner
from harness.store.folder import store_at


@pytest.fixture
def released(empty):
    shutil.copytree(REPOSITORY / "tests/stores/eb0fd8d", empty.root, dirs_exist_ok=True)
    return empty


def test_it_passes_untouched(released):
    before = released.stored()
    run = released.pytest(arch="cpu,sm_80,sm_90")
    assert run.status == 0 and released.stored() == before, run
    assert {name for name, each in run.verdicts.items() if each not in ("pass", "known")} == {"refused"}
    # Their barriers are in static shared memory, whose size these records do not cover.
    assert {name for name, row in run.rows.items() if row["evidence"] == "model"} == {
        "pipelined_gemm[float16-tilelang-cuda:sm_90]",
        "pipelined_gemm[float8_e4m3fn-tilelang-cuda:sm_90]",
        "flash_attention[tilelang-cuda:sm_90]",
    }
    assert {row["evidence"] for name, row in run.rows.items() if "sm_80" in name} == {"same-code"}
    assert released.update().status == released.pytest().status == 0 and before.keys() <= released.stored().keys()


@pytest.mark.slow
def test_tensor_core_bits_of_another_arch_bind_nobody(released):
    """The results are the recorded ones with one bit flipped, labelled as an A100 or a newer GPU would give them."""
    released.golden("build", "--backend=tilelang-cuda", "--arch=sm_80", "-k", "flash_attention", "-o", "bundle")
    (task,) = bundle.read_bundle(released.root / "bundle")
    store = store_at(released.root / "snapshots").case("kernels/flash_attention")
    blobs, (first,) = Blobs(released.root / "blobs"), store.entries(task.target)["default"].files

    def judge(evidence, flipped, *arguments):
        outputs = store.outputs("default", first)
        outputs["out0"].view("u2")[0, 0, 0] ^= flipped
        outcome = runner.with_code(Outcome("bits", bits=blobs.put_tensors(outputs)), task.variants["default"])
        result = Result(task.id, task.target, task.stamp, task.inputs, task.toolchain, {"default": outcome}, evidence)
        bundle.write_results(released.root / "results", [result], blobs)
        run = released.pytest("--golden-results=results", "-k", "flash_attention", *arguments, arch=None)
        return (*run.verdicts.values(), store.golden(task.target, "default").entry.outcomes["default"][0])

    assert judge("ran", 1) == ("pass", "bits")
    assert judge("ran", 0x4000) == judge("jit", 0x4000) == ("wrong", "bits")
    assert judge("jit", 1, "--snapshot-update") == ("pass", "varies")
    assert judge("ran", 0, "--snapshot-update") == judge("jit", 1, "--snapshot-update") == ("pass", "bits")
    assert judge("ran", 1) == ("changed", "bits")
