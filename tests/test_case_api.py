"""The ways to hand over a kernel, on both launch paths."""

import re

import pytest

from conftest import REPOSITORY

KERNELS = """
import tilelang
import tilelang.language as T
import torch

@tilelang.jit(out_idx=[0], pass_configs={"tirx.disable_vectorize": True}, compile_flags=["-DFACTOR=3"])
def lazy(size, step=1):
    @T.prim_func
    def main(C: T.Tensor((size,), "int64"), A: T.Tensor((size,), "int32")):
        with T.Kernel(1, threads=1):
            T.import_source('extern "C" int factor() { return FACTOR; }')
            for i in T.vectorized(size):
                C[i] = T.cast(A[i], "int64") + step
            C[0] = T.call_extern("int32", "factor")
    return main

@case(inputs=counting, reference=lambda a: np.r_[3, a[1:] + 5])
def lazy_jit(): return bind(lazy, 16, step=5)

@case(inputs=counting, reference=lambda a: np.r_[3, a[1:] + 2])
def autotuned(): return bind(tilelang.autotune(configs=[{"step": 1}, {"step": 9}])(lazy), 16, step=2)

@tilelang.jit
def eager(A, step: int):
    size = T.const("size")
    A: T.Tensor[[size], T.int32]
    C = T.empty((size,), T.int32)
    with T.Kernel(size, threads=1) as i:
        C[i] = A[i] + step
    return C

@case(inputs=lambda: [torch.arange(16, dtype=torch.int32)], reference=torch_reference(lambda a: a + 4))
def eager_jit(): return bind(eager, step=4)

@case(
    params={"rows": [2, 5]},
    inputs=lambda rows: [inputs.out(), inputs.normal((rows, 3)), 0.5, inputs.inout(np.ones(rows, np.float32))],
    reference=lambda a, scale, total: (a * scale, total + a.sum(1)),
    tolerance=[None, tolerance(abs=1e-5)],
)
def mixed():
    n = T.dynamic("n")

    @T.prim_func
    def main(C: T.Tensor((n, 3), "float32"), A: T.Tensor((n, 3), "float32"), scale: T.float32, S: T.Tensor((n,), "float32")):
        with T.Kernel(n, threads=1) as i:
            for j in T.serial(3):
                C[i, j] = A[i, j] * scale
                S[i] += A[i, j]
    return main

@case(inputs=lambda: [np.arange(40, dtype=np.int32).reshape(4, 10)[:, :3]], reference=lambda a: a)
def strided():
    @T.prim_func
    def main(A: T.StridedTensor((4, 3), (10, 1), "int32"), C: T.Tensor((4, 3), "int32")):
        with T.Kernel(4, 3, threads=1) as (i, j):
            C[i, j] = A[i, j]
    return main

@case(inputs=counting, reference=lambda a: a + 3)
def wrapper(): return lambda a: eager(eager(a, 1), 2)

@wrapper.kernel("torch")
def _(): return lambda a: a + 3
"""


@pytest.mark.slow
def test_every_form_gives_the_same_bits_on_both_paths(project):
    project.cases(KERNELS)
    run = project.update()
    assert run.status == 0 and len(run.rows) == 8, run
    recorded = project.stored()
    run = project.update("--golden-native")
    assert set(run.verdicts.values()) == {"pass"} and project.stored() == recorded, run


@pytest.mark.slow
def test_a_kernel_that_dies_fails_alone(project):
    project.cases("""
    import os, signal

    def calling(code):
        import tilelang.language as T

        @T.prim_func
        def main(A: T.Tensor((16,), "int32"), C: T.Tensor((16,), "int32")):
            with T.Kernel(16, threads=1) as i:
                T.import_source('extern "C" int work(int x) { %s; return x; }' % code)
                C[i] = T.call_extern("int32", "work", A[i])
        return main

    CODE = {"before": "", "segfault": "*(volatile int *)8 = x", "divide": "x = 7 / x", "hang": "for (;;)", "exit": "__builtin_exit(0)", "after": "x++"}

    @case(inputs=counting, params={"code": CODE})
    def kernel(code): return calling(code)

    @case(inputs=counting, params={"how": ["SIGABRT", "SIGKILL"]}, allow_refusal=True)
    def compiler(how): os.kill(os.getpid(), getattr(signal, how))
    """)
    run = project.update("-o", "golden_timeout=3")
    assert {
        name: (row["verdict"], re.sub(r".*demo.py:\d+: ", "", row["summary"]).split(":")[0])
        for name, row in run.rows.items()
    } == {
        "kernel[before]": ("new", "no golden yet"),
        "kernel[segfault]": ("wrong", "crashed"),
        "kernel[divide]": ("wrong", "crashed"),
        "kernel[hang]": ("wrong", "timed out"),
        "kernel[exit]": ("error", "the worker exited with status 0"),
        "kernel[after]": ("new", "no golden yet"),
        "compiler[SIGABRT]": ("wrong", "crashed"),
        "compiler[SIGKILL]": ("error", "the worker was killed by SIGKILL"),
    }, run


