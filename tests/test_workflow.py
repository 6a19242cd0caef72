"""The GitHub Actions workflow."""

import re
import shutil
import subprocess

import pytest

from conftest import REPOSITORY

WORKFLOW = REPOSITORY / ".github/workflows/golden.yml"


@pytest.mark.skipif(not shutil.which("actionlint"), reason="needs actionlint on PATH")
def test_actionlint_accepts_it():
    done = subprocess.run(["actionlint", WORKFLOW], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


@pytest.mark.slow
def test_its_steps_play_on_the_host_target(project):
    project.cases('@case(inputs=counting, params={"n": range(4)})\ndef plus(n): return mapped(lambda x: x + n)')
    project.update()
    project.edit("cases/demo.py", "x + n", "x + n + (n == 3)")
    steps = dict(re.findall(r"- name: (\w+)\n(?: +if: .*\n)? +run: (.*)", WORKFLOW.read_text()))
    played = [
        ("Build", "1"),
        ("Build", "2"),
        ("Simulate", "1"),
        ("Simulate", "2"),
        ("Run", ""),
        ("Judge", ""),
        ("Report", ""),
    ]
    runs = [
        project.run(
            "bash",
            "-ec",
            steps[name],
            BACKENDS="tilelang-c",
            ARCH="cpu",
            STAYING="nothing",
            SHARD=shard,
            GITHUB_STEP_SUMMARY="summary.md",
        )
        for name, shard in played
    ]
    statuses = [run.status for run in runs]
    assert statuses[:2] + sorted(statuses[2:4]) + statuses[4:] == [0, 0, 0, 1, 0, 1, 0], runs
    assert "3 pass, 1 changed" in (project.root / "summary.md").read_text() and (project.root / "report.html").exists()
