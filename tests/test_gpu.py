"""The driver code, the sweeps and the toolchains' own launchers, on a real GPU."""

import os

import pytest

from harness.core.targets import hardware, sm_number

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not hardware().gpu, reason="needs a GPU")]
BOTH_WAYS = pytest.mark.parametrize("way", [[], ["--golden-native"]], ids=["plan", "native"])
CUDA = "--golden-backend=tilelang-cuda"


@pytest.fixture
def empty(empty):
    empty.env["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0")
    return empty


def by_name(run):
    return {name.replace(f"tilelang-cuda:{hardware().gpu}", "").rstrip("-[]"): row for name, row in run.rows.items()}


def test_the_launch_family_is_equal_both_ways(corpus):
    corpus.run("rm", "-r", "snapshots")
    recording = corpus.update("cases/launches.py", arch=hardware().gpu)
    assert recording.status == 0 and len(recording.rows) > 20, recording
    recorded = corpus.stored()
    run = corpus.update("cases/launches.py", "--golden-native", "--golden-require=ran", arch=hardware().gpu)
    assert run.status == 0 and set(run.verdicts.values()) == {"pass", "known"} and corpus.stored() == recorded, run


@BOTH_WAYS
def test_a_kernel_that_misbehaves_fails_alone(project, way):
    project.cases("""
    CODE = {
        "before": "c[i] = i;",
        "illegal": "*(volatile int *)8 = i;",
        "trap": "__trap();",
        "hang": "while (*(volatile int *)c != 1);",
        "overrun": "c[i + 1] = i;",
        "unwritten": "if (i) c[i] = i;",
        "after": "c[i] = i + 0;",
    }

    @case(inputs=counting, params={"code": CODE}, reference=lambda a: a)
    def does(code):
        import tilelang
        import tilelang.language as T

        @tilelang.jit(out_idx=[1])
        def make():
            @T.prim_func
            def main(A: T.Tensor((16,), "int32"), C: T.Tensor((16,), "int32")):
                with T.Kernel(16, threads=1) as i:
                    T.import_source("__device__ void work(int *c, int i) { %s }" % code)
                    T.call_extern("handle", "work", T.address_of(C[0]), A[i])
            return main
        return bind(make)
    """)
    run = project.pytest(CUDA, *way, "-o", "golden_timeout=8", arch=hardware().gpu, GOLDEN_JOBS="2")
    said = {name.partition("[")[2]: row["summary"] for name, row in by_name(run).items()}
    expected = {
        "illegal": "crashed",
        "trap": "crashed",
        "hang": "timed out",
        "overrun": "overran",
        "unwritten": "unwritten",
    }
    for name, words in (expected | dict.fromkeys(["before", "after"], "no golden yet")).items():
        assert words in said[name], run


@BOTH_WAYS
def test_the_limit_of_shared_memory_is_the_drivers(corpus, way):
    """The corpus's own case is at the limit. Sixteen bytes more fail in our check, and in TileLang's launcher."""
    corpus.edit("cases/launches.py", "(SHARED.get(arch, 99) - 1))", "(SHARED.get(arch, 99) - 1) + 4)")
    run = corpus.pytest("cases/launches.py", "-k", "all_shared_memory", CUDA, *way, arch=hardware().gpu)
    assert list(run.verdicts.values()) == ["wrong"] and "shared memory" in run.text, run


