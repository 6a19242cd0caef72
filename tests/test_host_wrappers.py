"""Cases whose builder returns a host function, which with no GPU runs under the stand-in."""

import pytest
from test_triton import KERNELS

LIBRARY = """
import tilelang
import tilelang.language as T
import torch

@tilelang.jit(out_idx=[1])
def plus(written=16, blocks=1):
    @T.prim_func
    def main(A: T.Tensor((16,), "int32"), C: T.Tensor((16,), "int32")):
        with T.Kernel(blocks, threads=written) as block:
            i = T.get_thread_binding()
            C[i] = A[i] + 1 + block
    return main
"""


def declared(**bodies):
    template = (
        "@case(inputs=counting, reference=lambda a: a + 1, backends='tilelang-cuda')\ndef {}(): return lambda a: {}\n"
    )
    return LIBRARY + "".join(template.format(*each) for each in bodies.items())


def by_case(run):
    return {name.partition("[")[0]: row for name, row in run.rows.items()}


@pytest.mark.slow
def test_a_wrapper_gets_values_and_its_faults_keep_their_names(project):
    project.cases(
        declared(
            right="plus()(a.flip(0)).flip(0)",
            wrong="plus()(plus()(a))",
            inexact="plus()(a).float().sqrt().square().round().int()",
            random="plus()(a) + torch.randint(1, (16,), device='cuda', dtype=a.dtype)",
            graph="torch.cuda.CUDAGraph()",
            idle="a + 1",
            mistake="plus()(b)",
        )
    )
    run = project.update("--golden-backend=tilelang-cuda", arch="sm_90")
    rows = by_case(run)
    assert {name: row["verdict"] for name, row in rows.items()} == {
        "right": "new", "wrong": "wrong", "inexact": "pass", "random": "pass", "graph": "unchecked",
        "idle": "unchecked", "mistake": "error",
    }, run  # fmt: skip
    ledgers = [name for name, text in project.stored().items() if b"#model" in text]
    assert rows["right"]["evidence"] == "model" and len(ledgers) == 1 and "right" in ledgers[0]


@pytest.mark.slow
def test_hazards_and_refusals_are_outcomes(project):
    refused = """
@tilelang.jit(out_idx=[1])
def broken():
    @T.prim_func
    def main(A: T.Tensor((16,), "int32"), C: T.Tensor((16,), "int32")):
        with T.Kernel(16, threads=1) as i:
            C[i] = T.call_extern("int32", "nowhere", A[i])
    return main
"""
    project.cases(declared(raced="plus(blocks=2)(a)", unwritten="plus(written=8)(a)", refused="broken()(a)") + refused)
    run = project.pytest("--golden-backend=tilelang-cuda", arch="sm_90")
    rows = by_case(run)
    assert len(rows) == 3 and all(row["failed"] and name in row["summary"] for name, row in rows.items()), run


@pytest.mark.slow
def test_a_wrapper_gives_the_bits_that_it_gave_on_hardware_for_each_arch(corpus):
    run = corpus.pytest("cases/kernels.py", "-k", "host_wrapper", "--golden-backend=tilelang-cuda", arch="sm_80,sm_90")
    assert [(row["verdict"], row["evidence"]) for row in run.rows.values()] == [("pass", "model")] * 2, run


@pytest.mark.slow
def test_a_triton_function_may_launch_several_kernels(project, triton_site):
    cases = """
@case(dsl="triton", inputs=counting, reference=lambda a: 2 * a + 7)
def two_kernels():
    def launch(a, c):
        between = torch.empty_like(a)
        add[(2,)](a * 2, between, 3, 16, BLOCK=8)
        add[(1,)](between, c, 4, 16, BLOCK=16)
    return launch

@case(dsl="triton", inputs=counting, reference=lambda a: a + 3)
def cooperative(): return lambda a, c: add[(1,)](a, c, 3, 16, BLOCK=16, launch_cooperative_grid=True)
"""
    project.cases(KERNELS + cases)
    run = project.pytest(arch="sm_90", PYTHONPATH=str(triton_site))
    verdicts = {name: (row["verdict"], row["evidence"]) for name, row in by_case(run).items()}
    assert verdicts == {"two_kernels": ("pass", "model"), "cooperative": ("unchecked", None)}, run
