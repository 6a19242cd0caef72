"""The examples in the docs run, and the docs keep up with the product."""

import re

import pytest

from conftest import REPOSITORY
from harness.cli import COMMANDS, main

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]


def test_the_examples_run(project):
    for page in PAGES:
        blocks = re.findall(r"```python\n(.*?)```", page.read_text(), re.S)
        project.write(f"cases/{page.stem.lower()}.py", "\n".join(each for each in blocks if "def test_" not in each))
        project.write(f"test_{page.stem.lower()}.py", "\n".join(each for each in blocks if "def test_" in each))
    assert project.update().status == 0
    run = project.pytest()
    assert run.status == 0 and "8 snapshots passed" in run.text
    assert (
        "1 cell, 1 program"
        in project.golden("build", "--exhaustive", "--arch=sm_90", "--backend=tilelang-cuda", "-o", "bundle").text
    )


def test_commands_options_and_links_exist(empty):
    reference, text = (REPOSITORY / "docs/reference.md").read_text(), "\n".join(page.read_text() for page in PAGES)
    options = set(re.findall(r"--golden-\w+", empty.run("pytest", "--help").text))
    assert options == set(re.findall(r"--golden-\w+", reference)) == set(re.findall(r"--golden-\w+", text))
    assert set(re.findall(r"`golden ([a-z]+)`", reference)) == COMMANDS.keys()
    for name, rest in re.findall(r"(?:^|`|run )golden ([a-z]+)([^`#\n]*)", text, re.M):
        assert set(re.findall(r" (--?[a-z-]+)", rest)) <= {
            each for option in main.get_command(None, name).params for each in option.opts
        }
    for page in PAGES:
        for link in re.findall(r"\]\((?!http)([^)#]+)", re.sub(r"`[^`\n]+`", "", page.read_text())):
            assert (page.parent / link).exists(), (page, link)


def test_every_fault_is_a_finding():
    from harness.cli.common import current_project
    from harness.core.rules import Fault

    findings = (REPOSITORY / "docs/findings.md").read_text().replace("`", "")
    reasons = {
        rule.reason for file in current_project(REPOSITORY).files for rule in file.rules if isinstance(rule, Fault)
    }
    assert len(reasons) > 30 and not [each for each in reasons if each not in findings]


@pytest.mark.slow
def test_a_wheel_serves_a_new_repository(empty, tmp_path):
    """Installed apart from this checkout, as the README says."""
    assert empty.run("pip", "install", "-q", "--no-deps", "--target", tmp_path / "site", REPOSITORY).status == 0
    empty.env["PYTHONPATH"] = str(tmp_path / "site")
    assert str(tmp_path / "site") in empty.run("python", "-c", "import harness; print(harness.__file__)").text
    assert empty.golden("init").status == 0 and empty.run("pytest").status == 1
    assert "2 snapshots generated" in empty.run("pytest", "--snapshot-update").text and empty.run("pytest").status == 0
    assert "2 pass" in empty.golden("report", "-o", "report.html", "--markdown", "/dev/stdout").text
