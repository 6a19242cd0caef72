"""The verdict table, and what an update may record."""

import pytest

PLUS = """
@case(inputs=counting, reference=lambda a: a + 1, variants={"way": ["a", "b"]})
def plus(way):
    return mapped(lambda x: x + 1)

@case(inputs=counting)
def free():
    return mapped(lambda x: x * 2)
"""


def test_new_then_recorded_then_changed(project):
    project.cases(PLUS)
    run = project.pytest()
    assert (run.status, run.verdicts, project.stored()) == (1, {"plus": "new", "free": "new"}, {}), run
    assert "2 snapshots generated" in project.update().text
    project.edit("cases/demo.py", "x * 2", "x * 3")
    run = project.pytest()
    assert (run.status, run.verdicts) == (1, {"plus": "pass", "free": "changed"}), run
    assert "1 snapshot failed. 1 snapshot passed." in run.text
    assert "input 1 (0x00000001) gives 3 (0x00000003), old 2 (0x00000002)" in run.text
    before = project.stored()
    assert "1 snapshot passed. 1 snapshot updated." in project.update().text
    assert before.keys() < project.stored().keys()
    assert project.pytest("cases/demo.py::free[" + run.rows["free"]["target"] + "]").verdicts == {"free": "pass"}


def test_wrong_is_never_recorded_and_a_fault_covers_its_region_only(project):
    project.cases("""
    @case(inputs=counting, reference=lambda a: a)
    def broken():
        import tilelang.language as T

        return mapped(lambda x: T.if_then_else(x > 12, 0, x))
    """)
    run = project.update()
    assert (run.status, run.verdicts, project.stored()) == (1, {"broken": "wrong"}, {}), run
    assert 'fault("broken", "why", backends="tilelang-c")' in run.text
    with (project.root / "cases/demo.py").open("a") as file:
        file.write('fault(broken, "loses large values", where=lambda a: a > 12, versions=">=0.1")\n')
    assert project.update().status == 0
    run = project.pytest()
    assert (run.status, run.verdicts) == (0, {"broken": "known"}) and "1 xfailed" in run.text, run

    project.edit("cases/demo.py", "x > 12, 0", "x > 11, 0")
    run = project.update()
    assert run.verdicts == {"broken": "wrong"} and run.rows["broken"]["summary"].startswith("1 of 16"), run
    project.edit("cases/demo.py", "x > 11, 0", "x > 99, 0")
    run = project.pytest()
    assert run.verdicts == {"broken": "changed"} and "a fix" in run.rows["broken"]["summary"], run
    assert "demo.py:10: this fault occurred in none" in run.text


def test_each_kind_of_wrong_and_of_error(project):
    project.cases("""
    import tilelang.language as T

    def stores(count, step=1):
        @T.prim_func
        def main(A: T.Tensor((16,), "int32"), C: T.Tensor((16,), "int32")):
            with T.Kernel(count, threads=1) as i:
                C[i + A[0]] = 1 if step else C[i] + 1
        return main

    UNSAFE = {"*": {"tl.disable_safe_memory_legalize": True}}

    @case(inputs=counting, variants={"add": [1, 2]})
    def disagree(add): return mapped(lambda x: x + add)

    @case(inputs=counting)
    def unwritten(): return stores(13)

    @case(inputs=counting, pass_configs=UNSAFE)
    def overruns(): return stores(17)

    @case(inputs=counting, pass_configs=UNSAFE)
    def copies_too_much():
        @T.prim_func
        def main(A: T.Tensor((16,), "int32"), C: T.Tensor((16,), "int32")):
            with T.Kernel(17, threads=1) as i:
                C[i + A[0]] = A[i + A[0]]
        return main

    @case(inputs=counting)
    def reads_poison(): return stores(16, 0)

    @case(inputs=counting)
    def refused(): return mapped(lambda x: T.call_extern("int32", "no_such_function", x))

    @case(inputs=counting, allow_refusal=True)
    def may_refuse(): return mapped(lambda x: T.call_extern("int32", "no_such_function", x))

    @case(inputs=counting, allow_refusal=True)
    def typo(): return mapped(lambda x: T.no_such_operation(x))

    @case(inputs=counting, allow_refusal=True, pass_configs={"*": {"tl.no_such_config": True}})
    def bad_config(): return mapped(lambda x: x)

    @case(inputs=counting, reference=lambda a: a * np.nan)
    def all_nan(): return mapped(lambda x: x, "float32")

    @case(inputs=counting, reference=lambda a: a[:3])
    def short_reference(): return mapped(lambda x: x)

    @case(inputs=lambda: [np.random.randint(0, 999, 16, np.int32)])
    def unseeded(): return mapped(lambda x: x)

    @case(inputs=lambda: [np.arange(16)])
    def other_dtype(): return mapped(lambda x: x)
    """)
    run = project.update()
    expected = {
        "disagree": ("wrong", "disagree with add="),
        "unwritten": ("wrong", "3 of 16 elements of output 0: unwritten elements"),
        "overruns": ("wrong", "past the end of buffer 1"),
        "copies_too_much": ("wrong", "past the end of buffer 1"),
        "reads_poison": ("wrong", "differ between two runs"),
        "refused": ("wrong", "no_such_function"),
        "may_refuse": ("new", "refused"),
        "typo": ("error", "demo.py:43: AttributeError"),
        "bad_config": ("error", "unknown pass config"),
        "all_nan": ("error", "the reference is all NaN"),
        "short_reference": ("error", "returns the shapes [[3]], not [[16]]"),
        "unseeded": ("error", "different values on a second call"),
        "other_dtype": ("error", "takes A as int32[16], but input 0 is int64[16]"),
    }
    for name, (verdict, words) in expected.items():
        assert run.rows[name]["verdict"] == verdict and words in run.rows[name]["summary"], run.rows[name]
        assert verdict != "error" or "demo.py:" in run.rows[name]["summary"], run.rows[name]
    assert {name.split("/")[1] for name in project.stored() if name.startswith("demo")} == {"may_refuse"}