def test_a_sweep_finds_one_wrong_input(project):
    project.cases("""
    @case(exhaustive=True, params={"odd_one": [0, 1]}, inputs=lambda: inputs.sweep("float32"), reference=lambda a: numerics.convert(a, "float16"))
    def halve(inputs, odd_one):
        import tilelang.language as T
        size = inputs[0].size

        @T.prim_func
        def main(A: T.Tensor((size,), "float32"), C: T.Tensor((size,), "float16")):
            with T.Kernel(size // 256, threads=256) as block:
                i = block * 256 + T.get_thread_binding()
                C[i] = T.cast(T.if_then_else(T.reinterpret(A[i], "int32") == 0x3F800123, A[i] + odd_one, A[i]), "float16")
        return main

    @case(exhaustive=True, inputs=lambda: inputs.sweep("uint16", "uint16"), reference=lambda a, b: a ^ b)
    def mix(inputs):
        import tilelang.language as T
        size = inputs[0].size

        @T.prim_func
        def main(A: T.Tensor((size,), "uint16"), B: T.Tensor((size,), "uint16"), C: T.Tensor((size,), "uint16")):
            with T.Kernel(size // 256, threads=256) as block:
                i = block * 256 + T.get_thread_binding()
                C[i] = A[i] ^ B[i]
        return main
    """)
    rows = by_name(project.update("-m", "exhaustive", CUDA, arch=hardware().gpu))
    assert {name: row["verdict"] for name, row in rows.items()} == {"halve[0": "new", "halve[1": "wrong", "mix": "new"}
    assert rows["halve[1"]["summary"].startswith("1 of 4,294,967,296") and "0x3f800123" in rows["halve[1"]["details"][0]


def test_jit_keeps_only_a_sample_of_what_tensor_cores_give(corpus):
    if sm_number(hardware().gpu) <= 80:
        pytest.skip("needs a GPU newer than sm_80")
    corpus.run("rm", "-r", "snapshots")
    run = corpus.update("cases/kernels.py", "-k", "flash_attention or centre_columns", CUDA, arch="sm_80")
    assert run.status == 0 and {row["evidence"] for row in run.rows.values()} == {"jit"}, run
    ledgers = {name.split("/")[1]: data for name, data in corpus.stored().items() if name.endswith(".ledger")}
    assert b" varies:" in ledgers["flash_attention"] and b" bits:" in ledgers["centre_columns"]


def test_triton_gets_strides_and_a_wrappers_outputs_are_poisoned(project):
    pytest.importorskip("triton")
    project.cases("""
    @case(dsl="triton", inputs=lambda: [counting()[0].reshape(4, 4).T], params={"strided": [0, 1]}, reference=lambda a: a)
    def copy(strided):
        import triton
        global tl
        import triton.language as tl

        @triton.jit
        def kernel(a, c, row, column):
            i = tl.arange(0, 16)
            tl.store(c + i, tl.load(a + i // 4 * row + i % 4 * column))

        def launch(a, c):
            kernel[(1,)](a, c, *(a.stride() if strided else (4, 1)))
        return launch

    @case(inputs=counting, backends="tilelang-cuda")
    def wrapper():
        import tilelang
        import tilelang.language as T

        @tilelang.jit(out_idx=[1])
        def make():
            @T.prim_func
            def main(A: T.Tensor((16,), "int32"), C: T.Tensor((16,), "int32")):
                with T.Kernel(15, threads=1) as i:
                    C[i] = A[i]
            return main
        return lambda a: make()(a)
    """)
    run = project.pytest(arch=hardware().gpu)
    assert (
        list(run.verdicts.values()) == ["wrong", "new", "wrong"] and "unwritten" in by_name(run)["wrapper"]["summary"]
    ), run


@pytest.mark.parametrize(
    ("backend", "launcher"),
    [("tilelang-cuda", "tvm_ffi"), ("tilelang-cuda", "cython"), ("tilelang-cutedsl", "cutedsl")],
)
def test_a_launchers_cached_code_follows_an_edit(project, backend, launcher):
    project.cases(f"""
    @case(inputs=counting, reference=lambda a: a + 1)
    def wrapper():
        import tilelang

        return tilelang.compile(mapped(lambda x: x + 1), out_idx=[1], execution_backend="{launcher}")
    """)
    chosen, arch = f"--golden-backend={backend}", hardware().gpu
    assert project.update(chosen, arch=arch).status == 0
    assert list(project.pytest(chosen, arch=arch).verdicts.values()) == ["pass"]
    project.edit("cases/demo.py", "x + 1", "x + 2")
    assert list(project.pytest(chosen, arch=arch).verdicts.values()) == ["wrong"]
