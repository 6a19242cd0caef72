"""The code behind a result, and the gate that it compiles."""

import pytest

PLUS = "@case(variants={'step': [70, 80]}, inputs=counting)\ndef plus(step): return mapped(lambda x: x + step)\n"
CUDA = ["--backend=tilelang-cuda", "--arch=sm_90"]
UNMODELLED = """
@case(params={"threads": [THREADS]}, inputs=counting)
def shuffled(threads):
    import tilelang.language as T

    @T.prim_func
    def main(A: T.Tensor((16,), "int32"), C: T.Tensor((16,), "int32")):
        with T.Kernel(16, threads=threads) as i:
            C[i] = T.shfl_xor(A[i], 1)

    return main
"""


@pytest.mark.slow
def test_source_ptx_and_machine_code_of_one_variant(project):
    project.cases(PLUS)

    def code(*options):
        run = project.golden("code", "--variant=step=80", *options)
        assert run.status == 0, run
        return run.text

    assert "+ 80" in code(*CUDA)
    assert ", 80;" in (ptx := code(*CUDA, "--form=ptx")) and ", 70;" not in ptx
    assert ", 0x50" in (machine := code(*CUDA, "--form=machine")) and ", 0x46" not in machine
    assert "$0x50" in (machine := code("--arch=cpu", "--form=machine")) and "$0x46" not in machine
    assert "cells are selected" in (choices := project.golden("code").text)
    assert "+ 80" in code(next(each.strip() for each in choices.splitlines() if "tilelang-c:" in each))


@pytest.mark.slow
def test_the_gate_wants_every_cell_compiled_and_within_limits(project):
    gate = ["--golden-require=build", "--golden-backend=tilelang-cuda"]
    project.cases("THREADS = 32" + UNMODELLED)
    run = project.pytest(*gate, arch="sm_100")
    assert run.status == 0 and [row["evidence"] for row in run.rows.values()] == ["build"], run
    assert project.pytest(gate[1], arch="sm_100").status == 1
    script = project.golden("repro", "--backend=tilelang-cuda", "--arch=sm_100")
    assert script.status == 0 and "T.shfl_xor" in script.text
    project.edit("cases/demo.py", "= 32", "= 2048")
    assert "it cannot be launched" in project.pytest(*gate, arch="sm_100").text
    project.cases("@case(inputs=counting)\ndef wrapper(): return lambda a: a")
    run = project.pytest(*gate, arch="sm_100")
    assert run.status == 1 and "it was not compiled" in run.text


@pytest.mark.slow
def test_a_crash_leads_among_wrong_values(project):
    project.cases("""
    @case(variants={"step": range(1, 40)}, inputs=counting, reference=lambda a: a)
    def plus(step): return mapped(lambda x: x + step if step < 39 else 7 // x)
    """)
    run = project.pytest()
    assert run.rows["plus"]["summary"].startswith("crashed in step=39") and "more lines with -v" in run.text
    assert "in step=38" in project.pytest("-v").text