def test_a_refusal_never_replaces_bits_and_changed_inputs_are_named(project):
    project.cases("""
    @case(inputs=counting, allow_refusal=True)
    def grid():
        import tilelang.language as T
        return mapped(lambda x: x + 1)

    @case(inputs=lambda: [np.arange(16, dtype=np.int32)])
    def moved(): return mapped(lambda x: x)
    """)
    assert project.update().status == 0
    project.edit("cases/demo.py", "x + 1", 'T.call_extern("int32", "gone", x)')
    project.edit("cases/demo.py", "np.arange(16,", "np.arange(1, 17,")
    run = project.update()
    assert (
        run.verdicts == {"grid": "wrong", "moved": "changed"} and "the inputs changed" in run.rows["moved"]["summary"]
    ), run
    assert b"bits:" in next(
        data for name, data in project.stored().items() if "grid" in name and name.endswith("ledger")
    )


@pytest.mark.slow
def test_policies_reach_the_reference_and_are_suggested(project):
    project.cases("""
    @case(
        inputs=lambda: [np.float32([1e5, 1.0] * 8)],
        reference=lambda a, overflow="ieee": numerics.convert(a, "float16", overflow=overflow),
    )
    def narrow():
        import tilelang.language as T
        return mapped(lambda x: T.cast(T.min(x, 65504.0), "float16"), "float16", "float32")

    policy(narrow, overflow="saturate", versions="<0.1")
    """)
    run = project.update()
    assert (
        run.verdicts == {"narrow": "wrong"}
        and 'policy("narrow", "why", backends="tilelang-c", overflow="saturate")' in run.text
    )
    project.edit("cases/demo.py", '"<0.1"', '">=0.1"')
    assert project.update().status == 0


def test_a_run_that_checks_nothing_fails_and_says_why(project):
    project.cases(PLUS)
    run = project.pytest("-k", "sm_90", arch=None)
    assert run.status == 1 and set(run.verdicts.values()) == {"unchecked"}, run
    assert "this run checked nothing" in run.text and "no sm_90 GPU here" in run.text
    assert project.update(arch=None).status == 0
    assert project.pytest("--golden-require=ran", arch=None).status == 1
    assert project.pytest("--golden-require=ran").status == 0


@pytest.mark.slow
def test_bits_that_may_vary_are_held_to_the_reference(project):
    project.cases("""
    @case(dsl="torch", inputs=lambda: [np.ones(8)], reference=lambda a: a, tolerance=tolerance(abs=0.1), deterministic=False)
    def noisy():
        import torch
        return lambda a: a + 0.01 * torch.rand(8)
    """)
    assert project.update().status == 0
    recorded = project.stored()
    assert project.update().status == 0 and project.stored() == recorded
    project.edit("cases/demo.py", "0.01 *", "0.2 +")
    assert list(project.pytest().verdicts.values()) == ["wrong"]


def test_no_way_of_skipping_escapes_a_requirement(project):
    project.write("library.py", "def (")
    project.cases(
        """
    import pytest

    @case(inputs=counting, reference=lambda a: pytest.importorskip("no_such_library"))
    def in_reference(): return mapped(lambda x: x)

    @case(inputs=counting)
    def in_builder(): pytest.importorskip("no_such_library")

    @case(inputs=counting)
    def broken_helper():
        import library
    """,
        "build/demo",
    )
    run = project.pytest("--golden-require=ran")
    assert (
        run.verdicts == {"in_reference": "unchecked", "in_builder": "unchecked", "broken_helper": "error"}
        and "3 failed" in run.text
    )
    project.write("tests/test_other.py", "def test_other(): pass")
    run = project.pytest("-o", "testpaths=tests")
    assert run.status == 1 and "testpaths leaves out" in run.text and "checked nothing" in run.text


def test_a_fault_excuses_its_own_outcome_only(project):
    project.cases("""
    import os

    @case(inputs=counting, params={"excuse": ["crashed", "unstable"]})
    def dies(): os.abort()

    fault(dies, "aborts", params={"excuse": "crashed"}, outcome="crashed", versions="<99")
    fault(dies, "races", params={"excuse": "unstable"}, outcome="unstable")
    """)
    assert project.pytest().verdicts == {"dies[crashed]": "new", "dies[unstable]": "wrong"}


def test_a_declaration_is_never_lost_in_silence(project):
    project.cases("@case(inputs=counting)\ndef one(): ...", "_helper")
    project.cases("import _helper", "first")
    project.cases("@case(inputs=counting)\ndef two(): ...", "second")
    project.cases("from second import two\n@two.kernel('torch')\ndef _(): ...", "third")
    project.cases("@case(inputs=counting, backends='tilelang-cuda', archs='cpu')\ndef four(): ...", "fourth")
    text = project.pytest().text
    for words in (
        "_helper.py:4: this declaration would be lost",
        "third.py:5: a builder must be added",
        "fourth.py:4: this case has no target",
    ):
        assert words in text
