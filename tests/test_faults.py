"""A fault excuses what it states, and no more."""

import pytest

CASE = """
import os

def kernel(a):
    import torch
    return eval(os.environ["RESULT"])

@case(dsl="torch", inputs=counting{options})
def plus(): return kernel

fault(plus, "it is so", {fault})
"""
REFERENCE = ", reference=lambda a: a + 1"
NOISE = "torch.randint(100, 2**30, (16,), dtype=torch.int32)"


def verdict(run):
    (row,) = run.rows.values()
    return row["verdict"]


@pytest.mark.slow
def test_a_race_is_excused_in_its_region_and_while_it_lasts(project):
    project.cases(CASE.format(options=REFERENCE, fault='outcome="unstable", where=lambda a: a == 7'))
    racy = f"torch.where(a == 7, {NOISE}, a + 1)"
    assert project.update(RESULT=racy).status == 0
    recorded = project.stored()
    assert verdict(project.update(RESULT=racy)) == "known" and project.stored() == recorded
    for result in ("a * 0", f"torch.where(a >= 7, {NOISE}, a + 1)", f"{racy}.long()"):
        assert project.pytest(RESULT=result).status == 1, result
    run = project.update(RESULT="a + 1")
    assert verdict(run) == "pass" and "this fault occurred in none" in run.text and project.stored() == recorded, run


@pytest.mark.slow
def test_outside_a_race_the_golden_holds_with_no_reference(project):
    project.cases(CASE.format(options="", fault='outcome="unstable", where=lambda a: a == 7'))
    assert project.update(RESULT="a * 1").status == 0 and verdict(project.pytest(RESULT="a + (a == 7)")) == "known"
    assert project.update(RESULT=f"torch.where(a == 7, {NOISE}, a)").status == 0
    assert verdict(project.pytest(RESULT=f"torch.where(a == 7, {NOISE}, a + 1)")) == "changed"
    assert verdict(project.pytest(RESULT=f"torch.where(a >= 7, {NOISE}, a)")) == "wrong"


@pytest.mark.slow
def test_one_wrong_result_replaces_another_only_if_a_fault_states_it(project):
    project.cases(CASE.format(options=REFERENCE, fault="where=lambda a: a > 2"))
    run = project.update(RESULT="torch.where(a > 13, 0, a + 1)")
    assert run.status == 0 and "excuses 13 elements here, 6 times the 2 that are wrong" in run.text, run
    recorded = project.stored()
    for result in (
        "torch.where(a > 13, -1, a + 1)",
        "torch.where(a > 12, 0, a + 1)",
        "torch.where(a > 13, -1, a + 1).long()",
    ):
        run = project.update(RESULT=result)
        assert run.status == 1 and "does not replace another" in run.text and project.stored() == recorded, run
    assert project.update(RESULT="torch.where(a > 14, 0, a + 1)").status == 0

    project.edit("cases/demo.py", "a > 2", "a > 2, gives=lambda a, right: -right")
    assert verdict(project.pytest(RESULT="torch.where(a > 14, 0, a + 1)")) == "wrong"
    run = project.update(RESULT="torch.where(a > 14, -a - 1, a + 1)")
    assert run.status == 0 and "excuses" not in run.text, run