@pytest.mark.slow
def test_a_builder_that_needs_a_gpu_is_unchecked_without_one(corpus):
    corpus.edit(
        "cases/kernels.py",
        "    threads = 128\n",
        "    import torch\n    threads = 4 * torch.cuda.get_device_properties(0).warp_size\n",
    )
    run = corpus.pytest("-k", "atomic_sum or cute_axpy", arch="sm_90")
    assert run.rows["atomic_sum[tilelang-cuda:sm_90]"]["summary"] == "its builder needs a GPU", run
    assert run.verdicts["cute_axpy[cute:sm_90]"] == "pass"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (
            "@case(inputs=counting)\ndef one(): ...\n@case(inputs=counting)\ndef One(): ...",
            "demo.py:6: case One has the name of",
        ),
        (
            "@case(inputs=counting, params={'x': ['a', 'A']})\ndef one(): ...",
            "demo.py:4: two points of params are both named",
        ),
        (
            "@case(inputs=counting, params={'op': ['a<b']})\ndef one(): ...",
            "demo.py:4: params['op'] has the value 'a<b', which is no safe",
        ),
        ("@case(inputs=counting, variants={'n': [1, 2]})\ndef one(): ...", "must take its variants ['n']"),
        ("@case(inputs=counting, backends=['cuda'])\ndef one(): ...", "demo.py:4: unknown backend 'cuda'; choose from"),
        ("@case(inputs=counting, archs=['hopper'])\ndef one(): ...", "demo.py:4: unknown arch 'hopper'"),
        ("@case(inputs=counting, params={k: range(99) for k in 'abc'})\ndef one(): ...", "more than 100,000 points"),
        (
            "@case(inputs=counting)\ndef one(): ...\nfault(one, 'x', params={'n': 1})",
            "demo.py:6: this fault matches no cell",
        ),
        (
            "@case(inputs=counting)\ndef one(): ...\npolicy(overflw='x')",
            "demo.py:6: no reference that this policy reaches takes",
        ),
    ],
)
def test_mistakes_in_a_declaration_name_their_line(project, text, words):
    project.cases(text)
    run = project.update()
    assert run.status == 2 and words in run.text and "Traceback" not in run.text, run


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--golden-backend=cuda"], "unknown backend 'cuda'"),
        (["--golden-arch=sm_9"], "unknown arch 'sm_9'"),
        (["--golden-shard=3/2"], "a shard is I/N"),
        (["--golden-shard=1/2", "--snapshot-update"], "a shard never records"),
        (["--golden-results=cases"], "holds no results.json"),
    ],
)
def test_mistakes_in_options(project, arguments, words):
    run = project.pytest(*arguments)
    assert run.status == 4 and words in run.text, run


def test_a_third_party_backend_through_its_entry_point(project):
    project.write("plugins/echo-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: echo\nVersion: 1\n")
    project.write("plugins/echo-1.dist-info/entry_points.txt", "[kernel_golden.backends]\nnumpy = echo:NumPy\n")
    documented = (REPOSITORY / "docs/architecture.md").read_text().split("```python\n")[1].partition("```")[0]
    project.write("plugins/echo.py", documented)
    project.cases('@case(dsl="numpy", inputs=counting, reference=lambda a: -a)\ndef negate(): return np.negative')
    run = project.update(PYTHONPATH=str(project.root / "plugins"))
    assert run.status == 0 and any("numpy." in name for name in project.stored()), run
    project.edit("plugins/echo.py", "packages =", "other =")
    assert (
        "ERROR: the backend echo.NumPy must set `packages`"
        in project.pytest(PYTHONPATH=str(project.root / "plugins")).text
    )


def test_a_case_can_name_a_narrow_dtype_to_numpy(project):
    project.write(
        "cases/narrow.py",
        """
        import numpy as np
        from harness import case

        @case(dsl="torch", inputs=lambda: [np.ones(4, "bfloat16")], reference=lambda a: a + a)
        def twice():
            return lambda a: a + a
        """,
    )
    run = project.update("cases/narrow.py")
    assert run.status == 0 and "1 snapshot generated" in run.text, run


@pytest.mark.slow
def test_a_dtype_that_the_native_launcher_lacks_is_unchecked(corpus):
    run = corpus.pytest("-k", "integer_cast and [uint8- and int32-tilelang-c", "--golden-native")
    assert run.verdicts == {"integer_cast[uint8-int32]": "pass", "integer_cast[uint8-uint32]": "unchecked"}, run
