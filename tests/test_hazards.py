"""Real kernels whose hazards and inexact bits reach the user: in pytest, in reports and in a bisection."""

import re

import pytest

SM_90 = ["--backend=tilelang-cuda", "--arch=sm_90"]
MIRROR = """
SYNCED = False

@case(variants={"step": [1, 2]}, inputs=lambda: [np.arange(64, dtype="int32")], reference=lambda a: a[::-1],
      backends="tilelang-cuda",
      pass_configs={"tilelang-cuda": {"tl.disable_thread_storage_sync": True}})
def mirror(step):
    import tilelang.language as T

    @T.prim_func
    def main(A: T.Tensor((64,), "int32"), C: T.Tensor((64,), "int32")):
        with T.Kernel(1, threads=64):
            tile, i = T.alloc_shared((64,), "int32"), T.get_thread_binding()
            tile[i] = A[i] + step
            if SYNCED:
                T.sync_threads()
            C[i] = tile[63 - i] - step

    return main
"""
TOTAL = """
SCALE = 1.0

@case(inputs=lambda: [inputs.uniform(64, "float32", 1, 2)], reference=lambda a: a.sum(keepdims=True),
      tolerance=tolerance(rel=0.01), backends="tilelang-cuda")
def total():
    import tilelang.language as T

    @T.prim_func
    def main(A: T.Tensor((64,), "float32"), C: T.Tensor((1,), "float32")):
        with T.Kernel(1, threads=64):
            i = T.get_thread_binding()
            if i == 0:
                C[0] = 0
            T.sync_threads()
            T.atomic_add(C[0], A[i] * SCALE)

    return main
"""
LOCAL = """
@case(variants={"size": [4, 16384]}, inputs=lambda: [np.arange(1, dtype="int32")], backends="tilelang-c")
def unwritten_local(size):
    import tilelang.language as T

    @T.prim_func
    def main(A: T.Tensor((1,), "int32"), C: T.Tensor((2,), "int32")):
        with T.Kernel(1, threads=1):
            tile = T.alloc_local((size,), "int32")
            tile[A[0]] = 7
            C[0] = tile[A[0]]
            C[1] = tile[A[0] + size // 2]

    return main
"""


def test_on_c_a_local_that_nothing_wrote_is_never_recorded(project):
    project.cases(LOCAL)
    run = project.update()
    (row,) = run.rows.values()
    assert row["verdict"] == "wrong" and not project.stored(), run
    assert row["summary"].startswith("unstable in all 2 variants: 1 elements"), run


@pytest.mark.slow
def test_a_race_quotes_the_lines_that_golden_code_prints(project):
    project.cases(MIRROR)
    run = project.pytest(arch="sm_90")
    (row,) = run.rows.values()
    assert row["verdict"] == "wrong" and row["summary"].startswith("raced in step=1: ") and row["cause"] == "raced", run
    # The two variants were compiled in one call.
    quoted = re.findall(r"line (\d+): (.*)", run.text.partition("also raced in step=2")[2])[:2]
    printed = project.golden("code", "--variant=step=2", *SM_90).text.splitlines()[1:]
    assert len(dict(quoted)) == 2 and all(printed[int(number) - 1].strip() == text for number, text in quoted), run


@pytest.mark.slow
def test_neither_a_hazards_lines_nor_inexact_bits_are_a_change(project):
    project.cases(MIRROR + TOTAL)

    def probe(*options):
        return project.golden("probe", "--baseline=pinned.json", *options)

    assert probe("--pin", "--model", *SM_90).status == 0
    project.edit("cases/demo.py", "tile[i] = A[i] + step", "C[i] = 0\n            tile[i] = A[i] + step")
    project.edit("cases/demo.py", "SCALE = 1.0", "SCALE = 1.0001")
    assert probe().status == 0
    project.edit("cases/demo.py", "SYNCED = False", "SYNCED = True")
    project.edit("cases/demo.py", "SCALE = 1.0001", "SCALE = 3.0")
    run = probe()
    assert run.status == 1 and "different, and right" in run.text and "different, and wrong" in run.text
