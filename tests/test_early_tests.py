"""Tests run while later cells are still being built."""

import re

import pytest

# It ends only once pytest has printed something, or else fails.
WAITING = """
@case(inputs=counting, reference=lambda a: a + 1)
def late():
    import pathlib, time

    for _ in range({seconds} * 10):
        if "{awaited}" in pathlib.Path("output").read_text():
            return mapped(lambda x: x + 1)
        time.sleep(0.1)
    raise SystemError("no test came")
"""
EARLY = """
@case(inputs=counting, reference=lambda a: a + 1, params={"n": [1, 2, 1.0]})
def early(n):
    return lambda a: (a + n).int()
"""


def cases(project, awaited, seconds):
    project.cases(EARLY.replace("@case(", '@case(dsl="torch", ') + WAITING.format(awaited=awaited, seconds=seconds))


def logged(project, options):
    status = project.run("sh", "-c", f"pytest -v --golden-arch=cpu {options} >output", PYTHONUNBUFFERED="1").status
    text = (project.root / "output").read_text()
    return status, re.findall(r"^cases/demo.py::(\w+)\S* ([A-Z]+)", text, re.M), text


def test_each_test_runs_once_and_in_order_while_a_later_cell_is_built(project):
    cases(project, "FAILED", 60)
    _, lines, text = logged(project, "--golden-json=cells.json")
    assert [name for name, _ in lines] == ["early"] * 3 + ["late"] and "4 failed" in text, text
    rows = (project.root / "cells.json").read_text()
    assert re.findall(r'"verdict": ?"(\w+)"', rows).count("new") == 3 and "wrong" in rows and "no test came" not in rows


def test_the_first_failure_ends_a_run_with_x_at_once(project):
    cases(project, "never printed", 1000)
    status, lines, text = logged(project, "-x")
    assert (status, lines) == (1, [("early", "FAILED")]), text


@pytest.mark.slow
@pytest.mark.parametrize("options", ["--snapshot-update", "--golden-emit=results", "-n1"])
def test_tests_wait_where_they_would_disturb_the_session(project, options):
    cases(project, "FAILED", 8)
    assert "no test came" in logged(project, options)[2]


@pytest.mark.parametrize("order", ["", "trylast=True"])
def test_another_wrapper_of_the_loop_still_chooses_the_tests(project, order):
    project.cases(EARLY.replace("@case(", '@case(dsl="torch", '))
    project.write(
        "cases/conftest.py",
        f"""
    import pytest

    @pytest.hookimpl(wrapper=True, {order})
    def pytest_runtestloop(session):
        del session.items[1]
        return (yield)
    """,
    )
    assert sorted(project.pytest().verdicts.values()) == ["new", "new"]
