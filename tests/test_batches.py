"""Many kernels to a compiler call, and digests that do not depend on the company."""

import json
import shutil

import pytest

from harness.build.batches import _call_counts

CASES = """
import tilelang.language as T

def with_source(source, call):
    @T.prim_func
    def main(A: T.Tensor((16,), "int32"), C: T.Tensor((16,), "int32")):
        with T.Kernel(16, threads=1) as i:
            T.import_source(source)
            C[i] = T.call_extern("int32", call, A[i])
    return main

def wide(): return [np.arange(16.0)]

@case(inputs=wide, params={"factor": [0.1, 0.3]})
def constant_bank(factor): return mapped(lambda x: x * T.float64(factor), "float64", "float64")

@case(inputs=wide, params={"name": ["sin", "cos"]})
def shared_tables(name): return mapped(getattr(T, name), "float64", "float64")

@case(inputs=counting, params={"last": [3, 4]})
def lookup(last):
    return with_source("__device__ int table[] = {1, 2, %d};\\n__device__ int find(int x) { return table[x %% 3]; }" % last, "find")

@case(inputs=counting, params={"header": {"included": "#include <climits>\\n#define LIMIT INT_MAX", "missing": ""}}, allow_refusal=True)
def includes(header): return with_source(header + "\\n__device__ int limit(int x) { return LIMIT; }", "limit")

@case(inputs=counting, params={"name": ["abs", "no_such_function", "__popc"]}, allow_refusal=True)
def neighbours(name): return mapped(lambda x: T.call_extern("int32", name, x))

@case(inputs=lambda dtype: [np.ones((1, 256), dtype)], params={"dtype": ["float32", "int32"]})
def workspace(dtype):
    @T.prim_func
    def main(A: T.Tensor((1, 256), dtype), C: T.Tensor((1,), dtype)):
        with T.Kernel(1, threads=128):
            a, c = T.alloc_fragment((1, 256), dtype), T.alloc_fragment((1,), dtype)
            T.copy(A, a)
            T.reduce_sum(a, c, dim=1)
            T.copy(c, C)
    return main
"""
BY_CONFIG = """
for name, key in {"plain": None, "passes": "tl.disable_warp_specialized", "fast": "tl.enable_fast_math"}.items():
    @case(name=name, inputs=lambda: [np.ones(16, "f4")], pass_configs={"tilelang-cuda": {key: True} if key else {}})
    def divide(): return mapped(lambda x: 3 / x, "float32", "float32")
"""


def built(project, *arguments, **env):
    run = project.golden("build", "--backend=tilelang-cuda", "--arch=sm_80", "-o", "bundle", *arguments, **env)
    assert run.status == 0, run
    cells = json.loads((project.root / "bundle/bundle.json").read_text())["cells"]
    return {
        cell["id"].partition("::")[2].replace("-tilelang-cuda:sm_80", ""): cell["variants"]["default"] for cell in cells
    }


@pytest.mark.slow
def test_the_traps_of_batching(project, tmp_path):
    project.cases(CASES)
    together = built(project)
    assert {name for name, each in together.items() if each["type"] != "Program"} == {
        "includes[missing]",
        "neighbours[no_such_function]",
    }
    assert "no_such_function" in together["neighbours[no_such_function]"]["detail"]
    code = {name: each["code"] for name, each in together.items() if "code" in each}
    assert len({each["digest"] for each in code.values()}) == len(code)
    for first, second in (("constant_bank[0.1]", "neighbours[abs]"), ("workspace[float32]", "workspace[int32]")):
        assert code[first]["binary"] == code[second]["binary"]

    for index, keyword in enumerate(["0.1- or int32- or 3-", "sin-"]):
        for name, each in built(project, "-k", keyword, GOLDEN_CACHE=str(tmp_path / f"cache{index}")).items():
            assert each["code"]["digest"] == code[name]["digest"], name


@pytest.mark.slow
def test_only_options_that_reach_nvcc_part_a_batch(project, tmp_path):
    project.cases(BY_CONFIG)
    together = built(project)
    plain, passes, fast = (each["code"] for each in together.values())
    assert plain["binary"] == passes["binary"] != fast["binary"] and plain["digest"] != fast["digest"]
    (alone,) = built(project, "-k", "passes", GOLDEN_CACHE=str(tmp_path / "cache")).values()
    assert (alone["code"]["digest"], alone["code"]["source"]) == (passes["digest"], passes["source"])


@pytest.mark.slow
def test_a_flag_that_depends_on_the_source_parts_a_batch(project, tilelang_copy):
    backend = tilelang_copy / "cuda/backend.py"
    backend.write_text(backend.read_text().replace("if enable_fast_math:", 'if enable_fast_math and "float" in code:'))
    project.cases(BY_CONFIG)
    together = built(project, PYTHONPATH=str(tilelang_copy.parent))
    plain, passes, fast = (each["code"]["digest"] for each in together.values())
    assert plain == passes != fast


