"""`golden init` in projects that have something already."""

import pytest
from click.testing import CliRunner

from harness.cli import main
from harness.cli.common import configuration

CONFIGURATIONS = [
    ("pyproject.toml", "[project]\r\nname = 'é'", []),
    ("pyproject.toml", "[tool.pytest]\nminversion = '9'\ntestpaths = ['tests']  # ours\n", ["tests"]),
    (
        "pyproject.toml",
        "[tool.pytest.ini_options]\r\ntestpaths = [\r\n  'tests',  # ours\r\n]\r\n[tool.x]\r\n",
        ["tests"],
    ),
    (
        "pyproject.toml",
        "[tool.ruff]\n[build-system]\n[tool.pytest.ini_options]\ntestpaths = 'tests docs'",
        ["tests", "docs"],
    ),
    ("pyproject.toml", "[tool.pytest]\nini_options.testpaths = ['tests']\n", ["tests"]),
    ("pyproject.toml", "[tool]\npytest = {ini_options = {testpaths = ['tests']}}\n", ["tests"]),
    ("pytest.toml", "", []),
    ("pytest.toml", "[pytest]\ntestpaths = ['tests']", ["tests"]),
    ("pytest.ini", "", []),
    ("pytest.ini", "[pytest]\rtestpaths = tests\r", ["tests"]),
    ("pytest.ini", "[pytest]\r\ntestpaths: tests\r\n", ["tests"]),
    ("pytest.ini", "[pytest]\ngolden_cases = cases\ntestpaths = tests", ["tests"]),
    (
        "tox.ini",
        "[other]\ntestpaths = x\n[pytest]\ntestpaths =\n\ttests\n# and\n\n\tdocs\n\n[more]\na = b\n",
        ["tests", "docs"],
    ),
    ("setup.cfg", "[tool:pytest] # ours\ntestpaths =\n    tests\n    docs\nxfail_strict = true\n", ["tests", "docs"]),
]


def init(folder, monkeypatch):
    monkeypatch.chdir(folder)
    result = CliRunner().invoke(main, ["init"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return configuration(".")


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(("name", "before", "testpaths"), CONFIGURATIONS)
def test_it_only_adds_and_pytest_then_reaches_the_cases(tmp_path, monkeypatch, name, before, testpaths):
    (path := tmp_path / name).write_bytes(before.encode())
    path.chmod(0o640)
    (tmp_path / ".gitattributes").write_text("*.png binary")
    config = init(tmp_path, monkeypatch)
    assert config.inipath == path and config.getini("golden_cases") == [tmp_path / "cases"]
    assert sorted(config.getini("testpaths")) == sorted([*testpaths, "cases"] if testpaths else [])
    after, left = path.read_bytes().decode(), iter(path.read_bytes().decode())
    assert all(each in left for each in before) and path.stat().st_mode & 0o777 == 0o640
    assert after.count("\r\n") == (after.count("\n") if "\r\n" in before else 0)
    assert (tmp_path / ".gitattributes").read_text().splitlines()[:2] == ["*.png binary", "*.safetensors binary"]
    written = files_in(tmp_path)
    init(tmp_path, monkeypatch)
    assert files_in(tmp_path) == written and tmp_path / "cases/first.py" in written


def test_it_finds_the_configuration_of_its_own_repository_and_no_other(tmp_path, monkeypatch):
    (tmp_path / "pytest.ini").write_text("[pytest]\n")
    for folder in ("one/.git", "two/.git", "two/deep"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "two/tox.ini").write_text("[pytest]\n")
    assert init(tmp_path / "one", monkeypatch).getini("golden_cases") == [tmp_path / "one/cases"]
    assert init(tmp_path / "two/deep", monkeypatch).getini("golden_cases") == [tmp_path / "two/cases"]
    assert (tmp_path / "pytest.ini").read_text() == "[pytest]\n"


@pytest.mark.slow
def test_its_next_command_works_beside_testpaths_and_folders_of_the_usual_names(empty):
    empty.write("pyproject.toml", "[tool.pytest.ini_options]\ntestpaths = ['tests']\nfilterwarnings = ['error']\n")
    empty.write("tests/test_mine.py", "def test_mine(): pass")
    empty.write("cases/law_suits.py", "raise SystemExit")
    empty.write("snapshots/holiday.png", "")
    assert "next: `pytest golden_cases --snapshot-update`" in empty.golden("init").text
    run = empty.run("pytest", "--snapshot-update")
    assert run.status == 0 and "2 snapshots generated" in run.text and "3 passed" in run.text
    assert list(empty.stored()) == ["holiday.png"] and (empty.root / "golden_snapshots").is_dir()
