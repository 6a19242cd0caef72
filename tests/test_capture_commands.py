"""The `golden` commands on captured launches and `tensor_snapshot` tests, in projects with no ini file."""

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
