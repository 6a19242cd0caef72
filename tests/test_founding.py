"""The founding reports with no GPU: by recorded runs of the same code, and by simulation."""

import re
import shutil

import pytest
from e5m2_patches import insert_after, patch_scalar

from conftest import REPOSITORY
from harness.run.bundle import read_bundle

COMPILED = "--golden-backend=tilelang-cuda,tilelang-cutedsl,cute"


@pytest.mark.slow
def test_reports_1_and_2_are_known_by_simulation_alone(corpus):
    shutil.rmtree(corpus.root / "snapshots")
    run = corpus.pytest(
        "cases/founding.py",
        "-k",
        "(fp8_infinity and float32) or ue5m3 or (narrow_decode and sm_107)",
        COMPILED,
        arch="sm_90,sm_107",
    )
    rows = {name: row for name, row in run.rows.items() if "tilelang" not in name or "sm_90" in name}
    assert {row["evidence"] for row in rows.values()} == {"model"} and corpus.stored() == {}, run
    assert {name: row["verdict"] for name, row in rows.items()} == {
        name: "known" if "e5m2" in name or "ue5m3_decode" in name else "pass" for name in rows
    }
    assert "no hardware run has confirmed cvt.rn.f16x2.ue5m3x2" in rows["ue5m3_decode[cute:sm_107]"]["summary"]
    assert "too old for this arch" in run.rows["fp8_infinity[float32-float8_e5m2-tilelang-cuda:sm_107]"]["summary"]
    assert corpus.pytest("-k", "ue5m3", "--golden-require=ran", arch="sm_107").status == 1


@pytest.mark.slow
def test_each_report_reads_in_five_lines(corpus):
    corpus.edit(
        "cases/founding.py",
        "from harness import case, fault, inputs",
        "def fault(*_, **__): ...\nfrom harness import case, inputs",
    )
    run = corpus.pytest(
        "cases/founding.py",
        "-k",
        "ue5m3_decode or (fp8_infinity and float32 and e5m2 and cuda:sm_90)",
        arch="sm_90,sm_107",
    )
    first, second = (
        run.rows[name]
        for name in ("fp8_infinity[float32-float8_e5m2-tilelang-cuda:sm_90]", "ue5m3_decode[cute:sm_107]")
    )
    assert "saturated infinity" in first["summary"] and len(first["details"]) <= 4, run
    assert (
        second["summary"].startswith("7 of 256")
        and "lost top binade" in second["summary"]
        and len(second["details"]) <= 4
    )
    assert second["details"][0].startswith("7 inputs 65536 to 114688: input 65536 (0xf8) gives inf")


@pytest.mark.slow
def test_the_simulator_gives_the_bits_of_the_hardware(corpus):
    for evidence in (corpus.root / "snapshots").rglob("*.evidence"):
        evidence.unlink()
    sample = "(encode and float32 and e4m3) or (integer_to_float and uint64) or (runtime_divisor and int16-floor) or (no_literal and bfloat16)"
    run = corpus.pytest("-k", sample, COMPILED, arch="sm_80,sm_90")
    modelled = [row for row in run.rows.values() if row["evidence"] == "model"]
    assert (
        run.status == 0 and len(modelled) > 50 and all("by the reference" not in row["summary"] for row in modelled)
    ), run


@pytest.mark.slow
def test_after_a_header_edit_only_changed_code_needs_a_gpu(corpus, tilelang_copy):
    corpus.env["PYTHONPATH"] = str(tilelang_copy.parent)
    keyword = "founding and (fp8_infinity or control_copy)"

    def in_need_of_a_gpu():
        assert (
            corpus.golden(
                "build", "--changed", "--backend=tilelang-cuda", "--arch=sm_90", "-k", keyword, "-o", "bundle"
            ).status
            == 0
        )
        return [each.id.partition("::")[2] for each in read_bundle(corpus.root / "bundle")]

    insert_after(tilelang_copy / "src/tl_templates/cuda/cuda_fp8.h", "#pragma once", "// A comment.")
    assert in_need_of_a_gpu() == []
    patch_scalar(tilelang_copy)
    assert in_need_of_a_gpu() == [(name := "fp8_infinity[float32-float8_e5m2-tilelang-cuda:sm_90]")]
    run = corpus.update("-k", keyword, "--golden-backend=tilelang-cuda", arch="sm_90")
    assert {each for each, row in run.rows.items() if row["evidence"] != "same-code"} == {name}
    assert run.rows[name]["cause"] == "a fix: no more saturated infinity, in some variants only"
    assert re.search(r"```text\n(.*)", (REPOSITORY / "docs/accepting.md").read_text())[1] in run.text
    assert run.status == 1 and "`model` evidence does not replace a record from a GPU" in run.text


@pytest.mark.slow
def test_repro_stands_alone_and_shows_the_fault(corpus):
    for keyword, backend, words in (
        ("ceildiv_signs", "tilelang-c", "6 wrong"),
        ("times_zero", "tilelang-c", "expected -0 (0x80000000), got 0x00000000"),
    ):
        run = corpus.golden("repro", "-k", keyword, "--backend", backend, "-o", "repro.py")
        assert run.status == 0 and "harness" not in (corpus.root / "repro.py").read_text(), run
        run = corpus.run("python", "-I", "repro.py")
        assert run.status == 1 and words in run.text, run
    assert (
        "it is right and unchanged" in corpus.golden("repro", "-k", "changed_condition", "--backend", "tilelang-c").text
    )


def test_an_undefined_quotient_is_unchecked_and_not_unwritten(corpus):
    corpus.edit("cases/founding.py", '"or": operator.or_,', '"floordiv": operator.floordiv,')
    run = corpus.pytest("-k", "control_arithmetic and uint32-floordiv", "--golden-backend=cute", arch="sm_90")
    (row,) = run.rows.values()
    assert row["verdict"] == "unchecked" and "PTX leaves undefined" in row["summary"], run