def test_a_kernel_that_kills_the_compiler_fails_alone(project):

    script = f'#!/bin/sh\nfor each; do case $each in *.cpp) grep -q 4242 "$each" && {{ echo "Segmentation fault" >&2; exit 1; }};; esac; done\nexec {shutil.which("g++")} "$@"\n'
    compiler = project.write("bin/g++", script)
    compiler.chmod(0o755)
    project.cases(
        '@case(inputs=counting, params={"n": [1, 2, 4242, 3]}, allow_refusal=True)\ndef plus(n): return mapped(lambda x: x + n)'
    )
    run = project.update(CXX=str(compiler))
    assert run.verdicts == {"plus[1]": "new", "plus[2]": "new", "plus[3]": "new", "plus[4242]": "wrong"}, run
    assert run.rows["plus[4242]"]["summary"].startswith("crashed")


@pytest.mark.slow
def test_launch_plans_describe_production_kernels(corpus):
    run = corpus.golden(
        "build",
        "--arch=sm_90",
        "--backend=tilelang-cuda",
        "-k",
        "kernels.py and (float16 or centre or rms or wrapper)",
        "-o",
        "bundle",
    )
    assert "cannot travel: cases/kernels.py::host_wrapper[tilelang-cuda:sm_90]: it is a host wrapper" in run.text, run
    cells = json.loads((corpus.root / "bundle/bundle.json").read_text())["cells"]
    plans = {
        cell["id"].partition("::")[2].partition("[")[0]: list(cell["variants"].values())[-1].get("plan")
        for cell in cells
    }
    (gemm,) = plans["pipelined_gemm"]["launches"]
    assert [each["type"] for each in gemm["arguments"]][:2] == ["TensorMap"] * 2 and gemm["shared_bytes"] > 48 * 1024
    assert len(plans["centre_columns"]["launches"]) == 2 and plans["centre_columns"]["buffers"][-1]["role"] == "scratch"
    assert plans["rms_norm"]["buffers"][0]["strides"] == [320, 1] and plans["rms_norm"]["launches"][0]["grid"] == [
        9,
        1,
        1,
    ]


@pytest.mark.slow
def test_a_scalar_that_tilelang_cannot_pass_is_left_to_its_launcher(corpus):
    corpus.edit("cases/integers.py", "bits(dtype) >= 32", "bits(dtype) >= 16")
    run = corpus.golden("build", "--arch=sm_90", "--backend=tilelang-cuda", "-k", "scalar_argument and [int", "-o", "b")
    assert "launcher may refuse a scalar of int16" in run.text and "3 cells, 2 programs" in run.text, run


@pytest.mark.slow
@pytest.mark.parametrize("host", ["sm_80", "sm_90a"])
def test_a_refusal_in_the_host_code_of_cute_dsl_has_one_reason_on_any_host(corpus, host):
    run = corpus.pytest("--golden-backend=tilelang-cutedsl", "-k", "largest_scalar", arch="sm_90", CUTE_DSL_ARCH=host)
    assert [(row["verdict"], row["evidence"]) for row in run.rows.values()] == [("known", "build")], run


@pytest.mark.slow
def test_host_code_is_tried_for_each_signature_and_leaves_the_kernel_alone(project):
    project.cases("""
    import tilelang.language as T

    @case(inputs=lambda size: [np.zeros(1, "f4"), np.float32(size)], params={"size": [1.0, 1e30]}, allow_refusal=True,
          variants={"name": ["first", "second"]})
    def scalar(name):
        @T.prim_func
        def main(A: T.Tensor((1,), "float32"), x: T.float32, C: T.Tensor((1,), "float32")):
            with T.Kernel(1, threads=1):
                C[0] = A[0] + x
        return main.with_attr("global_symbol", name)
    """)
    project.golden("build", "--arch=sm_90", "--backend=tilelang-cutedsl", "-o", "bundle", GOLDEN_JOBS="1")
    small, large = (
        cell["variants"].values() for cell in json.loads((project.root / "bundle/bundle.json").read_text())["cells"]
    )
    first, second = (each["code"]["digest"] for each in small)
    assert first == second and [each["kind"] for each in large] == ["refused"] * 2


@pytest.mark.parametrize(
    ("groups", "cores", "counts"),
    [
        ([(30_000, 50)], 16, [1]),
        ([(320_000, 200)], 1, [1]),
        ([(320_000, 200)], 4, [4]),
        ([(300_000, 200), (100_000, 9)], 4, [3, 1]),
        ([(300_000, 2)], 16, [2]),
        ([(100_000, 700)], 1, [3]),
    ],
)
def test_a_group_is_split_only_where_that_ends_sooner_or_it_is_too_large(groups, cores, counts):
    assert _call_counts(groups, cores) == counts


@pytest.mark.slow
def test_host_code_that_compiles_under_a_patch_says_nothing_of_another_file(project):
    cases = """
    import tilelang.language as T

    @case(inputs=lambda: [np.float32(1e30)], allow_refusal=True)
    def scalar():
        @T.prim_func
        def main(x: T.float32, C: T.Tensor((1,), "float32")):
            with T.Kernel(1, threads=1):
                C[0] = x
        return main
    """
    patch = """
    from cutlass.base_dsl.dsl import BaseDSL

    mangle = BaseDSL.mangle_name
    BaseDSL.mangle_name = lambda *given: mangle(*given).replace("+", "")
    """
    project.cases(cases + patch, name="mended")
    project.cases(cases, name="plain")
    run = project.golden("build", "--arch=sm_90", "--backend=tilelang-cutedsl", "-o", "bundle", GOLDEN_JOBS="1")
    assert "refused: cases/plain.py" in run.text and "2 cells, 1 program;" in run.text
