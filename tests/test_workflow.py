"""`golden init --ci github`, and its workflow played in a scratch repository."""

import json
import shutil
import zipfile
from importlib import metadata

import pytest
import yaml
from workflow_player import Player

from conftest import REPOSITORY
from harness.cli.common import configuration
from harness.core import Settings
from harness.scaffold import source, workflow

WORKFLOW = ".github/workflows/golden.yml"
# This machine stands for a GPU runner, with the CPU as its arch.
RUNNERS = {"GOLDEN_RUNNERS": '["cpu"]'}
TEST = """
import tilelang, tilelang.language as T, torch

def test_double():
    @T.prim_func
    def main(A: T.Tensor((32,), "float32"), C: T.Tensor((32,), "float32")):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(32):
                C[i] = A[i] * 2.0

    a = torch.randn(32, device="cuda")
    torch.testing.assert_close(tilelang.compile(main, out_idx=[1])(a), a * 2, rtol=1e-3, atol=0)
"""


def test_this_repository_uses_the_template():
    settings = Settings.of(configuration(REPOSITORY))
    assert workflow.render(settings, REPOSITORY, source.Source("."), 2) == (REPOSITORY / WORKFLOW).read_text()


@pytest.mark.skipif(not shutil.which("actionlint"), reason="needs actionlint on PATH")
def test_actionlint_accepts_it_and_names_stay_text(empty):
    empty.commit()
    empty.write("sub 'dir/pytest.ini", "[pytest]\ngolden_cases = 'my $(cases): #1'\n")
    empty.write(
        "sub 'dir/pyproject.toml", "[project]\nname = 'x'\ndependencies = ['einops>=0.8; os_name == \"posix\"']"
    )
    empty.write("sub 'dir/my $(cases): #1/_keep", "")
    assert empty.run("bash", "-c", "cd sub* && golden init --ci github").status == 0
    run = empty.run("actionlint", "-ignore", "SC2016", WORKFLOW, REPOSITORY / WORKFLOW)
    assert run.status == 0, run.text
    written = yaml.safe_load((empty.root / WORKFLOW).read_text())
    scripts = "".join(step.get("run", "") for step in written["jobs"]["check"]["steps"])
    assert written["defaults"]["run"]["working-directory"] == "sub 'dir" and "pytest -q 'my $(cases): #1' " in scripts
    assert "'../.github/kernel-golden/kernel_golden-" in scripts and "install 'einops>=0.8; os_name" in scripts
    assert f"tilelang=={metadata.version('tilelang')}" in scripts
    names = zipfile.ZipFile(next(empty.root.glob(".github/kernel-golden/*.whl"))).namelist()
    assert {"pytest_kernel_golden.py", "harness/scaffold/templates/github.yml"} < set(names)


def test_forks_stay_off_own_runners_and_an_edited_workflow_is_kept(empty):
    empty.golden("init", "--ci=github")
    assert Player(empty, variables=RUNNERS).own_runner_jobs() == ["run", "rest"]
    assert Player(empty, variables=RUNNERS, fork=True).own_runner_jobs() == Player(empty).own_runner_jobs() == []
    empty.write(WORKFLOW, "mine")
    assert "left as it is" in empty.golden("init", "--ci=github").text and (empty.root / WORKFLOW).read_text() == "mine"


@pytest.mark.parametrize(
    ("url", "wanted"),
    [
        ("https://example.com/golden.git", "kernel-golden[torch] @ git+https://example.com/golden.git@abc"),
        ("https://me:secret@example.com/golden.git", "./.github/kernel-golden/"),
        ("ssh://git@example.com/golden.git", "./.github/kernel-golden/"),
        ("file:///somewhere/golden", "./.github/kernel-golden/"),
    ],
)
def test_the_workflow_installs_from_where_a_runner_can_reach(tmp_path, monkeypatch, url, wanted):
    (info := tmp_path / "kernel_golden-9.dist-info").mkdir()
    (info / "METADATA").write_text("Name: kernel-golden\nVersion: 9\n")
    (info / "direct_url.json").write_text(json.dumps({"url": url, "vcs_info": {"vcs": "git", "commit_id": "abc"}}))
    monkeypatch.syspath_prepend(tmp_path)
    assert source.source_for(tmp_path, tmp_path).requirement(["torch"]).startswith(wanted)


def test_a_shard_with_no_cell_passes_but_not_a_keyword_with_none(project):
    project.cases('@case(inputs=counting, dsl="torch")\ndef only(): import os; os.abort()')
    statuses = [
        project.pytest(f"--golden-shard={each}/2", "--golden-arch=sm_90", "--golden-backend=torch", arch=None)
        for each in (1, 2)
    ]
    empty = next(index for index, run in enumerate(statuses, 1) if "has nothing to check" in run.text)
    assert sorted(run.status for run in statuses) == [0, 1] and statuses[empty - 1].status == 0
    assert project.pytest(f"--golden-shard={empty}/2", "-k", "typo").status == 5


@pytest.fixture
def team(empty):
    """Recorded with no GPU: a captured test, cases that travel, and one that cannot."""
    empty.start().write("tests/test_double.py", TEST)
    empty.cases("""
    @case(inputs=counting, params={"n": range(4)}, reference=lambda a, n: a + n, tolerance=tolerance(abs=1))
    def plus(n): return mapped(lambda x: x + n)

    @case(inputs=counting, dsl="torch")
    def stays(): return lambda a: a * 2
    """)
    empty.commit()
    assert empty.update("cases").status == empty.update("tests", "--golden-capture", arch="sm_90").status == 0
    return empty


@pytest.mark.slow
def test_with_no_gpu_runner_it_installs_passes_and_then_catches_a_change(team):
    team.golden("init", "--ci=github")
    team.commit()
    player = Player(team, installs=True)
    assert player.play() == {"check": [True], "report": [True]}
    assert "kernel-golden: 14 pass, 1 unchecked" in player.summary.read_text()
    team.edit("tests/test_double.py", "* 2.0", "* 2.0001")
    team.commit()
    player = Player(team)
    assert player.play() == {"check": [False], "report": [False]}
    assert "**1 changed**" in player.summary.read_text() and (player.artifacts / "report/report.html").exists()


@pytest.mark.slow
def test_with_runners_a_lost_shard_is_made_up_and_results_outlive_a_failure(team):
    team.golden("init", "--ci=github", "--shards=2")
    team.commit()
    assert all(map(all, (results := Player(team, variables=RUNNERS).play()).values())) and len(results) == 5
    team.edit("cases/demo.py", "x + n", "x + n + 1")
    team.edit("cases/demo.py", "a * 2", "a * 3")
    team.commit()
    player = Player(team, variables=RUNNERS, lost=[("build", 0), ("check", 0), ("check", 1)])
    results = player.play()
    assert [results[each] for each in ("build", "run", "rest", "report")] == [[False, True], [True], [False], [False]]
    assert "kernel-golden FAILED: 5 changed" in player.summary.read_text()
    assert "5 snapshots updated" in team.update("cases", f"--golden-results={player.artifacts}", arch=None).text
