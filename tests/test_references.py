"""References and arguments as kernel authors write them."""

import pytest

SPIKED = """
def spiked(count, value=100.0):
    import tilelang.language as T

    @T.prim_func
    def main(A: T.Tensor((100,), "float32"), C: T.Tensor((100,), "float32")):
        with T.Kernel(100, threads=1) as i:
            C[i] = T.if_then_else(i < count, A[i] * value, A[i])

    return main

def ones():
    return [np.ones(100, np.float32)]

def cosine(got, right):
    return got @ right / np.linalg.norm(got) / np.linalg.norm(right) > 0.99
"""


def test_a_share_may_miss_but_never_by_an_infinity(project):
    project.cases(
        SPIKED
        + """
@case(params={"count": [2, 3, 12, 13]}, inputs=ones, reference=lambda a: a, tolerance=tolerance(may_miss=0.02))
def share(count): return spiked(count)

fault(share, "ten are known", params={"count": [12, 13]}, where=lambda a: np.arange(100) < 10)

@case(inputs=lambda: [ones()[0] * 1e30], reference=lambda a: a, tolerance=tolerance(may_miss=0.02))
def infinite(): return spiked(1, 1e30)
"""
    )
    verdicts = {"share[2]": "new", "share[3]": "wrong", "share[12]": "new", "share[13]": "wrong", "infinite": "wrong"}
    assert project.update().verdicts == verdicts


def test_a_function_of_the_users_own_decides(project):
    project.cases(
        SPIKED
        + """
@case(params={"value": [1.5, 9]}, inputs=ones, reference=lambda a: a, tolerance=tolerance(accepts=cosine))
def similar(value): return spiked(2, float(value))

@case(inputs=ones, reference=lambda a: a, tolerance=tolerance(accepts=lambda got, right, inputs: got <= 2 * inputs[0]))
def masked(): return spiked(3)

@case(inputs=ones, reference=lambda a: a, tolerance=tolerance(accepts=lambda got, right: None))
def silent(): return spiked(3)

@case(inputs=ones, reference=lambda a: a, tolerance=tolerance(accepts=lambda got, right: False))
def never(): return spiked(0)

@case(inputs=lambda: [ones()[0] * 1e30], reference=lambda a: a, tolerance=tolerance(accepts=lambda got, right: True))
def infinite(): return spiked(1, 1e30)
"""
    )
    run = project.update()
    assert run.verdicts == {"similar[1.5]": "new", "silent": "error"} | dict.fromkeys(
        ["similar[9]", "masked", "never", "infinite"], "wrong"
    ), run
    assert run.rows["masked"]["summary"].startswith("3 of 100")


@pytest.mark.slow
def test_scratch_is_neither_stored_nor_compared_and_none_is_passed(project):
    project.cases("""
    @case(inputs=lambda: [*counting(), inputs.scratch()], reference=lambda a: a + 1)
    def works():
        import tilelang.language as T

        @T.prim_func
        def main(A: T.Tensor((16,), "int32"), W: T.Tensor((64,), "int32"), C: T.Tensor((16,), "int32")):
            with T.Kernel(16, threads=1) as i:
                W[i] = A[i]
                C[i] = W[i] + 1

        return main

    @case(dsl="torch", inputs=lambda: [*counting(), None, inputs.scratch(4, "int32")], reference=lambda a, bias: a if bias is None else -a)
    def optional():
        return lambda a, bias, work: a + len(work) - 4 if bias is None else None

    @case(inputs=lambda: [*counting(), None], reference=lambda a, bias: a)
    def unused():
        import tilelang, tilelang.language as T

        @tilelang.jit
        def kernel(A, B):
            A: T.Tensor((16,), "int32")
            B: T.Tensor((16,), "int32")
            C = T.empty((16,), "int32")
            with T.Kernel(16, threads=1) as i:
                C[i] = A[i]
            return C

        return bind(kernel)
    """)
    assert project.update().status == 0
    run = project.pytest("--golden-native")
    assert list(run.verdicts.values()) == ["pass"] * 3, run


REFUSALS = """
def vote():
    import tilelang.language as T

    @T.prim_func
    def main(A: T.Tensor((16,), "int32"), C: T.Tensor((16,), "int32")):
        with T.Kernel(16, threads=1) as i:
            C[i] = T.call_extern("int32", "no_such_function", A[i])

    return main

@case(params={"words": ["no_such_function"]}, inputs=counting, must_refuse="no_such_function")
def refused(): return vote()

@case(inputs=counting, must_refuse="out of registers")
def for_another_reason(): return vote()

@case(inputs=counting, must_refuse=True)
def accepted():
    import tilelang.language as T
    return mapped(lambda x: x)
"""


@pytest.mark.parametrize("options", [["--golden-arch=cpu"], ["--golden-arch=sm_90", "--golden-backend=tilelang-cuda"]])
@pytest.mark.slow
def test_a_kernel_that_must_be_refused(project, options):
    project.cases(REFUSALS)
    project.update(*options, arch=None)
    run = project.pytest(*options, arch=None)
    assert (
        list(run.verdicts.values()) == ["wrong", "wrong", "pass"] and "it compiles, and must be refused" in run.text
    ), run
    run = project.golden("build", *(each.replace("golden-", "") for each in options), "-k", "accepted", "-o", "bundle")
    assert run.status == 1 and "must be refused" in run.text


@pytest.mark.slow
def test_results_outlive_an_edit_to_the_reference_and_no_other(project):
    project.write("cases/_shared.py", "STEP = 1\ndef right(a):\n    return a + 2\ndef step(x):\n    return x + STEP\n")
    project.cases(
        "from _shared import right, step\n@case(inputs=counting, reference=right)\ndef plus(): return mapped(step)"
    )
    assert project.pytest("--golden-emit=results").verdicts == {"plus": "wrong"}

    def verdict(name, old, new):
        project.edit(f"cases/{name}.py", old, new)
        return project.pytest("--golden-results=results", arch=None).verdicts["plus"]

    assert verdict("demo", "@case(", "import math\nLOOSE = tolerance(abs=math.pi)\n@case(tolerance=LOOSE, ") == "new"
    project.edit("cases/demo.py", "math.pi", "math.pi / 9")
    assert verdict("_shared", "a + 2", "a + STEP") == "new"
    assert verdict("_shared", "STEP = 1", "STEP = 2") == "error"


@pytest.mark.slow
def test_an_error_in_a_library_has_its_own_place_and_a_shared_tensor_is_named(project):
    library = project.write(
        "env/site-packages/their_kernels.py",
        "def missing():\n    import tilelang.utils.gone\n\ndef unread():\n    open('/no/table')\n",
    )
    project.cases("""
    @case(params={"name": ["missing", "unread"]}, inputs=counting)
    def theirs(name):
        import their_kernels
        return getattr(their_kernels, name)()

    @case(inputs=counting)
    def shared():
        import tilelang.language as T
        line = T.Tensor((16,), "int32")

        @T.prim_func
        def main(A: line, C: line):
            with T.Kernel(16, threads=1) as i:
                C[i] = A[i]

        return main
    """)
    run = project.pytest(PYTHONPATH=str(library.parent))
    assert set(run.verdicts.values()) == {"error"} and "the compiler" not in run.text, run
    for name, line in {"missing": 2, "unread": 5}.items():
        assert (
            "demo.py:8: " in (summary := run.rows[f"theirs[{name}]"]["summary"]) and f"{library.name}:{line}" in summary
        )
    assert "share one T.Tensor object" in run.rows["shared"]["summary"]
